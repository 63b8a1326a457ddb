// Memory for messages whose receive has no output.
#pragma once

#include <atomic>
#include <cstdlib>
#include <memory>

#include "platform/system.hpp"

namespace aiocoll {

// The last few blocks that were freed. When several messages are under way at once, malloc gives
// their memory back to the system and asks for it again, and the page faults cost four times what
// the transfer does. It has no lock, which a forked child could find held.
class SpareBlocks {
 public:
  static constexpr size_t kLeast = 64 * KiB, kMost = 4 * MiB;

  // Null if there is no memory.
  char* take(size_t bytes) {
    for (auto& slot : slots_) {
      char* block = slot.exchange(nullptr);
      if (block && bytes <= size_of(block) && size_of(block) / 2 <= bytes) return block;
      if (block) release(slot.exchange(block));
    }
    void* memory = nullptr;
    if (posix_memalign(&memory, kLine, kLine + bytes)) return nullptr;
    char* block = static_cast<char*>(memory) + kLine;
    size_of(block) = bytes;
    return block;
  }

  // The newest comes first, since it may still be in the cache, and the oldest drops out.
  void give(char* block) {
    for (auto& slot : slots_) {
      if (block) block = slot.exchange(block);
    }
    release(block);
  }

 private:
  static size_t& size_of(char* block) { return *reinterpret_cast<size_t*>(block - kLine); }
  static void release(char* block) {
    if (block) std::free(block - kLine);
  }

  std::atomic<char*> slots_[4] = {};
};

// Null if there is no memory.
inline std::shared_ptr<char> allocate_message(size_t bytes) {
  static SpareBlocks spare;
  if (SpareBlocks::kLeast <= bytes && bytes < SpareBlocks::kMost) {
    char* block = spare.take(bytes);
    if (!block) return nullptr;
    return {block, [](char* used) { spare.give(used); }};
  }
  constexpr size_t kHugePage = 2 * MiB;
  const bool huge = bytes >= 2 * kHugePage;
  const size_t alignment = huge ? kHugePage : kLine;
  // posix_memalign passes over the thread's cache of small blocks.
  char* const memory = static_cast<char*>(std::malloc(bytes + alignment));
  if (!memory) return nullptr;
  char* const aligned = memory + -reinterpret_cast<uintptr_t>(memory) % alignment;
  if (huge) prefer_huge_pages(aligned, bytes);
  return {aligned, [memory](char*) { std::free(memory); }};
}

}  // namespace aiocoll
