// The ways in which a producer's bytes can reach a consumer, other than by plain stores to a cell.
#pragma once

#include <algorithm>

#include "log/segment.hpp"
#include "match/op.hpp"
#include "reduce/kernels.hpp"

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
// which cores the ranks have just now. So a trial times one that lends, and the next of that kind
// and size, which does not. All ranks count the same exchanges, and so make their trials together.
class LendingChoice {
 public:
  // Starts an exchange, and says whether to lend it.
  bool begin(Kind kind, uint64_t steps, uint64_t now) {
    began_ns_ = now;
    if (exchanges_++ % kExchangesPerTrial == 0) {
      timing_ = Timing::Loans, kind_ = kind, steps_ = steps, by_loans_ns_ = 0;
    } else {
      timing_ = kind == kind_ && steps == steps_ ? Timing::Cells : Timing::None;
      if (timing_ == Timing::Cells) steps_ = 0;
    }
    return timing_ == Timing::None ? ratio_ < kGainNeeded : timing_ == Timing::Loans;
  }

  // `lent` is false too if this rank was to lend, and could not.
  void end(bool lent, uint64_t now) {
    const double took = double(now - began_ns_);
    if (timing_ == Timing::Loans && lent) by_loans_ns_ = took;
    if (timing_ != Timing::Cells || by_loans_ns_ == 0) return;
    ratio_ += kWeight * (std::clamp(by_loans_ns_ / took, 1 - kMost, 1 + kMost) - ratio_);
  }

 private:
  enum class Timing { None, Loans, Cells };

  static constexpr uint64_t kExchangesPerTrial = 16;
  // A late rank or an interrupt can spoil a trial, so no single one decides.
  static constexpr double kWeight = 0.25, kMost = 0.2, kGainNeeded = 0.94;

  uint64_t exchanges_ = 0, steps_ = 0, began_ns_ = 0;
  double by_loans_ns_ = 0;
  double ratio_ = 1;  // a moving average of the time by loans over that by cells
  Kind kind_{};
  Timing timing_ = Timing::None;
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
