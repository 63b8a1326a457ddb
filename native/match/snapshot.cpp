// The matcher's state, as a sequencer that closes hands it to the next.
#include "match/matcher.hpp"

namespace aiocoll {

void Matcher::save(Writer to) const {
  to.ranks(departed_);
  to.put(external_rounds_);
  to.count(external_messages_.size());
  for (const auto& [rank, count] : external_messages_) to.put(int16_t(rank), count);
  to.put(next_position_);
  retired_scopes_.save(to);  // Their messages could still pair. Keys are only for collectives.
  save(to, outer_);
  for (const auto& [name, scope] : scopes_) {
    for (const auto& use : scope.uses) {
      to.text(name);
      for (const ScopeUse::State state : use->ranks) to.put(state);
      to.put(uint8_t(use->has_children));
      to.put(int16_t(use->first_exit));
      to.failure(use->failure);
      to.count(use->watchers.size());
      for (const Watcher& each : use->watchers) {
        to.put(int16_t(each.rank), each.serial, uint8_t(each.drains));
      }
      save(to, *use);
    }
  }
}

void Matcher::save(Writer& to, const Space& space) const {
  auto save_uses = [&](std::string_view key, const Uses& uses) {
    to.text(key);
    to.put(int16_t(uses.banned_by));
    to.count(uses.rounds.size());
    for (const auto& round : uses.rounds) {
      to.failure(round->failure);
      to.ranks(round->missing());
    }
  };
  to.count(space.keyed.size() + (&space == &outer_));
  if (&space == &outer_) save_uses({}, unkeyed_);
  for (const auto& [key, uses] : space.keyed) save_uses(key, uses);

  size_t count = 0;
  for (const auto& [key, channel] : space.channels) count += channel.posts;
  to.count(count);
  for (const auto& [key, channel] : space.channels) {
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
  next_position_ = from.get<uint64_t>();
  retired_scopes_.restore(from);
  restore_space(from, now);
  while (!from.empty()) {
    Scope& scope = find_or_add_scope(from.text())->second;
    scope.used_ns = now;
    ScopeUse& use = add_use(scope);
    use.ended = 0;
    for (int rank = 0; rank < size_; ++rank) {
      use.ranks[rank] = from.up_to(ScopeUse::Departed);
      use.ended += use.ranks[rank] >= ScopeUse::Exited;
      if (use.ranks[rank] == ScopeUse::Exited) expect(++scope.exits[rank] == scope.uses.size());
    }
    use.has_children = from.get<uint8_t>();
    use.first_exit = from.rank(-1);
    use.failure = from.failure();
    for (size_t left = from.count(); left--;) {
      const Caller caller{from.rank(), from.get<uint64_t>(), nullptr};
      use.watchers.push_back({caller, bool(from.get<uint8_t>())});
    }
    const Entered entered(*this, use);
    restore_space(from, now);
  }
}

void Matcher::restore_space(Reader& from, uint64_t now) {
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

  for (size_t posts = from.count(); posts--;) {
    Channel& channel = space_->channels[std::string(from.text())];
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
    post.keep();
    (sending ? channel.sends[post.rank] : channel.receives[post.peer]).push_back(std::move(post));
    ++channel.posts;
  }
}

}  // namespace aiocoll
