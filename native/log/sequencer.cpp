#include "log/sequencer.hpp"

#include <array>

namespace aiocoll {
namespace {

// Of two ranks, each can sum for itself. The sequencer's input then crosses at the same time as the
// other's, where a result would follow it. Below this size the extra frame costs more than that saves.
constexpr size_t kExchangedBytes = 16 * KiB;

uint64_t later_by(uint64_t theirs_ns, uint64_t mine_ns) {
  return theirs_ns > mine_ns ? theirs_ns - mine_ns : 0;
}

}  // namespace

Sequencer::Sequencer(int rank, int size, uint64_t key_memory_ns, const Calls& calls, int basis,
                     std::string_view snapshot, uint64_t now)
    : rank_(rank),
      size_(size),
      basis_(basis),
      calls_(calls),
      matcher_(kAnyRank, size, key_memory_ns, *this),
      connections_(size),
      is_due_(size) {
  if (basis >= 0) matcher_.restore(Reader(snapshot, size), now);
}

void Sequencer::receive(int rank, std::string& frame, uint64_t now) {
  if (rank < 0 || rank >= size_ || matcher_.has_left(rank)) return;
  flush_later(rank);
  try {
    const auto header = Reader(frame, size_).get<Connection::Header>();
    if (header.basis != basis_) {
      // One of the two has missed a handover, so verdicts may have been lost.
      return broken({std::clamp(std::max(header.basis, basis_), 0, size_ - 1)});
    }
    size_t at = sizeof header;
    if (over_) {
      connections_[rank].accept({0, header.acknowledged, basis_, header.wants_answer}, 0);
      return;
    }
    if (!connections_[rank].accept(header, frame.size() - at)) return;
    while (at < frame.size() && !over_ && !matcher_.has_left(rank)) {
      expect(frame.size() - at >= sizeof(Record));
      Record& record = *reinterpret_cast<Record*>(&frame[at]);
      apply(rank, record, frame.size() - at, now);
      at += record.bytes(alignof(Record));
    }
  } catch (const Malformed&) {
    broken({rank});
  }
}

void Sequencer::apply(int rank, Record& record, size_t room, uint64_t now) {
  const bool needs_peer = record.kind == Kind::Send && record.type != Record::Continue;
  expect(record.bytes(alignof(Record)) <= room && record.key_bytes <= kMaxKey);
  expect(record.type <= Record::Exit && record.kind <= Kind::Recv && record.reason <= Reason::Left);
  expect(record.rank == rank && record.peer < size_ && record.peer >= (needs_peer ? 0 : kAnyRank));
  expect(record.number <= kMaxExtent || record.type == Record::Leave);
  expect(record.flags < kExchanged);
  expect(record.serial || record.type > Record::Refusal);
  expect(record.key_bytes || record.type != Record::Ban);
  changed_ |= record.type != Record::Leave;  // The next sequencer hears of departures anyway.
  record.time_ns = now;  // The hosts' clocks differ.
  if (size_ == 2 && rank == rank_ && record.type == Record::Call &&
      record.kind == Kind::Allreduce && record.payload_bytes >= kExchangedBytes) {
    inputs_sent_.insert(record.serial);
    send_input(record.serial, record.payload());
  }
  matcher_.apply(record, nullptr);
  if (record.type != Record::Query) return;
  const std::vector<int> missing = matcher_.missing(record.key(), rank, record.serial);
  Writer to(tell(rank, Verdict::Missing));
  to.put(record.serial);
  to.ranks(missing);
}

// With no payload, it has the other rank forget the one that it was sent.
void Sequencer::send_input(uint64_t serial, std::string_view payload) {
  if (matcher_.has_left(1 - rank_)) return;
  Writer to(tell(1 - rank_, Verdict::Input));
  to.put(serial);
  to.text(payload);
}

void Sequencer::depart(int rank) {
  if (!over_) matcher_.leave(rank, Matcher::kUnknown);
}

void Sequencer::probe() {
  probes_.clear();
  for (int rank = 0; rank < size_ && !over_; ++rank) {
    if (rank == rank_ || matcher_.has_left(rank)) continue;
    tell(rank, Verdict::Probe);
    probes_.emplace_back(rank, connections_[rank].made());
  }
}

bool Sequencer::is_in_doubt() {
  for (; !probes_.empty() && !over_; probes_.pop_back()) {
    const auto [rank, frames] = probes_.back();
    if (!matcher_.has_left(rank) && !connections_[rank].has_delivered(frames)) return true;
  }
  return false;
}

bool Sequencer::retire() {
  if (std::exchange(over_, true) || !changed_) return false;
  std::string snapshot;
  matcher_.save(Writer(snapshot));
  // To all, since the next in line may be closing too.
  for (int rank = 0; rank < size_; ++rank) {
    if (!matcher_.has_left(rank)) Writer(tell(rank, Verdict::Handover)).text(snapshot);
  }
  return true;
}

std::vector<std::string> Sequencer::unacknowledged(int rank) {
  if (matcher_.has_left(rank)) return {};
  return connections_[rank].unacknowledged(basis_);
}

void Sequencer::matched(const Round& round, uint64_t) {
  const auto mine = calls_.find(round.arrivals[rank_].serial);
  expect(mine != calls_.end() && !is_message(mine->second->kind));
  const Op& like = *mine->second;

  std::array<int, kStragglers> last;
  last.fill(kAnyRank);
  auto time_of = [&](int rank) { return rank == kAnyRank ? 0 : round.arrivals[rank].time_ns; };
  for (int rank = 0; rank < size_; ++rank) {
    int& earliest = *std::min_element(last.begin(), last.end(),
                                      [&](int a, int b) { return time_of(a) < time_of(b); });
    if (time_of(rank) >= time_of(earliest)) earliest = rank;
  }

  // All are worked out first, so that a malformed payload leaves no rank with half a verdict.
  const bool inlined = round.flags & Record::kInlined;
  std::vector<size_t>& ends = result_ends_;
  ends.clear();
  result_.clear();
  for (int rank = 0; rank < (same_for_all(like.kind) ? 1 : size_); ++rank) {
    if (inlined) write_result(round, like, rank, reducer_, result_);
    ends.push_back(result_.size());
  }
  const bool exchanged = inputs_sent_.erase(like.serial);
  if (exchanged && !inlined) send_input(like.serial, {});
  // Its own rank comes last, since the others' verdicts have further to go.
  for (int rank = size_; rank--;) {
    const bool has_inputs = exchanged && inlined && rank != rank_;
    Writer to(tell(rank, Verdict::Matched));
    to.put(round.arrivals[rank].serial, round.extent, uint8_t(round.flags | has_inputs * kExchanged));
    for (const int other : last) to.put(int16_t(other), later_by(time_of(other), time_of(rank)));
    const size_t index = same_for_all(like.kind) ? 0 : rank;
    const size_t begin = index ? ends[index - 1] : 0;
    if (has_inputs) to.put(like.serial);
    else to.text(std::string_view(result_).substr(begin, ends[index] - begin));
  }
}

void Sequencer::paired(const Post& send, const Post& receive, uint64_t) {
  auto tell_end = [&](const Post& mine, const Post& theirs) {
    Writer to(tell(mine.rank, Verdict::Paired));
    to.put(int16_t(send.rank), int16_t(receive.rank), send.serial, receive.serial, send.extent,
           send.flags, later_by(theirs.time_ns, mine.time_ns));
    to.text(&mine == &receive ? send.signature : std::string_view());
    to.text(&mine == &receive ? send.payload : std::string_view());
  };
  tell_end(receive, send);
  if (send.rank != receive.rank) tell_end(send, receive);
}

void Sequencer::failed(const Caller& caller, const Failure& failure) {
  if (caller.rank == rank_ && inputs_sent_.erase(caller.serial)) send_input(caller.serial, {});
  if (matcher_.has_left(caller.rank)) return;
  Writer to(tell(caller.rank, Verdict::Failed));
  to.put(caller.serial);
  to.failure(failure);
}

void Sequencer::continued(const Record& record, uint64_t) {
  const bool to_all = record.peer == kAnyRank;
  auto tell_rank = [&](int rank) {
    if (matcher_.has_left(rank)) return;
    Writer to(tell(rank, Verdict::Continued));
    to.put(record.peer, int16_t(to_all ? kAnyRank : record.rank));
    to.text(record.key());
  };
  for (int rank = 0; to_all && rank < size_; ++rank) tell_rank(rank);
  if (!to_all) tell_rank(record.rank);
  if (!to_all && record.peer != record.rank) tell_rank(record.peer);
}

void Sequencer::broken(std::vector<int> ranks) {
  if (std::exchange(over_, true)) return;
  for (int rank = 0; rank < size_; ++rank) {
    if (!matcher_.has_left(rank)) Writer(tell(rank, Verdict::Broken)).ranks(ranks);
  }
}

std::string& Sequencer::tell(int rank, Verdict verdict) {
  changed_ = true;
  flush_later(rank);
  std::string& frame = connections_[rank].out();
  Writer(frame).put(verdict);
  return frame;
}

void Sequencer::flush_later(int rank) {
  if (!is_due_[rank]) due_.push_back(rank);
  is_due_[rank] = true;
}

}  // namespace aiocoll
