// Checks what an endpoint learns from timings: whether to yield its core, and whether to lend.
#include <sys/mman.h>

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

// A rank that cannot lend in a trial learns nothing about loans from it.
void check_trial_without_loans() {
  constexpr size_t kBytes = 4 * MiB;
  const size_t bytes = Segment(nullptr, 1).bytes();
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CHECK(memory != MAP_FAILED);
  const Segment segment(static_cast<char*>(memory), 1);
  std::string input(kBytes, 'x'), output(kBytes, '?');
  Op op;  // An uneven one: its block is shorter than the extent.
  op.kind = Kind::Allgather;
  op.inputs.add(input.data(), kBytes / 8, Dtype::U8);
  op.outputs.add(output.data(), kBytes / 8, Dtype::U8);
  Scratch scratch;
  for (uint64_t exchange = 0; exchange < 2; ++exchange) {
    Transfer transfer(segment, 0, &op, &op, 0, kBytes, exchange * kBytes);
    for (int step = 0; !transfer.done(); ++step) {
      if (step == 30) std::this_thread::sleep_for(std::chrono::milliseconds(20));  // of 32
      CHECK(transfer.advance(scratch));
    }
  }
  CHECK(scratch.lending.begin(32) == 0);
  munmap(memory, bytes);
}

}  // namespace

void check_choices() {
  check_yield_choice();
  check_trial_without_loans();
}

}  // namespace aiocoll
