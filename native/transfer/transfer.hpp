// Moves the data of a matched operation through shared memory.
#pragma once

#include "match/op.hpp"
#include "transfer/routes.hpp"

namespace aiocoll {

// What is kept between transfers, so that they do not allocate, and what has been learnt.
struct Scratch : Reducer {
  CellWriter writer;
  LendingChoice lending;
};

// A pipelined transfer through the ranks' cells. Each step has three parts: every producer fills
// one of its cells, every consumer reads the producers' cells, and each producer then retires its
// cell. For a reduction to a root or to all, each rank consumes its own stripe of every cell and
// writes the result back there, and retiring copies the results out.
//
// In a large exchange among all ranks, a producer may lend its input instead of filling the cell,
// and consumers read that through the kernel. If one cannot, the producer fills the cell after all.
class Transfer {
 public:
  // `source` and `sink` are one operation for a collective. For a message, either can be null.
  Transfer(const Segment& segment, int rank, const Op* source, const Op* sink, int sender,
           uint64_t extent, uint64_t first_step);

  // Does what can be done without waiting, up to one step. False if that was nothing.
  bool advance(Scratch& scratch);
  bool done() const;
  // Whether that rank has yet to do its part. Safe while another thread advances.
  bool awaits(int rank) const;
  // Whether that rank must stay: it is awaited, or its loan has yet to be read.
  bool needs(int rank) const;

  const Op* const source;
  const Op* const sink;
  size_t bytes() const { return bytes_; }

 private:
  struct Ranks {
    int begin, end;
    bool has(int rank) const { return begin <= rank && rank < end; }
  };
  struct Range {
    size_t begin, end;
  };

  bool all_past(Ranks ranks, std::atomic<uint64_t> RankState::*counter, uint64_t step) const;
  void publish(std::atomic<uint64_t> RankState::*counter, uint64_t steps, Ranks readers);
  void wake(Ranks readers) const;
  Range share(uint64_t step, int owner) const;
  char* stripe(int producer, uint64_t step, int consumer) const;
  void produce(uint64_t step, Scratch& scratch);
  size_t fill(uint64_t step, Copy* copy);
  void recall_loans();
  bool consume(uint64_t step, Scratch& scratch);
  const char* block_from(int producer, uint64_t step) const;
  bool collect_blocks(uint64_t step, Copy* copy);
  bool borrow(int producer, uintptr_t lent, size_t at);
  void reduce_share(uint64_t step, Scratch& scratch);
  void retire(uint64_t step);
  bool can_trade(uint64_t step) const;
  void trade(uint64_t step);

  const Segment& segment_;
  const int rank_, size_;
  const Kind kind_;
  const uint64_t extent_, first_step_;
  Ranks producers_, consumers_;
  size_t stripe_bytes_, bytes_;
  bool is_large_exchange_, lending_ = false;
  std::vector<size_t> borrowed_until_;  // for each producer
  uint64_t steps_, filled_ = 0, consumed_ = 0, retired_ = 0;
};

}  // namespace aiocoll
