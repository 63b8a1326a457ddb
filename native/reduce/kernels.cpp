// The reductions, in the compiler's portable vector types. Built once for each instruction set,
// so it calls no inline library function: the linker could keep the copy that this CPU lacks.
#include "reduce/kernels.hpp"

#include <type_traits>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace aiocoll::KERNELS {
namespace {

#if defined(__AVX512F__)
constexpr size_t kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr size_t kVectorBytes = 32;
#else
constexpr size_t kVectorBytes = 16;
#endif
constexpr size_t kLineBytes = 64;
// The hardware stops fetching ahead at the end of each page.
constexpr size_t kPrefetchBytes = 1024;

template <class T, size_t Bytes = kVectorBytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Bytes)));
};
using Floats = VectorOf<float>::type;
using Words = VectorOf<uint32_t>::type;
using Halves = VectorOf<uint16_t, kVectorBytes / 2>::type;

// A format says how elements are stored, and in what type they are combined.
template <class T>
struct Plain {
  using Element = T;
  using Stored = typename VectorOf<T>::type;
  static Stored widen(Stored v) { return v; }
  static Stored narrow(Stored v) { return v; }
};

struct Boolean : Plain<uint8_t> {
  static Stored widen(Stored v) { return Stored(v != 0) & 1; }
};

// The even and the odd elements of a vector, which need no shuffling to take apart or together.
struct Interleaved {
  Floats even, odd;
  void operator/=(float count) { even /= count, odd /= count; }
};

struct BFloat16 {
  using Element = float;
  using Stored = Words;
  static Interleaved widen(Words v) { return {Floats(v << 16), Floats(v & 0xffff0000)}; }
  static Words narrow(Interleaved v) { return round(v.even) >> 16 | (round(v.odd) & 0xffff0000); }
  // To nearest, ties to even. A NaN has only zeros in its low half here, so it stays as it is.
  static Words round(Floats v) { return Words(v) + 0x7fff + ((Words(v) >> 16) & 1); }
};

struct Float16 {
  using Element = float;
  using Stored = Halves;
#if defined(__AVX512F__)
  static Floats widen(Halves v) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(v)); }
  static Halves narrow(Floats v) { return Halves(_mm512_maskz_cvtps_ph(0xffff, v, 0)); }
#elif defined(__AVX2__)
  static Floats widen(Halves v) { return _mm256_cvtph_ps(__m128i(v)); }
  static Halves narrow(Floats v) { return Halves(_mm256_cvtps_ph(v, 0)); }
#else
  static Floats widen(Halves v) {
    const Words bits = __builtin_convertvector(v, Words);
    const Words magnitude = (bits & 0x7fff) << 13;
    // Scaling moves the exponent to float's bias, and normalises denormals on the way.
    const Words finite = Words(Floats(magnitude) * 0x1p112f);
    const Words sign = (bits & 0x8000) << 16;
    return Floats(sign | (magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : finite));
  }
  static Halves narrow(Floats v) {
    const Words magnitude = Words(v) & 0x7fffffff;
    const Words normal = (magnitude - 0x38000000 + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    // The last bit of 0.5 weighs as much as the smallest denormal, so the sum rounds for us.
    const Words denormal = Words(Floats(magnitude) + 0.5f) - 0x3f000000;
    Words bits = magnitude < 0x38800000 ? denormal : normal;
    bits = magnitude >= 0x47800000 ? Words{} + 0x7c00 : bits;
    bits = magnitude > 0x7f800000 ? ((magnitude >> 13) & 0x3ff) | 0x7e00 : bits;
    return __builtin_convertvector(bits | ((Words(v) >> 16) & 0x8000), Halves);
  }
#endif
};

// Unlike BFloat16, it keeps the elements in their order.
struct OrderedBFloat16 {
  static Floats widen(Halves v) { return Floats(__builtin_convertvector(v, Words) << 16); }
  static Halves narrow(Floats v) {
    return __builtin_convertvector((v != v ? Words(v) | 0x400000 : BFloat16::round(v)) >> 16, Halves);
  }
};

template <class From, class To>
[[gnu::always_inline]] inline void convert_all(To (*each)(From), char* to, const char* from,
                                               size_t count) {
  constexpr size_t lanes = kVectorBytes / sizeof(float);
  auto some = [&](size_t at, size_t n) {
    From value{};
    __builtin_memcpy(&value, from + at * (sizeof(From) / lanes), n * (sizeof(From) / lanes));
    const To result = each(value);
    __builtin_memcpy(to + at * (sizeof(To) / lanes), &result, n * (sizeof(To) / lanes));
  };
  size_t at = 0;
  for (; at + lanes <= count; at += lanes) some(at, lanes);
  if (at < count) some(at, count - at);
}

