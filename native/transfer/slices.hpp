// Cuts large transfers into slices, so that those of different keys take turns.
//
// All ranks must run slices in one order, so the log gives it: a transfer's first slice follows its
// match, and each later one follows a Continue record, which one of its ranks appends as earlier
// slices end. Large transfers with one key run one after the other.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <tuple>

#include "log/log.hpp"

namespace aiocoll {

// The transfers of one key whose slices have not all been given their turn.
struct Backlog {
  std::deque<Match> matches;
  uint64_t done = 0;         // of the first one's extent
  uint64_t unrequested = 0;  // slices for which no Continue has been appended
};

struct Slice {
  Match match;  // with this slice's extent and first step
  // Copies of the calls that have only this slice's memory. Null if the slice is the whole.
  std::unique_ptr<Op> source_part, sink_part;
  std::shared_ptr<Backlog> backlog;

  const Op* source() const { return source_part ? source_part.get() : match.source; }
  const Op* sink() const { return sink_part ? sink_part.get() : match.sink; }
};

class Slicer {
 public:
  static constexpr uint64_t kMostBytes = 16 * MiB;

  explicit Slicer(int size) : size_(size) {}

  uint64_t count(const Match& match) const {
    const uint64_t width = width_of(match);
    return std::max<uint64_t>((match.extent + width - 1) / width, 1);
  }

  // Returns the match's first slice, unless that has to wait for a Continue.
  std::optional<Slice> add(const Match& match) {
    if (count(match) == 1) return Slice{match, nullptr, nullptr, nullptr};
    auto& backlog = backlogs_[{match.sender, match.receiver, match.either().key}];
    const bool first = !backlog;
    if (first) backlog = std::make_shared<Backlog>();
    backlog->matches.push_back(match);
    backlog->unrequested += count(match) - first;
    if (!first) return std::nullopt;
    return next(match.either().key, match.sender, match.receiver, match.first_step);
  }

  // Empty if the Continue is for other ranks.
  std::optional<Slice> next(std::string_view key, int sender, int receiver, uint64_t first_step) {
    const auto found = backlogs_.find({sender, receiver, std::string(key)});
    if (found == backlogs_.end()) return std::nullopt;
    Backlog& backlog = *found->second;
    const Match whole = backlog.matches.front();
    const uint64_t begin = backlog.done, end = std::min(begin + width_of(whole), whole.extent);
    Slice slice{whole, cut(whole.source, begin, end), cut(whole.sink, begin, end), found->second};
    slice.match.extent = end - begin;
    slice.match.first_step = first_step;
    slice.match.flags |= Record::kScattered;
    backlog.done = end < whole.extent ? end : 0;
    if (!backlog.done) backlog.matches.pop_front();
    if (backlog.matches.empty()) backlogs_.erase(found);
    return slice;
  }

  // Whether a slice is still to come that needs this rank.
  bool needs(int rank) const {
    return std::any_of(backlogs_.begin(), backlogs_.end(), [&](const auto& entry) {
      const auto& [sender, receiver, key] = entry.first;
      return sender == kAnyRank || sender == rank || receiver == rank;
    });
  }

  void clear() { backlogs_.clear(); }

 private:
  // A slice takes a millisecond or two in shared memory, and 35 ms at 1 Gbit/s.
  uint64_t width_of(const Match& match) const {
    const size_t bytes = match.flags & Record::kExternal ? 4 * MiB : kMostBytes;
    return is_flat(match.either().kind) ? bytes : std::max(bytes / size_ / kLine * kLine, 64 * KiB);
  }

  static std::unique_ptr<Op> cut(const Op* whole, size_t begin, size_t end) {
    if (!whole) return nullptr;
    auto part = std::make_unique<Op>();
    part->kind = whole->kind;
    part->reduction = whole->reduction;
    part->peer = whole->peer;
    for (const auto side : {&Op::inputs, &Op::outputs}) {
      Pieces& pieces = *part.*side;
      if (is_flat(whole->kind)) {
        (whole->*side).for_each_part(begin, end, [&](char* data, size_t at, size_t n, Dtype dtype) {
          pieces.list.push_back({data, n, at, dtype});
          pieces.bytes = at + n;
        });
        continue;
      }
      for (const Piece& block : (whole->*side).list) {
        const size_t from = std::min(begin, block.bytes);
        pieces.add(block.data + from, std::min(end, block.bytes) - from, block.dtype);
      }
    }
    return part;
  }

  const int size_;
  std::map<std::tuple<int, int, std::string>, std::shared_ptr<Backlog>> backlogs_;
};

}  // namespace aiocoll
