// Direct launches: a collective on a GPU that is launched by the thread that sees its match, and
// confirmed by one that sleeps on its event. Neither takes the GIL. The driver and the engine are
// known only as the addresses of C functions that take integers and return a code.
#pragma once

#include <condition_variable>
#include <deque>
#include <thread>

#include "match/op.hpp"

namespace aiocoll {

struct Function {
  uint64_t address;

  template <class... Arguments>
  int operator()(Arguments... arguments) const {
    return reinterpret_cast<int (*)(Arguments...)>(address)(arguments...);
  }
};

// As aiocoll/_cuda/direct.py packs it.
struct GpuBinding {
  Function set_context, exchange_capture_mode, wait_event, record_event, synchronize_event;
  uint64_t context, stream;
  // status(handle, &code) gives `in_progress` until a launch is on the stream, and then zero.
  Function status;
  uint64_t handle, in_progress;
};

// The start of Op::program. The events that the launch must follow come after it.
struct Program {
  uint64_t caller_has_context, done_event;
  Function launch;
  uint64_t arguments[8];
};

struct DirectLaunch {
  Op* op;  // valid until the endpoint has ended
  std::string program;
  std::thread::id caller;
  int64_t order;
  uint64_t index;  // among the group's collectives
};

// Under the endpoint's lock.
struct Direct {
  // NCCL's launches block once its own queue is full.
  static constexpr size_t kMostUnconfirmed = 64;

  GpuBinding gpu;
  std::string key;  // of a confirmation, before its index
  int64_t next_order = -1;  // the one match that may be taken, since all before it are launched
  bool stopped = false, closing = false;
  bool engine_busy = false;  // one thread at a time may call the engine
  int error = 0;             // the first code that the driver or the engine gave
  std::deque<DirectLaunch> matched, launched;
  std::vector<Op*> unreported;  // launched, and somebody has asked to hear of that
  std::condition_variable engine_free, has_launched;
  std::thread waiter;
};

struct DirectState {
  int64_t next_order, oldest_order, orders;  // the oldest is -1 if all are confirmed
  int error;
  bool launching;  // some that were taken are not yet on the stream
};

}  // namespace aiocoll
