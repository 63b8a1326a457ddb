// An endpoint is one rank's end of its group: it appends the rank's calls to the log, and sees them
// through. Nothing here knows about Python, and every member is safe from any thread.
//
// Waking a thread costs more than a small operation does, so whoever waits for an operation
// finishes it in poll(). The progress thread attends to the rest: large operations, those whose
// caller stopped spinning, and those that nobody has asked about for a tick.
#pragma once

#include <condition_variable>
#include <thread>

#include "endpoint/direct.hpp"
#include "endpoint/threads.hpp"
#include "endpoint/yielding.hpp"
#include "log/network_log.hpp"
#include "log/shared_log.hpp"
#include "transfer/slices.hpp"
#include "transfer/transfer.hpp"

namespace aiocoll {

struct Options {
  uint64_t salt = 0;  // random, and the same on every rank
  uint64_t key_memory_ns = 600'000'000'000;
  bool crowded = false;  // ranks outnumber cores
  bool bypass = true;    // small calls skip the backend
  // In order: the ranks of this host, if the backend's slices go through shared memory among them.
  std::vector<int> neighbours;
  // Where the endpoint posts `number` when it has work for a collector.
  std::shared_ptr<WorkQueue> work;
  uint64_t number = 0;
  // With shared memory: the parent's thread. Without that, what keeps the memory for a new one.
  Progress progress;
  std::shared_ptr<void> mapping;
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
  uint64_t moves;                   // changes whenever the data of a transfer moves
};

class Endpoint final : Listener, ProgressThread::Visited {
 public:
  enum Mode { Peek, Spin, Watch };

  // Without shared `memory`, the log goes over the network.
  Endpoint(char* memory, int rank, int size, const Options& options);
  ~Endpoint();

  // Starts to fetch what submit() needs from other cores.
  void expect_call() const {
    if (shared_) shared_->ring.prefetch_tail();
  }
  // Whether submit() is sure to copy all that the call needs of its memory.
  bool is_sent_at_once(Kind kind, size_t bytes) const {
    return kind == Kind::Send && bypass_ &&
           bytes <= std::min(log_->most_inlined(kind), Log::kAlwaysRoom);
  }
  // The caller keeps `op` and its buffers alive until poll() or take_finished() hands it back.
  void submit(Op* op);
  // True if `op` has finished, which hands it back. After Spin or Watch, an operation that has
  // not finished is reported through take_finished() as soon as it does.
  bool poll(Op* op, Mode mode, uint64_t now = now_ns());
  bool has_finished(const Op* op) {
    Lock lock(control_);
    return op->state == Op::Finished;
  }
  void withdraw(Op* op, Reason reason);
  // Counts a call that was never made, so that the other ranks do not wait for it.
  void refuse(Kind kind, std::string_view key, int peer, Reason reason, std::string_view why);
  void ban(std::string_view key);
  // Record has the meaning of these flags.
  void ban_scope(std::string_view name, Reason reason, std::string_view why, bool has_exited);
  void exit_scope(std::string_view name, bool has_children);

  // A collector that was posted this endpoint's number calls this when it has taken its fill, and
  // is posted the number again when there is more. False once there never will be.
  bool end_turn();
  Op* take_finished();
  // Hands back any finished operation for which wanted(op) holds, even one that is not yet due to
  // be reported. That runs under the lock.
  template <class Wanted>
  Op* take_finished_if(Wanted wanted) {
    Lock lock(control_);
    log_->read();
    for (OpList* list : {&finished_, &unhurried_, &fresh_}) {
      for (Op* op = list->front(); op; op = op->next) {
        if (op->state != Op::Finished || !wanted(*op)) continue;
        OpList::release(op);
        return op;
      }
    }
    return nullptr;
  }

  // Calls take(number, slice), under the lock, with the next slice that is a backend's to move.
  // Every rank gets its slices in one order, and says of each how it ended.
  template <class Take>
  void take_slice(Take take) {
    Lock lock(control_);
    if (const auto next = launched_.find(next_to_take_); next != launched_.end()) {
      take(next_to_take_++, next->second);
    }
  }
  void end_slice(uint64_t number, bool succeeded);

  // Zero unless the operation's data has begun to move. Then it changes whenever any data does.
  uint64_t progress(const Op* op);
  // The same for the transfers that involve that rank.
  uint64_t progress_with(int rank);
  std::vector<Waiting> waiting();
  // Calls visit(op), under the lock, for operations that have not been handed back. Those that
  // have not finished come first, and the oldest of them.
  template <class Visit>
  void for_oldest(size_t most, Visit visit) {
    Lock lock(control_);
    log_->read();
    for (OpList* list : {&attended_, &unhurried_, &fresh_, &finished_}) {
      for (Op* op = list->front(); op && most; op = op->next, --most) visit(*op);
    }
  }
  // Between hosts, waiting() knows only as much about absent ranks as this has asked for.
  void ask_who_is_missing();
  Counters counters();

  // Calls use(log), under the lock, if the log goes over the network.
  template <class Use>
  void with_network(Use use) {
    Lock lock(control_);
    if (!shared_) use(static_cast<NetworkLog&>(*log_));
  }

