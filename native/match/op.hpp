// One call by this rank, and how it ended.
#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "platform/system.hpp"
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

inline bool reduces_in_place(Kind kind) { return kind == Kind::Allreduce || kind == Kind::Reduce; }
inline bool is_message(Kind kind) { return kind >= Kind::Send; }

// The buffers are one run of bytes, rather than a block for each rank.
inline bool is_flat(Kind kind) {
  return reduces_in_place(kind) || kind == Kind::Broadcast || is_message(kind);
}

// What moves the data of a call that is too large for its record.
enum class Route : uint8_t {
  Cells,   // this code, through shared memory
  Engine,  // the group's backend
  Log,     // messages that each fit in a record, and so are encrypted
};

// The last three are a scope's: it was withdrawn, its deadline passed, or a rank has exited it.
enum class Reason : uint8_t { None, Timeout, Withdrawn, Refused, Key, Scope, Deadline, Left };

constexpr int kAnyRank = -1;
constexpr uint64_t kMaxExtent = uint64_t{1} << 48;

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

  // Calls visit(data, offset from `begin`, bytes, dtype) for each piece's share of the range.
  template <class Visit>
  void for_each_part(size_t begin, size_t end, Visit visit) const {
    auto piece = std::partition_point(list.begin(), list.end(), [&](const Piece& p) {
      return p.offset + p.bytes <= begin;
    });
    for (; piece != list.end() && piece->offset < end; ++piece) {
      const size_t from = std::max(begin, piece->offset);
      const size_t to = std::min(end, piece->offset + piece->bytes);
      if (from >= to) continue;
      visit(piece->data + (from - piece->offset), from - begin, to - from, piece->dtype);
    }
  }

  // These two copy between a range of the pieces and flat memory.
  size_t copy_to(char* to, size_t begin, size_t end, Copy* copy = copy_bytes) const {
    size_t copied = 0;
    for_each_part(begin, end, [&](char* data, size_t at, size_t count, Dtype) {
      copy(to + at, data, count);
      copied += count;
    });
    return copied;
  }
  void fill_from(const char* from, size_t begin, size_t end, Copy* copy = copy_bytes) const {
    for_each_part(begin, end, [&](char* data, size_t at, size_t count, Dtype) {
      copy(data, from + at, count);
    });
  }

  bool lie_in_a_row() const {
    return std::all_of(list.begin(), list.end(), [&](const Piece& piece) {
      return piece.data == list[0].data + piece.offset;
    });
  }
};

// The pointer tables of a reduction, kept so that small operations do not allocate.
struct Reducer {
  std::vector<const char*> sources;
  std::vector<char*> targets;

  void run(Dtype dtype, Reduction reduction, size_t bytes) const {
    reduce(dtype, reduction,
           {sources.data(), int(sources.size()), targets.data(), int(targets.size()), bytes});
  }
};

enum class Code : uint8_t {
  Done, Received, Mismatch, Withdrawn, Gone, Lost, Aborted, NoMemory, EngineFailed,
};

// Why a call will never match or finish, unless its code is Done.
struct Failure {
  Code code = Code::Done;
  int rank = 0;  // who withdrew, or the sender of what was received
  Reason reason = Reason::None;
  std::vector<int> ranks;          // who disagreed, was missing, closed or was lost
  std::vector<std::string> texts;  // signatures, or why a call was refused
  bool of_send = false;            // what was withdrawn is a send, and not the receive that met it

  explicit operator bool() const { return code > Code::Received; }
};

struct Outcome : Failure {
  // A message that had no buffer to go to. A backend may hold on to it after a failure.
  std::shared_ptr<char> data;
  size_t data_bytes = 0;
  int64_t order = -1;  // of an ordered match
};

class OpList;

struct Op {
  // Filled in by the caller. Reductions to a root or to all work in place on `inputs`. Where a
  // call has a block for each rank, there is one piece for each.
  Kind kind = Kind::Barrier;
  Reduction reduction = Reduction::Sum;
  Route route = Route::Cells;
  int peer = 0;  // root, destination or source
  std::string key, signature;
  Pieces inputs, outputs;
  void* owner = nullptr;
  bool ordered = false;    // its match is numbered, here and at the receiver, for a GPU's launches
  bool last_step = false;  // no call follows from it, and its sizes are in its signature
  bool timed = false;      // `ended_ns` is wanted
  std::string program;     // what launches it on a GPU, if that can be done directly

  Outcome outcome;

  // The endpoint's, under its lock.
  enum State : uint8_t { Matching, Running, OnGpu, Finished } state = Matching;
  bool attended = false;  // the progress thread sees it through, and the collector reports it
  bool polled = false;    // a caller is spinning on it and will take the outcome
  bool begun = false;     // one of its slices has ended
  bool faulted = false;   // the backend has failed on one of its slices
  bool launched = false, launch_watched = false;  // of a direct launch
  std::thread::id caller;
  int partner = kAnyRank;  // of a message that has matched
  uint64_t serial = 0, posted_ns = 0, ended_ns = 0, unfinished_slices = 0, logged_bytes = 0;
  OpList* list = nullptr;
  Op *previous = nullptr, *next = nullptr;

  // The bytes of its longest block, from which all ranks work out the steps of a transfer.
  uint64_t extent() const {
    if (!has_input_blocks(kind)) return inputs.bytes;
    size_t longest = 0;
    for (const Piece& block : inputs.list) longest = std::max(longest, block.bytes);
    return longest;
  }

  // Whether a match can have given it this extent. Only blocks may differ between ranks.
  bool holds(uint64_t bytes) const {
    return is_flat(kind) ? bytes == std::max(inputs.bytes, outputs.bytes) : bytes >= extent();
  }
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
