// Checks what an endpoint learns from timings: whether to yield its core, and whether to lend.
#include "harness.hpp"

namespace aiocoll {
namespace {

void check_yield_choice() {
  constexpr uint64_t ms = 1000 * us;
  YieldChoice choice;
  uint64_t now = 0;
  auto yield = [&](int times, uint64_t ns) {
    for (int i = 0; i < times; ++i, now += ns) choice.note(now, now + ns);
  };
  // An idle machine, with a hiccup now and then.
  for (int i = 0; i < 3; ++i) {
    yield(20'000, 2 * us);
    yield(1, 2 * ms);
    CHECK(choice.allows(now));
  }
  // Load begins. However long the calm was, the second slow yield starts a pause, as each does then.
  yield(1'000'000, 2 * us);
  yield(1, 3 * ms);
  for (int i = 0; i < 3; ++i) {
    yield(1000, 2 * us);
    yield(1, 3 * ms);
    CHECK(!choice.allows(now + 47 * ms) && choice.allows(now += 48 * ms));
  }
  // The process was stopped.
  yield(1, 60'000 * ms);
  CHECK(!choice.allows(now) && choice.allows(now + 200 * ms));
}

void check_lending_choice() {
  LendingChoice choice;
  // How many of 16 exchanges are lent, of which the even ones take these times.
  auto lent = [&](uint64_t by_loans, uint64_t by_cells, bool able = true) {
    int count = 0;
    for (int i = 0; i < 16; ++i) {
      const bool lends = choice.begin(i % 2 ? Kind::Alltoall : Kind::Allgather, 32, 0);
      choice.end(lends && able, i % 2 ? 1'000'000 : lends ? by_loans : by_cells);
      count += lends;
    }
    return count;
  };
  for (int trial = 0; trial < 8; ++trial) CHECK(lent(1, 100, false) == 1);
  for (int trial = 0; trial < 8; ++trial) CHECK(lent(100, 100) == 1);
  CHECK(lent(1, 100) == 1);  // One trial does not decide.
  CHECK(lent(80, 100) == 14);
  for (int trial = 0; trial < 8; ++trial) CHECK(lent(80, 100) == 15);
  CHECK(lent(10'000, 100) == 15);
  CHECK(lent(120, 100) == 2);
  CHECK(lent(120, 100) == 1);
}

}  // namespace

void check_choices() {
  check_yield_choice();
  check_lending_choice();
}

}  // namespace aiocoll
