// Pairs calls up. Every rank feeds its own Matcher the same records in the same order, so all
// reach the same verdicts without asking each other. No I/O, no clock and no lock is used here.
#pragma once

#include <deque>
#include <unordered_map>
#include <utility>

#include "log/ring.hpp"

namespace aiocoll {

// Why a call that has not matched never will.
struct Cancellation {
  Outcome::Code code = Outcome::Done;
  int rank = 0;
  Reason reason = Reason::None;
  std::vector<int> ranks;
  std::string text;

  explicit operator bool() const { return code != Outcome::Done; }
};

// The k-th use of one key by every rank.
struct Round {
  struct Arrival {
    uint64_t serial = 0;  // 0 until the rank arrives
    uint64_t time_ns = 0;
    uint32_t at = 0;
    uint16_t text_bytes = 0, payload_bytes = 0;
  };

  std::vector<Arrival> arrivals;
  std::string store;
  int count = 0;
  uint64_t extent = 0;
  bool inlined = true;
  Op* mine = nullptr;
  Cancellation cancelled;

  std::string_view signature(int rank) const {
    return {store.data() + arrivals[rank].at, arrivals[rank].text_bytes};
  }
  std::string_view payload(int rank) const {
    const Arrival& a = arrivals[rank];
    return {store.data() + a.at + a.text_bytes, a.payload_bytes};
  }
  std::vector<int> missing() const;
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

// A send or a receive that waits for its partner.
struct Post {
  int rank, peer;
  uint64_t serial, time_ns, extent;
  bool inlined, ordered;
  std::string signature, payload;
  Op* mine;
  Cancellation cancelled;
};

// Keys that can no longer be used, each with the rank that gave it up. Only a hash is kept.
class RetiredKeys {
 public:
  static constexpr size_t kMost = 1 << 18;  // MAX_RETIRED_KEYS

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

class Verdicts {
 public:
  virtual void matched(const Round& round, uint64_t first_step) = 0;
  virtual void paired(const Post& send, const Post& receive, uint64_t first_step) = 0;
  virtual void failed(Op* op, Outcome outcome) = 0;
  // Called for every verdict, also those that concern other ranks only. kAnyRank means all.
  virtual void concerns(int rank) = 0;

 protected:
  ~Verdicts() = default;
};

class Matcher {
 public:
  // A withdrawn key is retired once it has gone unused for `memory_ns`.
  Matcher(int rank, int size, uint64_t memory_ns, Verdicts& verdicts);

  // `mine` is the operation behind the record, if this rank posted it as a call.
  void apply(const Record& record, Op* mine);

  const std::vector<int>& departed() const { return departed_; }
  size_t remembered() const { return keyed_.size() + channels_.size(); }

 private:
  struct Lane {
    Rounds rounds;
    std::vector<uint32_t> reached;  // how many of `rounds` each rank has arrived at
    int banned_by = -1;
    bool expiring = false;
    uint64_t used_ns = 0;
  };
  // The calls with one tag and one receiving rank.
  struct Channel {
    std::deque<Post> sends, receives;
  };
  using Channels = std::unordered_map<std::string, Channel>;

  Lane* find_lane(const Record& record, bool create);
  void arrive(const Record& record, uint64_t serial, Op* mine);
  void conclude(Round& round);
  void withdraw_round(const Record& record);
  void ban(const Record& record);
  void cancel(Round& round, Cancellation why);
  void expire_later(Lane& lane, const Record& record);
  void expire(uint64_t time_ns);

  const std::string& channel_key(const Record& record);
  Channels::iterator open_channel(const Record& record);
  void post(const Record& record, uint64_t serial, Op* mine);
  void pair(const Post& send, const Post& receive);
  void withdraw_post(const Record& record);
  bool hopeless(const Post& post) const;

  void leave(int rank);
  void fail(Op* op, const Cancellation& why);
  uint64_t reserve_steps(uint64_t extent);

  const int rank_, size_;
  const uint64_t memory_ns_;
  Verdicts& verdicts_;
  std::vector<uint64_t> serials_;
  std::vector<int> departed_;
  uint64_t next_step_ = 0;
  Lane unkeyed_;
  std::unordered_map<std::string, Lane> keyed_;
  RetiredKeys retired_;
  Channels channels_;
  std::deque<std::pair<uint64_t, std::string>> expiries_;
  // Kept for the next call, since making them costs more than the rest of matching.
  std::unique_ptr<Round> spare_;
  Channels::node_type spare_channel_;
  std::string lookup_;
};

}  // namespace aiocoll
