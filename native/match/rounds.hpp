// What the matcher keeps of collectives.
#pragma once

#include <deque>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "match/op.hpp"

namespace aiocoll {

// The k-th use of one key by every rank.
struct Round {
  struct Arrival {
    uint64_t serial = 0;  // 0 until the rank arrives
    uint64_t time_ns = 0;
    size_t at = 0;
    uint32_t payload_bytes = 0;
    uint16_t text_bytes = 0;
  };

  std::vector<Arrival> arrivals;
  std::string store;
  int count = 0;
  uint64_t extent = 0;
  uint8_t flags = 0;  // the records', or-ed, except that kInlined is set only if all have it
  Op* mine = nullptr;
  Failure failure;

  std::string_view signature(int rank) const {
    return {store.data() + arrivals[rank].at, arrivals[rank].text_bytes};
  }
  std::string_view payload(int rank) const {
    const Arrival& a = arrivals[rank];
    return {store.data() + a.at + a.text_bytes, a.payload_bytes};
  }
  std::vector<int> missing() const {
    std::vector<int> ranks;
    for (size_t rank = 0; rank < arrivals.size(); ++rank) {
      if (!arrivals[rank].serial) ranks.push_back(rank);
    }
    return ranks;
  }
};

// A key's rounds, oldest first. Most keys have one, for which a deque would allocate over 500 bytes.
class Rounds {
 public:
  using Item = std::unique_ptr<Round>;

  const Item* begin() const { return items_.data() + taken_; }
  const Item* end() const { return items_.data() + items_.size(); }
  size_t size() const { return items_.size() - taken_; }
  bool empty() const { return !size(); }
  Round& operator[](size_t index) const { return *begin()[index]; }

  Round& push(Item round) { return *items_.emplace_back(std::move(round)); }

  Item pop() {
    Item oldest = std::move(items_[taken_++]);
    if (taken_ >= size()) items_.erase(items_.begin(), items_.begin() + std::exchange(taken_, 0));
    return oldest;
  }

 private:
  std::vector<Item> items_;
  size_t taken_ = 0;
};

// Keys that can no longer be used, each with the rank that gave it up. Only a hash is kept.
class RetiredKeys {
 public:
  static constexpr size_t kMost = 1 << 18;

  void add(std::string_view key, int rank) {
    if (by_.try_emplace(hash(key), rank).second) order_.push_back(hash(key));
    if (order_.size() <= kMost) return;
    by_.erase(order_.front());
    order_.pop_front();
  }

  // -1 if the key is not retired.
  int given_up_by(std::string_view key) const {
    const auto found = by_.empty() ? by_.end() : by_.find(hash(key));
    return found == by_.end() ? -1 : found->second;
  }

 private:
  // FNV-1a, since std::hash may differ between the ranks' builds.
  static uint64_t hash(std::string_view key) {
    uint64_t value = 0xcbf29ce484222325;
    for (const unsigned char byte : key) value = (value ^ byte) * 0x100000001b3;
    return value;
  }

  std::unordered_map<uint64_t, int> by_;
  std::deque<uint64_t> order_;
};

}  // namespace aiocoll
