// The matcher's state, as a sequencer that closes hands it to the next.
#include "match/matcher.hpp"

namespace aiocoll {

void Matcher::save(Writer to) const {
  to.ranks(departed_);
  to.put(external_rounds_);
  to.count(external_messages_.size());
  for (const auto& [rank, count] : external_messages_) to.put(int16_t(rank), count);

  auto save_uses = [&](std::string_view key, const Uses& uses) {
    to.text(key);
    to.put(int16_t(uses.banned_by));
    to.count(uses.rounds.size());
    for (const auto& round : uses.rounds) {
      to.failure(round->failure);
      to.ranks(round->missing());
    }
  };
  to.count(keyed_.size() + 1);
  save_uses({}, unkeyed_);
  for (const auto& [key, uses] : keyed_) save_uses(key, uses);

  to.put(next_position_);
  for (const auto& [key, channel] : channels_) {
    for (const Channel::Side* side : {&channel.sends, &channel.receives}) {
      for (const auto& [sender, posts] : *side) {
        for (const Post& post : posts) {
          to.text(key);
          to.put(uint8_t(side == &channel.sends), int16_t(post.rank), int16_t(post.peer),
                 post.serial, post.extent, post.position, post.flags);
          to.text(post.signature);
          to.text(post.payload);
          to.failure(post.failure);
        }
      }
    }
  }
}

void Matcher::restore(Reader from, uint64_t now) {
  departed_ = from.ranks();
  expect(!departed_.empty());
  for (const int rank : departed_) has_left_[rank] = true;
  external_rounds_ = from.get<uint64_t>();
  for (size_t left = from.count(); left--;) {
    const int rank = from.rank();
    external_messages_[rank] = from.get<uint64_t>();
  }

  for (size_t keys = from.count(); keys--;) {
    Uses& uses = *find_uses(from.text(), true);
    uses.banned_by = from.rank(-1);
    for (size_t rounds = from.count(); rounds--;) {
      Round& round = uses.rounds.push(std::make_unique<Round>());
      round.failure = from.failure();
      // No verdict is owed for these arrivals, so their serials need only be below any new one.
      round.arrivals.assign(size_, {1, 0, 0, 0, 0});
      for (const int rank : from.ranks()) round.arrivals[rank].serial = 0;
      for (int rank = 0; rank < size_; ++rank) {
        if (!round.arrivals[rank].serial) continue;
        expect(++uses.reached[rank] == uses.rounds.size());
        ++round.count;
      }
      expect(round.failure && round.count < size_);
    }
  }

  next_position_ = from.get<uint64_t>();
  while (!from.empty()) {
    Channel& channel = channels_[std::string(from.text())];
    const bool sending = from.get<uint8_t>();
    Post post{};
    post.rank = from.rank();
    post.peer = from.rank(sending ? 0 : kAnyRank);
    post.serial = from.get<uint64_t>();
    post.time_ns = now;  // The last sequencer's clock was another host's.
    post.extent = from.extent();
    post.position = from.get<uint64_t>();
    post.flags = from.get<uint8_t>();
    post.signature = from.text();
    post.payload = from.text();
    post.failure = from.failure();
    (sending ? channel.sends[post.rank] : channel.receives[post.peer]).push_back(std::move(post));
    ++channel.posts;
  }
}

}  // namespace aiocoll
