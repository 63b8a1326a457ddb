// The matcher pairs calls up, as a state machine with no I/O, no clock and no lock. On one host
// every rank feeds its own the same records in the same order, so all reach the same verdicts
// without asking each other. Between hosts the sequencer runs one for all.
#pragma once

#include <map>

#include "match/encoding.hpp"
#include "match/record.hpp"
#include "match/rounds.hpp"

namespace aiocoll {

// One rank's call. `mine` is what was given with its record.
struct Caller {
  int rank;
  uint64_t serial;
  Op* mine;
};

// A send or a receive that waits for its partner.
struct Post : Caller {
  int peer;
  uint64_t time_ns, extent, position;
  uint8_t flags;
  std::string signature, payload;
  Failure failure;
};

// `first_step` is the first of the numbers that a transfer through shared memory may use.
class Verdicts {
 public:
  virtual void matched(const Round& round, uint64_t first_step) = 0;
  virtual void paired(const Post& send, const Post& receive, uint64_t first_step) = 0;
  virtual void failed(const Caller& caller, const Failure& failure) = 0;
  virtual void continued(const Record& record, uint64_t first_step) = 0;
  virtual void broken(std::vector<int> ranks) = 0;

 protected:
  ~Verdicts() = default;
};

class Matcher {
 public:
  // What Leave's number is when the rank has not said.
  static constexpr uint64_t kUnknown = ~uint64_t{0};

  // It keeps the payloads of the sends to `rank`, or to all for kAnyRank. A withdrawn key is retired
  // once it has gone unused for `memory_ns`.
  Matcher(int rank, int size, uint64_t memory_ns, Verdicts& verdicts);

  void apply(const Record& record, Op* mine);
  // `finished` is how many transfers the rank's backend saw to their end. If it was matched into
  // more, another rank is waiting for it, and the group is broken.
  void leave(int rank, uint64_t finished);

  // For which ranks a collective waits. Empty once it has a verdict.
  std::vector<int> missing(std::string_view key, int rank, uint64_t serial);
  const std::vector<int>& departed() const { return departed_; }
  bool has_left(int rank) const { return has_left_[rank]; }
  size_t remembered() const { return keyed_.size() + channels_.size(); }

  // Hands the state on, once a rank has left: from then on no collective can match.
  void save(Writer to) const;
  void restore(Reader from, uint64_t now);

 private:
  // The unfinished uses of one key.
  struct Uses {
    Rounds rounds;
    std::vector<uint32_t> reached;  // how many of `rounds` each rank has arrived at
    int banned_by = -1;
    bool expiring = false;
    uint64_t used_ns = 0;
  };
  // The calls with one tag and one receiving rank, by their sender.
  struct Channel {
    using Side = std::map<int, std::deque<Post>>;
    Side sends, receives;
    size_t posts = 0;
  };
  using Channels = std::unordered_map<std::string, Channel>;

  Uses* find_uses(std::string_view key, bool create);
  Round* find_round(const Uses* uses, int rank, uint64_t serial) const;
  void arrive(const Record& record, Op* mine);
  void conclude(Round& round);
  void withdraw_round(const Record& record);
  void ban(const Record& record);
  void cancel(Round& round, Failure why);
  void expire_later(Uses& uses, const Record& record);
  void expire(uint64_t time_ns);

  const std::string& channel_key(const Record& record);
  void post(const Record& record, Op* mine);
  std::deque<Post>* partners_of(const Post& post, Channel::Side& side, int sender) const;
  void pair(const Post& send, const Post& receive);
  void withdraw_post(const Record& record);
  void release(Channels::iterator channel);
  Failure hopeless(const Post& post) const;
  void drop_posts_of(int rank);

  uint64_t reserve_steps(uint64_t extent);

  const int rank_, size_;
  const uint64_t memory_ns_;
  Verdicts& verdicts_;
  std::vector<int> departed_;
  std::vector<bool> has_left_;
  uint64_t next_step_ = 0, next_position_ = 0;
  // The transfers that were given to backends: collectives, and each rank's messages.
  uint64_t external_rounds_ = 0;
  std::map<int, uint64_t> external_messages_;
  Uses unkeyed_;
  std::unordered_map<std::string, Uses> keyed_;
  RetiredKeys retired_;
  Channels channels_;
  std::deque<std::pair<uint64_t, std::string>> expiries_;
  // Kept for later calls, since making them costs more than the rest of matching.
  std::vector<std::unique_ptr<Round>> spare_rounds_;
  std::vector<decltype(keyed_)::node_type> spare_keys_;
  Channels::node_type spare_channel_;
  std::string lookup_;
};

inline Failure withdrawal(const Record& record, std::vector<int> missing) {
  // Its deadline passed while it still waited for other calls of its own rank.
  if (record.type == Record::Refusal && record.reason == Reason::Timeout) missing = {record.rank};
  return {Code::Withdrawn, record.rank, record.reason, std::move(missing),
          {std::string(record.text())}};
}

inline Failure gone(std::vector<int> ranks) {
  return {Code::Gone, 0, Reason::None, std::move(ranks), {}};
}

inline bool is_external(uint8_t flags) {
  return (flags & (Record::kInlined | Record::kExternal)) == Record::kExternal;
}

}  // namespace aiocoll
