// What the matcher keeps of collectives.
#pragma once

#include <string_view>
#include <unordered_map>
#include <utility>

#include "match/encoding.hpp"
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

// Keys that can no longer be used, each with the rank that gave it up. None is ever forgotten, since
// a late call could then meet a new one. So each takes only 10 bytes: a hash, and that rank.
class RetiredKeys {
 public:
  void add(std::string_view key, int rank) { insert({hash(key), int16_t(rank)}); }

  // -1 if the key is not retired.
  int given_up_by(std::string_view key) const {
    if (buckets_.empty()) return -1;
    const uint64_t wanted = hash(key);
    const auto bucket = buckets_.find(wanted % kBuckets);
    if (bucket == buckets_.end()) return -1;
    const auto found = position(bucket->second, wanted);
    return found != bucket->second.end() && found->hash == wanted ? found->rank : -1;
  }

  void save(Writer& to) const {
    size_t count = 0;
    for (const auto& [number, bucket] : buckets_) count += bucket.size();
    to.count(count);
    for (const auto& [number, bucket] : buckets_) {
      for (const Entry& each : bucket) to.put(uint64_t{each.hash}, int16_t{each.rank});
    }
  }

  void restore(Reader& from) {
    for (size_t left = from.count(); left--;) insert({from.get<uint64_t>(), int16_t(from.rank())});
  }

 private:
  struct [[gnu::packed]] Entry {
    uint64_t hash;
    int16_t rank;
  };
  using Bucket = std::vector<Entry>;  // sorted by hash

  // So many that adding to one stays quick among 100 million keys.
  static constexpr uint64_t kBuckets = 4093;

  // FNV-1a, since std::hash may differ between the ranks' builds.
  static uint64_t hash(std::string_view key) {
    uint64_t value = 0xcbf29ce484222325;
    for (const unsigned char byte : key) value = (value ^ byte) * 0x100000001b3;
    return value;
  }

  static Bucket::const_iterator position(const Bucket& bucket, uint64_t hash) {
    return std::partition_point(bucket.begin(), bucket.end(),
                                [&](const Entry& each) { return each.hash < hash; });
  }

  void insert(Entry entry) {
    Bucket& bucket = buckets_[entry.hash % kBuckets];
    // Doubling would leave up to half of the memory unused.
    if (bucket.size() == bucket.capacity()) bucket.reserve(bucket.size() + bucket.size() / 8 + 2);
    const auto at = position(bucket, entry.hash);
    if (at == bucket.end() || at->hash != entry.hash) bucket.insert(at, entry);
  }

  std::unordered_map<uint64_t, Bucket> buckets_;
};

}  // namespace aiocoll