  // Direct launches (direct.hpp). `key` starts that of each confirmation.
  void open_direct(const GpuBinding& gpu, std::string key);
  // Blocks until the GPU has finished what was launched, or has been aborted.
  void close_direct();
  // All ordered matches before this one have been launched. A negative one stops direct launches.
  void allow_direct(int64_t order);
  DirectState direct_state();
  // Whoever has called submit() or poll() with a program must then launch what it can.
  bool has_launches();
  void launch();
  // For another user of the engine. It blocks until all that was taken has been launched.
  void hold_engine();
  void release_engine();
  // True if it has been launched. Otherwise take_launched() gives it, unless it finishes first.
  bool watch_launch(Op* op);
  Op* take_launched();

  // For subgroups on this host. Before close().
  Progress threads() const { return progress_; }

  // Ends every operation and stops touching the shared memory. With `lost`, the group is broken.
  void close(std::vector<int> lost);

 private:
  // How often the progress thread looks for operations that nobody has asked about.
  enum class Pace { Still, Slow, Quick };

  struct Queued : Slice {
    Queued(Slice slice, const Segment& segment, int rank)
        : Slice(std::move(slice)),
          transfer(segment, rank, source(), sink(), match.sender, match.extent, match.first_step) {}
    Transfer transfer;
  };

  // The largest transfer that a caller drives.
  static constexpr size_t kCallerBytes = 8 * MiB;

  // All but run(), visit() and await_launches() are called under the control lock.
  void matched(const Match& match) override;
  void paired(const Match& match, std::string_view signature, std::string_view payload) override;
  void failed(Op* op, const Failure& failure) override;
  void continued(std::string_view key, int sender, int receiver, uint64_t first_step) override;
  void waited(int rank, uint64_t ns) override { waited_ns_[rank] += ns; }
  void departed(int rank) override;
  void broken(std::vector<int> ranks) override { shut_down(Code::Lost, std::move(ranks)); }

  Record header(Record::Type type, Kind kind, std::string_view key, int peer) const;
  void append(Record header, std::string_view key, std::string_view text = {}, Op* op = nullptr);
  void finish(Op* op, uint64_t arrived_ns = 0);
  void post_work();
  void attend(Op* op);
  void listen();
  void shut_down(Code code, std::vector<int> ranks);
  Failure ending(const Op& op) const;
  std::vector<int> awaited_by(const Op& op);

  void start_transfer(const Match& match);
  void enqueue(Slice slice);
  void request_slice(const Slice& after);
  void conclude(const Slice& slice);
  bool has_transfer_to_drive() const { return attended_transfers_ && !queued_.empty(); }

  bool take_direct(Op* op, uint64_t index);
  bool may_launch() const;
  void launch(Lock& lock);
  void free_engine(bool launches);
  void await_launches();
  void confirm(const DirectLaunch& launch);

  uint64_t patience(uint64_t wanted_ns, uint64_t now) const;
  void spin(Op* op, Lock& lock, uint64_t start);
  bool drive(Lock& lock, uint64_t patience_ns, uint64_t deadline_ns);
  void attend_unhurried(bool callers_busy, uint64_t now);
  Rest advance(Lock& lock);
  void run();
  Rest visit() override;

  const int rank_, size_;
  const bool bypass_;
  const std::vector<int> neighbours_;

  std::mutex control_;
  std::condition_variable has_closed_;
  const std::shared_ptr<WorkQueue> work_;
  const uint64_t number_;
  bool posted_ = false;
  const std::unique_ptr<Log> log_;
  SharedLog* const shared_;
  OpList fresh_, attended_, finished_;
  OpList unhurried_;  // as fresh_, but their records are all that the other ranks need of them
  std::vector<uint64_t> waited_ns_;
  std::vector<int> lost_;
  Code ended_ = Code::Done;
  Pace pace_ = Pace::Still;
  uint64_t serial_ = 0, last_hurried_ = 0, handed_back_ = 0, spin_again_ns_ = 0, orders_ = 0;
  uint64_t ticked_at_ = 0, serial_at_tick_ = 0, handed_back_at_tick_ = 0;
  YieldChoice yields_;
  int spinners_ = 0;

  Direct direct_;
  uint64_t ordered_collectives_ = 0;
  const Op* submitting_ = nullptr;

  Slicer slicer_;
  Scratch scratch_;
  std::deque<Queued> queued_;            // slices for the cells
  std::map<uint64_t, Slice> launched_;  // slices for a backend, by number
  uint64_t next_number_ = 0, next_to_take_ = 0;
  uint64_t finished_external_ = 0;  // see Matcher::leave
  uint64_t moves_ = 1;
  size_t attended_transfers_ = 0;  // of those through the cells
  bool driving_ = false;           // a thread works on the first of queued_, without the lock

  bool closing_ = false, closed_ = false;
  std::thread::id thread_id_;
  Progress progress_;   // with shared memory
  std::thread thread_;  // without
};

}  // namespace aiocoll
