#include "match/matcher.hpp"

#include <numeric>
#include <utility>

namespace aiocoll {
namespace {

bool is_message(const Record& record) {
  return record.kind == Kind::Send || record.kind == Kind::Recv;
}

Cancellation withdrawal(const Record& record, std::vector<int> missing) {
  return {Outcome::Withdrawn, record.rank, record.reason, std::move(missing),
          std::string(record.text())};
}

Cancellation gone(std::vector<int> ranks) {
  return {Outcome::Gone, 0, Reason::None, std::move(ranks), {}};
}

}  // namespace

std::vector<int> Round::missing() const {
  std::vector<int> ranks;
  for (size_t rank = 0; rank < arrivals.size(); ++rank) {
    if (!arrivals[rank].serial) ranks.push_back(rank);
  }
  return ranks;
}

Matcher::Matcher(int rank, int size, uint64_t memory_ns, Verdicts& verdicts)
    : rank_(rank), size_(size), memory_ns_(memory_ns), verdicts_(verdicts), serials_(size) {
  unkeyed_.reached.resize(size);
}

void Matcher::apply(const Record& record, Op* mine) {
  if (!expiries_.empty()) expire(record.time_ns);
  switch (record.type) {
    case Record::Call:
    case Record::Refusal: {
      const uint64_t serial = ++serials_[record.rank];
      return is_message(record) ? post(record, serial, mine) : arrive(record, serial, mine);
    }
    case Record::Withdrawal:
      return is_message(record) ? withdraw_post(record) : withdraw_round(record);
    case Record::Ban: return ban(record);
    case Record::Leave: return leave(record.rank);
  }
}

Matcher::Lane* Matcher::find_lane(const Record& record, bool create) {
  if (!record.key_bytes) return &unkeyed_;
  lookup_ = record.key();
  auto found = create ? keyed_.try_emplace(lookup_).first : keyed_.find(lookup_);
  if (found == keyed_.end()) return nullptr;
  found->second.reached.resize(size_);
  found->second.used_ns = record.time_ns;
  return &found->second;
}

void Matcher::arrive(const Record& record, uint64_t serial, Op* mine) {
  if (const int by = record.key_bytes ? retired_.given_up_by(record.key()) : -1; by >= 0) {
    verdicts_.concerns(record.rank);
    return fail(mine, {Outcome::Withdrawn, by, Reason::Key, {}, {}});
  }
  Lane* lane = find_lane(record, departed_.empty());
  if (!lane || lane->reached[record.rank] == lane->rounds.size()) {
    if (lane && lane->banned_by >= 0) {
      verdicts_.concerns(record.rank);
      return fail(mine, {Outcome::Withdrawn, lane->banned_by, Reason::Key, {}, {}});
    }
    if (!departed_.empty()) {
      verdicts_.concerns(record.rank);
      return fail(mine, gone(departed_));
    }
    Round& added = lane->rounds.push(spare_ ? std::move(spare_) : std::make_unique<Round>());
    added.arrivals.assign(size_, {});
  }

  Round& round = lane->rounds[lane->reached[record.rank]++];
  round.arrivals[record.rank] = {serial, record.time_ns, uint32_t(round.store.size()),
                                 record.text_bytes, record.payload_bytes};
  ++round.count;
  if (round.cancelled) {
    verdicts_.concerns(record.rank);
    fail(mine, round.cancelled);
  } else if (record.type == Record::Refusal) {
    cancel(round, withdrawal(record, {}));
    expire_later(*lane, record);
  } else {
    round.store.append(record.text().data(), record.text_bytes + record.payload_bytes);
    round.extent = std::max(round.extent, record.number);
    round.inlined &= record.inlined;
    if (mine) (round.mine = mine)->round = &round;
  }
  if (round.count < size_) return;

  // A rank reaches rounds in order, so a full round is always the oldest.
  if (!round.cancelled) conclude(round);
  round.store.clear();
  round.count = round.extent = 0;
  round.inlined = true;
  round.mine = nullptr;
  if (round.cancelled) round.cancelled = {};
  spare_ = lane->rounds.pop();
  for (uint32_t& reached : lane->reached) --reached;
  if (lane != &unkeyed_ && lane->rounds.empty() && lane->banned_by < 0) keyed_.erase(lookup_);
}

void Matcher::conclude(Round& round) {
  verdicts_.concerns(kAnyRank);
  round.mine->round = nullptr;
  for (int rank = 1; rank < size_; ++rank) {
    if (round.signature(rank) == round.signature(0)) continue;
    Outcome outcome;
    outcome.code = Outcome::Mismatch;
    for (int each = 0; each < size_; ++each) {
      outcome.ranks.push_back(each);
      outcome.texts.emplace_back(round.signature(each));
    }
    return verdicts_.failed(round.mine, std::move(outcome));
  }
  verdicts_.matched(round, reserve_steps(round.extent));
}

void Matcher::withdraw_round(const Record& record) {
  Lane* lane = find_lane(record, false);
  if (!lane) return;
  const auto end = lane->rounds.begin() + lane->reached[record.rank];
  const auto found = std::partition_point(lane->rounds.begin(), end, [&](const auto& round) {
    return round->arrivals[record.rank].serial < record.number;
  });
  // Otherwise the match came first, and stands.
  if (found == end || (*found)->arrivals[record.rank].serial != record.number) return;
  cancel(**found, withdrawal(record, (*found)->missing()));
  expire_later(*lane, record);
}

void Matcher::ban(const Record& record) {
  Lane& lane = *find_lane(record, true);
  if (lane.banned_by < 0) lane.banned_by = record.rank;
  for (auto& round : lane.rounds) cancel(*round, withdrawal(record, {}));
  expire_later(lane, record);
}

// The round stays, so that ranks which arrive later count it and learn what became of it.
void Matcher::cancel(Round& round, Cancellation why) {
  if (round.cancelled) return;
  round.cancelled = std::move(why);
  std::string().swap(round.store);
  verdicts_.concerns(kAnyRank);
  fail(std::exchange(round.mine, nullptr), round.cancelled);
}

void Matcher::expire_later(Lane& lane, const Record& record) {
  if (&lane == &unkeyed_ || std::exchange(lane.expiring, true)) return;
  expiries_.emplace_back(record.time_ns + memory_ns_, record.key());
}

// Goes by the times in the records, which are the same on every rank.
void Matcher::expire(uint64_t time_ns) {
  while (!expiries_.empty() && expiries_.front().first < time_ns) {
    std::string key = std::move(expiries_.front().second);
    expiries_.pop_front();
    const auto found = keyed_.find(key);
    if (found == keyed_.end() || !found->second.expiring) continue;
    const Lane& lane = found->second;
    const bool live = std::any_of(lane.rounds.begin(), lane.rounds.end(),
                                  [](const auto& round) { return !round->cancelled; });
    if (live || lane.used_ns + memory_ns_ >= time_ns) {
      expiries_.emplace_back(time_ns + memory_ns_, std::move(key));
    } else {
      // A later call could be a late one or a new request, so it must meet neither.
      retired_.add(key, lane.banned_by >= 0 ? lane.banned_by : lane.rounds[0].cancelled.rank);
      keyed_.erase(found);
    }
  }
}

const std::string& Matcher::channel_key(const Record& record) {
  const int16_t receiver = record.kind == Kind::Send ? record.peer : record.rank;
  lookup_.assign(reinterpret_cast<const char*>(&receiver), sizeof receiver);
  return lookup_.append(record.key());
}

Matcher::Channels::iterator Matcher::open_channel(const Record& record) {
  const std::string& key = channel_key(record);
  if (const auto found = channels_.find(key); found != channels_.end()) return found;
  if (!spare_channel_) return channels_.try_emplace(key).first;
  spare_channel_.key() = key;
  return channels_.insert(std::move(spare_channel_)).position;
}

void Matcher::post(const Record& record, uint64_t serial, Op* mine) {
  const bool sending = record.kind == Kind::Send;
  Post post{record.rank, record.peer, serial, record.time_ns, record.number, record.inlined,
            record.ordered, std::string(record.text()), {}, mine, {}};
  if (sending && record.peer == rank_) post.payload = record.payload();
  if (record.type == Record::Refusal) post.cancelled = withdrawal(record, {});

  const auto entry = open_channel(record);
  Channel& channel = entry->second;
  auto& partners = sending ? channel.receives : channel.sends;
  const auto partner = std::find_if(partners.begin(), partners.end(), [&](const Post& other) {
    const int wanted = sending ? other.peer : post.peer;
    return wanted == kAnyRank || wanted == (sending ? post.rank : other.rank);
  });
  if (partner != partners.end()) {
    sending ? pair(post, *partner) : pair(*partner, post);
    partners.erase(partner);
  } else if (hopeless(post)) {
    verdicts_.concerns(post.rank);
    fail(mine, gone(post.peer == kAnyRank ? departed_ : std::vector{post.peer}));
  } else {
    (sending ? channel.sends : channel.receives).push_back(std::move(post));
  }
  if (channel.sends.empty() && channel.receives.empty()) spare_channel_ = channels_.extract(entry);
}

void Matcher::pair(const Post& send, const Post& receive) {
  verdicts_.concerns(send.rank);
  verdicts_.concerns(receive.rank);
  if (send.cancelled || receive.cancelled) {
    fail(send.mine, receive.cancelled);
    fail(receive.mine, send.cancelled);
  } else if (send.signature.compare(0, receive.signature.size(), receive.signature) == 0) {
    verdicts_.paired(send, receive, reserve_steps(send.extent));
  } else {
    for (Op* op : {send.mine, receive.mine}) {
      if (!op) continue;
      Outcome outcome;
      outcome.code = Outcome::Mismatch;
      outcome.ranks = {send.rank, receive.rank};
      outcome.texts = {send.signature, receive.signature};
      verdicts_.failed(op, std::move(outcome));
    }
  }
}

// A withdrawn send keeps its place, so that no receive takes a later message for it. A withdrawn
// receive leaves no trace: the message goes to the next one.
void Matcher::withdraw_post(const Record& record) {
  const auto entry = channels_.find(channel_key(record));
  if (entry == channels_.end()) return;
  Channel& channel = entry->second;
  auto& posts = record.kind == Kind::Send ? channel.sends : channel.receives;
  const auto post = std::find_if(posts.begin(), posts.end(), [&](const Post& each) {
    return each.rank == record.rank && each.serial == record.number;
  });
  if (post == posts.end() || post->cancelled) return;

  std::vector<int> missing{post->peer};
  if (post->peer == kAnyRank) {
    missing.resize(size_);
    std::iota(missing.begin(), missing.end(), 0);
    missing.erase(missing.begin() + post->rank);
  }
  post->cancelled = withdrawal(record, std::move(missing));
  std::string().swap(post->payload);
  verdicts_.concerns(record.rank);
  fail(std::exchange(post->mine, nullptr), post->cancelled);
  if (record.kind == Kind::Recv) posts.erase(post);
  if (channel.sends.empty() && channel.receives.empty()) channels_.erase(entry);
}

bool Matcher::hopeless(const Post& post) const {
  if (post.peer == kAnyRank) return size_ > 1 && int(departed_.size()) == size_ - 1;
  return std::find(departed_.begin(), departed_.end(), post.peer) != departed_.end();
}

void Matcher::leave(int rank) {
  departed_.push_back(rank);
  verdicts_.concerns(kAnyRank);
  if (departed_.size() == 1) {
    for (auto& round : unkeyed_.rounds) cancel(*round, gone(departed_));
    for (auto& [key, lane] : keyed_) {
      for (auto& round : lane.rounds) cancel(*round, gone(departed_));
    }
  }
  auto over = [&](const Post& post) {
    if (post.rank == rank) return !post.cancelled;
    if (!hopeless(post)) return false;
    fail(post.mine, gone(post.peer == kAnyRank ? departed_ : std::vector{rank}));
    return true;
  };
  for (auto entry = channels_.begin(); entry != channels_.end();) {
    auto& [sends, receives] = entry->second;
    for (auto* posts : {&sends, &receives}) {
      posts->erase(std::remove_if(posts->begin(), posts->end(), over), posts->end());
    }
    entry = sends.empty() && receives.empty() ? channels_.erase(entry) : std::next(entry);
  }
}

void Matcher::fail(Op* op, const Cancellation& why) {
  if (!op) return;
  op->round = nullptr;
  verdicts_.failed(op, {why.code, why.rank, why.reason, why.ranks, {why.text}, nullptr, 0});
}

// No step carries less than a line, so this is enough for any kind of transfer.
uint64_t Matcher::reserve_steps(uint64_t extent) {
  return std::exchange(next_step_, next_step_ + extent / kLine + 1);
}

}  // namespace aiocoll
