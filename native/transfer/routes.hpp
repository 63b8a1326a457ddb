// The ways in which a producer's bytes can reach a consumer, other than by plain stores to a cell.
#pragma once

#include "reduce/kernels.hpp"
#include "log/segment.hpp"

namespace aiocoll {

// A cell's lines were last used by its reader. If that core shares no cache with this one, taking
// them back is several times slower than streaming past the caches, and otherwise twice as fast.
// Threads move, and a virtual machine hides its layout, so this tries both now and then.
class CellWriter {
 public:
  // `fill(copy)` writes with `copy`, and returns how many bytes.
  template <class Fill>
  void write(Fill fill) {
    const bool trying = until_trial_ == 0;
    const bool streams = streams_ != trying;
    const uint64_t start = until_trial_ <= 1 ? now_ns() : 0;
    const size_t bytes = fill(streams ? stream_bytes : copy_bytes);
    if (streams) end_streaming();
    if (bytes < kLeastTimed) return;
    if (start) ns_per_byte_[streams] = double(now_ns() - start) / bytes;
    trying ? judge() : void(--until_trial_);
  }

 private:
  static constexpr size_t kLeastTimed = 4 * KiB;
  static constexpr int kWritesPerTrial = 128;
  // Streaming slows the reader too.
  static constexpr double kGainNeeded = 1.6;

  // It takes two trials in a row to change, since an interrupt can spoil one.
  void judge() {
    const bool better = (ns_per_byte_[0] > kGainNeeded * ns_per_byte_[1]) != streams_;
    if (better && doubting_) streams_ = !streams_;
    doubting_ = better && !doubting_;
    until_trial_ = doubting_ ? 1 : kWritesPerTrial;
  }

  double ns_per_byte_[2] = {};
  int until_trial_ = 2 * kCells;
  bool streams_ = false, doubting_ = false;
};

// Whether a large exchange is quicker by loans or through the cells depends on the CPU, and on
// which cores the ranks have just now. So every few exchanges, one does half of its steps each way.
// All ranks count the same exchanges, and so make their trials together.
class LendingChoice {
 public:
  // Starts an exchange of at least four steps, and returns the first that is to be lent.
  uint64_t begin(uint64_t steps) {
    steps_ = steps;
    in_trial_ = exchanges_++ % kExchangesPerTrial == 1;
    return in_trial_ ? steps / 2 : lends_ ? 0 : steps;
  }

  // Only for an exchange that this rank is able to lend.
  void consumed(uint64_t steps) {
    if (!in_trial_) return;
    const uint64_t half = steps_ / 2;
    if (steps == 1) began_ns_ = now_ns();  // Before that, it may have waited for another rank.
    if (steps == half) half_ns_ = now_ns();
    if (steps < steps_) return;
    const double by_cells = double(half_ns_ - began_ns_) / (half - 1);
    lends_ = double(now_ns() - half_ns_) / (steps_ - half) < kHeadStart * by_cells;
  }

 private:
  static constexpr uint64_t kExchangesPerTrial = 4;
  // The first few cells are filled before the timing starts.
  static constexpr double kHeadStart = 1.05;

  uint64_t exchanges_ = 0, steps_ = 0, began_ns_ = 0, half_ns_ = 0;
  bool in_trial_ = false, lends_ = true;
};

// Copies from another rank's own memory. False if the kernel refuses, or if the process is not that
// rank, or has ended its operations and so may have reused the memory.
inline bool read_directly(const RankState& owner, uintptr_t from, char* to, size_t bytes) {
  uint64_t shown = 0;
  const iovec here[] = {{to, bytes}, {&shown, sizeof shown}};
  const iovec there[] = {{reinterpret_cast<void*>(from), bytes},
                         {reinterpret_cast<void*>(owner.proof_at), sizeof shown}};
  return read_process(owner.pid, here, there, 2) == ssize_t(bytes + sizeof shown) &&
         shown == owner.proof;
}

}  // namespace aiocoll
