// Scopes. The calls in one pair only with each other, and all that the matcher has of them is freed
// when the last rank has exited it.
#include "match/matcher.hpp"

namespace aiocoll {

constexpr char kEndOfService = '\xfe';  // In a scope's name, between a service's and a call's.

void Matcher::apply_in_scope(const Record& record, Op* mine) {
  if (record.time_ns > retire_scopes_ns_) retire_scopes(record.time_ns);
  const auto [name, inner] = split_scoped(record.key());
  const Caller caller{record.rank, record.serial, mine};
  const bool is_call = record.type == Record::Call, is_barrier = record.kind == Kind::Barrier;
  if (const int by = retired_scopes_.given_up_by(name); by >= 0) {
    if (is_call) verdicts_.failed(caller, {Code::Withdrawn, by, Reason::Key, {}, {}});
    return;
  }

  const bool drains = is_call && is_barrier && inner == kDrained;
  const bool looks_back =
      drains || record.type == Record::Withdrawal || (record.type == Record::Ban && record.number);
  const auto entry = looks_back ? scopes_.find(lookup_.assign(name)) : find_or_add_scope(name);
  if (entry == scopes_.end()) return drains ? verdicts_.failed(caller, {}) : void();
  Scope& scope = entry->second;
  scope.used_ns = record.time_ns;
  const size_t exits = scope.exits[record.rank];

  if (record.type == Record::Withdrawal) {
    // The call may be from before the rank's exit, or from after it.
    if (exits) withdraw_in(*scope.uses[exits - 1], record);
    if (exits < scope.uses.size()) withdraw_in(*scope.uses[exits], record);
    return;
  }
  if (looks_back && !exits) return drains ? verdicts_.failed(caller, {}) : void();
  if (!looks_back && exits == scope.uses.size()) add_use(scope);
  ScopeUse& use = *scope.uses[exits - looks_back];
  if (use.ranks[record.rank] == ScopeUse::Absent) use.ranks[record.rank] = ScopeUse::Inside;

  if (record.type == Record::Ban) return ban_scope(use, record);
  if (record.type == Record::Exit) {
    ++scope.exits[record.rank];
    exit_scope(use, record);
    if (use.ended == size_ && use.has_children) free_children(name);
    if (free_finished(scope)) scopes_.erase(entry);
  } else if (drains || (is_call && is_barrier && inner == kOutcome)) {
    use.watchers.push_back({caller, drains});
    tell_watchers(use);
  } else if (use.failure) {
    if (is_call) verdicts_.failed(caller, use.failure);
  } else {
    const Entered entered(*this, use);
    is_message(record.kind) ? post(record, mine) : arrive(record, mine);
  }
}

Matcher::Scopes::iterator Matcher::find_or_add_scope(std::string_view name) {
  const auto [entry, added] = scopes_.try_emplace(lookup_.assign(name));
  if (added) entry->second.exits.resize(size_);
  return entry;
}

Matcher::ScopeUse& Matcher::add_use(Scope& scope) {
  ScopeUse& use = *scope.uses.emplace_back(std::make_unique<ScopeUse>());
  use.ranks.resize(size_);
  for (const int rank : departed_) use.ranks[rank] = ScopeUse::Departed;
  use.ended = departed_.size();
  return use;
}

void Matcher::exit_scope(ScopeUse& use, const Record& record) {
  use.ranks[record.rank] = ScopeUse::Exited;
  ++use.ended;
  use.has_children |= record.number != 0;
  if (use.first_exit < 0) use.first_exit = record.rank;
  const Entered entered(*this, use);
  for (auto& [key, uses] : use.keyed) {
    for (size_t index = uses.reached[record.rank]; index < uses.rounds.size(); ++index) {
      cancel(uses.rounds[index], exited(record.rank));
    }
  }
  drop_posts_of(kAnyRank);
  tell_watchers(use);
}

void Matcher::ban_scope(ScopeUse& use, const Record& record) {
  if (use.failure) return;
  const bool late = record.reason == Reason::Deadline;
  use.failure = withdrawal(record, late ? awaited_in(use) : std::vector<int>());
  for (auto& [key, uses] : use.keyed) {
    for (auto& round : uses.rounds) cancel(*round, use.failure);
  }
  for_each_open_post(use, [&](const Post& post, bool) { verdicts_.failed(post, use.failure); });
  use.keyed.clear();
  use.channels.clear();
  tell_watchers(use);
}

void Matcher::withdraw_in(ScopeUse& use, const Record& record) {
  const Entered entered(*this, use);
  is_message(record.kind) ? withdraw_post(record) : withdraw_round(record);
  auto& watchers = use.watchers;
  const auto found = std::find_if(watchers.begin(), watchers.end(), [&](const Watcher& each) {
    return each.rank == record.rank && each.serial == record.serial;
  });
  if (found == watchers.end()) return;
  verdicts_.failed(*found, withdrawal(record, use.unfinished()));
  watchers.erase(found);
}

// The ranks that hold it up: best those that are waited for, and do not wait in turn.
std::vector<int> Matcher::awaited_in(const ScopeUse& use) const {
  std::vector<bool> awaited(size_), waits(size_), has_message(size_);
  for (const auto& [key, uses] : use.keyed) {
    for (const auto& round : uses.rounds) {
      for (int rank = 0; rank < size_ && !round->failure; ++rank) {
        (round->arrivals[rank].serial ? waits : awaited)[rank] = true;
      }
    }
  }
  for_each_open_post(use, [&](const Post& post, bool sending) {
    if (!sending) waits[post.rank] = true;
    if (post.peer != kAnyRank) (sending ? has_message : awaited)[post.peer] = true;
  });
  std::vector<int> idle, any, unread;
  for (int rank = 0; rank < size_; ++rank) {
    if (awaited[rank] && !waits[rank]) idle.push_back(rank);
    if (awaited[rank]) any.push_back(rank);
    if (has_message[rank]) unread.push_back(rank);
  }
  return !idle.empty() ? idle : !any.empty() ? any : !unread.empty() ? unread : use.unfinished();
}

std::vector<int> Matcher::missing_in_scope(std::string_view key, int rank, uint64_t serial) {
  const auto entry = scopes_.find(lookup_.assign(split_scoped(key).first));
  if (entry == scopes_.end()) return {};
  const auto& uses = entry->second.uses;
  const size_t exits = entry->second.exits[rank];
  for (size_t index = exits ? exits - 1 : 0; index <= exits && index < uses.size(); ++index) {
    ScopeUse& use = *uses[index];
    for (const Watcher& each : use.watchers) {
      if (each.rank == rank && each.serial == serial) return use.unfinished();
    }
    const Entered entered(*this, use);
    const Round* round = find_round(find_uses(key, false), rank, serial);
    if (round && !round->failure) return round->missing();
  }
  return {};
}

void Matcher::tell_watchers(ScopeUse& use) {
  if (use.watchers.empty()) return;
  const bool departed =
      !departed_.empty() && std::count(use.ranks.begin(), use.ranks.end(), ScopeUse::Departed);
  auto told = [&](const Watcher& watcher) {
    if (!watcher.drains && use.failure) verdicts_.failed(watcher, use.failure);
    else if (!watcher.drains && departed) verdicts_.failed(watcher, gone(departed_));
    else if (use.ended == size_) verdicts_.failed(watcher, {});
    else return false;
    return true;
  };
  auto& all = use.watchers;
  all.erase(std::remove_if(all.begin(), all.end(), told), all.end());
}

// True if no use is left. A rank exits uses in order, so those that have finished are the oldest.
bool Matcher::free_finished(Scope& scope) {
  while (!scope.uses.empty() && scope.uses.front()->ended == size_) {
    scope.uses.pop_front();
    for (uint32_t& exits : scope.exits) exits -= exits > 0;
  }
  return scope.uses.empty();
}

// A rank that never heard of one of them would never exit it.
void Matcher::free_children(std::string_view parent) {
  for (auto entry = scopes_.begin(); entry != scopes_.end();) {
    const bool is_child = entry->first.size() > parent.size() && starts_with(entry->first, parent);
    if (!is_child) {
      ++entry;
      continue;
    }
    for (auto& use : entry->second.uses) {
      Record ban{};
      ban.rank = std::max(use->first_exit, 0);
      ban.reason = Reason::Left;
      use->ended = size_;
      ban_scope(*use, ban);
      tell_watchers(*use);
    }
    entry = scopes_.erase(entry);
  }
}

void Matcher::leave_scopes(int rank) {
  std::vector<std::string> parents;
  for (auto entry = scopes_.begin(); entry != scopes_.end();) {
    Scope& scope = entry->second;
    for (auto& use : scope.uses) {
      if (use->ranks[rank] != ScopeUse::Exited) use->ranks[rank] = ScopeUse::Departed, ++use->ended;
      const Entered entered(*this, *use);
      leave_space(rank);
      tell_watchers(*use);
    }
    if (scope.uses.front()->ended == size_ && scope.uses.front()->has_children) {
      parents.push_back(entry->first);
    }
    entry = free_finished(scope) ? scopes_.erase(entry) : std::next(entry);
  }
  for (const std::string& parent : parents) free_children(parent);
}

// Of scopes that some rank never entered. As with a key, a later call could be a late one or a new
// request, so it must meet neither.
void Matcher::retire_scopes(uint64_t time_ns) {
  retire_scopes_ns_ = time_ns + memory_ns_ / 2;
  auto is_live = [](const std::unique_ptr<ScopeUse>& use) {
    bool live = !use->watchers.empty() ||
                std::count(use->ranks.begin(), use->ranks.end(), ScopeUse::Inside);
    for_each_open_post(*use, [&](const Post&, bool) { live = true; });
    for (const auto& [key, uses] : use->keyed) {
      for (const auto& round : uses.rounds) live |= !round->failure;
    }
    return live;
  };
  // A served call ends with its service at the latest, and its handler may work for any time
  // before the log hears from it. Its name also comes again in the service's next block.
  auto is_served_call = [](std::string_view name) {
    return name.find(kEndOfService) < name.size() - 1;
  };
  for (auto entry = scopes_.begin(); entry != scopes_.end();) {
    const auto& [name, scope] = *entry;
    if (scope.used_ns + memory_ns_ >= time_ns || is_served_call(name) ||
        std::any_of(scope.uses.begin(), scope.uses.end(), is_live)) {
      ++entry;
    } else {
      retired_scopes_.add(name, std::max(scope.uses.front()->first_exit, 0));
      entry = scopes_.erase(entry);
    }
  }
}

}  // namespace aiocoll
