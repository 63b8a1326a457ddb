// Compares the index of memory claims with a model that keeps a bit for each byte.
#include "python/claims.hpp"

#include <bitset>
#include <list>

#include "harness.hpp"

namespace aiocoll {
namespace {

constexpr size_t kBytes = 512;
using Bytes = std::bitset<kBytes>;

struct User {
  Claims::Claim claim;
  Bytes used, written;
  std::set<const User*> after;  // the calls that it waits for, directly or not

  bool races(const User& other) const {
    return (written & other.used).any() || (used & other.written).any();
  }

  void add(const Span& span) {
    Claims::add(claim, span, this);
    for (size_t at = span.begin; at < span.end; ++at) {
      if (span.period && (at - span.begin) % span.period >= span.width) continue;
      used[at] = true;
      if (span.written) written[at] = true;
    }
  }
};

// On a coarse grid, spans often touch or are the same.
Span random_span(size_t grid, bool strided, Random& random) {
  const size_t begin = random.below(kBytes / 2 / grid) * grid;
  const bool written = random.one_in(2);
  if (!strided) {
    const size_t bytes = random.below(2 << random.below(8)) / grid * grid;
    return {begin, begin + bytes, 0, bytes, written};
  }
  const size_t period = 4 * (1 + random.below(4)), width = 1 + random.below(3);
  return {begin, begin + period * (1 + random.below(3)) + width, period, width, written};
}

void check_one_sequence(Random& random) {
  const size_t grid = 1 << random.below(7);
  const bool strides = random.one_in(2);
  Claims claims;
  std::list<User> users;
  auto end = [&](std::list<User>::iterator user) {
    claims.erase(user->claim);
    for (User& other : users) other.after.erase(&*user);
    users.erase(user);
  };
  for (int step = 0; step < 100; ++step) {
    if (!users.empty() && random.one_in(2)) {
      const auto user = std::next(users.begin(), random.below(users.size()));
      if (user->after.empty()) end(user);
      continue;
    }
    User& user = users.emplace_back();
    for (int spans = 1 + random.below(3); spans--;) {
      user.add(random_span(grid, strides && random.one_in(2), random));
    }
    claims.find(user.claim, [&](void* owner) {
      const User& other = *static_cast<User*>(owner);
      CHECK(&other != &user && (strides || user.races(other)));
      user.after.insert(&other);
      user.after.insert(other.after.begin(), other.after.end());
    });
    for (const User& other : users) {
      CHECK(&other == &user || !user.races(other) || user.after.count(&other));
    }
    claims.insert(user.claim);
  }
  while (!users.empty()) end(users.begin());
  CHECK(claims.empty());
}

}  // namespace

void check_claims(Random& random) {
  for (int i = 0; i < 100; ++i) check_one_sequence(random);
}

}  // namespace aiocoll
