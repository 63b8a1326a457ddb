// One rank's engine. Nothing here knows about Python, and every member is safe from any thread.
//
// Waking a thread costs more than a small operation does, so whoever waits for an operation
// finishes it in poll(). The engine thread attends to the rest: large operations, those whose
// caller stopped spinning, and those that nobody has asked about for a tick.
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "transfer/transfer.hpp"

namespace aiocoll {

struct Options {
  uint64_t salt = 0;  // random, and the same on every rank
  uint64_t key_memory_ns = 600'000'000'000;
  bool crowded = false;  // ranks outnumber cores, so a spinning rank would hold up another
};

struct Waiting {
  void* owner;
  uint64_t age_ns;
  bool running;
  std::vector<int> ranks;
};

struct Counters {
  std::vector<uint64_t> waited_ns;  // how long after this rank each other rank arrived, summed
  size_t remembered;                // keys and tags that take up memory
};

class Engine final : Verdicts {
 public:
  static constexpr size_t kMaxKey = 1 * KiB;
  static constexpr size_t kMaxText = 8 * KiB;

  enum Mode { Peek, Spin, Watch };

  Engine(char* memory, int rank, int size, const Options& options);
  ~Engine();

  // Starts to fetch what submit() needs from other cores.
  void expect_call() const { log_.prefetch_tail(); }
  // The caller keeps `op` and its buffers alive until poll() or take_finished() hands it back.
  void submit(Op* op);
  // True if `op` has finished, which hands it back. After Spin or Watch, an operation that has
  // not finished is reported through take_finished() as soon as it does.
  bool poll(Op* op, Mode mode, uint64_t now = now_ns());
  void withdraw(Op* op, Reason reason);
  // Counts a call that was never made, so that the other ranks do not wait for it.
  void refuse(Kind kind, std::string_view key, int peer, std::string_view why);
  void ban(std::string_view key);

  // Blocks until there is something to take. False once there never will be again.
  bool await_finished();
  Op* take_finished();

  std::vector<Waiting> waiting();
  Counters counters();

  // Ends every operation and stops touching the shared memory. With `lost`, the group is broken.
  void close(std::vector<int> lost);

 private:
  using Lock = std::unique_lock<std::mutex>;
  // How often the engine thread looks for operations that nobody has asked about.
  enum class Pace { Still, Slow, Quick };

  // The largest transfer that a caller drives.
  static constexpr size_t kCallerBytes = 8192 * KiB;

  // All but relax() and run() are called under the control lock.
  void matched(const Round& round, uint64_t first_step) override;
  void paired(const Post& send, const Post& receive, uint64_t first_step) override;
  void failed(Op* op, Outcome outcome) override;
  void concerns(int rank) override;

  Record header(Record::Type type, Kind kind, std::string_view key, int peer) const;
  void append(Record header, std::string_view key, std::string_view text, const Pieces* payload);
  void commit(uint64_t position);
  void flush_outbox();
  void read_log(uint64_t announce_from = Log::kFull);
  void start_transfer(Op* source, Op* sink, int sender, uint64_t extent, uint64_t first_step);
  void end_transfer(bool completed);
  void finish(Op* op);
  void attend(Op* op);
  void listen();
  void note_wait(int rank, uint64_t mine_ns, uint64_t theirs_ns);
  void shut_down(Outcome::Code code, std::vector<int> ranks);
  Outcome ending() const;

  void spin(Op* op, Lock& lock, uint64_t start);
  bool drive(Lock& lock, uint64_t patience_ns, uint64_t deadline_ns);
  void relax(uint64_t idle_ns) const;
  void attend_unhurried(bool callers_busy, uint64_t now);
  void run();

  const Segment segment_;
  const int rank_;
  const bool crowded_;
  RankState& me_;

  std::mutex control_;
  std::condition_variable collectable_;
  Log log_;
  Matcher matcher_;
  Scratch inline_scratch_, transfer_scratch_;
  OpList fresh_, attended_, finished_;
  OpList unhurried_;  // as fresh_, but their records are all that the other ranks need of them
  std::deque<Op*> unread_;  // calls whose records this rank has not yet read back
  std::deque<std::string> outbox_;  // records that found the log full
  std::deque<Transfer> transfers_;
  std::vector<uint64_t> waited_ns_;
  std::vector<int> lost_;
  Outcome::Code ended_ = Outcome::Done;
  Pace pace_ = Pace::Still;
  uint64_t serial_ = 0, last_hurried_ = 0, handed_back_ = 0, spin_again_ns_ = 0, turns_ = 0;
  size_t attended_transfers_ = 0;
  int spinners_ = 0;
  bool driving_ = false;  // a thread works on the first transfer, without the lock
  bool announcing_ = false, closing_ = false, closed_ = false;
  std::atomic<uint64_t> proof_;  // see RankState
  std::thread::id thread_id_;
  std::thread thread_;
};

}  // namespace aiocoll
