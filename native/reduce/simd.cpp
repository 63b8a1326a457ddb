// Picks the kernels that this CPU can run.
#include <atomic>
#include <cstring>

#include "reduce/kernels.hpp"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace aiocoll {
namespace {

struct InstructionSet {
  const char* name;
  Kernel* reduce;
  Convert* convert;
  Copy *copy_bytes, *stream_bytes;
  Trade* trade_bytes;
  bool (*supported)();
};

const InstructionSet best_first[] = {
#if defined(__x86_64__)
    {"avx512", avx512::reduce, avx512::convert, avx512::copy_bytes, avx512::stream_bytes,
     avx512::trade_bytes,
     [] {
       return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
              __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
     }},
    // Every CPU with AVX2 has F16C.
    {"avx2", avx2::reduce, avx2::convert, avx2::copy_bytes, avx2::stream_bytes, avx2::trade_bytes,
     []() -> bool { return __builtin_cpu_supports("avx2"); }},
#endif
    {"portable", portable::reduce, portable::convert, portable::copy_bytes, portable::stream_bytes,
     portable::trade_bytes, [] { return true; }},
};

std::atomic<const InstructionSet*> chosen{
    &best_first[sizeof best_first / sizeof *best_first - 1]};

// A rank that flushes denormals (torch.set_flush_denormal) must still get the others' bits.
#if defined(__x86_64__)
using FloatMode = unsigned;
FloatMode float_mode() { return _mm_getcsr(); }
void set_float_mode(FloatMode mode) { _mm_setcsr(mode); }
FloatMode standard(FloatMode mode) { return (mode & 0x3f) | 0x1f80; }
#elif defined(__aarch64__)
using FloatMode = uint64_t;
FloatMode float_mode() {
  FloatMode mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(FloatMode mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
FloatMode standard(FloatMode) { return 0; }
#else
using FloatMode = int;
FloatMode float_mode() { return 0; }
void set_float_mode(FloatMode) {}
FloatMode standard(FloatMode) { return 0; }
#endif

template <class Work>
void in_standard_mode(Work work) {
  const FloatMode mode = float_mode();
  const bool unusual = mode != standard(mode);
  if (unusual) set_float_mode(standard(mode));
  work(*chosen.load(std::memory_order_relaxed));
  if (unusual) set_float_mode(mode);
}

}  // namespace

void reduce(Dtype dtype, Reduction reduction, const Operands& operands) {
  in_standard_mode([&](const InstructionSet& set) { set.reduce(dtype, reduction, operands); });
}

void convert(Dtype half, bool widens, char* to, const char* from, size_t count) {
  in_standard_mode([&](const InstructionSet& set) { set.convert(half, widens, to, from, count); });
}

void copy_bytes(char* to, const char* from, size_t bytes) {
  chosen.load(std::memory_order_relaxed)->copy_bytes(to, from, bytes);
}

void stream_bytes(char* to, const char* from, size_t bytes) {
  chosen.load(std::memory_order_relaxed)->stream_bytes(to, from, bytes);
}

void trade_bytes(char* to, char* cell, const char* from, size_t bytes) {
  chosen.load(std::memory_order_relaxed)->trade_bytes(to, cell, from, bytes);
}

void end_streaming() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

bool choose_simd(const char* name) {
  for (const InstructionSet& set : best_first) {
    if ((!name || !std::strcmp(name, set.name)) && set.supported()) {
      chosen = &set;
      return true;
    }
  }
  return false;
}

const char* chosen_simd() { return chosen.load()->name; }

}  // namespace aiocoll
