// Checks the copies of every instruction set that this CPU has, and how much one step copies.
#include <sys/mman.h>

#include "harness.hpp"

namespace aiocoll {
namespace {

// The source ends at a red zone, and the target lies between bytes that must not change.
void check_copy(Copy* copy, size_t offset, size_t bytes, Random& random) {
  const size_t shift = random.below(kLine);
  std::vector<char> source(shift + bytes);
  for (size_t i = 0; i < source.size(); ++i) source[i] = 1 + i % 251;
  std::string target(bytes + 3 * kLine, '\0'), wanted = target;
  const size_t at = -reinterpret_cast<uintptr_t>(target.data()) % kLine + offset;
  wanted.replace(at, bytes, source.data() + shift, bytes);
  copy(target.data() + at, source.data() + shift, bytes);
  end_streaming();
  CHECK(target == wanted);
}

}  // namespace

void check_copies() {
  Random random(0);
  for (const char* name : {"portable", "avx2", "avx512"}) {
    if (!choose_simd(name)) continue;
    for (size_t offset = 0; offset < kLine; ++offset) {
      // Every length of the tail, from just below the size at which each leaves memcpy.
      for (size_t more = 0; more <= kLine + 1; ++more) {
        check_copy(stream_bytes, offset, 511 + more, random);
        check_copy(copy_bytes, offset, 2047 + more, random);
      }
    }
    std::printf("copies: %s passed\n", name);
  }
}

// A caller cannot leave in the middle of a step, however many ranks it gathers from.
void check_step_length() {
  constexpr int kRanks = 256;
  constexpr size_t kBlock = 32 * KiB;
  const size_t bytes = Segment(nullptr, kRanks).bytes();
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  CHECK(memory != MAP_FAILED);
  const Segment segment(static_cast<char*>(memory), kRanks);
  std::string input(kBlock, '\0'), output(kRanks * kBlock, '?');
  Op op;
  op.kind = Kind::Allgather;
  op.inputs.add(input.data(), kBlock, Dtype::U8);
  for (int r = 0; r < kRanks; ++r) {
    op.outputs.add(output.data() + r * kBlock, kBlock, Dtype::U8);
    segment.state(r).filled = 1;
  }
  Scratch scratch;
  CHECK(Transfer(segment, 0, &op, &op, 0, kBlock, 0).advance(scratch));
  const size_t written_per_block = output.find('?');
  CHECK(written_per_block > 0 && written_per_block <= 2048 * KiB / kRanks);
  munmap(memory, bytes);
}

}  // namespace aiocoll
