// Which memory the unfinished calls of a group use, so that one which would race another can wait.
#pragma once

#include <array>
#include <map>
#include <numeric>
#include <utility>
#include <vector>

#include "platform/system.hpp"

namespace aiocoll {

// A stretch of memory. With a `period`, only the first `width` bytes of each period belong to it.
struct Span {
  uintptr_t begin, end;
  size_t period, width;
  bool written;

  // It may err towards true for strided arrays whose elements interleave in more than one way.
  bool meets(const Span& other) const {
    if (other.end <= begin || end <= other.begin) return false;
    const size_t common = std::gcd(period, other.period);
    if (!common) return true;
    const size_t ahead = (other.begin % common + common - begin % common) % common;
    return ahead < width || common - ahead < other.width;
  }

  bool covers(const Span& other) const {
    if (!period) return begin <= other.begin && other.end <= end;
    return begin == other.begin && end == other.end && period == other.period &&
           width == other.width;
  }
};

// Keeps a tree's nodes close together. Scattered over the heap, each step of a search among
// thousands of calls misses the cache. The GIL guards it, and it keeps what it has allocated.
template <class T>
struct NodeAllocator {
  using value_type = T;
  NodeAllocator() = default;
  template <class U>
  NodeAllocator(const NodeAllocator<U>&) {}

  T* allocate(size_t) {
    constexpr size_t kNodes = 256;
    if (!spare) {
      T* block = std::allocator<T>().allocate(kNodes);
      for (size_t i = kNodes; i--;) deallocate(block + i, 1);
    }
    return static_cast<T*>(std::exchange(spare, *static_cast<void**>(spare)));
  }
  void deallocate(T* node, size_t) { new (node) void*(std::exchange(spare, node)); }
  bool operator==(const NodeAllocator&) const { return true; }
  bool operator!=(const NodeAllocator&) const { return false; }

  static inline void* spare = nullptr;
};

class Claims {
  struct Entry;
  // By a span's begin, with its end: most neighbours are ruled out without reading their entries.
  using Listed = std::pair<uintptr_t, Entry*>;
  using Index = std::multimap<uintptr_t, Listed, std::less<>,
                              NodeAllocator<std::pair<const uintptr_t, Listed>>>;
  struct Entry {
    Span span;
    void* owner;
    Index* index;  // null once it is not listed
    Index::iterator place;
  };

 public:
  // One call's spans. They must not be changed or moved while they are listed.
  using Claim = std::vector<Entry>;

  static void add(Claim& claim, const Span& span, void* owner) {
    if (span.begin == span.end) return;
    Span* last = claim.empty() ? nullptr : &claim.back().span;
    // Neighbouring rows or columns become one span, since two claims are compared pair by pair.
    if (last && last->period == span.period && last->begin + last->width == span.begin &&
        last->end + span.width == span.end && last->written == span.written) {
      last->end = span.end;
      last->width += span.width;
    } else {
      claim.push_back({span, owner, nullptr, {}});
    }
  }

  bool empty() const { return !lone_ && !listed_; }

  // Calls visit(owner) for each listed span that `claim` would race with.
  template <class Visit>
  void find(const Claim& claim, Visit visit) {
    scan(claim, [&](const Span&, Entry& other) { visit(other.owner); });
  }

  // Lists a claim whose call will wait for those that it races with. Where it writes all of such a
  // span it takes its place, so that a chain of calls on one array costs the same for each.
  void insert(Claim& claim) {
    // Most calls end before the next is made, and so never need the index.
    if (empty()) return void(lone_ = &claim);
    scan(claim, [&](const Span& span, Entry& other) {
      if (span.written && span.covers(other.span)) unlist(other);
    });
    list(claim);
  }

  // As insert(), if find() has just found nothing.
  void insert_apart(Claim& claim) { empty() ? void(lone_ = &claim) : list(claim); }

  void erase(Claim& claim) {
    if (lone_ == &claim) lone_ = nullptr;
    for (Entry& entry : claim) unlist(entry);
    claim.clear();
  }

 private:
  static int class_of(const Span& span) { return 63 - __builtin_clzll(span.end - span.begin); }

  void list(Claim& claim) {
    for (Entry& entry : claim) {
      entry.index = &indexes_[entry.span.written][class_of(entry.span)];
      entry.place = entry.index->emplace(entry.span.begin, Listed(entry.span.end, &entry));
      used_[entry.span.written] |= uint64_t{1} << class_of(entry.span);
      ++listed_;
    }
  }

  void unlist(Entry& entry) {
    if (!entry.index) return;
    entry.index->erase(entry.place);
    if (entry.index->empty()) used_[entry.span.written] &= ~(uint64_t{1} << class_of(entry.span));
    entry.index = nullptr;
    --listed_;
  }

  template <class Visit>
  void scan(const Claim& claim, Visit visit) {
    if (lone_) list(*std::exchange(lone_, nullptr));
    for (const Entry& entry : claim) {
      const Span& span = entry.span;
      for (int written = !span.written; written < 2; ++written) {
        for (uint64_t classes = used_[written]; classes; classes &= classes - 1) {
          const int size_class = __builtin_ctzll(classes);
          Index& index = indexes_[written][size_class];
          const uintptr_t longest = uintptr_t{2} << size_class;
          auto other = index.lower_bound(span.begin - std::min(span.begin, longest));
          while (other != index.end() && other->first < span.end) {
            const auto [end, found] = other++->second;
            if (end > span.begin && span.meets(found->span)) visit(span, *found);
          }
        }
      }
    }
  }

  // Reads and writes apart, and by the power of two of their length, which bounds a search.
  std::array<Index, 64> indexes_[2];
  uint64_t used_[2] = {};
  size_t listed_ = 0;
  Claim* lone_ = nullptr;
};

}  // namespace aiocoll
