// The log of a group on one host: a ring in shared memory, and a matcher in each rank.
#pragma once

#include "log/log.hpp"
#include "log/ring.hpp"
#include "match/matcher.hpp"

namespace aiocoll {

class SharedLog final : public Log, Verdicts {
 public:
  // `crowded`: ranks outnumber cores, so a spinning rank would hold up another.
  SharedLog(char* memory, int rank, int size, uint64_t salt, uint64_t key_memory_ns, bool crowded,
            std::vector<Bell*> bells, Listener& listener);

  size_t most_inlined(Kind kind) const override;
  void append(const Record& header, std::string_view key, std::string_view text, Op* op) override;
  void read() override;
  std::vector<int> missing(const Op& op) override;
  size_t remembered() const override { return matcher_.remembered(); }
  uint64_t spin_ns() const override;
  uint64_t yield_after_ns() const override;
  void await_news(Lock& lock, bool yields) override;
  void listen(bool wanted) override;
  void wake() override { aiocoll::ring(segment.bell(rank_)); }

  // These enclose the progress thread's work on it. The second gives how long that may sleep.
  void begin_visit() { retrying_ = true; }
  uint64_t end_visit(uint64_t timeout_ns);

  const std::vector<int>& departed() const { return matcher_.departed(); }

  const Segment segment;
  RankState& me;
  Ring ring;

 private:
  void matched(const Round& round, uint64_t first_step) override;
  void paired(const Post& send, const Post& receive, uint64_t first_step) override;
  void failed(const Caller& caller, const Failure& failure) override;
  void continued(const Record& record, uint64_t first_step) override;
  void broken(std::vector<int> ranks) override { listener_.broken(std::move(ranks)); }

  void commit(uint64_t position);
  void read_from(uint64_t announce_from);
  void retry_later();
  void announce(int rank);
  void note_wait(int rank, uint64_t mine_ns, uint64_t theirs_ns);

  const int rank_;
  const bool crowded_;
  Listener& listener_;
  Matcher matcher_;
  Reducer reducer_;
  std::deque<Op*> unread_;          // calls whose records this rank has not yet read back
  std::deque<std::string> outbox_;  // records that found the ring full, or being read
  bool reading_ = false, announcing_ = false, left_ = false;
  bool retrying_ = true;  // the progress thread is going to look at the outbox
  std::atomic<uint64_t> proof_;  // see RankState
};

}  // namespace aiocoll
