// The memory that a group shares: a log of calls, each rank's counters, and each rank's cells.
#pragma once

#include <algorithm>
#include <vector>

#include "platform/system.hpp"

namespace aiocoll {

// CPUs fetch lines in pairs, so words with different writers stay two lines apart.
constexpr size_t kApart = 2 * kLine;

// What a sleeping progress thread asks to be woken for.
enum Interest : uint32_t { kVerdicts = 1, kData = 2 };

constexpr int kCells = 4;

// What a progress thread sleeps on.
using Bell = std::atomic<uint32_t>;

inline void ring(Bell& bell) {
  bell.fetch_add(1);
  futex_wake(bell);
}

struct RankState {
  // Written once. While the rank's operations last, its process holds `proof` at `proof_at`.
  pid_t pid;
  uintptr_t proof_at;
  uint64_t proof;
  alignas(kApart) std::atomic<uint64_t> log_cursor;
  // Steps are numbered across all of the group's transfers, so these two never go back.
  alignas(kApart) std::atomic<uint64_t> filled;
  // For each cell: zero, or where in the rank's own memory the bytes are that it would hold.
  std::atomic<uintptr_t> lent[kCells];
  std::atomic<uint64_t> lent_stride;  // from one consumer's bytes to the next's
  alignas(kApart) std::atomic<uint64_t> consumed;
  alignas(kApart) Bell bell;  // unused in a subgroup whose ranks have their parent's threads
  std::atomic<uint32_t> interests;
};

class Segment {
 public:
  static constexpr size_t kMaxRecord = 16 * KiB;
  static constexpr size_t kMaxLeaveRecord = 128;

  // With no `bells`, the ranks' own are used.
  Segment(char* base, int size, std::vector<Bell*> bells = {})
      : base_(base),
        bells_(std::move(bells)),
        size_(size),
        log_bytes_(size <= 256 ? 512 * KiB : 8192 * KiB),
        cell_bytes_(std::max(256 * KiB, size * kApart)),
        log_at_(round_up(kHead + size * sizeof(RankState), 4 * KiB)),
        // A record that starts near the end of the log runs on past it instead of wrapping.
        cells_at_(log_at_ + log_bytes_ + kMaxRecord) {}

  int size() const { return size_; }
  size_t bytes() const { return cells_at_ + size_ * kCells * cell_bytes_; }
  size_t log_bytes() const { return log_bytes_; }
  size_t cell_bytes() const { return cell_bytes_; }

  std::atomic<uint64_t>& log_tail() const {
    return *reinterpret_cast<std::atomic<uint64_t>*>(base_);
  }
  // Set for good once a rank has failed to read another's memory.
  std::atomic<bool>& lending_refused() const {
    return *reinterpret_cast<std::atomic<bool>*>(base_ + kApart);
  }
  RankState& state(int rank) const { return reinterpret_cast<RankState*>(base_ + kHead)[rank]; }
  Bell& bell(int rank) const { return bells_.empty() ? state(rank).bell : *bells_[rank]; }
  // The caller has published its news and fenced. The sleeper sets its interest, fences, and
  // looks for news once more, so one of the two always sees the other.
  void wake_for(int rank, uint32_t news) const {
    std::atomic<uint32_t>& interests = state(rank).interests;
    if ((interests.load(std::memory_order_relaxed) & news) && interests.exchange(0)) {
      ring(bell(rank));
    }
  }
  char* log(uint64_t position) const { return base_ + log_at_ + (position & (log_bytes_ - 1)); }
  char* cell(int rank, uint64_t step) const {
    return base_ + cells_at_ + (rank * kCells + step % kCells) * cell_bytes_;
  }

 private:
  static constexpr size_t kHead = 2 * kApart;

  char* base_;
  std::vector<Bell*> bells_;
  int size_;
  size_t log_bytes_, cell_bytes_, log_at_, cells_at_;
};

}  // namespace aiocoll
