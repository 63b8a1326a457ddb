#include "match/payload.hpp"

namespace aiocoll {
namespace {

void fill_block(const Piece& target, std::string_view bytes) {
  if (target.bytes) bytes.copy(target.data, target.bytes);
}

// Reduces the `piece.bytes` at `at` of every rank's payload into `to`, in rank order.
void reduce_payloads(const Round& round, const Op& op, const Piece& piece, size_t at, char* to,
                     Reducer& reducer) {
  reducer.sources.resize(round.arrivals.size());
  for (size_t r = 0; r < reducer.sources.size(); ++r) {
    reducer.sources[r] = round.payload(r).data() + at;
  }
  reducer.targets.assign(1, to);
  reducer.run(piece.dtype, op.reduction, piece.bytes);
}

// Calls take(bytes) for each block of the output of a rank, in a collective that only moves data.
template <class Take>
void for_each_block(const Round& round, const Op& op, int rank, Take take) {
  const int size = round.arrivals.size();
  auto from = [&](int sender) {
    const std::string_view all = round.payload(sender);
    const size_t bytes = all.size() / size;
    take(has_input_blocks(op.kind) ? all.substr(bytes * rank, bytes) : all);
  };
  if (op.kind == Kind::Scatter) return from(op.peer);
  if (op.kind == Kind::Barrier || (op.kind == Kind::Gather && rank != op.peer)) return;
  for (int sender = 0; sender < size; ++sender) from(sender);
}

}  // namespace

size_t payload_bytes(const Op& op) {
  return has_input_blocks(op.kind) ? op.extent() * op.inputs.list.size() : op.inputs.bytes;
}

void write_payload(const Op& op, char* to) {
  if (!has_input_blocks(op.kind)) return void(op.inputs.copy_to(to, 0, op.inputs.bytes));
  const size_t extent = op.extent();
  for (const Piece& block : op.inputs.list) {
    if (block.bytes) copy_bytes(to, block.data, block.bytes);
    to += extent;
  }
}

void run_inlined(const Round& round, const Op& op, int rank, Reducer& reducer) {
  if (reduces_in_place(op.kind)) {
    if (op.kind == Kind::Reduce && rank != op.peer) return;
    for (const Piece& piece : op.inputs.list) {
      reduce_payloads(round, op, piece, piece.offset, piece.data, reducer);
    }
  } else if (op.kind == Kind::ReduceScatter) {
    const Piece& output = op.outputs.list[0];
    reduce_payloads(round, op, output, op.inputs.list[rank].offset, output.data, reducer);
  } else if (op.kind == Kind::Broadcast) {
    op.outputs.fill_from(round.payload(op.peer).data(), 0, round.payload(op.peer).size());
  } else {
    auto output = op.outputs.list.begin();
    for_each_block(round, op, rank, [&](std::string_view bytes) { fill_block(*output++, bytes); });
  }
}

void write_result(const Round& round, const Op& like, int rank, Reducer& reducer, std::string& to) {
  const bool scatters = like.kind == Kind::ReduceScatter;
  if (like.kind == Kind::Broadcast) {
    if (rank != like.peer) to += round.payload(like.peer);
  } else if (!scatters && !reduces_in_place(like.kind)) {
    for_each_block(round, like, rank, [&](std::string_view bytes) { Writer(to).text(bytes); });
  } else if (like.kind != Kind::Reduce || rank == like.peer) {
    for (const auto& arrival : round.arrivals) expect(arrival.payload_bytes == like.inputs.bytes);
    const size_t begin = to.size();
    to.resize(begin + (scatters ? like.inputs.list[rank].bytes : like.inputs.bytes));
    if (scatters) {
      const Piece& block = like.inputs.list[rank];
      return reduce_payloads(round, like, block, block.offset, &to[begin], reducer);
    }
    for (const Piece& piece : like.inputs.list) {
      reduce_payloads(round, like, piece, piece.offset, &to[begin + piece.offset], reducer);
    }
  }
}

void reduce_with(std::string_view first, const Op& op, Reducer& reducer) {
  expect(op.kind == Kind::Allreduce && first.size() == op.inputs.bytes);
  for (const Piece& piece : op.inputs.list) {
    reducer.sources = {first.data() + piece.offset, piece.data};
    reducer.targets = {piece.data};
    reducer.run(piece.dtype, op.reduction, piece.bytes);
  }
}

void read_result(Reader from, const Op& op) {
  if (is_flat(op.kind) || op.kind == Kind::ReduceScatter) {
    const Pieces& targets = reduces_in_place(op.kind) ? op.inputs : op.outputs;
    if (op.kind == Kind::Reduce && from.empty()) return;
    expect(from.rest().size() == targets.bytes);
    return targets.fill_from(from.rest().data(), 0, targets.bytes);
  }
  for (const Piece& output : op.outputs.list) {
    const std::string_view bytes = from.text();
    expect(bytes.size() >= output.bytes);
    fill_block(output, bytes);
  }
}

}  // namespace aiocoll