template <Reduction R, class V>
V combine(V a, V b) {
  if constexpr (R == Reduction::Prod) return a * b;
  // A NaN on either side wins, as in NumPy.
  else if constexpr (R == Reduction::Min) return ((a < b) | (a != a)) ? a : b;
  else if constexpr (R == Reduction::Max) return ((a > b) | (a != a)) ? a : b;
  else if constexpr (R == Reduction::And) return a & b;
  else if constexpr (R == Reduction::Or) return a | b;
  else if constexpr (R == Reduction::Xor) return a ^ b;
  else return a + b;
}

template <Reduction R>
Interleaved combine(Interleaved a, Interleaved b) {
  return {combine<R>(a.even, b.even), combine<R>(a.odd, b.odd)};
}

template <class Format, Reduction R>
[[gnu::always_inline]] inline void reduce_vector(const Operands& o, size_t at, size_t bytes) {
  auto load = [&](int source) {
    typename Format::Stored stored{};
    __builtin_memcpy(&stored, o.sources[source] + at, bytes);
    return Format::widen(stored);
  };
  auto value = load(0);
  for (int i = 1; i < o.source_count; ++i) value = combine<R>(value, load(i));
  if constexpr (R == Reduction::Avg) value /= typename Format::Element(o.source_count);
  const auto result = Format::narrow(value);
  for (int i = 0; i < o.target_count; ++i) __builtin_memcpy(o.targets[i] + at, &result, bytes);
}

template <class Format, Reduction R>
void reduce_all(const Operands& given) {
  constexpr size_t step = sizeof(typename Format::Stored);
  const Operands o = given;
  size_t at = 0;
  if (o.source_count == 2 && o.target_count == 2) {
    // Local copies stay in registers; the caller's tables could be aliased by any store.
    const char* sources[] = {o.sources[0], o.sources[1]};
    char* targets[] = {o.targets[0], o.targets[1]};
    const Operands pair{sources, 2, targets, 2, o.bytes};
    for (; at + kLineBytes <= o.bytes; at += kLineBytes) {
      for (const char* source : sources) __builtin_prefetch(source + at + kPrefetchBytes);
#pragma GCC unroll 8
      for (size_t part = 0; part < kLineBytes; part += step) {
        reduce_vector<Format, R>(pair, at + part, step);
      }
    }
  }
  for (; at + step <= o.bytes; at += step) reduce_vector<Format, R>(o, at, step);
  if (at < o.bytes) reduce_vector<Format, R>(o, at, o.bytes - at);
}

template <class Format>
void reduce_floats(Reduction reduction, const Operands& o) {
  switch (reduction) {
    case Reduction::Prod: return reduce_all<Format, Reduction::Prod>(o);
    case Reduction::Min: return reduce_all<Format, Reduction::Min>(o);
    case Reduction::Max: return reduce_all<Format, Reduction::Max>(o);
    case Reduction::Avg: return reduce_all<Format, Reduction::Avg>(o);
    default: return reduce_all<Format, Reduction::Sum>(o);
  }
}

template <class T>
void reduce_integers(Reduction reduction, const Operands& o) {
  using Wrapping = Plain<std::make_unsigned_t<T>>;
  switch (reduction) {
    case Reduction::Prod: return reduce_all<Wrapping, Reduction::Prod>(o);
    case Reduction::Min: return reduce_all<Plain<T>, Reduction::Min>(o);
    case Reduction::Max: return reduce_all<Plain<T>, Reduction::Max>(o);
    case Reduction::And: return reduce_all<Wrapping, Reduction::And>(o);
    case Reduction::Or: return reduce_all<Wrapping, Reduction::Or>(o);
    case Reduction::Xor: return reduce_all<Wrapping, Reduction::Xor>(o);
    default: return reduce_all<Wrapping, Reduction::Sum>(o);
  }
}

void reduce_booleans(Reduction reduction, const Operands& o) {
  switch (reduction) {
    case Reduction::Prod:
    case Reduction::Min:
    case Reduction::And: return reduce_all<Boolean, Reduction::And>(o);
    case Reduction::Xor: return reduce_all<Boolean, Reduction::Xor>(o);
    default: return reduce_all<Boolean, Reduction::Or>(o);
  }
}

}  // namespace

