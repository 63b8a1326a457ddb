// The matcher pairs calls up, as a state machine with no I/O, no clock and no lock. On one host
// every rank feeds its own the same records in the same order, so all reach the same verdicts
// without asking each other. Between hosts the sequencer runs one for all.
#pragma once

#include <deque>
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
  // These look at its record until keep() is called, so a post that pairs at once copies nothing.
  std::string_view signature, payload;
  Failure failure;
  std::unique_ptr<char[]> kept;

  void keep() {
    kept.reset(new char[signature.size() + payload.size()]);
    char* const middle = kept.get() + signature.copy(kept.get(), signature.size());
    signature = {kept.get(), signature.size()};
    payload = {middle, payload.copy(middle, payload.size())};
  }
};

// `first_step` is the first of the numbers that a transfer through shared memory may use.
class Verdicts {
 public:
  virtual void matched(const Round& round, uint64_t first_step) = 0;
  virtual void paired(const Post& send, const Post& receive, uint64_t first_step) = 0;
  // Also ends a call that waits for the end of a scope, with no failure if that went well.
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
  size_t remembered() const {
    return outer_.keyed.size() + outer_.channels.size() + scopes_.size();
  }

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
  // Calls that can meet each other: those outside all scopes, or those in one use of a scope.
  struct Space {
    std::unordered_map<std::string, Uses> keyed;
    Channels channels;
  };
  struct Watcher : Caller {
    bool drains;  // its key is kDrained, and not kOutcome
  };
  // The k-th use of a scope's name. A rank's calls go to the oldest that it has not exited.
  struct ScopeUse : Space {
    enum State : uint8_t { Absent, Inside, Exited, Departed };
    std::vector<State> ranks;
    int ended = 0;  // how many have exited or departed
    int first_exit = -1;
    bool has_children = false;
    Failure failure;
    std::vector<Watcher> watchers;

    std::vector<int> unfinished() const {
      std::vector<int> found;
      for (size_t rank = 0; rank < ranks.size(); ++rank) {
        if (ranks[rank] < Exited) found.push_back(rank);
      }
      return found;
    }
  };
  struct Scope {
    std::deque<std::unique_ptr<ScopeUse>> uses;  // never empty
    std::vector<uint32_t> exits;                 // how many of `uses` each rank has exited
    uint64_t used_ns = 0;
  };
  using Scopes = std::unordered_map<std::string, Scope>;
  // While one lives, collectives and messages are matched in that use of a scope.
  struct Entered {
    Entered(Matcher& of, ScopeUse& use) : matcher(of) { of.space_ = of.use_ = &use; }
    ~Entered() { matcher.space_ = &matcher.outer_, matcher.use_ = nullptr; }
    Matcher& matcher;
  };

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

  template <class Visit>
  static void for_each_open_post(const Space& space, Visit visit) {
    for (const auto& [key, channel] : space.channels) {
      for (const Channel::Side* side : {&channel.sends, &channel.receives}) {
        for (const auto& [sender, posts] : *side) {
          for (const Post& post : posts) {
            if (!post.failure) visit(post, side == &channel.sends);
          }
        }
      }
    }
  }

  void apply_in_scope(const Record& record, Op* mine);
  Scopes::iterator find_or_add_scope(std::string_view name);
  ScopeUse& add_use(Scope& scope);
  void exit_scope(ScopeUse& use, const Record& record);
  void ban_scope(ScopeUse& use, const Record& record);
  void withdraw_in(ScopeUse& use, const Record& record);
  std::vector<int> awaited_in(const ScopeUse& use) const;
  std::vector<int> missing_in_scope(std::string_view key, int rank, uint64_t serial);
  void tell_watchers(ScopeUse& use);
  bool free_finished(Scope& scope);
  void free_children(std::string_view parent);
  void leave_scopes(int rank);
  void retire_scopes(uint64_t time_ns);

  void leave_space(int rank);
  void save(Writer& to, const Space& space) const;
  void restore_space(Reader& from, uint64_t now);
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
  Space outer_;
  Space* space_ = &outer_;
  ScopeUse* use_ = nullptr;
  Scopes scopes_;
  uint64_t retire_scopes_ns_ = 0;
  RetiredKeys retired_keys_, retired_scopes_;
  std::deque<std::pair<uint64_t, std::string>> expiries_;
  // Kept for later calls, since making them costs more than the rest of matching.
  std::vector<std::unique_ptr<Round>> spare_rounds_;
  std::vector<decltype(Space::keyed)::node_type> spare_keys_;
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

inline Failure exited(int rank) { return {Code::Withdrawn, rank, Reason::Left, {}, {}}; }

inline bool is_external(uint8_t flags) {
  return (flags & (Record::kInlined | Record::kExternal)) == Record::kExternal;
}

}  // namespace aiocoll
