// Threads stand in for ranks, so that the sanitizers see both sides of the shared memory.
#pragma once

#include <cstdio>
#include <random>

#include "endpoint/endpoint.hpp"

#define CHECK(condition) ((condition) ? void() : aiocoll::give_up(#condition, __FILE__, __LINE__))

namespace aiocoll {

[[noreturn]] void give_up(const char* condition, const char* file, int line);

struct Random : std::mt19937_64 {
  using std::mt19937_64::mt19937_64;
  size_t below(size_t limit) { return (*this)() % limit; }
  bool one_in(size_t n) { return below(n) == 0; }
};

constexpr size_t kElementBytes[] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8};  // by Dtype

using Buffers = std::vector<std::string>;

// One rank's part in a job.
struct Call {
  enum Twist { None, Disagree, Withdraw, Refuse, Ban };

  int rank = 0, peer = kAnyRank;
  Kind kind = Kind::Barrier;
  Reduction reduction = Reduction::Sum;
  Twist twist = None;
  std::string key, signature;
  bool last_step = false;
  bool in_a_row = false;      // its inputs are cut from one buffer, and so are its outputs
  std::vector<Dtype> dtypes;  // of the buffers of a reduction
  Buffers inputs, outputs, wanted_inputs, wanted_outputs;

  // These exist only while the endpoint has the call, so that a later use is a sanitizer's report.
  std::unique_ptr<Op> op;
  std::vector<std::unique_ptr<char[]>> memory;

  Outcome outcome;
  Buffers final_inputs, final_outputs;
};

// Calls that meet: a collective, a message, or several messages to any-source receives.
using Job = std::vector<Call>;

struct Mix {
  int size;
  size_t max_bytes;
  bool twists = true;
  bool any_source = true;
  bool withdrawn_receives = true;  // they wait for a verdict, so the log must be moving
  size_t padding = 0;              // of signatures, to fill the log
  int leavers = 0;                 // ranks below this make no calls, so all jobs are messages
  bool large = false;              // every job has at least half of `max_bytes`, and one of two keys
};

Job random_job(const Mix& mix, int number, Random& random);
Job large_message(int size, size_t bytes, Random& random);
// An allgather or an alltoall. Unless `even`, some ranks' blocks are shorter or lie apart.
Job large_exchange(Kind kind, int size, size_t block_bytes, bool even, Random& random);
// With `closing`, calls may also have ended because a rank left.
void verify(const Job& job, bool closing);

// Gives the call an operation, with memory of its own.
Op& prepare(Call& call, Route route);

class Engine;

// An endpoint and its collector, used as the Python binding uses them.
class Rank {
 public:
  // Without an `engine`, large calls go through the cells.
  Rank(char* memory, int rank, int size, const Options& options, Engine* engine);

  void stop();

  // Makes this rank's calls in a random order that keeps each key's own.
  void start(std::vector<Job>& jobs, Random& random);
  void await(std::vector<Job>& jobs, Random& random);
  void submit(Call& call);
  void poll(Call& call, Endpoint::Mode mode);
  void await(Call& call);

  Endpoint endpoint;

 private:
  void make(Call& call, Random& random);
  void collect();
  void take(Call& call);

  const std::shared_ptr<WorkQueue> work_;
  const int rank_;
  Engine* const engine_;
  std::mutex gil_;  // keeps poll() and the collector from both taking a call
  std::condition_variable reported_;
  bool collecting_ = true;
  std::thread collector_;
};

void check_kernels();
void check_copies();
void check_step_length();
void check_choices();
void check_claims(Random& random);
void check_scopes(Random& random);
// Gives how many of the groups that it made found their damaged frame.
int fuzz(int groups, Random& random);

}  // namespace aiocoll
