// Large exchanges, in which ranks read each other's inputs through the kernel.
#include "group.hpp"

namespace aiocoll {
namespace {

using namespace std::chrono_literals;

constexpr size_t kLeastLent = 4096 * KiB;

// While it lives, `allows` is asked before each read, with the memory that is about to be read.
struct Gate {
  explicit Gate(std::function<bool(const iovec&)> allows) : allows(allows) { current = this; }
  ~Gate() { current = nullptr; }

  static inline std::atomic<Gate*> current;
  const std::function<bool(const iovec&)> allows;
};

std::vector<Job> one_exchange(int size, bool even, Random& random) {
  const Kind kind = random.one_in(2) ? Kind::Allgather : Kind::Alltoall;
  const size_t total = random.one_in(6) ? 2 * kLeastLent : kLeastLent;  // the larger is streamed
  const size_t block_bytes = total / size + 1 + random.below(200 * KiB);
  std::vector<Job> jobs;
  jobs.push_back(large_exchange(kind, size, block_bytes, even, random));
  return jobs;
}

// Loans must leave no trace in the transfers that follow, which use the same cells.
void run_among_others(Group& group, bool even, Random& random) {
  auto jobs = one_exchange(group.size(), even, random);
  for (Job& job : group.jobs({group.size(), 600 * KiB}, 4)) jobs.push_back(std::move(job));
  jobs.push_back(large_exchange(Kind::Allgather, group.size(), 600 * KiB, false, random));
  group.run(jobs);
}

template <class Condition>
void wait_until(Condition holds) {
  const auto deadline = std::chrono::steady_clock::now() + 30s;
  while (!holds()) {
    CHECK(std::chrono::steady_clock::now() < deadline);
    std::this_thread::sleep_for(200us);
  }
}

}  // namespace

void loans(Group& group, Random& random) {
  group.open(0, group.size());
  std::atomic<int> reads = 0;
  const Gate gate([&](const iovec&) { return ++reads; });
  run_among_others(group, random.one_in(2), random);
  CHECK((reads.exchange(0) > 0) == (group.size() > 1));
  // Only the first exchange of a trial lends, until loans have proved quicker.
  run_among_others(group, random.one_in(2), random);
  CHECK(reads == 0);
  CHECK(!group.segment().lending_refused());
}

// The kernel refuses the first read, or one in the middle of the transfer.
void refused_loans(Group& group, Random& random) {
  if (group.size() == 1) return;
  group.open(0, group.size());
  // Each borrower reads each loan in at least two parts.
  const int refused = random.one_in(3) ? 0 : 1 + random.below(2 * (group.size() - 1) - 1);
  std::atomic<int> reads = 0;
  const Gate gate([&](const iovec&) { return reads++ != refused; });
  run_among_others(group, random.one_in(2), random);
  CHECK(group.segment().lending_refused());
}

// After a refusal nothing is lent, not even in a trial.
void after_refusal(Group& group, Random& random) {
  group.open(0, group.size());
  group.segment().lending_refused() = true;
  std::atomic<int> reads = 0;
  const Gate gate([&](const iovec&) { return ++reads; });
  auto jobs = one_exchange(group.size(), true, random);
  group.run(jobs);
  CHECK(reads == 0);
}

// As from another pid namespace: the read succeeds, but not in the process that holds the proof.
void foreign_lender(Group& group, Random& random) {
  if (group.size() == 1) return;
  group.open(0, group.size());
  const Segment segment = group.segment();
  segment.state(0).proof_at = segment.state(1).proof_at;
  run_among_others(group, true, random);
  CHECK(segment.lending_refused());
}

// Rank 0 has done all its part and aborts, and its caller reuses the input, while the others stand
// before their last read of it. Only the proof tells them that they got the wrong bytes.
void lender_aborts(Group& group, Random& random) {
  if (group.size() == 1) return;
  group.open(0, group.size());
  // The last step is a short one, and starts a read of its own.
  Job job = large_exchange(Kind::Allgather, group.size(), 2048 * KiB + 100, true, random);
  Rank& lender = *group.ranks[0];
  lender.submit(job[0]);
  const Piece loan = job[0].op->inputs.list[0];
  const auto still_mapped = std::move(job[0].memory);
  std::atomic<int> held = 0;
  std::atomic<bool> overwritten = false;
  const Gate gate([&](const iovec& there) {
    if (static_cast<char*>(there.iov_base) + there.iov_len != loan.data + loan.bytes) return true;
    ++held;
    wait_until([&] { return overwritten.load(); });
    return true;
  });
  for (int r = 1; r < group.size(); ++r) group.ranks[r]->submit(job[r]);
  const RankState& state = group.segment().state(0);
  wait_until([&] { return held == group.size() - 1 && state.consumed == state.filled; });
  lender.endpoint.close({});
  lender.await(job[0]);
  CHECK(job[0].outcome.code == Code::Aborted);
  overwritten = true;
  for (int r = 1; r < group.size(); ++r) group.ranks[r]->await(job[r]);
  verify(job, true);
  for (int r = 1; r < group.size(); ++r) {
    CHECK(job[r].outcome.code == Code::Lost && job[r].outcome.ranks == std::vector{0});
  }
}

// One rank closes once reading has begun. The others' calls must end, and never wrongly.
void leaves_while_lending(Group& group, Random& random) {
  if (group.size() == 1) return;
  group.open(0, group.size());
  std::atomic<size_t> reads = 0;
  const Gate gate([&](const iovec&) { return ++reads; });
  auto jobs = one_exchange(group.size(), random.one_in(2), random);
  group.spawn(jobs);
  const size_t enough = 1 + random.below(2 * (group.size() - 1));
  wait_until([&] { return reads >= enough; });
  group.ranks[random.below(group.size())]->endpoint.close({});
  group.join();
  verify(jobs[0], true);
}

}  // namespace aiocoll

extern "C" decltype(process_vm_readv) __real_process_vm_readv;

extern "C" ssize_t __wrap_process_vm_readv(pid_t pid, const iovec* here, unsigned long here_count,
                                           const iovec* there, unsigned long there_count,
                                           unsigned long flags) {
  const aiocoll::Gate* gate = aiocoll::Gate::current;
  if (!gate || gate->allows(there[0])) {
    return __real_process_vm_readv(pid, here, here_count, there, there_count, flags);
  }
  errno = EPERM;
  return -1;
}
