// Usage: check [first seed [number of seeds [scenario]]].
// A seed fixes the calls, but not the threads' timing.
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
  for (int r = 0; r < group.size(); ++r) {
    Endpoint& endpoint = group.ranks[r]->endpoint;
    const bool matches = r == 0 || group.setting != kAcrossHosts;
    CHECK(endpoint.counters().remembered == (matches ? bans : 0) && endpoint.waiting().empty());
  }
}

void subgroups(Group& parent, Random& random) {
  parent.open(0, parent.size());
  Group child(1 + random.below(parent.size()), parent.setting, random);
  child.open(0, child.size(), &parent);
  Group grandchild(child.size(), parent.setting, random);
  grandchild.open(0, child.size(), &child);
  auto run_together = [](std::vector<Group*> groups) {
    std::deque<std::vector<Job>> all;
    for (Group* group : groups) group->spawn(all.emplace_back(group->jobs({group->size(), 900 * KiB}, 12)));
    for (Group* group : groups) group->join();
    for (const auto& jobs : all) {
      for (const Job& job : jobs) verify(job, false);
    }
  };
  run_together({&parent, &child, &grandchild});
  for (int r = 0; r < parent.size(); ++r) parent.close(r);
  run_together({&child, &grandchild});
  for (int r = 0; r < child.size(); ++r) child.close(r);
  for (int i = 0; i < 5; ++i) run_together({&grandchild});
}

void full_log(Group& group, Random& random) {
  const int late = group.size() - 1;
  const bool closing = late && random.one_in(3);
  auto jobs = group.jobs({group.size(), 4 * KiB, !closing, !closing, false, 7 * KiB}, 200);
  group.open(0, late);
  group.spawn(0, late, [&](Rank& rank, Random& random) { rank.start(jobs, random); });
  group.join();
  CHECK(!late || group.log_is_full());
  if (closing) group.ranks[0]->endpoint.close({});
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
  const std::string why(7 * KiB, '.');
  for (int i = 0; i < 300; ++i) writer.endpoint.refuse(Kind::Send, "k", 0, Reason::Refused, why);
  Call send, receive;
  send.kind = Kind::Send;
  receive.kind = Kind::Recv;
  send.peer = receive.peer = 0;
  for (Call* call : {&send, &receive}) writer.submit(*call);
  std::this_thread::sleep_for(5ms);
  group.open(1, group.size());
  for (Call* call : {&send, &receive}) writer.await(*call);
  CHECK(send.outcome.code == Code::Done && receive.outcome.code == Code::Received);
}

void expiry(Group& group, Random&) {
  group.options.key_memory_ns = 2'000'000;
  group.open(0, group.size());
  group.ranks[0]->endpoint.ban("banned");
  group.ranks[0]->endpoint.refuse(Kind::Barrier, "refused", kAnyRank, Reason::Refused, "why");
  group.ranks[0]->endpoint.waiting();  // Reads the log, so that the sequencer has stamped them.
  std::this_thread::sleep_for(5ms);
  for (auto& rank : group.ranks) {
    for (const char* key : {"banned", "refused"}) {
      if (group.size() == 1 && key[0] == 'r') continue;  // No rank is missing from that use.
      Call late;
      late.key = key;
      rank->submit(late);
      rank->await(late);
      CHECK(late.outcome.code == Code::Withdrawn && late.outcome.reason == Reason::Key);
    }
  }
  for (auto& rank : group.ranks) CHECK(rank->endpoint.counters().remembered == 0);
}

// One rank closes at a random moment. The others' calls must end without any more help.
void one_leaves(Group& group, Random& random) {
  group.open(0, group.size());
  auto jobs = group.jobs({group.size(), 1500 * KiB, false, false}, 10);
  group.spawn(jobs);
  std::this_thread::sleep_for(random.below(8000) * 1us);
  std::vector<int> lost;
  if (random.one_in(3)) lost.push_back(random.below(group.size()));
  group.close(random.below(group.size()), lost, random.one_in(2));
  group.join();
  for (const Job& job : jobs) verify(job, true);
}

// The binding unmaps the memory as soon as close() returns.
void all_leave(Group& group, Random& random) {
  group.open(0, group.size());
  auto jobs = group.jobs({group.size(), 100 * KiB, false, false}, 40);
  group.spawn(jobs);
  std::this_thread::sleep_for(random.below(3000) * 1us);
  std::thread rival([&] { group.ranks.back()->endpoint.close({}); });
  for (auto& rank : group.ranks) rank->endpoint.close({});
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
  group.close(1);
  group.ranks[0]->await(receive);
  CHECK(receive.outcome.code == Code::Gone && receive.outcome.ranks == std::vector{1});
  CHECK(group.ranks[0]->endpoint.counters().remembered == 0);
}

void streamed_output(Group& group, Random& random) {
  group.open(0, group.size());
  std::vector<Job> jobs;
  jobs.push_back(large_message(group.size(), 8192 * KiB, random));
  group.run(jobs);
}

// Transfers of several slices, some of which share a key, among small calls.
std::vector<Job> sliced_jobs(Group& group, Mix mix) {
  std::vector<Job> jobs = group.jobs(mix, 20);
  mix.large = true;
  mix.twists = mix.any_source = false;
  const bool cells = group.setting == kCellsOnOneHost;
  mix.max_bytes = cells ? 34 * MiB : 13 * MiB;
  for (Job& job : group.jobs(mix, cells ? 2 : 3)) jobs.push_back(std::move(job));
  return jobs;
}

