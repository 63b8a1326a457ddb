#include "transfer/transfer.hpp"

#include <utility>

namespace aiocoll {
namespace {

constexpr size_t kMinStripe = 32 * KiB;
constexpr size_t kMaxStripe = 128 * KiB;
// A share is touched again when its step retires, by when it should still be in the cache.
constexpr size_t kMaxShare = 64 * KiB;
// A step cannot be broken off, so this bounds how long one holds a caller in a large group.
constexpr size_t kMaxStep = 2048 * KiB;
// What one step may read of the other ranks' loans. Each read costs microseconds before any byte.
constexpr size_t kBorrowedPerStep = 1024 * KiB;
constexpr int kMostLenders = 16;
// Two copies through a warm cache beat the kernel's one, until the arrays outgrow the caches.
constexpr size_t kLeastLent = 4096 * KiB;
// An output of this size would not stay in the caches, so fetching its old lines is a waste.
constexpr size_t kLeastStreamed = 8192 * KiB;

// The bytes of a block that fall within `length` of `at`. Blocks can be shorter than the extent.
size_t part_of(const Piece& block, size_t at, size_t length) {
  return block.bytes > at ? std::min(length, block.bytes - at) : 0;
}

// From the start of one block to that of the next, if there are several.
uintptr_t stride_of(const Pieces& blocks) {
  const auto address = [&](size_t index) { return uintptr_t(blocks.list[index].data); };
  return blocks.list.size() > 1 ? address(1) - address(0) : 0;
}

bool evenly_spaced(const Pieces& blocks, size_t bytes) {
  uintptr_t address = uintptr_t(blocks.list[0].data);
  return std::all_of(blocks.list.begin(), blocks.list.end(), [&](const Piece& block) {
    return block.bytes == bytes &&
           uintptr_t(block.data) == std::exchange(address, address + stride_of(blocks));
  });
}

}  // namespace

Transfer::Transfer(const Segment& segment, int rank, const Op* source, const Op* sink,
                   int sender, uint64_t extent, uint64_t first_step)
    : source(source),
      sink(sink),
      segment_(segment),
      rank_(rank),
      size_(segment.size()),
      kind_(source ? source->kind : Kind::Send),
      extent_(extent),
      first_step_(first_step),
      producers_{0, size_},
      consumers_{0, size_} {
  auto only = [](int one) { return Ranks{one, one + 1}; };
  if (kind_ == Kind::Send) {
    producers_ = only(sender);
    consumers_ = only(source ? source->peer : rank);
  } else if (kind_ == Kind::Broadcast || kind_ == Kind::Scatter) {
    producers_ = only(source->peer);
  } else if (kind_ == Kind::Gather) {
    consumers_ = only(source->peer);
  }

  const bool striped = reduces_in_place(kind_) || has_input_blocks(kind_);
  const size_t widest = std::min({reduces_in_place(kind_) ? kMaxShare : kMaxStripe,
                                  segment.cell_bytes() / (striped ? size_ : 1),
                                  kMaxStep / (producers_.end - producers_.begin)});
  // Several steps even for a modest message, so that the ranks' copies overlap.
  const size_t wanted = (reduces_in_place(kind_) ? extent / size_ : extent) / kCells;
  stripe_bytes_ = std::min(std::max(wanted, kMinStripe), widest) / kLine * kLine;
  const size_t step_bytes = stripe_bytes_ * (reduces_in_place(kind_) ? size_ : 1);
  steps_ = (extent + step_bytes - 1) / step_bytes;
  bytes_ = is_flat(kind_) ? extent : extent * size_;
  is_large_exchange_ = (kind_ == Kind::Allgather || kind_ == Kind::Alltoall) &&
                       bytes_ >= kLeastLent && size_ <= kMostLenders;
}

bool Transfer::advance(Scratch& scratch) {
  const bool producing = producers_.has(rank_);
  const bool consuming = consumers_.has(rank_);
  bool moved = false;
  if (is_large_exchange_ && !filled_) {
    lending_ = scratch.lending.begin(kind_, steps_, now_ns()) &&
               evenly_spaced(source->inputs, extent_) && !segment_.lending_refused();
  }
  if (producing && filled_ < steps_ && filled_ < retired_ + kCells) {
    produce(filled_, scratch);
    publish(&RankState::filled, ++filled_, consumers_);
    if (filled_ < kCells && can_trade(0)) return true;  // Trading needs every cell in use.
    moved = true;
  }
  if (consuming && consumed_ < steps_ && all_past(producers_, &RankState::filled, consumed_) &&
      consume(consumed_, scratch)) {
    publish(&RankState::consumed, ++consumed_, producers_);
    if (is_large_exchange_ && consumed_ == steps_) scratch.lending.end(lending_, now_ns());
    moved = true;
  }
  if (producing && retired_ < filled_ && all_past(consumers_, &RankState::consumed, retired_)) {
    if (filled_ == retired_ + kCells && can_trade(retired_)) {
      trade(retired_++);
      publish(&RankState::filled, ++filled_, consumers_);
    } else {
      retire(retired_++);
    }
    moved = true;
  }
  // Last, so that a refusal of this rank's own is seen before it sleeps.
  if (lending_ && segment_.lending_refused()) {
    recall_loans();
    moved = true;
  }
  return moved;
}

bool Transfer::done() const {
  return (!producers_.has(rank_) || retired_ == steps_) &&
         (!consumers_.has(rank_) || consumed_ == steps_);
}

bool Transfer::awaits(int rank) const {
  if (!steps_) return false;
  const Ranks it{rank, rank + 1};
  return (producers_.has(rank) && !all_past(it, &RankState::filled, steps_ - 1)) ||
         (consumers_.has(rank) && !all_past(it, &RankState::consumed, steps_ - 1));
}

bool Transfer::needs(int rank) const {
  const bool to_read = producers_.has(rank) && consumers_.has(rank_) && consumed_ < steps_;
  // In this order: a rank that is seen to have filled a step is seen to have lent it.
  return awaits(rank) || (to_read && segment_.state(rank).lent[consumed_ % kCells]);
}

bool Transfer::all_past(Ranks ranks, std::atomic<uint64_t> RankState::*counter,
                        uint64_t step) const {
  for (int r = ranks.begin; r < ranks.end; ++r) {
    if ((segment_.state(r).*counter).load(std::memory_order_acquire) <= first_step_ + step) {
      return false;
    }
  }
  return true;
}

void Transfer::publish(std::atomic<uint64_t> RankState::*counter, uint64_t steps, Ranks readers) {
  (segment_.state(rank_).*counter).store(first_step_ + steps, std::memory_order_release);
  wake(readers);
}

void Transfer::wake(Ranks readers) const {
  full_fence();
  for (int r = readers.begin; r < readers.end; ++r) {
    if (r != rank_) segment_.wake_for(r, kData);
  }
}

// The part of a step that one rank reduces. The last step, too, is shared out evenly.
Transfer::Range Transfer::share(uint64_t step, int owner) const {
  const size_t begin = step * size_ * stripe_bytes_;
  const size_t length = std::min<size_t>(size_ * stripe_bytes_, extent_ - begin);
  const size_t each = round_up((length + size_ - 1) / size_, kLine);
  return {begin + std::min(length, owner * each), begin + std::min(length, (owner + 1) * each)};
}

char* Transfer::stripe(int producer, uint64_t step, int consumer) const {
  return segment_.cell(producer, step) + consumer * stripe_bytes_;
}

void Transfer::produce(uint64_t step, Scratch& scratch) {
  if (lending_) {
    RankState& me = segment_.state(rank_);
    const char* first = source->inputs.list[0].data + step * stripe_bytes_;
    me.lent_stride.store(stride_of(source->inputs), std::memory_order_relaxed);
    me.lent[step % kCells].store(reinterpret_cast<uintptr_t>(first), std::memory_order_relaxed);
  } else if (kind_ == Kind::Allreduce) {
    fill(step, copy_bytes);  // Retiring has brought the cell's lines back to this core.
  } else {
    scratch.writer.write([&](Copy* copy) { return fill(step, copy); });
  }
}

size_t Transfer::fill(uint64_t step, Copy* copy) {
  const Pieces& inputs = source->inputs;
  const size_t at = step * stripe_bytes_;
  size_t filled = 0;
  if (reduces_in_place(kind_) || has_input_blocks(kind_)) {
    for (int r = 0; r < size_; ++r) {
      if (r == rank_) continue;
      if (reduces_in_place(kind_)) {
        const Range range = share(step, r);
        filled += inputs.copy_to(stripe(rank_, step, r), range.begin, range.end, copy);
      } else if (const size_t bytes = part_of(inputs.list[r], at, stripe_bytes_)) {
        copy(stripe(rank_, step, r), inputs.list[r].data + at, bytes);
        filled += bytes;
      }
    }
  } else if (kind_ != Kind::Gather || rank_ != source->peer) {
    filled = inputs.copy_to(segment_.cell(rank_, step), at, at + stripe_bytes_, copy);
  }
  return filled;
}

void Transfer::recall_loans() {
  lending_ = false;
  for (uint64_t step = retired_; step < filled_; ++step) {
    fill(step, copy_bytes);
    segment_.state(rank_).lent[step % kCells].store(0, std::memory_order_release);
  }
  wake(consumers_);
}

bool Transfer::consume(uint64_t step, Scratch& scratch) {
  const Pieces& outputs = sink->outputs;
  const size_t at = step * stripe_bytes_;
  bool whole = true;
  if (reduces_in_place(kind_)) {
    reduce_share(step, scratch);
  } else if (kind_ == Kind::ReduceScatter) {
    const Piece& output = outputs.list[0];
    scratch.sources.resize(size_);
    for (int r = 0; r < size_; ++r) scratch.sources[r] = block_from(r, step);
    scratch.targets.assign(1, output.data + at);
    scratch.run(output.dtype, sink->reduction, part_of(output, at, stripe_bytes_));
  } else {
    const bool streams = outputs.bytes >= kLeastStreamed;
    Copy* copy = streams ? stream_bytes : copy_bytes;
    if (kind_ == Kind::Send || kind_ == Kind::Broadcast) {
      outputs.fill_from(segment_.cell(producers_.begin, step), at, at + stripe_bytes_, copy);
    } else {
      whole = collect_blocks(step, copy);
    }
    if (streams) end_streaming();
  }
  return whole;
}

const char* Transfer::block_from(int producer, uint64_t step) const {
  const int mine = has_input_blocks(kind_) ? rank_ : 0;
  return producer == rank_ ? source->inputs.list[mine].data + step * stripe_bytes_
                           : stripe(producer, step, mine);
}

// False if a producer has yet to recall a loan that cannot be read.
bool Transfer::collect_blocks(uint64_t step, Copy* copy) {
  const size_t at = step * stripe_bytes_;
  const int count = producers_.end - producers_.begin;
  for (int i = 1; i <= count; ++i) {
    const int block = (i + rank_) % count;  // ranks start at different producers
    const Piece& output = sink->outputs.list[block];
    const size_t bytes = part_of(output, at, stripe_bytes_);
    if (!bytes) continue;
    const int producer = producers_.begin + block;
    const uintptr_t lent = segment_.state(producer).lent[step % kCells];
    if (!lent || producer == rank_) {
      copy(output.data + at, block_from(producer, step), bytes);
    } else if (!borrow(producer, lent, at)) {
      if (!segment_.lending_refused().exchange(true)) wake(producers_);
      return false;
    }
  }
  return true;
}

// A loan stands for all the input after it too, so one read serves several steps.
bool Transfer::borrow(int producer, uintptr_t lent, size_t at) {
  borrowed_until_.resize(size_);
  if (at < borrowed_until_[producer]) return true;
  const RankState& state = segment_.state(producer);
  const Piece& output = sink->outputs.list[producer];
  const size_t stripes = std::max<size_t>(kBorrowedPerStep / (size_ - 1) / stripe_bytes_, 1);
  const size_t bytes = part_of(output, at, stripes * stripe_bytes_);
  if (segment_.lending_refused() ||
      !read_directly(state, lent + rank_ * state.lent_stride, output.data + at, bytes)) {
    return false;
  }
  borrowed_until_[producer] = at + bytes;
  return true;
}

void Transfer::reduce_share(uint64_t step, Scratch& scratch) {
  const Range range = share(step, rank_);
  auto reduce_part = [&](char* data, size_t at, size_t bytes, Dtype dtype) {
    scratch.sources.resize(size_);
    scratch.targets.clear();
    for (int r = 0; r < size_; ++r) {
      char* place = r == rank_ ? data : stripe(r, step, rank_) + at;
      scratch.sources[r] = place;
      if (kind_ == Kind::Allreduce || r == source->peer) scratch.targets.push_back(place);
    }
    scratch.run(dtype, source->reduction, bytes);
  };
  source->inputs.for_each_part(range.begin, range.end, reduce_part);
}

// Whether a step can retire, and the next one in its cell be produced, in one pass.
bool Transfer::can_trade(uint64_t step) const {
  return kind_ == Kind::Allreduce && source->inputs.list.size() == 1 &&
         (step + kCells + 1) * size_ * stripe_bytes_ <= extent_;
}

void Transfer::trade(uint64_t step) {
  char* data = source->inputs.list[0].data;
  for (int r = 0; r < size_; ++r) {
    if (r == rank_) continue;
    trade_bytes(data + share(step, r).begin, stripe(rank_, step, r),
                data + share(step + kCells, r).begin, stripe_bytes_);
  }
}

void Transfer::retire(uint64_t step) {
  if (lending_) segment_.state(rank_).lent[step % kCells].store(0, std::memory_order_relaxed);
  if (kind_ != Kind::Allreduce && (kind_ != Kind::Reduce || rank_ != source->peer)) return;
  for (int r = 0; r < size_; ++r) {
    if (r == rank_) continue;
    const Range range = share(step, r);
    source->inputs.fill_from(stripe(rank_, step, r), range.begin, range.end);
  }
}

}  // namespace aiocoll
