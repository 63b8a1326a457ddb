#include "log/network_log.hpp"

#include <fcntl.h>

#include <system_error>
#include <thread>
#include <utility>

namespace aiocoll {
namespace {

// Every payload passes through the sequencer, so what a call may carry shrinks as the group grows.
constexpr size_t kInlineBytesPerGroup = 256 * KiB;
constexpr size_t kMostInlined = 64 * KiB, kAlwaysInlined = 1 * KiB, kAlwaysGathered = 256;
// The sequencer holds payloads until their match. Past this from one rank, only tiny ones are sent.
constexpr size_t kMostUnmatchedBytes = 32 * MiB;
// A round trip with the largest payload.
constexpr uint64_t kSpinNs = 700 * us;
// A call that is made this soon after a frame has gone waits for others, or for someone to poll.
constexpr uint64_t kBurstNs = 250 * us;
// The longest that one read() holds the lock.
constexpr uint64_t kReadNs = 200 * us;
// How long the progress thread leaves the link to a caller. Other ranks may wait for a sequencer.
constexpr uint64_t kNapNs = 1000 * us, kSequencerNapNs = 250 * us;
// A sequencer that has not read for this long takes it that its process was stopped.
constexpr uint64_t kPauseNs = 500'000 * us;

}  // namespace

NetworkLog::NetworkLog(int rank, int size, uint64_t key_memory_ns, Listener& listener)
    : rank_(rank), size_(size), key_memory_ns_(key_memory_ns), listener_(listener) {
  if (pipe(pipe_)) throw std::system_error(errno, std::generic_category(), "pipe");
  for (const int end : pipe_) {
    fcntl(end, F_SETFD, FD_CLOEXEC);
    fcntl(end, F_SETFL, O_NONBLOCK);
  }
  if (rank) return;
  sequencer_ = std::make_unique<Sequencer>(rank, size, key_memory_ns, calls_, basis_, "", now_ns());
}

NetworkLog::~NetworkLog() { close_pipe(); }

void NetworkLog::close_pipe() {
  for (int& end : pipe_) {
    if (end >= 0) close(std::exchange(end, -1));
  }
}

size_t NetworkLog::most_inlined(Kind kind) const {
  if (is_message(kind)) return kMostInlined;
  const size_t share = kInlineBytesPerGroup / size_;
  return kind == Kind::Allgather ? std::clamp(share / size_, kAlwaysGathered, kMostInlined)
                                 : std::clamp(share, kAlwaysInlined, kMostInlined);
}

bool NetworkLog::has_room(size_t bytes) const {
  return bytes <= kAlwaysRoom || unmatched_bytes_ + bytes <= kMostUnmatchedBytes;
}

void NetworkLog::append(const Record& header, std::string_view key, std::string_view text, Op* op) {
  std::string& frame = connection_.out();
  const size_t at = frame.size();
  frame.resize(at + header.bytes(alignof(Record)));
  write_record(&frame[at], header, key, text, op);
  if (op) {
    calls_.emplace(op->serial, op);
    unmatched_bytes_ += op->logged_bytes = header.payload_bytes;
  }
  left_ |= header.type == Record::Leave;
  if (reading_) return;
  const bool in_burst = header.time_ns < flushed_ns_ + kBurstNs;
  caller_reads_ |= in_burst;  // Or the progress thread would send each record by itself.
  if (left_ || !in_burst || connection_.has_full_frame()) read();
  else if (watching_) wake();
}

// Sending can use up the link's wake-up, so the last thing done with it is always a receive.
void NetworkLog::read() {
  reading_ = true;
  cut_short_ = false;
  const uint64_t start = now_ns();
  // The others may have given it up meanwhile, and left calls that its own would seem to match.
  if (start > std::exchange(read_ns_, start) + kPauseNs && sequencer_ && link_) sequencer_->probe();
  for (const uint64_t until = start + kReadNs;;) {
    flush();
    int rank = 0;
    if (!to_own_sequencer_.empty()) {
      sequencer_->receive(rank_, to_own_sequencer_.front(), now_ns());
      to_own_sequencer_.pop_front();
    } else if (!from_own_sequencer_.empty()) {
      from_sequencer(from_own_sequencer_.front());
      from_own_sequencer_.pop_front();
    } else if (left_ && sequencer_ && sequencer_->retire()) {
      continue;
    } else if ((cut_short_ = now_ns() > until)) {
      wake();
      break;
    } else if (link_ && link_->receive(rank, frame_)) {
      receive(sequencer_ ? rank : sequencer_rank_, frame_);
    } else {
      break;
    }
  }
  reading_ = false;
}

void NetworkLog::flush() {
  connection_.flush(basis_, [&](std::string_view frame) {
    if (sequencer_ && !left_ && sequencer_->is_in_doubt()) return false;
    if (sequencer_) to_own_sequencer_.emplace_back(frame);
    else if (!link_ || basis_ == sequencer_rank_ || !link_->send(0, frame)) return false;
    flushed_ns_ = now_ns();
    return true;
  });
  if (!sequencer_) return;
  sequencer_->flush([&](int rank, std::string_view frame) {
    if (rank == rank_) from_own_sequencer_.emplace_back(frame);
    return rank == rank_ || (link_ && link_->send(rank, frame));
  });
}

void NetworkLog::receive(int rank, std::string& frame) {
  if (sequencer_ && rank != rank_) sequencer_->receive(rank, frame, now_ns());
  else if (!sequencer_ && rank == sequencer_rank_) from_sequencer(frame);
}

void NetworkLog::from_sequencer(std::string_view frame) {
  if (basis_ == sequencer_rank_) return;  // It has handed over.
  try {
    Reader from(frame, size_);
    const auto header = from.get<Connection::Header>();
    if (!connection_.accept(header, from.rest().size())) return;
    while (!from.empty()) apply(from);
  } catch (const Malformed&) {
    break_up();
  }
}

void NetworkLog::apply(Reader& from) {
  switch (from.up_to(Verdict::Handover)) {
    case Verdict::Matched: return apply_match(from);
    case Verdict::Paired: return apply_pair(from);
    case Verdict::Failed: {
      const uint64_t serial = from.get<uint64_t>();
      const Failure failure = from.failure();
      if (left_) return;
      Op* op = take(serial);
      expect(failure || (op->kind == Kind::Barrier && is_scoped(op->key) && !op->ordered));
      return listener_.failed(op, failure);
    }
    case Verdict::Continued: {
      const int sender = from.rank(kAnyRank), receiver = from.rank(kAnyRank);
      const std::string_view key = from.text();
      if (!left_) listener_.continued(key, sender, receiver, 0);
      return;
    }
    case Verdict::Missing: {
      const uint64_t serial = from.get<uint64_t>();
      std::vector<int> ranks = from.ranks();
      if (calls_.count(serial)) missing_[serial] = std::move(ranks);
      return;
    }
    case Verdict::Probe: return connection_.ping();
    case Verdict::Broken: {
      std::vector<int> ranks = from.ranks();
      expect(!ranks.empty());
      return listener_.broken(std::move(ranks));
    }
    case Verdict::Input: {
      const uint64_t serial = from.get<uint64_t>();
      const std::string_view payload = from.text();
      return payload.empty() ? void(inputs_.erase(serial)) : void(inputs_[serial] = payload);
    }
    case Verdict::Handover:
      inputs_.clear();
      snapshot_ = from.text();
      expect(!sequencer_);
      basis_ = sequencer_rank_;
      return connection_.restart();
  }
}

void NetworkLog::apply_match(Reader& from) {
  const uint64_t serial = from.get<uint64_t>(), extent = from.extent();
  const uint8_t flags = from.get<uint8_t>();
  for (int i = 0; i < kStragglers; ++i) {
    const int rank = from.rank(kAnyRank);
    const uint64_t ns = from.get<uint64_t>();
    if (rank != kAnyRank) listener_.waited(rank, ns);
  }
  decltype(inputs_)::node_type input;
  if (flags & kExchanged) expect(bool(input = inputs_.extract(from.get<uint64_t>())));
  const Reader result(input ? std::string_view() : from.text(), size_);
  if (left_) return;
  Op* op = take(serial);
  expect(!is_message(op->kind) && (flags & Record::kInlined || op->holds(extent)));
  if (input) reduce_with(input.mapped(), *op, reducer_);
  else if (flags & Record::kInlined) read_result(result, *op);
  listener_.matched({op, op, kAnyRank, kAnyRank, extent, 0, flags});
}

void NetworkLog::apply_pair(Reader& from) {
  const int sender = from.rank(), receiver = from.rank();
  const uint64_t send = from.get<uint64_t>(), receive = from.get<uint64_t>();
  const uint64_t extent = from.extent();
  const uint8_t flags = from.get<uint8_t>();
  listener_.waited(sender == rank_ ? receiver : sender, from.get<uint64_t>());
  const std::string_view signature = from.text(), payload = from.text();
  if (left_) return;
  Op* source = sender == rank_ ? take(send) : nullptr;
  Op* sink = receiver == rank_ ? take(receive) : nullptr;
  expect(source || sink);
  expect(!source || (source->kind == Kind::Send && source->holds(extent)));
  expect(!sink || sink->kind == Kind::Recv);
  expect(!sink || !(flags & Record::kInlined) || payload.size() == extent);
  listener_.paired({source, sink, sender, receiver, extent, 0, flags}, signature, payload);
}

Op* NetworkLog::take(uint64_t serial) {
  const auto call = calls_.extract(serial);
  expect(bool(call));
  if (!missing_.empty()) missing_.erase(serial);
  unmatched_bytes_ -= call.mapped()->logged_bytes;
  return call.mapped();
}

// Frames have been lost or spoilt between these two.
void NetworkLog::break_up() {
  listener_.broken(sequencer_ ? std::vector{rank_} : std::vector{sequencer_rank_, rank_});
}

std::vector<int> NetworkLog::missing(const Op& op) {
  const auto found = missing_.find(op.serial);
  return found == missing_.end() ? std::vector<int>() : found->second;
}

size_t NetworkLog::remembered() const { return sequencer_ ? sequencer_->remembered() : 0; }

uint64_t NetworkLog::spin_ns() const { return kSpinNs; }

void NetworkLog::await_news(Lock& lock, bool) {
  caller_reads_ = true;
  lock.unlock();
  sched_yield();
  lock.lock();
}

void NetworkLog::listen(bool wanted) {
  caller_reads_ = !wanted;
  if (wanted && !watching_) wake();
}

void NetworkLog::sleep(Lock& lock, uint64_t timeout_ns) {
  pollfd files[] = {{pipe_[0], POLLIN, 0}, {link_ ? link_->descriptor() : -1, POLLIN, 0}};
  const bool behind = cut_short_;
  watching_ = !std::exchange(caller_reads_, false);
  if (sequencer_ && !timeout_ns) timeout_ns = kPauseNs / 2;
  if (!watching_) timeout_ns = sequencer_ && size_ > 2 ? kSequencerNapNs : kNapNs;
  const size_t count = watching_ ? 2 : 1;
  lock.unlock();
  // The lock is not fair, so a caller that waits for it is given the time to wake.
  if (behind) std::this_thread::sleep_for(std::chrono::microseconds(10));
  wait_readable(files, count, timeout_ns);
  lock.lock();
  watching_ = true;  // It reads the link before it sleeps again.
  char byte;
  if (woken_ && ::read(pipe_[0], &byte, 1) == 1) woken_ = false;
}

void NetworkLog::wake() {
  if (!woken_) woken_ = write(pipe_[1], "", 1) == 1;
}

void NetworkLog::attach(std::unique_ptr<Link> link) {
  link_ = std::move(link);
  read_ns_ = now_ns();
  if (link_ && !sequencer_) connection_.ping();  // The sequencer cannot call first.
  wake();
}

void NetworkLog::follow(int sequencer) {
  if (sequencer_) return;
  // Whatever the last one did is known only from its handover.
  if (connection_.has_exchanged()) listener_.broken({sequencer_rank_});
  attach(nullptr);
  connection_.restart();
  sequencer_rank_ = sequencer;
  if (sequencer != rank_ || left_) return;
  try {
    sequencer_ = std::make_unique<Sequencer>(rank_, size_, key_memory_ns_, calls_, basis_,
                                             snapshot_, now_ns());
  } catch (const Malformed&) {
    return listener_.broken({basis_});
  }
  for (const int rank : departed_) sequencer_->depart(rank);
  read();
}

void NetworkLog::depart(int rank) {
  departed_.insert(rank);
  if (!sequencer_) return;
  sequencer_->depart(rank);
  read();
}

uint64_t NetworkLog::ping() {
  if (!left_) connection_.ping();
  read();
  return connection_.heard();
}

std::vector<std::string> NetworkLog::unacknowledged(int rank) {
  if (rank == rank_) return {};
  if (sequencer_) return sequencer_->unacknowledged(rank);
  if (rank != sequencer_rank_ || basis_ == rank) return {};
  return connection_.unacknowledged(basis_);
}

void NetworkLog::deliver(int rank, std::string frame) {
  reading_ = true;
  receive(rank, frame);
  read();
}

}  // namespace aiocoll