void sliced(Group& group, Random&) {
  if (group.size() > 3) return;  // Each rank has several copies of each buffer.
  group.open(0, group.size());
  auto jobs = sliced_jobs(group, {group.size(), 100 * KiB});
  group.run(jobs);
}

// The rank's close must end the others' calls, whichever of the slices have had their turn.
void leaves_between_slices(Group& group, Random& random) {
  if (group.size() == 1 || group.size() > 3) return;
  group.open(0, group.size());
  auto jobs = sliced_jobs(group, {group.size(), 100 * KiB, false, false});
  const int leaver = random.below(group.size());
  const uint64_t moves = 2 + random.below(4);
  group.spawn(jobs);
  for (int i = 0; i < 5000 && group.ranks[leaver]->endpoint.counters().moves < moves; ++i) {
    std::this_thread::sleep_for(100us);
  }
  group.close(leaver, {}, random.one_in(2));
  group.join();
  for (const Job& job : jobs) verify(job, true);
}

// Sequencers close, in turn or together, and no message between the other ranks is the worse.
void handovers(Group& group, Random& random) {
  if (group.size() < 3) return;
  group.open(0, group.size());
  Mix mix{group.size(), 100 * KiB};
  mix.leavers = 1 + random.below(group.size() - 2);
  auto jobs = random.one_in(4) ? sliced_jobs(group, mix) : group.jobs(mix, 150);
  group.spawn(jobs);
  for (int r = 0; r < mix.leavers; ++r) {
    group.spawn(r, r + 1, [&group, r](Rank&, Random& random) {
      std::this_thread::sleep_for(random.below(random.one_in(2) ? 300 : 20'000) * 1us);
      group.close(r, {}, random.one_in(2));
    });
  }
  group.join();
  for (const Job& job : jobs) verify(job, false);
}

// Until the sequencer is open nothing is acknowledged, so the other ranks fill their windows.
void full_window(Group& group, Random& random) {
  group.open(1, group.size());
  auto jobs = group.jobs({group.size(), 4 * KiB, true, true, false, 7 * KiB}, 400);
  group.spawn(1, group.size(), [&](Rank& rank, Random& r) { rank.start(jobs, r); });
  group.join();
  group.open(0, 1);
  group.ranks[0]->start(jobs, random);
  group.spawn(0, group.size(), [&](Rank& rank, Random& r) { rank.await(jobs, r); });
  group.join();
  for (const Job& job : jobs) verify(job, false);
}

// Nobody polls, so the progress threads must find every call, at whichever pace the last one set.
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

#if defined(__SANITIZE_ADDRESS__)
constexpr int kFuzzedGroups = 1000;
#else
constexpr int kFuzzedGroups = 50;
#endif

struct Scenario {
  const char* name;
  Script* run;
  int repeats;
  int settings = kCellsOnOneHost;
};

constexpr int kEverywhere = kCellsOnOneHost | kEngineOnOneHost | kAcrossHosts;

constexpr Scenario kScenarios[] = {
    {"mixture", mixture, 1, kEverywhere},
    {"subgroups", subgroups, 1, kCellsOnOneHost | kEngineOnOneHost},
    {"full log", full_log, 1},
    {"idle readers", idle_readers, 1},
    {"expiry", expiry, 1, kCellsOnOneHost | kAcrossHosts},
    {"one leaves", one_leaves, 2, kEverywhere},
    {"all leave", all_leave, 3, kEverywhere},
    {"abandoned receive", abandoned_receive, 1, kCellsOnOneHost | kAcrossHosts},
    {"streamed output", streamed_output, 1},
    {"unasked", unasked, 1, kEverywhere},
    {"sliced", sliced, 1, kEverywhere},
    {"leaves between slices", leaves_between_slices, 1, kEverywhere},
    {"handovers", handovers, 6, kAcrossHosts},
    {"full window", full_window, 1, kAcrossHosts},
    {"loans", loans, 2},
    {"refused loans", refused_loans, 2},
    {"after a refusal", after_refusal, 1},
    {"foreign lender", foreign_lender, 1},
    {"lender aborts", lender_aborts, 1},
    {"leaves while lending", leaves_while_lending, 1},
    {"direct launches", direct_launches, 3, kEverywhere},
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
  auto wanted = [&](std::string_view name) { return count <= 3 || name == arguments[3]; };
  if (wanted("kernels")) {
    check_kernels();
    check_copies();
    check_step_length();
  }
  choose_simd(nullptr);
  if (wanted("choices")) check_choices();
  int fuzzed = 0, broken = 0;
  for (int seed = first; seed < first + seeds; ++seed) {
    auto begin = [&](const char* name, int setting) {
      std::snprintf(context, sizeof context, "%s, setting %d, seed %d", name, setting, seed);
      return Random(std::hash<std::string_view>()(context));
    };
    if (Random random = begin("claims", 0); wanted("claims")) check_claims(random);
    if (Random random = begin("scopes", 0); wanted("scopes")) check_scopes(random);
    if (Random random = begin("fuzz", 0); wanted("fuzz")) {
      broken += fuzz(kFuzzedGroups, random);
      fuzzed += kFuzzedGroups;
    }
    for (const Scenario& scenario : kScenarios) {
      for (const Setting setting : {kCellsOnOneHost, kEngineOnOneHost, kAcrossHosts}) {
        if (!(scenario.settings & setting) || !wanted(scenario.name)) continue;
        Random random = begin(scenario.name, setting);
        for (int i = 0; i < scenario.repeats; ++i) {
          Group group(1 + seed % 5, setting, random);
          scenario.run(group, random);
        }
      }
    }
  }
  std::printf("fuzz: %d groups, of which %d broke\n%d seeds passed\n", fuzzed, broken, seeds);
}
