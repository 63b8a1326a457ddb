// One call by this rank, and how it ended.
#pragma once

#include <cstdlib>
#include <memory>
#include <string>
#include <vector>

#include "reduce/kernels.hpp"

namespace aiocoll {

enum class Kind : uint8_t {
  Barrier, Allreduce, Reduce, Broadcast, Allgather, Gather, ReduceScatter, Scatter, Alltoall,
  Send, Recv,
};

// The input has a block for each rank.
inline bool has_input_blocks(Kind kind) {
  return kind == Kind::ReduceScatter || kind == Kind::Scatter || kind == Kind::Alltoall;
}

// Each rank reduces one slice of the input, in place.
inline bool is_sliced(Kind kind) { return kind == Kind::Allreduce || kind == Kind::Reduce; }

enum class Reason : uint8_t { None, Timeout, Withdrawn, Refused, Key };

constexpr int kAnyRank = -1;

// A buffer, and where it stands when a call's buffers are laid end to end.
struct Piece {
  char* data;
  size_t bytes;
  size_t offset;
  Dtype dtype;
};

struct Pieces {
  std::vector<Piece> list;
  size_t bytes = 0;

  void add(char* data, size_t size, Dtype dtype, size_t alignment = 1) {
    const size_t offset = (bytes + alignment - 1) & ~(alignment - 1);
    list.push_back({data, size, offset, dtype});
    bytes = offset + size;
  }
  void clear() {
    list.clear();
    bytes = 0;
  }
};

struct Free {
  void operator()(char* memory) const { std::free(memory); }
};

struct Outcome {
  enum Code : uint8_t { Done, Received, Mismatch, Withdrawn, Gone, Lost, Aborted, NoMemory };

  Code code = Done;
  int rank = 0;  // the sender, or who withdrew
  Reason reason = Reason::None;
  std::vector<int> ranks;          // who disagreed, was missing, closed or was lost
  std::vector<std::string> texts;  // signatures, or why a call was refused
  std::unique_ptr<char, Free> data;  // a message that had no buffer to go to
  size_t data_bytes = 0;
  int64_t turn = -1;  // of an ordered match
};

struct Round;
class OpList;

struct Op {
  // Filled in by the caller. Reductions to a root or to all work in place on `inputs`. Where a
  // call has a block for each rank, there is one piece for each.
  Kind kind = Kind::Barrier;
  Reduction reduction = Reduction::Sum;
  int peer = 0;  // root, destination or source
  std::string key, signature;
  Pieces inputs, outputs;
  void* owner = nullptr;
  bool ordered = false;    // its match takes a turn, here and at the receiver
  bool last_step = false;  // no call follows from it, and its sizes are in its signature

  Outcome outcome;

  // The engine's, under its control lock.
  enum State : uint8_t { Matching, Running, Finished } state = Matching;
  bool attended = false;  // the engine thread sees it through, and the collector reports it
  bool polled = false;    // a caller is spinning on it and will take the outcome
  uint64_t serial = 0, posted_ns = 0;
  const Round* round = nullptr;
  OpList* list = nullptr;
  Op *previous = nullptr, *next = nullptr;
};

// Each operation that has not been taken is on exactly one list.
class OpList {
 public:
  Op* front() const { return first_; }
  size_t size() const { return size_; }

  void adopt(Op* op) {
    release(op);
    op->list = this;
    op->previous = last_;
    op->next = nullptr;
    (last_ ? last_->next : first_) = op;
    last_ = op;
    ++size_;
  }

  static void release(Op* op) {
    OpList* list = op->list;
    if (!list) return;
    (op->previous ? op->previous->next : list->first_) = op->next;
    (op->next ? op->next->previous : list->last_) = op->previous;
    --list->size_;
    op->list = nullptr;
  }

 private:
  Op *first_ = nullptr, *last_ = nullptr;
  size_t size_ = 0;
};

}  // namespace aiocoll