// From 2 KiB, glibc copies with `rep movsb`. Some AMD CPUs run that several times slower when the
// target lies just past the source within a page, as a NumPy array does against a cell.
void copy_bytes(char* to, const char* from, size_t bytes) {
#if defined(__AVX2__)
  if (bytes >= 2048) {
    __builtin_memcpy(to, from, kVectorBytes);
    size_t at = -reinterpret_cast<uintptr_t>(to) % kVectorBytes;
    for (; at + kLineBytes <= bytes; at += kLineBytes) {
      __builtin_prefetch(from + at + kPrefetchBytes);
#pragma GCC unroll 2
      for (size_t part = 0; part < kLineBytes; part += kVectorBytes) {
        Words block;
        __builtin_memcpy(&block, from + at + part, kVectorBytes);
        asm("" : "+v"(block));  // or the compiler would make the loop a memcpy again
        __builtin_memcpy(to + at + part, &block, kVectorBytes);
      }
    }
    to += at, from += at, bytes -= at;
  }
#endif
  __builtin_memcpy(to, from, bytes);
}

void stream_bytes(char* to, const char* from, size_t bytes) {
#if defined(__x86_64__)
  if (bytes >= 8 * kLineBytes) {
    // Whole lines only: a part of one costs a read from memory.
    size_t at = -reinterpret_cast<uintptr_t>(to) % kLineBytes;
    __builtin_memcpy(to, from, at);
    const size_t end = at + (bytes - at) / kLineBytes * kLineBytes;
#pragma GCC unroll 4
    for (; at < end; at += kVectorBytes) {
      Words block;
      __builtin_memcpy(&block, from + at, kVectorBytes);
#if defined(__AVX512F__)
      _mm512_stream_si512(reinterpret_cast<__m512i*>(to + at), __m512i(block));
#elif defined(__AVX2__)
      _mm256_stream_si256(reinterpret_cast<__m256i*>(to + at), __m256i(block));
#else
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + at), __m128i(block));
#endif
    }
    to += at, from += at, bytes -= at;
  }
#endif
  __builtin_memcpy(to, from, bytes);
}

void trade_bytes(char* to, char* cell, const char* from, size_t bytes) {
  for (size_t line = 0; line < bytes; line += kLineBytes) {
    __builtin_prefetch(cell + line + kPrefetchBytes);
    __builtin_prefetch(from + line + kPrefetchBytes);
#pragma GCC unroll 4
    for (size_t at = line; at < line + kLineBytes; at += kVectorBytes) {
      Words old, fresh;
      __builtin_memcpy(&old, cell + at, kVectorBytes);
      __builtin_memcpy(&fresh, from + at, kVectorBytes);
      __builtin_memcpy(to + at, &old, kVectorBytes);
      __builtin_memcpy(cell + at, &fresh, kVectorBytes);
    }
  }
}

void convert(Dtype half, bool widens, char* to, const char* from, size_t count) {
  if (half == Dtype::F16 && widens) convert_all(Float16::widen, to, from, count);
  else if (half == Dtype::F16) convert_all(Float16::narrow, to, from, count);
  else if (widens) convert_all(OrderedBFloat16::widen, to, from, count);
  else convert_all(OrderedBFloat16::narrow, to, from, count);
}

void reduce(Dtype dtype, Reduction reduction, const Operands& o) {
  switch (dtype) {
    case Dtype::Bool: return reduce_booleans(reduction, o);
    case Dtype::I8: return reduce_integers<int8_t>(reduction, o);
    case Dtype::I16: return reduce_integers<int16_t>(reduction, o);
    case Dtype::I32: return reduce_integers<int32_t>(reduction, o);
    case Dtype::I64: return reduce_integers<int64_t>(reduction, o);
    case Dtype::U8: return reduce_integers<uint8_t>(reduction, o);
    case Dtype::U16: return reduce_integers<uint16_t>(reduction, o);
    case Dtype::U32: return reduce_integers<uint32_t>(reduction, o);
    case Dtype::U64: return reduce_integers<uint64_t>(reduction, o);
    case Dtype::F16: return reduce_floats<Float16>(reduction, o);
    case Dtype::BF16: return reduce_floats<BFloat16>(reduction, o);
    case Dtype::F32: return reduce_floats<Plain<float>>(reduction, o);
    case Dtype::F64: return reduce_floats<Plain<double>>(reduction, o);
  }
}

}  // namespace aiocoll::KERNELS
