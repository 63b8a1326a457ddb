#include <map>

#include "engine.hpp"

namespace aiocoll {
namespace {

using namespace std::chrono_literals;

void lay_out(Call& call, const Buffers& buffers, Pieces& pieces) {
  const bool fused = call.kind == Kind::Allreduce || call.kind == Kind::Reduce;
  auto allocate = [&](size_t bytes) { return call.memory.emplace_back(new char[bytes]).get(); };
  size_t total = 0;
  for (const std::string& buffer : buffers) total += buffer.size();
  char* row = call.in_a_row ? allocate(total) : nullptr;
  for (size_t i = 0; i < buffers.size(); ++i) {
    char* data = row ? row + pieces.bytes : allocate(buffers[i].size());
    buffers[i].copy(data, buffers[i].size());
    const Dtype dtype = call.dtypes.empty() ? Dtype::U8 : call.dtypes[fused ? i : 0];
    pieces.add(data, buffers[i].size(), dtype, fused ? sizeof(double) : 1);
  }
}

Buffers contents(const Pieces& pieces) {
  Buffers buffers;
  for (const Piece& piece : pieces.list) buffers.emplace_back(piece.data, piece.bytes);
  return buffers;
}

}  // namespace

Op& prepare(Call& call, Route route) {
  Op& op = *(call.op = std::make_unique<Op>());
  op.kind = call.kind;
  op.reduction = call.reduction;
  op.route = route;
  op.peer = call.peer;
  op.key = call.key;
  op.signature = call.signature;
  op.last_step = call.last_step;
  op.owner = &call;
  lay_out(call, call.inputs, op.inputs);
  lay_out(call, call.outputs, op.outputs);
  return op;
}

void Rank::take(Call& call) {
  CHECK(call.op);
  if (engine_) engine_->abandon(rank_, call.op.get());
  call.final_inputs = contents(call.op->inputs);
  call.outcome = std::move(call.op->outcome);
  const bool has_outputs = call.outcome.data || !call.outputs.empty();
  call.final_outputs = has_outputs ? contents(call.op->outputs) : Buffers{};
  // No sanitizer sees the kernel read a loan, so one that is read too late must spoil the result.
  for (const Piece& piece : call.op->inputs.list) std::memset(piece.data, '!', piece.bytes);
  call.op.reset();
  call.memory.clear();
}

Rank::Rank(char* memory, int rank, int size, const Options& options, Engine* engine)
    : endpoint(memory, rank, size, options),
      work_(options.work),
      rank_(rank),
      engine_(engine),
      collector_([this] { collect(); }) {}

void Rank::stop() {
  endpoint.close({});
  collector_.join();
}

void Rank::start(std::vector<Job>& jobs, Random& random) {
  std::map<std::string, std::deque<Call*>> queues;
  std::vector<std::deque<Call*>*> turns;
  for (Job& job : jobs) {
    for (Call& call : job) {
      if (call.rank == rank_) turns.emplace_back(&queues[call.key])->push_back(&call);
    }
  }
  std::shuffle(turns.begin(), turns.end(), random);
  for (auto* queue : turns) {
    // Long enough for the other ranks' progress threads to stop ticking and really sleep.
    if (random.one_in(std::max<size_t>(turns.size(), 3))) std::this_thread::sleep_for(3ms);
    make(*queue->front(), random);
    queue->pop_front();
  }
}

void Rank::make(Call& call, Random& random) {
  if (call.twist == Call::Refuse) {
    return endpoint.refuse(call.kind, call.key, call.peer, Reason::Refused, "why");
  }
  const bool ban_first = random.one_in(2);
  if (call.twist == Call::Ban && ban_first) endpoint.ban(call.key);
  submit(call);
  if (random.one_in(2)) poll(call, Endpoint::Mode(random.below(3)));
  if (random.one_in(16)) endpoint.waiting();
  if (random.one_in(16)) endpoint.ask_who_is_missing();
  if (call.twist == Call::Ban && !ban_first) endpoint.ban(call.key);
  if (call.twist != Call::Withdraw) return;
  {
    std::lock_guard lock(gil_);
    if (call.op) endpoint.withdraw(call.op.get(), Reason::Timeout);
  }
  if (call.kind != Kind::Recv) return;
  // The message goes to the next receive.
  await(call);
  if (call.outcome.code == Code::Withdrawn) submit(call);
}

void Rank::submit(Call& call) {
  endpoint.submit(&prepare(call, engine_ ? Route::Engine : Route::Cells));
}

void Rank::poll(Call& call, Endpoint::Mode mode) {
  std::lock_guard lock(gil_);
  if (call.op && endpoint.poll(call.op.get(), mode)) take(call);
}

void Rank::await(std::vector<Job>& jobs, Random& random) {
  for (Job& job : jobs) {
    for (Call& call : job) {
      if (call.rank != rank_) continue;
      if (random.one_in(2)) poll(call, Endpoint::Mode(random.below(3)));
      await(call);
    }
  }
}

// Does not poll an open endpoint, since that would hide a lost wake-up.
void Rank::await(Call& call) {
  std::unique_lock lock(gil_);
  const bool in_time = reported_.wait_for(lock, 30s, [&] { return !call.op || !collecting_; });
  CHECK(in_time);
  if (!call.op) return;
  CHECK(endpoint.poll(call.op.get(), Endpoint::Peek));
  take(call);
}

void Rank::collect() {
  for (bool more = true; more;) {
    work_->await();
    std::lock_guard lock(gil_);
    if (engine_) engine_->serve(rank_, endpoint);
    while (Op* op = endpoint.take_finished()) take(*static_cast<Call*>(op->owner));
    collecting_ = more = endpoint.end_turn();
    reported_.notify_all();
  }
}

}  // namespace aiocoll
