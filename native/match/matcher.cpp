// The matching of collectives, and departures. messages.cpp has sends and receives, and
// scopes.cpp the scopes that both can be in.
#include "match/matcher.hpp"

namespace aiocoll {
namespace {

// The spare rounds have this many arrivals in all, and only the first may have a large store.
constexpr size_t kSpareArrivals = 16 * KiB, kSpareStoreBytes = 256;

template <class T>
T pop(std::vector<T>& items) {
  T last = std::move(items.back());
  items.pop_back();
  return last;
}

}  // namespace

Matcher::Matcher(int rank, int size, uint64_t memory_ns, Verdicts& verdicts)
    : rank_(rank), size_(size), memory_ns_(memory_ns), verdicts_(verdicts), has_left_(size) {
  unkeyed_.reached.resize(size);
}

void Matcher::apply(const Record& record, Op* mine) {
  if (!expiries_.empty()) expire(record.time_ns);
  if (is_scoped(record.key()) && (record.type <= Record::Ban || record.type == Record::Exit)) {
    return apply_in_scope(record, mine);
  }
  switch (record.type) {
    case Record::Call:
    case Record::Refusal: return is_message(record.kind) ? post(record, mine) : arrive(record, mine);
    case Record::Withdrawal:
      return is_message(record.kind) ? withdraw_post(record) : withdraw_round(record);
    case Record::Ban: return ban(record);
    case Record::Continue: return verdicts_.continued(record, reserve_steps(record.number));
    case Record::Exit:
    case Record::Query: return;
    case Record::Leave: {
      std::vector<int> blamed;
      for (Reader text(record.text(), size_); !text.empty();) blamed.push_back(text.rank());
      return blamed.empty() ? leave(record.rank, record.number) : verdicts_.broken(blamed);
    }
  }
}

void Matcher::leave(int rank, uint64_t finished) {
  if (has_left_[rank]) return;
  if (finished < external_rounds_ + external_messages_[rank]) return verdicts_.broken({rank});
  external_messages_.erase(rank);
  has_left_[rank] = true;
  departed_.push_back(rank);
  for (auto& round : unkeyed_.rounds) cancel(*round, gone(departed_));
  leave_space(rank);
  leave_scopes(rank);
}

void Matcher::leave_space(int rank) {
  if (departed_.size() == 1) {
    for (auto& [key, uses] : space_->keyed) {
      for (auto& round : uses.rounds) cancel(*round, gone(departed_));
    }
  }
  drop_posts_of(rank);
}

std::vector<int> Matcher::missing(std::string_view key, int rank, uint64_t serial) {
  if (is_scoped(key)) return missing_in_scope(key, rank, serial);
  const Round* round = find_round(find_uses(key, false), rank, serial);
  return round && !round->failure ? round->missing() : std::vector<int>();
}

Matcher::Uses* Matcher::find_uses(std::string_view key, bool create) {
  if (key.empty()) return &unkeyed_;
  lookup_ = key;
  const auto found = space_->keyed.find(lookup_);
  if (found != space_->keyed.end()) return &found->second;
  if (!create) return nullptr;
  if (spare_keys_.empty()) {
    Uses& uses = space_->keyed[lookup_];
    uses.reached.resize(size_);
    return &uses;
  }
  spare_keys_.back().key() = key;
  spare_keys_.back().mapped().expiring = false;
  return &space_->keyed.insert(pop(spare_keys_)).position->second;
}

Round* Matcher::find_round(const Uses* uses, int rank, uint64_t serial) const {
  if (!uses) return nullptr;
  const auto end = uses->rounds.begin() + uses->reached[rank];
  const auto found = std::partition_point(uses->rounds.begin(), end, [&](const auto& round) {
    return round->arrivals[rank].serial < serial;
  });
  return found != end && (*found)->arrivals[rank].serial == serial ? found->get() : nullptr;
}

void Matcher::arrive(const Record& record, Op* mine) {
  auto fail = [&](const Failure& why) {
    if (record.type == Record::Call) verdicts_.failed({record.rank, record.serial, mine}, why);
  };
  auto fail_key = [&](int by) { fail({Code::Withdrawn, by, Reason::Key, {}, {}}); };

  if (const int by = record.key_bytes ? retired_keys_.given_up_by(record.key()) : -1; by >= 0) {
    return fail_key(by);
  }
  const int first_exit = use_ ? use_->first_exit : -1;
  Uses* uses = find_uses(record.key(), departed_.empty() && first_exit < 0);
  if (uses) uses->used_ns = record.time_ns;
  if (!uses || uses->reached[record.rank] == uses->rounds.size()) {
    if (uses && uses->banned_by >= 0) return fail_key(uses->banned_by);
    if (first_exit >= 0) return fail(exited(first_exit));
    if (!departed_.empty()) return fail(gone(departed_));
    Round& added =
        uses->rounds.push(spare_rounds_.empty() ? std::make_unique<Round>() : pop(spare_rounds_));
    added.arrivals.assign(size_, {});
    added.flags = Record::kInlined;
  }

  Round& round = uses->rounds[uses->reached[record.rank]++];
  if (round.failure) {
    fail(round.failure);
  } else if (record.type == Record::Refusal) {
    cancel(round, withdrawal(record, {}));
    expire_later(*uses, record);
  }
  round.arrivals[record.rank] = {record.serial, record.time_ns, round.store.size(),
                                 record.payload_bytes, record.text_bytes};
  if (!round.failure) {
    round.store.append(record.text().data(), record.text_bytes + record.payload_bytes);
    round.extent = std::max(round.extent, record.number);
    round.flags = ((round.flags | record.flags) & ~Record::kInlined) |
                  (round.flags & record.flags & Record::kInlined);
    if (mine) round.mine = mine;
  }
  if (++round.count < size_) return;

  // A rank reaches rounds in order, so a full round is always the oldest.
  if (!round.failure) conclude(round);
  round.store.clear();
  round.count = round.extent = 0;
  round.mine = nullptr;
  if (round.failure) round.failure = {};
  if (!spare_rounds_.empty() && round.store.capacity() > kSpareStoreBytes) {
    std::string().swap(round.store);
  }
  spare_rounds_.push_back(uses->rounds.pop());
  if (spare_rounds_.size() * size_ > kSpareArrivals) spare_rounds_.pop_back();
  for (uint32_t& reached : uses->reached) --reached;
  if (uses == &unkeyed_ || !uses->rounds.empty() || uses->banned_by >= 0) return;
  spare_keys_.push_back(space_->keyed.extract(lookup_));
  if (spare_keys_.size() * size_ > kSpareArrivals) spare_keys_.pop_back();
}

void Matcher::conclude(Round& round) {
  for (int rank = 1; rank < size_; ++rank) {
    if (round.signature(rank) == round.signature(0)) continue;
    if (without_listing(round.signature(rank)) == without_listing(round.signature(0))) continue;
    Failure mismatch;
    mismatch.code = Code::Mismatch;
    for (int each = 0; each < size_; ++each) {
      mismatch.ranks.push_back(each);
      mismatch.texts.emplace_back(round.signature(each));
    }
    return cancel(round, std::move(mismatch));
  }
  external_rounds_ += is_external(round.flags) && size_ > 1;
  verdicts_.matched(round, reserve_steps(round.extent));
}

void Matcher::withdraw_round(const Record& record) {
  Uses* uses = find_uses(record.key(), false);
  // Otherwise the match came first, and stands.
  if (Round* round = find_round(uses, record.rank, record.serial)) {
    cancel(*round, withdrawal(record, round->missing()));
    expire_later(*uses, record);
  }
}

void Matcher::ban(const Record& record) {
  Uses& uses = *find_uses(record.key(), true);
  if (uses.banned_by >= 0) return;
  uses.banned_by = record.rank;
  for (auto& round : uses.rounds) cancel(*round, withdrawal(record, {}));
  expire_later(uses, record);
}

// The round stays, so that ranks which arrive later count it and learn what became of it.
void Matcher::cancel(Round& round, Failure why) {
  if (round.failure) return;
  round.failure = std::move(why);
  std::string().swap(round.store);
  for (int rank = 0; rank < size_; ++rank) {
    if (const uint64_t serial = round.arrivals[rank].serial) {
      verdicts_.failed({rank, serial, rank == rank_ ? round.mine : nullptr}, round.failure);
    }
  }
}

void Matcher::expire_later(Uses& uses, const Record& record) {
  uses.used_ns = record.time_ns;
  if (use_ || &uses == &unkeyed_ || std::exchange(uses.expiring, true)) return;
  expiries_.emplace_back(record.time_ns + memory_ns_, record.key());
}

// Goes by the times in the records, which are the same on every rank.
void Matcher::expire(uint64_t time_ns) {
  while (!expiries_.empty() && expiries_.front().first < time_ns) {
    std::string key = std::move(expiries_.front().second);
    expiries_.pop_front();
    const auto found = space_->keyed.find(key);
    if (found == space_->keyed.end() || !found->second.expiring) continue;
    const Uses& uses = found->second;
    const bool live = std::any_of(uses.rounds.begin(), uses.rounds.end(),
                                  [](const auto& round) { return !round->failure; });
    if (live || uses.used_ns + memory_ns_ >= time_ns) {
      expiries_.emplace_back(time_ns + memory_ns_, std::move(key));
    } else {
      // A later call could be a late one or a new request, so it must meet neither.
      retired_keys_.add(key, uses.banned_by >= 0 ? uses.banned_by : uses.rounds[0].failure.rank);
      space_->keyed.erase(found);
    }
  }
}

// No step carries less than a line, so this is enough for any kind of transfer.
uint64_t Matcher::reserve_steps(uint64_t extent) {
  return std::exchange(next_step_, next_step_ + extent / kLine + 1);
}

}  // namespace aiocoll
