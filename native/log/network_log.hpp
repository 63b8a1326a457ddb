// The log of a group that spans hosts: each rank sends its records to the sequencer, which is the
// lowest rank that has not left, and gets verdicts back.
#pragma once

#include <set>

#include "log/link.hpp"
#include "log/log.hpp"
#include "log/sequencer.hpp"

namespace aiocoll {

class NetworkLog final : public Log {
 public:
  NetworkLog(int rank, int size, uint64_t key_memory_ns, Listener& listener);
  ~NetworkLog() override;

  size_t most_inlined(Kind kind) const override;
  bool has_room(size_t bytes) const override;
  void append(const Record& header, std::string_view key, std::string_view text, Op* op) override;
  void read() override;
  std::vector<int> missing(const Op& op) override;
  size_t remembered() const override;
  uint64_t spin_ns() const override;
  uint64_t yield_after_ns() const override { return 0; }  // ZeroMQ's own thread may need the core.
  void await_news(Lock& lock, bool) override;
  void listen(bool wanted) override;
  void wake() override;

  void sleep(Lock& lock, uint64_t timeout_ns);
  // Once no thread can sleep any more. Python may keep this object long after its group.
  void close_pipe();
  // Until it has a link, and after it has been given null, frames only wait.
  void attach(std::unique_ptr<Link> link);
  // The sequencer has closed, and this rank is the next in line.
  void follow(int sequencer);
  void depart(int rank);
  // Asks the sequencer for an answer. Returns how many frames have come from it so far.
  uint64_t ping();

  // A socket loses what it has not sent when its process exits. So a rank that leaves gives these
  // frames to the control channel, which delivers them before it tells of the departure.
  std::vector<std::string> unacknowledged(int rank);
  void deliver(int rank, std::string frame);

 private:
  void receive(int rank, std::string& frame);
  void from_sequencer(std::string_view frame);
  void apply(Reader& from);
  void apply_match(Reader& from);
  void apply_pair(Reader& from);
  Op* take(uint64_t serial);
  void flush();
  void break_up();

  const int rank_, size_;
  const uint64_t key_memory_ns_;
  Listener& listener_;
  std::unique_ptr<Link> link_;
  Connection connection_;
  Sequencer::Calls calls_;
  std::unordered_map<uint64_t, std::vector<int>> missing_;  // by serial, as last heard
  std::unordered_map<uint64_t, std::string> inputs_;        // the sequencer's, by its serial
  Reducer reducer_;
  size_t unmatched_bytes_ = 0;

  int sequencer_rank_ = 0, basis_ = -1;
  std::string snapshot_;
  std::set<int> departed_;
  std::unique_ptr<Sequencer> sequencer_;  // if this rank is that
  std::deque<std::string> to_own_sequencer_, from_own_sequencer_;

  std::string frame_;
  uint64_t flushed_ns_ = 0, read_ns_ = 0;
  bool reading_ = false, left_ = false;
  bool caller_reads_ = false;  // a caller has spun since the progress thread last went to sleep
  bool watching_ = true;       // a frame wakes the progress thread
  bool cut_short_ = false, woken_ = false;
  int pipe_[2];
};

}  // namespace aiocoll
