// A rank's history: its most recent operations, and a latency histogram for each kind. It is always
// kept, so adding to it allocates nothing once it is full. The GIL guards it.
#pragma once

#include <array>
#include <cstring>

#include "python/calls.hpp"

namespace aiocoll {

// The upper bounds of a histogram's buckets, before the one that has none.
constexpr uint64_t kLatencyBoundsNs[] = {
    10 * us,        30 * us,        100 * us,        300 * us,        1000 * us,
    3000 * us,      10'000 * us,    30'000 * us,     100'000 * us,    300'000 * us,
    1'000'000 * us, 3'000'000 * us, 10'000'000 * us, 30'000'000 * us, 100'000'000 * us,
};

// One operation, as aiocoll/_diagnostics/history.py unpacks it. Its key and signature follow it.
struct Timing {
  uint64_t began_ns, ended_ns;
  uint16_t kind, outcome;  // places among the history's names
  int32_t peer;
  uint32_t key_bytes = 0, signature_bytes = 0;
};

struct HistoryEntry {
  Timing timing;
  std::string_view key, signature;
};

class History {
 public:
  static constexpr size_t kMostOperations = 10'000, kMostSignatureBytes = 200;
  // The names start with each Kind's, then these, and then those of the fast path's other calls.
  static constexpr uint16_t kOk = uint16_t(Kind::Recv) + 1, kPending = kOk + 1;

  struct Histogram {
    std::array<uint64_t, std::size(kLatencyBoundsNs) + 1> counts{};
    uint64_t total_ns = 0;
  };

  History() {
    for (uint16_t kind = 0; kind < kOk; ++kind) place_of(name_of(kKinds, Kind(kind)));
    place_of("ok");
    for (const char* name : {"pending", "allgatherv", "send_object", "recv_object",
                             "broadcast_object", "allgather_object"}) {
      place_of(name);
    }
  }

  const std::vector<std::string>& names() const { return names_; }
  // By the place of the kind's name.
  const std::vector<Histogram>& histograms() const { return histograms_; }

  // Names are those of operations and of errors, so there are few.
  uint16_t place_of(std::string_view name) {
    const size_t place = std::find(names_.begin(), names_.end(), name) - names_.begin();
    if (place == names_.size()) {
      histograms_.resize(place + 1);
      names_.emplace_back(name);
    }
    return place;
  }

  void add(const HistoryEntry& entry) {
    const Timing& timing = entry.timing;
    Histogram& histogram = histograms_[timing.kind];
    const uint64_t ns = timing.ended_ns - timing.began_ns;
    size_t bucket = 0;
    while (bucket < std::size(kLatencyBoundsNs) && ns > kLatencyBoundsNs[bucket]) ++bucket;
    ++histogram.counts[bucket];
    histogram.total_ns += ns;

    if (next_ == entries_.size()) entries_.emplace_back();
    pack(entry, entries_[next_], 0);
    if (++next_ == kMostOperations) next_ = 0;
    // Last written a whole lap ago, and the next call's fence would wait for it.
    if (next_ < entries_.size()) {
      prefetch_to_write(entries_[next_].data());
      prefetch_to_write(entries_[next_].data() + kLine - 1);
    }
  }

  // As bytes, oldest first. Making those runs no Python code.
  Ref packed() const {
    size_t bytes = 0;
    for (const std::string& entry : entries_) bytes += entry.size();
    Ref all = own(PyBytes_FromStringAndSize(nullptr, bytes));
    char* to = PyBytes_AS_STRING(all.get());
    for (size_t i = next_; i < entries_.size(); ++i) to += entries_[i].copy(to, bytes);
    for (size_t i = 0; i < next_; ++i) to += entries_[i].copy(to, bytes);
    return all;
  }

  // Writes the entry from `at` on, where `to` then ends.
  static void pack(HistoryEntry entry, std::string& to, size_t at) {
    auto& [timing, key, signature] = entry;
    signature = signature.substr(0, kMostSignatureBytes);
    timing.key_bytes = key.size();
    timing.signature_bytes = signature.size();
    const size_t end = at + sizeof timing + key.size() + signature.size();
    if (end != to.size()) to.resize(end);
    std::memcpy(&to[at], &timing, sizeof timing);
    key.copy(&to[at + sizeof timing], key.size());
    signature.copy(&to[end - signature.size()], signature.size());
  }

 private:
  std::vector<std::string> names_, entries_;
  std::vector<Histogram> histograms_;
  size_t next_ = 0;
};

}  // namespace aiocoll
