// Whether a spinning thread should yield its core. On a loaded machine that gives away a whole time
// slice, whereas a sleeper is woken at once.
#pragma once

#include <algorithm>
#include <utility>

#include "platform/system.hpp"

namespace aiocoll {

class YieldChoice {
 public:
  // A yield that takes longer has given the core to other work.
  static constexpr uint64_t kQuickNs = 800 * us;

  bool allows(uint64_t now) const { return now >= again_ns_; }

  // Slow yields may take one part in kFactor of the time. An idle machine has one now and then too,
  // which the quick ones before it have made up for.
  void note(uint64_t began_ns, uint64_t ended_ns) {
    const uint64_t took = ended_ns - began_ns;
    if (took <= kQuickNs) return void(quick_ns_ += took);
    const uint64_t pause_ns = std::min(kFactor * took, kLongestPauseNs);
    if (std::exchange(quick_ns_, 0) < pause_ns) again_ns_ = ended_ns + pause_ns;
  }

 private:
  static constexpr uint64_t kFactor = 16, kLongestPauseNs = 200'000 * us;

  uint64_t again_ns_ = 0;
  uint64_t quick_ns_ = 0;  // since the last slow one
};

}  // namespace aiocoll
