// A ring of records that every rank appends to and every rank reads, in the same order.
#pragma once

#include "log/segment.hpp"
#include "match/record.hpp"

namespace aiocoll {

class Ring {
 public:
  static constexpr uint64_t kFull = ~uint64_t{0};

  // The salt is random, so that bytes left from an earlier lap do not pass for a stamp.
  Ring(const Segment& segment, int rank, uint64_t salt)
      : segment_(segment), cursor_(segment.state(rank).log_cursor), salt_(salt | 1) {}

  void prefetch_tail() const { prefetch_to_write(&segment_.log_tail()); }

  // Reserves room for a record and returns its position, or kFull.
  uint64_t claim(const Record& header) {
    const size_t bytes = header.bytes(kLine);
    // Room for every rank's last record is kept back, so leaving never waits.
    const size_t room = segment_.log_bytes() -
        (header.type == Record::Leave ? 0 : segment_.size() * Segment::kMaxLeaveRecord);
    uint64_t at = segment_.log_tail().load(std::memory_order_relaxed);
    do {
      if (at + bytes > slowest_ + room || at >= survey_at_) {
        survey(at);
        if (at + bytes > slowest_ + room) return kFull;
      }
    } while (!segment_.log_tail().compare_exchange_weak(at, at + bytes, std::memory_order_relaxed));
    return at;
  }

  char* at(uint64_t position) const { return segment_.log(position); }

  void commit(uint64_t position) {
    stamp(position).store(position ^ salt_, std::memory_order_release);
  }

  uint64_t position() const { return position_; }

  // Safe without the endpoint's lock for a position that is being watched.
  bool has_record(uint64_t position) const {
    __builtin_prefetch(at(position) + kLine);  // Most records have a second line.
    return stamp(position).load(std::memory_order_acquire) == (position ^ salt_);
  }

  const Record* peek() const {
    return has_record(position_) ? reinterpret_cast<const Record*>(at(position_)) : nullptr;
  }

  void pop(const Record& record) {
    position_ += record.bytes(kLine);
    publish_cursor();
  }

  // Returns the position of the next record, and keeps writers from lapping it until unwatch(),
  // even if another thread reads on meanwhile.
  uint64_t watch() {
    ++watchers_;
    return position_;
  }

  void unwatch() {
    --watchers_;
    publish_cursor();
  }

  // Writers stop waiting for this rank.
  void stop_reading() {
    position_ = kFull;
    publish_cursor();
  }

 private:
  std::atomic<uint64_t>& stamp(uint64_t position) const {
    return *reinterpret_cast<std::atomic<uint64_t>*>(at(position));
  }

  void publish_cursor() {
    if (!watchers_) cursor_.store(position_, std::memory_order_release);
  }

  // Finds the slowest reader. An idle rank reads nothing, so it is woken before it is in the way.
  void survey(uint64_t tail) {
    slowest_ = tail;
    for (int rank = 0; rank < segment_.size(); ++rank) {
      const uint64_t cursor = segment_.state(rank).log_cursor.load(std::memory_order_acquire);
      if (cursor >= tail) continue;
      slowest_ = std::min(slowest_, cursor);
      if (tail - cursor > segment_.log_bytes() / 2) ring(segment_.bell(rank));
    }
    survey_at_ = tail + segment_.log_bytes() / 8;
  }

  const Segment& segment_;
  std::atomic<uint64_t>& cursor_;
  const uint64_t salt_;
  uint64_t position_ = 0, slowest_ = 0, survey_at_ = 0;
  int watchers_ = 0;
};

}  // namespace aiocoll
