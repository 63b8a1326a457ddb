// The transfers of calls whose data did not come in the log: through the cells, or by a backend.
#include "endpoint/endpoint.hpp"

namespace aiocoll {
namespace {

// Calls visit(op) for each of this rank's operations in the match.
template <class Visit>
void for_each_op(const Match& match, Visit visit) {
  if (match.source) visit(match.source);
  if (match.sink && match.sink != match.source) visit(match.sink);
}

}  // namespace

void Endpoint::start_transfer(const Match& match) {
  const bool external = match.either().route != Route::Cells;
  if (external != bool(match.flags & Record::kExternal)) return broken({rank_});
  const uint64_t slices = slicer_.count(match);
  const uint64_t bytes = match.extent * (is_flat(match.either().kind) ? 1 : size_);
  for_each_op(match, [&](Op* op) {
    op->state = Op::Running;
    op->unfinished_slices = slices;
    if (op->attended && !external && !attended_transfers_++) log_->wake();
    if (external || bytes > kCallerBytes) attend(op);
  });
  if (std::optional<Slice> first = slicer_.add(match)) {
    request_slice(*first);  // Two at a time, so that the next one's turn is known in advance.
    if (!neighbours_.empty()) request_slice(*first);  // One for each stage of two levels.
    enqueue(std::move(*first));
  }
}

void Endpoint::continued(std::string_view key, int sender, int receiver, uint64_t first_step) {
  if (std::optional<Slice> slice = slicer_.next(key, sender, receiver, first_step)) {
    enqueue(std::move(*slice));
  }
}

void Endpoint::enqueue(Slice slice) {
  if (slice.match.flags & Record::kExternal) {
    launched_.emplace(next_number_++, std::move(slice));
    return post_work();
  }
  queued_.emplace_back(std::move(slice), shared_->segment, rank_);
  if (attended_transfers_ && queued_.size() == 1) log_->wake();
}

// Done by a rank that cannot run far ahead of the others: a message's receiver, or else rank 0.
void Endpoint::request_slice(const Slice& after) {
  const Match& match = after.match;
  if (!after.backlog || !after.backlog->unrequested || rank_ != std::max(match.receiver, 0)) return;
  // Only damaged frames give more turns than were asked for.
  if (after.backlog->matches.empty()) return broken({rank_});
  --after.backlog->unrequested;
  const std::string& key = after.backlog->matches.front().either().key;
  Record record = header(Record::Continue, Kind::Barrier, key, match.sender);
  record.number = Slicer::kMostBytes;
  append(record, key);
}

void Endpoint::conclude(const Slice& slice) {
  const Match& match = slice.match;
  const bool external = match.flags & Record::kExternal;
  const bool with_others = size_ > 1 && (match.sender == kAnyRank || match.sender != match.receiver);
  ++moves_;
  for_each_op(match, [&](Op* op) {
    op->begun = true;
    if (--op->unfinished_slices) return;
    finished_external_ += external && with_others;
    attended_transfers_ -= op->attended && !external;
    finish(op);
  });
  request_slice(slice);
}

void Endpoint::end_slice(uint64_t number, bool succeeded) {
  Lock lock(control_);
  const auto found = launched_.find(number);
  if (found == launched_.end()) return;
  if (succeeded) conclude(launched_.extract(found).mapped());
  else for_each_op(found->second.match, [](Op* op) { op->faulted = true; });
}

void Endpoint::departed(int rank) {
  if (slicer_.needs(rank)) return broken({rank});
  // A sleeping progress thread has to find out whether its transfer needed that rank.
  if (attended_transfers_) log_->wake();
}

uint64_t Endpoint::progress(const Op* op) {
  Lock lock(control_);
  if (op->state == Op::OnGpu) {
    return op->begun || (!direct_.launched.empty() && direct_.launched.front().op == op);
  }
  auto has_it = [&](const Slice& slice) {
    return slice.match.source == op || slice.match.sink == op;
  };
  const bool first = (!queued_.empty() && has_it(queued_.front())) ||
                     (!launched_.empty() && has_it(launched_.begin()->second));
  return op->state == Op::Running && (op->begun || first) ? moves_ : 0;
}

uint64_t Endpoint::progress_with(int rank) {
  Lock lock(control_);
  const bool any = std::any_of(launched_.begin(), launched_.end(), [&](const auto& entry) {
    const Match& match = entry.second.match;
    return match.sender == kAnyRank || match.sender == rank || match.receiver == rank;
  });
  return any || slicer_.needs(rank) ? moves_ : 0;
}

}  // namespace aiocoll
