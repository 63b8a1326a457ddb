// Usage: check [first seed [number of seeds]]. A seed fixes the calls, but not the threads' timing.
#include "group.hpp"

namespace aiocoll {
namespace {

using namespace std::chrono_literals;

char context[80] = "kernels";

void mixture(Group& group, Random&) {
  group.open(0, group.size());
  size_t bans = 0;
  auto run = [&](size_t max_bytes, int count) {
    auto jobs = group.jobs({group.size(), max_bytes}, count);
    group.run(jobs);
    for (const Job& job : jobs) {
      for (const Call& call : job) bans += call.twist == Call::Ban;
    }
  };
  run(3000 * KiB, 4);
  run(200 * KiB, 30);
  run(4 * KiB, 200);
  // With nothing else going on, no later call makes up for a lost wake-up.
  for (int i = 0; i < 15; ++i) run(200 * KiB, 1);
  group.barrier();
  for (auto& rank : group.ranks) {
    CHECK(rank->engine.counters().remembered == bans && rank->engine.waiting().empty());
  }
}

void full_log(Group& group, Random& random) {
  const int late = group.size() - 1;
  const bool closing = late && random.one_in(3);
  auto jobs = group.jobs({group.size(), 4 * KiB, !closing, !closing, false, 7 * KiB}, 200);
  group.open(0, late);
  group.spawn(0, late, [&](Rank& rank, Random& random) { rank.start(jobs, random); });
  group.join();
  CHECK(!late || group.log_is_full());
  if (closing) group.ranks[0]->engine.close({});
  group.open(late, late + 1);
  group.spawn(0, late, [&](Rank& rank, Random& random) { rank.await(jobs, random); });
  group.ranks[late]->start(jobs, random);
  group.ranks[late]->await(jobs, random);
  group.join();
  for (const Job& job : jobs) verify(job, closing);
}

// Rank 0 writes several laps of the log, which the others must read although they make no calls.
void idle_readers(Group& group, Random&) {
  group.open(0, 1);
  Rank& writer = *group.ranks[0];
  for (int i = 0; i < 300; ++i) writer.engine.refuse(Kind::Send, "k", 0, std::string(7 * KiB, '.'));
  Call send, receive;
  send.kind = Kind::Send;
  receive.kind = Kind::Recv;
  send.peer = receive.peer = 0;
  for (Call* call : {&send, &receive}) writer.submit(*call);
  std::this_thread::sleep_for(5ms);
  group.open(1, group.size());
  for (Call* call : {&send, &receive}) writer.await(*call);
  CHECK(send.outcome.code == Outcome::Done && receive.outcome.code == Outcome::Received);
}

void expiry(Group& group, Random&) {
  group.options.key_memory_ns = 2'000'000;
  group.open(0, group.size());
  group.ranks[0]->engine.ban("banned");
  group.ranks[0]->engine.refuse(Kind::Barrier, "refused", kAnyRank, "why");
  std::this_thread::sleep_for(5ms);
  for (auto& rank : group.ranks) {
    for (const char* key : {"banned", "refused"}) {
      if (group.size() == 1 && key[0] == 'r') continue;  // No rank is missing from that use.
      Call late;
      late.key = key;
      rank->submit(late);
      rank->await(late);
      CHECK(late.outcome.code == Outcome::Withdrawn && late.outcome.reason == Reason::Key);
    }
  }
  for (auto& rank : group.ranks) CHECK(rank->engine.counters().remembered == 0);
}

// One rank closes at a random moment. The others' calls must end without any more help.
void one_leaves(Group& group, Random& random) {
  group.open(0, group.size());
  auto jobs = group.jobs({group.size(), 1500 * KiB, false, false}, 10);
  group.spawn(jobs);
  std::this_thread::sleep_for(random.below(8000) * 1us);
  std::vector<int> lost;
  if (random.one_in(3)) lost.push_back(random.below(group.size()));
  group.ranks[random.below(group.size())]->engine.close(lost);
  group.join();
  for (const Job& job : jobs) verify(job, true);
}

// The binding unmaps the memory as soon as close() returns.
void all_leave(Group& group, Random& random) {
  group.open(0, group.size());
  auto jobs = group.jobs({group.size(), 100 * KiB, false, false}, 40);
  group.spawn(jobs);
  std::this_thread::sleep_for(random.below(3000) * 1us);
  std::thread rival([&] { group.ranks.back()->engine.close({}); });
  for (auto& rank : group.ranks) rank->engine.close({});
  group.forbid_memory();
  rival.join();
  group.join();
  for (const Job& job : jobs) verify(job, true);
}

// Receives that the departure of their sender ends must not be remembered.
void abandoned_receive(Group& group, Random&) {
  if (group.size() == 1) return;
  group.open(0, 2);
  Call receive;
  receive.kind = Kind::Recv;
  receive.peer = 1;
  group.ranks[0]->submit(receive);
  group.ranks[1]->engine.close({});
  group.ranks[0]->await(receive);
  CHECK(receive.outcome.code == Outcome::Gone && receive.outcome.ranks == std::vector{1});
  CHECK(group.ranks[0]->engine.counters().remembered == 0);
}

void streamed_output(Group& group, Random& random) {
  group.open(0, group.size());
  std::vector<Job> jobs;
  jobs.push_back(large_message(group.size(), 8192 * KiB, random));
  group.run(jobs);
}

// Nobody polls, so the engine threads must find every call, at whichever pace the last one set.
void unasked(Group& group, Random& random) {
  group.open(0, group.size());
  for (int i = 0; i < 8; ++i) {
    auto jobs = group.jobs({group.size(), 32 * KiB, false}, 1 + random.below(3));
    for (Job& job : jobs) {
      for (Call& call : job) group.ranks[call.rank]->submit(call);
    }
    for (Job& job : jobs) {
      for (Call& call : job) group.ranks[call.rank]->await(call);
      verify(job, false);
    }
  }
}

struct Scenario {
  const char* name;
  Script* run;
  int repeats;
};

constexpr Scenario kScenarios[] = {
    {"mixture", mixture, 1},
    {"full log", full_log, 1},
    {"idle readers", idle_readers, 1},
    {"expiry", expiry, 1},
    {"one leaves", one_leaves, 2},
    {"all leave", all_leave, 3},
    {"abandoned receive", abandoned_receive, 1},
    {"streamed output", streamed_output, 1},
    {"unasked", unasked, 1},
    {"loans", loans, 1},
    {"refused loans", refused_loans, 2},
    {"foreign lender", foreign_lender, 1},
    {"lender aborts", lender_aborts, 1},
    {"leaves while lending", leaves_while_lending, 1},
};

}  // namespace

void give_up(const char* condition, const char* file, int line) {
  std::fprintf(stderr, "%s:%d: %s is false (%s)\n", file, line, condition, context);
  std::abort();
}

}  // namespace aiocoll

int main(int count, char** arguments) {
  using namespace aiocoll;
  const int first = count > 1 ? std::atoi(arguments[1]) : 0;
  const int seeds = count > 2 ? std::atoi(arguments[2]) : 10;
  check_kernels();
  check_copies();
  check_step_length();
  choose_simd(nullptr);
  for (int seed = first; seed < first + seeds; ++seed) {
    Random random(seed);
    for (const Scenario& scenario : kScenarios) {
      std::snprintf(context, sizeof context, "%s, seed %d", scenario.name, seed);
      for (int i = 0; i < scenario.repeats; ++i) {
        Group group(1 + seed % 5, random);
        scenario.run(group, random);
      }
    }
  }
  std::printf("engine: %d seeds passed\n", seeds);
}
