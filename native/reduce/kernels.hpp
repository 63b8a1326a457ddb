// Element-wise reductions, and copies.
#pragma once

#include <cstddef>
#include <cstdint>

namespace aiocoll {

// Complex numbers are reduced as pairs of floats.
enum class Dtype : uint8_t { Bool, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64 };
enum class Reduction : uint8_t { Sum, Prod, Min, Max, Avg, And, Or, Xor };

// Combines the sources in order and writes the result to every target. A target may be a source.
// No pointer needs to be aligned.
struct Operands {
  const char* const* sources;
  int source_count;
  char* const* targets;
  int target_count;
  size_t bytes;
};

using Kernel = void(Dtype, Reduction, const Operands&);
using Convert = void(Dtype half, bool widens, char* to, const char* from, size_t count);
using Copy = void(char* to, const char* from, size_t bytes);
using Trade = void(char* to, char* cell, const char* from, size_t bytes);

namespace portable { Kernel reduce; Convert convert; Copy copy_bytes, stream_bytes; Trade trade_bytes; }
namespace avx2 { Kernel reduce; Convert convert; Copy copy_bytes, stream_bytes; Trade trade_bytes; }
namespace avx512 { Kernel reduce; Convert convert; Copy copy_bytes, stream_bytes; Trade trade_bytes; }

// Runs the chosen kernel in the default floating-point mode, whatever the calling thread has set.
Kernel reduce;
// From a 16-bit float to float32, or back, to nearest. In the default mode too.
Convert convert;
// As memcpy.
Copy copy_bytes;
// As memcpy, but past the caches. No other thread may be told of it before end_streaming().
Copy stream_bytes;
void end_streaming();
// Empties `cell` into `to` and refills it, in whole lines. One pass waits for both sources at once.
Trade trade_bytes;

// Chooses an instruction set by name, or the best one for null. False if this CPU lacks it.
bool choose_simd(const char* name);
const char* chosen_simd();

}  // namespace aiocoll
