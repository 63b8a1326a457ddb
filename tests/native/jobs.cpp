// Makes up jobs, and says whether they ended as they should.
#include "harness.hpp"

namespace aiocoll {
namespace {

constexpr size_t kInlineBytes = 8 * KiB, kNetworkInlineBytes = 64 * KiB;

// Bytes below 0x40 are finite in every float format, so results can be compared bit for bit.
std::string noise(size_t bytes, Random& random) {
  static const std::string pool = [] {
    Random source(0);
    std::string all(4096 * KiB, '\0');
    for (char& byte : all) byte = source.below(0x40);
    return all;
  }();
  std::string drawn;
  while (drawn.size() < bytes) {
    drawn.append(pool, random.below(pool.size()), bytes - drawn.size());
  }
  return drawn;
}

// Favours the size at which `blocks` blocks stop fitting in a record.
size_t random_bytes(const Mix& mix, int readers, int blocks, Random& random) {
  if (mix.large) return (mix.max_bytes + random.below(mix.max_bytes)) / 2 / blocks;
  if (mix.max_bytes > kNetworkInlineBytes && random.one_in(8)) {
    return kNetworkInlineBytes / blocks + random.below(17) - 8;
  }
  switch (random.below(6)) {
    case 0: return random.below(3);
    case 1: return random.below(200);
    case 2:
    case 3: return kInlineBytes / std::max(readers, 2) / blocks + random.below(17) - 8;
    case 4: return random.below(mix.max_bytes / blocks / 16);
    default: return random.below(mix.max_bytes / blocks);
  }
}

Dtype random_dtype(Reduction reduction, Random& random) {
  const size_t floats = size_t(Dtype::F16);
  if (reduction == Reduction::Avg) return Dtype(floats + random.below(4));
  return Dtype(random.below(reduction > Reduction::Avg ? floats : floats + 4));
}

// The kernels are checked against scalar code on their own.
std::string reduced(const Job& job, size_t piece, Dtype dtype) {
  std::vector<const char*> sources;
  for (const Call& call : job) sources.push_back(call.inputs[piece].data());
  std::string result(job[0].inputs[piece].size(), '\0');
  char* target = result.data();
  reduce(dtype, job[0].reduction, {sources.data(), int(job.size()), &target, 1, result.size()});
  return result;
}

void expect(Call& call, const std::string& output) {
  call.outputs.emplace_back(output.size(), '?');
  call.wanted_outputs.push_back(output);
}

void add_reduction(Job& job, const Mix& mix, int root, Random& random) {
  const Kind kind = job[0].kind;
  const bool scatters = kind == Kind::ReduceScatter;
  const int pieces = scatters ? mix.size : random.one_in(2) ? 1 : 1 + random.below(6);
  Dtype dtype{};
  size_t bytes = 0;
  for (int piece = 0; piece < pieces; ++piece) {
    if (!scatters || !piece) {
      dtype = random_dtype(job[0].reduction, random);
      bytes = random_bytes(mix, mix.size, pieces, random) & ~(kElementBytes[int(dtype)] - 1);
    }
    for (Call& call : job) call.inputs.push_back(noise(bytes, random));
    const std::string result = reduced(job, piece, dtype);
    if (scatters) expect(job[piece], result);
    for (Call& call : job) {
      const bool changed = kind == Kind::Allreduce || (!scatters && call.rank == root);
      call.dtypes.push_back(dtype);
      call.wanted_inputs.push_back(changed ? result : call.inputs.back());
    }
  }
}

void add_copies(Job& job, const Mix& mix, int root, Random& random) {
  const Kind kind = job[0].kind;
  const bool splits = kind == Kind::Scatter || kind == Kind::Alltoall;
  const bool from_root = kind == Kind::Scatter || kind == Kind::Broadcast;
  const int pieces = splits ? mix.size : kind == Kind::Broadcast ? 1 + random.below(3) : 1;
  const bool even = random.one_in(2);
  size_t bytes = random_bytes(mix, mix.size, pieces, random);
  for (Call& from : job) {
    if (from_root && from.rank != root) continue;
    for (int piece = 0; piece < pieces; ++piece) {
      if (!even) bytes = random_bytes(mix, mix.size, pieces, random);
      from.inputs.push_back(noise(bytes, random));
      for (Call& to : job) {
        if (splits && to.rank != piece) continue;
        if (kind == Kind::Gather && to.rank != root) continue;
        if (kind == Kind::Broadcast && to.rank == root) continue;
        expect(to, from.inputs.back());
      }
    }
    from.wanted_inputs = from.inputs;
  }
  for (Call& call : job) call.last_step &= even || kind == Kind::Broadcast;
}

Job collective(Mix mix, Random& random) {
  const Kind kind = Kind(random.below(size_t(Kind::Send)));
  if (mix.large && (kind == Kind::Allgather || kind == Kind::Gather)) mix.max_bytes /= mix.size;
  const Reduction reduction = Reduction(random.below(8));
  const int root = random.below(mix.size);
  Job job(mix.size);
  for (int rank = 0; rank < mix.size; ++rank) {
    job[rank].rank = rank;
    job[rank].kind = kind;
    job[rank].reduction = reduction;
    job[rank].peer = root;
    job[rank].last_step = random.one_in(2);
  }
  if (kind == Kind::Allreduce || kind == Kind::Reduce || kind == Kind::ReduceScatter) {
    add_reduction(job, mix, root, random);
  } else if (kind != Kind::Barrier) {
    add_copies(job, mix, root, random);
  }
  return job;
}

// Each send is followed by a receive. All carry the same bytes, so any pairing is right.
Job messages(const Mix& mix, int count, bool any_source, Random& random) {
  auto anyone = [&] { return mix.leavers + int(random.below(mix.size - mix.leavers)); };
  const int receiver = anyone(), pieces = 1 + random.below(3);
  Buffers parts;
  std::string whole;
  for (int i = 0; i < pieces; ++i) {
    whole += parts.emplace_back(noise(random_bytes(mix, 2, pieces, random), random));
  }
  Job job(2 * count);
  for (int i = 0; i < count; ++i) {
    Call &send = job[2 * i], &receive = job[2 * i + 1];
    send.kind = Kind::Send;
    send.rank = anyone();
    send.inputs = send.wanted_inputs = parts;
    receive.kind = Kind::Recv;
    receive.rank = send.peer = receiver;
    receive.peer = any_source ? kAnyRank : send.rank;
    expect(receive, whole);
    if (random.one_in(2)) receive.outputs.clear();
    send.last_step = random.one_in(2);
    receive.last_step = !receive.outputs.empty() && random.one_in(2);
  }
  return job;
}

bool succeeded(const Call& call) {
  return call.outcome.code == (call.kind == Kind::Recv ? Code::Received : Code::Done);
}

void verify_failure(const Call& call, const Call& twisted) {
  const Outcome& outcome = call.outcome;
  CHECK(call.final_inputs == call.inputs && call.final_outputs == call.outputs);
  if (twisted.twist == Call::Disagree) return CHECK(outcome.code == Code::Mismatch);
  CHECK(outcome.code == Code::Withdrawn && outcome.rank == twisted.rank);
  CHECK(outcome.reason == (twisted.twist == Call::Withdraw ? Reason::Timeout
                           : twisted.twist == Call::Ban    ? Reason::Key
                                                           : Reason::Refused));
}

}  // namespace

Job random_job(const Mix& mix, int number, Random& random) {
  const bool message = mix.leavers || random.one_in(3);
  const bool any_source = message && mix.any_source && random.one_in(3);
  Job job = message ? messages(mix, any_source ? 1 + random.below(3) : 1, any_source, random)
                    : collective(mix, random);
  const bool own_key = any_source || (!mix.large && random.one_in(2));
  const std::string key = own_key ? "own" + std::to_string(number) : random.one_in(2) ? "" : "k";
  for (Call& call : job) {
    call.key = key;
    call.signature = std::to_string(number) + std::string(mix.padding + 1, '.');
  }
  if (!mix.twists || (message && job.size() > 2) || !random.one_in(3)) return job;

  Call& call = job[random.below(job.size())];
  const auto twist = Call::Twist(1 + random.below(4));
  if (twist == Call::Ban && (message || !own_key)) return job;
  if (twist == Call::Disagree && job.size() == 1) return job;
  if (twist == Call::Withdraw && call.kind == Kind::Recv && !mix.withdrawn_receives) return job;
  call.twist = twist;
  if (twist == Call::Disagree) call.signature.insert(0, "not ");
  return job;
}

Job large_message(int size, size_t bytes, Random& random) {
  Job job(2);
  Call &send = job[0], &receive = job[1];
  send.kind = Kind::Send;
  receive.kind = Kind::Recv;
  send.rank = receive.peer = random.below(size);
  receive.rank = send.peer = random.below(size);
  // The odd first piece shifts the second against the lines and the cells.
  for (const size_t piece : {random.below(1000), bytes}) {
    expect(receive, send.inputs.emplace_back(noise(piece, random)));
  }
  send.wanted_inputs = send.inputs;
  return job;
}

Job large_exchange(Kind kind, int size, size_t block_bytes, bool even, Random& random) {
  Job job(size);
  const int lender = random.below(size);
  for (int rank = 0; rank < size; ++rank) {
    Call& from = job[rank];
    from.rank = rank;
    from.kind = kind;
    const bool lends = even || rank == lender;
    from.in_a_row = lends || random.one_in(2);
    for (int to = 0; to < size; ++to) {
      if (!to || kind == Kind::Alltoall) {
        const size_t lengths[] = {block_bytes, block_bytes - 1, random.below(block_bytes), 0};
        from.inputs.push_back(noise(lengths[lends ? 0 : random.below(4)], random));
      }
      expect(job[to], from.inputs.back());
    }
    from.wanted_inputs = from.inputs;
  }
  return job;
}

void verify(const Job& job, bool closing) {
  const Call *twisted = nullptr, *first = nullptr;
  for (const Call& call : job) {
    if (call.twist) twisted = &call;
  }
  std::vector<int> senders, sources;
  for (const Call& call : job) {
    const Outcome& outcome = call.outcome;
    if (call.twist == Call::Refuse) continue;
    if (closing && outcome.code >= Code::Gone && outcome.code <= Code::Aborted) {
      if (outcome.code == Code::Gone) CHECK(call.final_inputs == call.inputs);
      CHECK(outcome.code == Code::Aborted || !outcome.ranks.empty());
      continue;
    }
    if (!first) first = &call;
    CHECK(succeeded(call) == succeeded(*first));
    if (!succeeded(call)) {
      CHECK(twisted && !(twisted->kind == Kind::Recv && twisted->twist == Call::Withdraw));
      verify_failure(call, *twisted);
      CHECK(outcome.ranks == first->outcome.ranks && outcome.texts == first->outcome.texts);
      continue;
    }
    CHECK(!twisted || twisted->twist == Call::Withdraw || twisted->twist == Call::Ban);
    CHECK(call.final_inputs == call.wanted_inputs && call.final_outputs == call.wanted_outputs);
    if (call.kind == Kind::Send) senders.push_back(call.rank);
    if (call.kind == Kind::Recv) sources.push_back(outcome.rank);
  }
  std::sort(senders.begin(), senders.end());
  std::sort(sources.begin(), sources.end());
  CHECK(closing || senders == sources);
}

}  // namespace aiocoll
