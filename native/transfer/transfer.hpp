// Moves the data of a matched operation.
#pragma once

#include "match/matcher.hpp"
#include "transfer/routes.hpp"

namespace aiocoll {

// What is kept between calls: the kernels' pointer tables, so that small operations do not
// allocate, and what has been learnt about writing cells.
struct Scratch {
  std::vector<const char*> sources;
  std::vector<char*> targets;
  CellWriter writer;
};

// The bytes of the call's longest block, from which all ranks work out the number of steps.
uint64_t extent_of(const Op& op);
// Whether the call's input is small and regular enough to travel in its record.
bool fits_in_record(const Op& op, int size);
// Whether, once its record is written, the other ranks need nothing more of this one.
bool ends_with_record(const Op& op, int size);
// Copies between a range of the pieces, laid end to end, and flat memory.
size_t copy_from(const Pieces& pieces, size_t begin, size_t end, char* to, Copy* = copy_bytes);
void copy_into(const Pieces& pieces, size_t begin, size_t end, const char* from,
               Copy* = copy_bytes);
// Finishes a collective whose inputs all came in their records.
void run_inlined(const Round& round, int rank, Scratch& scratch);

// A pipelined transfer through the ranks' cells. Each step has three parts: every producer fills
// one of its cells, every consumer reads the producers' cells, and each producer then retires its
// cell. For a reduction to a root or to all, each rank consumes its own stripe of every cell and
// writes the result back there, and retiring copies the results out.
//
// In a large exchange among all ranks, a producer lends its input instead of filling the cell, and
// consumers read that through the kernel. If one cannot, the producer fills the cell after all.
class Transfer {
 public:
  // `source` and `sink` are one operation for a collective. For a message, either can be null.
  Transfer(const Segment& segment, int rank, Op* source, Op* sink, int sender, uint64_t extent,
           uint64_t first_step);

  // Does what can be done without waiting, up to one step. False if that was nothing.
  bool advance(Scratch& scratch);
  bool done() const;
  // Whether that rank has yet to do its part. Safe while another thread advances.
  bool awaits(int rank) const;
  // Whether that rank must stay: it is awaited, or its loan has yet to be read.
  bool needs(int rank) const;

  Op* const source;
  Op* const sink;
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
  Range slice(uint64_t step, int owner) const;
  char* stripe(int producer, uint64_t step, int consumer) const;
  void produce(uint64_t step, Scratch& scratch);
  size_t fill(uint64_t step, Copy* copy);
  void recall_loans();
  bool consume(uint64_t step, Scratch& scratch);
  const char* block_from(int producer, uint64_t step) const;
  bool collect_blocks(uint64_t step, Copy* copy);
  bool borrow(int producer, uintptr_t lent, size_t at);
  void reduce_slice(uint64_t step, Scratch& scratch);
  void retire(uint64_t step);
  bool can_trade(uint64_t step) const;
  void trade(uint64_t step);

  const Segment& segment_;
  const int rank_, size_;
  const Kind kind_;
  const uint64_t extent_, first_step_;
  Ranks producers_, consumers_;
  size_t stripe_bytes_, bytes_;
  bool lending_;
  std::vector<size_t> borrowed_until_;  // for each producer
  uint64_t steps_, filled_ = 0, consumed_ = 0, retired_ = 0;
};

}  // namespace aiocoll
