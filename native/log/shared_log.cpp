#include "log/shared_log.hpp"

namespace aiocoll {
namespace {

// Every rank reads every record, so what a record may carry shrinks as the group grows.
constexpr size_t kInlineBytesPerGroup = 8 * KiB;
// Long enough to outlast a peer that is just waking up.
constexpr uint64_t kSpinNs = 200 * us;
constexpr uint64_t kYieldAfterNs = 20 * us;
// Nobody reports that the ring has room again, so a full one is tried this often.
constexpr uint64_t kRetryNs = 1000 * us;

}  // namespace

SharedLog::SharedLog(char* memory, int rank, int size, uint64_t salt, uint64_t key_memory_ns,
                     bool crowded, std::vector<Bell*> bells, Listener& listener)
    : segment(memory, size, std::move(bells)),
      me(segment.state(rank)),
      ring(segment, rank, salt),
      rank_(rank),
      crowded_(crowded),
      listener_(listener),
      matcher_(rank, size, key_memory_ns, *this),
      proof_((salt + rank) | 1ull << 63) {
  me.pid = getpid();
  me.proof_at = reinterpret_cast<uintptr_t>(&proof_);
  me.proof = proof_;
}

size_t SharedLog::most_inlined(Kind kind) const {
  return kInlineBytesPerGroup / (is_message(kind) ? 2 : std::max(segment.size(), 2));
}

void SharedLog::append(const Record& header, std::string_view key, std::string_view text, Op* op) {
  if (op) unread_.push_back(op);
  if (header.type == Record::Leave) {
    left_ = true;
    proof_ = 0;
    outbox_.clear();
  }
  const bool in_turn = left_ || (outbox_.empty() && !reading_);
  const uint64_t position = in_turn ? ring.claim(header) : Ring::kFull;
  if (position == Ring::kFull) {
    write_record(outbox_.emplace_back(header.bytes(kLine), '\0').data(), header, key, text, op);
    if (!reading_) retry_later();
  } else {
    write_record(ring.at(position), header, key, text, op);
    commit(position);
    if (!outbox_.empty()) read();
  }
  if (left_) {
    ring.stop_reading();
    announcing_ = true;
    announce(kAnyRank);
  }
}

// Sleepers are woken by whoever completes a verdict. If an earlier record is still being written,
// its writer reads on past this one after its own fence, and wakes them instead.
void SharedLog::commit(uint64_t position) {
  ring.commit(position);
  full_fence();
  read_from(position);
}

void SharedLog::read() {
  read_from(Ring::kFull);
  while (!outbox_.empty() && !left_) {
    const std::string& bytes = outbox_.front();
    const uint64_t position = ring.claim(*reinterpret_cast<const Record*>(bytes.data()));
    if (position == Ring::kFull) return retry_later();
    constexpr size_t kStamp = sizeof(Record::stamp);
    bytes.copy(ring.at(position) + kStamp, bytes.size() - kStamp, kStamp);
    outbox_.pop_front();
    commit(position);
  }
}

void SharedLog::read_from(uint64_t announce_from) {
  while (!left_) {
    const Record* record = ring.peek();
    if (!record) return;
    Op* mine = nullptr;
    if (record->rank == rank_ && record->type == Record::Call) {
      mine = unread_.front();
      unread_.pop_front();
    }
    announcing_ = ring.position() >= announce_from;
    reading_ = true;
    matcher_.apply(*record, mine);
    if (record->type == Record::Leave && !left_) {
      announce(kAnyRank);
      listener_.departed(record->rank);
    }
    reading_ = false;
    if (!left_) ring.pop(*record);
  }
}

void SharedLog::retry_later() {
  if (!std::exchange(retrying_, true)) wake();
}

std::vector<int> SharedLog::missing(const Op& op) {
  return matcher_.missing(op.key, rank_, op.serial);
}

uint64_t SharedLog::spin_ns() const { return kSpinNs; }

uint64_t SharedLog::yield_after_ns() const { return crowded_ ? 0 : kYieldAfterNs; }

void SharedLog::await_news(Lock& lock, bool yields) {
  const uint64_t next = ring.watch();
  lock.unlock();
  for (int i = 0; i < 32 && !yields && !ring.has_record(next); ++i) pause_cpu();
  if (yields && !ring.has_record(next)) sched_yield();
  lock.lock();
  ring.unwatch();
}

void SharedLog::listen(bool wanted) {
  if (wanted) {
    me.interests.fetch_or(kVerdicts);
    full_fence();
    read();
  } else if (me.interests.load(std::memory_order_relaxed) & kVerdicts) {
    me.interests &= ~kVerdicts;  // Spares the peers a system call.
  }
}

uint64_t SharedLog::end_visit(uint64_t timeout_ns) {
  retrying_ = !outbox_.empty();
  return retrying_ ? kRetryNs : timeout_ns;
}

void SharedLog::matched(const Round& round, uint64_t first_step) {
  announce(kAnyRank);
  uint64_t arrived_ns = 0;
  for (int r = 0; r < segment.size(); ++r) {
    note_wait(r, round.arrivals[rank_].time_ns, round.arrivals[r].time_ns);
    arrived_ns = std::max(arrived_ns, round.arrivals[r].time_ns);
  }
  if (round.flags & Record::kInlined) run_inlined(round, *round.mine, rank_, reducer_);
  listener_.matched({round.mine, round.mine, kAnyRank, kAnyRank, round.extent, first_step,
                     round.flags, arrived_ns});
}

void SharedLog::paired(const Post& send, const Post& receive, uint64_t first_step) {
  announce(send.rank);
  announce(receive.rank);
  if (send.mine) note_wait(receive.rank, send.time_ns, receive.time_ns);
  if (receive.mine) note_wait(send.rank, receive.time_ns, send.time_ns);
  if (!send.mine && !receive.mine) return;
  listener_.paired({send.mine, receive.mine, send.rank, receive.rank, send.extent, first_step,
                    send.flags, std::max(send.time_ns, receive.time_ns)},
                   send.signature, send.payload);
}

void SharedLog::failed(const Caller& caller, const Failure& failure) {
  announce(caller.rank);
  if (caller.mine) listener_.failed(caller.mine, failure);
}

void SharedLog::continued(const Record& record, uint64_t first_step) {
  announce(record.peer);
  const int receiver = record.peer == kAnyRank ? kAnyRank : record.rank;
  listener_.continued(record.key(), record.peer, receiver, first_step);
}

// This rank's own progress thread needs no word: what concerns it has just been dealt with.
void SharedLog::announce(int rank) {
  if (!announcing_) return;
  const int begin = rank == kAnyRank ? 0 : rank;
  const int end = rank == kAnyRank ? segment.size() : rank + 1;
  for (int r = begin; r < end; ++r) {
    if (r != rank_) segment.wake_for(r, kVerdicts);
  }
}

void SharedLog::note_wait(int rank, uint64_t mine_ns, uint64_t theirs_ns) {
  if (theirs_ns > mine_ns) listener_.waited(rank, theirs_ns - mine_ns);
}

}  // namespace aiocoll
