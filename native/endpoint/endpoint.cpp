// The calls, their records and their verdicts. progress.cpp has the loops that wait for them.
#include "endpoint/endpoint.hpp"

#include <sched.h>
#include <sys/mman.h>

#include <utility>

namespace aiocoll {
namespace {

constexpr size_t kMaxBlamed = (Segment::kMaxLeaveRecord - sizeof(Record)) / sizeof(int16_t);

char* allocate_message(size_t bytes) {
  constexpr size_t kHugePage = 2048 * KiB;
  const bool huge = bytes >= 2 * kHugePage;
  void* memory = nullptr;
  if (posix_memalign(&memory, huge ? kHugePage : kLine, bytes + 1)) return nullptr;
  if (huge) madvise(memory, bytes, MADV_HUGEPAGE);
  return static_cast<char*>(memory);
}

}  // namespace

Engine::Engine(char* memory, int rank, int size, const Options& options)
    : segment_(memory, size),
      rank_(rank),
      crowded_(options.crowded),
      me_(segment_.state(rank)),
      log_(segment_, rank, options.salt),
      matcher_(rank, size, options.key_memory_ns, *this),
      waited_ns_(size),
      proof_((options.salt + rank) | 1ull << 63),
      thread_([this] { run(); }) {
  me_.pid = getpid();
  me_.proof_at = reinterpret_cast<uintptr_t>(&proof_);
  me_.proof = proof_;
}

Engine::~Engine() { close({}); }

void Engine::submit(Op* op) {
  Lock lock(control_);
  op->state = Op::Matching;
  op->attended = op->polled = false;
  op->round = nullptr;
  op->serial = ++serial_;
  fresh_.adopt(op);
  if (ended_) {
    failed(op, ending());
    return attend(op);
  }
  Record record = header(Record::Call, op->kind, op->key, op->peer);
  op->posted_ns = record.time_ns;
  record.number = extent_of(*op);
  record.inlined = fits_in_record(*op, segment_.size());
  record.ordered = op->ordered;
  const bool unhurried = ends_with_record(*op, segment_.size());
  if (unhurried) unhurried_.adopt(op);
  else last_hurried_ = op->serial;
  unread_.push_back(op);
  append(record, op->key, op->signature, record.inlined ? &op->inputs : nullptr);
  if (std::max(op->inputs.bytes, op->outputs.bytes) > kCallerBytes) {
    attend(op);
    listen();
  } else if (const Pace needed = unhurried ? Pace::Slow : Pace::Quick; pace_ < needed) {
    pace_ = needed;
    me_.ring();
  }
}

bool Engine::poll(Op* op, Mode mode, uint64_t now) {
  Lock lock(control_);
  if (op->state != Op::Finished) {
    op->polled = true;
    read_log();
    if (mode == Spin && op->state != Op::Finished) spin(op, lock, now);
    if (mode != Peek && op->state != Op::Finished) attend(op);
    if (attended_.size()) listen();
    op->polled = false;
    if (op->state != Op::Finished) return false;
  }
  OpList::release(op);
  ++handed_back_;
  return true;
}

void Engine::withdraw(Op* op, Reason reason) {
  Lock lock(control_);
  if (ended_ || op->state != Op::Matching) return;
  Record record = header(Record::Withdrawal, op->kind, op->key, op->peer);
  record.number = op->serial;
  record.reason = reason;
  append(record, op->key, {}, nullptr);
}

void Engine::refuse(Kind kind, std::string_view key, int peer, std::string_view why) {
  Lock lock(control_);
  if (ended_) return;
  Record record = header(Record::Refusal, kind, key, peer);
  record.reason = Reason::Refused;
  ++serial_;
  append(record, key, why, nullptr);
}

void Engine::ban(std::string_view key) {
  Lock lock(control_);
  if (ended_) return;
  Record record = header(Record::Ban, Kind::Barrier, key, 0);
  record.reason = Reason::Key;
  append(record, key, {}, nullptr);
}

bool Engine::await_finished() {
  Lock lock(control_);
  collectable_.wait(lock, [&] { return finished_.size() || closed_; });
  return finished_.size();
}

Op* Engine::take_finished() {
  Lock lock(control_);
  Op* op = finished_.front();
  if (op) OpList::release(op);
  return op;
}

std::vector<Waiting> Engine::waiting() {
  Lock lock(control_);
  read_log();
  const uint64_t now = now_ns();
  std::vector<Waiting> all;
  for (OpList* list : {&finished_, &attended_, &unhurried_, &fresh_}) {
    for (Op* op = list->front(); op; op = op->next) {
      Waiting& entry = all.emplace_back(
          Waiting{op->owner, now - op->posted_ns, op->state != Op::Matching, {}});
      if (op->round) {
        entry.ranks = op->round->missing();
      } else if (op->state == Op::Running) {
        for (int r = 0; r < segment_.size(); ++r) {
          if (r != rank_ && transfers_.front().awaits(r)) entry.ranks.push_back(r);
        }
      } else if (op->state == Op::Matching && op->kind >= Kind::Send && op->peer != kAnyRank) {
        entry.ranks = {op->peer};
      }
    }
  }
  return all;
}

Counters Engine::counters() {
  Lock lock(control_);
  return {waited_ns_, matcher_.remembered()};
}

void Engine::close(std::vector<int> lost) {
  Lock lock(control_);
  if (std::exchange(closing_, true)) return collectable_.wait(lock, [&] { return closed_; });
  me_.ring();
  lock.unlock();
  thread_.join();
  lock.lock();
  // Callers inside poll() use the shared memory without the lock.
  while (spinners_) {
    lock.unlock();
    sched_yield();
    lock.lock();
  }
  read_log();
  const Outcome::Code code = lost.empty() ? Outcome::Aborted : Outcome::Lost;
  shut_down(code, std::move(lost));
  closed_ = true;
  collectable_.notify_all();
}

void Engine::matched(const Round& round, uint64_t first_step) {
  for (int r = 0; r < segment_.size(); ++r) {
    note_wait(r, round.arrivals[rank_].time_ns, round.arrivals[r].time_ns);
  }
  if (round.mine->ordered) round.mine->outcome.turn = turns_++;
  if (!round.inlined) return start_transfer(round.mine, round.mine, 0, round.extent, first_step);
  run_inlined(round, rank_, inline_scratch_);
  finish(round.mine);
}

void Engine::paired(const Post& send, const Post& receive, uint64_t first_step) {
  if (send.ordered && (send.mine || receive.mine)) {
    for (Op* op : {send.mine, receive.mine}) {
      if (op) op->outcome.turn = turns_;
    }
    ++turns_;
  }
  if (send.mine) note_wait(receive.rank, send.time_ns, receive.time_ns);
  if (Op* op = receive.mine) {
    note_wait(send.rank, receive.time_ns, send.time_ns);
    Outcome& outcome = op->outcome;
    outcome.code = Outcome::Received;
    outcome.rank = send.rank;
    outcome.texts = {send.signature};
    if (op->outputs.list.empty()) {
      outcome.data.reset(allocate_message(send.extent));
      outcome.data_bytes = send.extent;
      // With no memory the transfer still runs, into nothing, so the sender is not left waiting.
      if (outcome.data) op->outputs.add(outcome.data.get(), send.extent, Dtype::U8);
      else outcome.code = Outcome::NoMemory;
    }
    if (send.inlined) copy_into(op->outputs, 0, send.payload.size(), send.payload.data());
  }
  if (send.inlined) {
    if (send.mine) finish(send.mine);
    if (receive.mine) finish(receive.mine);
  } else if (send.mine || receive.mine) {
    start_transfer(send.mine, receive.mine, send.rank, send.extent, first_step);
  }
}

void Engine::failed(Op* op, Outcome outcome) {
  op->outcome = std::move(outcome);
  finish(op);
}

// This rank's own engine thread needs no word: what concerns it has just been dealt with.
void Engine::concerns(int rank) {
  if (!announcing_) return;
  const int begin = rank == kAnyRank ? 0 : rank;
  const int end = rank == kAnyRank ? segment_.size() : rank + 1;
  for (int r = begin; r < end; ++r) {
    if (r != rank_) segment_.state(r).wake_for(kVerdicts);
  }
}

Record Engine::header(Record::Type type, Kind kind, std::string_view key, int peer) const {
  return {0, now_ns(), 0, uint16_t(key.size()), 0, 0, int16_t(rank_), int16_t(peer),
          type, kind, Reason::None, false, false};
}

void Engine::append(Record header, std::string_view key, std::string_view text,
                    const Pieces* payload) {
  header.text_bytes = text.size();
  header.payload_bytes = payload ? payload->bytes : 0;
  const uint64_t position = outbox_.empty() ? log_.claim(header) : Log::kFull;
  char* to = position == Log::kFull ? outbox_.emplace_back(header.bytes(), '\0').data()
                                    : log_.at(position);
  constexpr size_t kStamp = sizeof header.stamp;
  std::memcpy(to + kStamp, reinterpret_cast<char*>(&header) + kStamp, sizeof header - kStamp);
  to += sizeof header;
  to += key.copy(to, key.size());
  to += text.copy(to, text.size());
  if (payload) copy_from(*payload, 0, payload->bytes, to);
  if (position != Log::kFull) commit(position);
  else if (outbox_.size() == 1 && header.type != Record::Leave) me_.ring();
}

// Sleepers are woken by whoever completes a verdict. If an earlier record is still being written,
// its writer reads on past this one after its own fence, and wakes them instead.
void Engine::commit(uint64_t position) {
  log_.commit(position);
  full_fence();
  read_log(position);
}

void Engine::flush_outbox() {
  while (!outbox_.empty()) {
    Record record;
    std::memcpy(&record, outbox_.front().data(), sizeof record);
    const uint64_t position = log_.claim(record);
    if (position == Log::kFull) return;
    constexpr size_t kStamp = sizeof record.stamp;
    outbox_.front().copy(log_.at(position) + kStamp, record.bytes() - kStamp, kStamp);
    outbox_.pop_front();
    commit(position);
  }
}

void Engine::read_log(uint64_t announce_from) {
  while (!ended_) {
    const Record* record = log_.peek();
    if (!record) return;
    if (record->type == Record::Leave && record->text_bytes) {
      std::vector<int16_t> blamed(record->text_bytes / sizeof(int16_t));
      record->text().copy(reinterpret_cast<char*>(blamed.data()), record->text_bytes);
      return shut_down(Outcome::Lost, {blamed.begin(), blamed.end()});
    }
    Op* mine = nullptr;
    if (record->rank == rank_ && record->type == Record::Call) {
      mine = unread_.front();
      unread_.pop_front();
    }
    announcing_ = log_.position() >= announce_from;
    matcher_.apply(*record, mine);
    // A sleeping engine thread has to find out whether its transfer needed that rank.
    if (record->type == Record::Leave && attended_transfers_) me_.ring();
    log_.pop(*record);
  }
}

void Engine::start_transfer(Op* source, Op* sink, int sender, uint64_t extent,
                            uint64_t first_step) {
  const Transfer& transfer =
      transfers_.emplace_back(segment_, rank_, source, sink, sender, extent, first_step);
  for (Op* op : {source, sink}) {
    if (!op || op->state == Op::Running) continue;
    op->state = Op::Running;
    if (op->attended && !attended_transfers_++) me_.ring();
    if (transfer.bytes() > kCallerBytes) attend(op);
  }
}

void Engine::end_transfer(bool completed) {
  for (Op* op : {transfers_.front().source, transfers_.front().sink}) {
    if (!op || op->state != Op::Running) continue;
    if (op->attended) --attended_transfers_;
    completed ? finish(op) : failed(op, ending());
  }
  transfers_.pop_front();
}

void Engine::finish(Op* op) {
  op->state = Op::Finished;
  op->round = nullptr;
  if (op->polled) {
    OpList::release(op);
  } else if (op->attended) {
    finished_.adopt(op);
    if (finished_.size() == 1) collectable_.notify_all();
  }
}

void Engine::attend(Op* op) {
  if (std::exchange(op->attended, true)) return;
  if (op->state == Op::Finished) return finish(op);
  attended_.adopt(op);
  if (op->state == Op::Running && !attended_transfers_++) me_.ring();
}

// Has the other ranks wake the engine thread at the next verdict.
void Engine::listen() {
  if (ended_ || spinners_) return;
  me_.interests.fetch_or(kVerdicts);
  full_fence();
  read_log();
}

void Engine::note_wait(int rank, uint64_t mine_ns, uint64_t theirs_ns) {
  if (theirs_ns > mine_ns) waited_ns_[rank] += theirs_ns - mine_ns;
}

// Fails what is left and tells the other ranks, naming `ranks` to them if the group is broken.
void Engine::shut_down(Outcome::Code code, std::vector<int> ranks) {
  if (!ended_) {
    ended_ = code;
    proof_ = 0;
    lost_ = std::move(ranks);
    outbox_.clear();
    const std::vector<int16_t> blamed(lost_.begin(),
                                      lost_.begin() + std::min(lost_.size(), kMaxBlamed));
    append(header(Record::Leave, Kind::Barrier, {}, 0), {},
           {reinterpret_cast<const char*>(blamed.data()), blamed.size() * sizeof(int16_t)},
           nullptr);
    outbox_.clear();
    log_.stop_reading();
    announcing_ = true;
    concerns(kAnyRank);
  }
  // A transfer's buffers are in use until its driver comes back, which then calls this again.
  if (driving_) return;
  while (!transfers_.empty()) end_transfer(false);
  for (OpList* list : {&attended_, &unhurried_, &fresh_}) {
    while (Op* op = list->front()) {
      op->attended = true;
      op->state == Op::Finished ? finish(op) : failed(op, ending());
    }
  }
}

Outcome Engine::ending() const {
  Outcome outcome;
  outcome.code = ended_;
  outcome.ranks = lost_;
  return outcome;
}

}  // namespace aiocoll
