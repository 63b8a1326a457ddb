// Compares the kernels of every instruction set that this CPU has with scalar code.
#include <cfenv>
#include <cmath>

#include "harness.hpp"

namespace aiocoll {
namespace {

std::vector<const char*> instruction_sets;

template <class T>
struct Plain {
  using Stored = T;
  static T widen(T value) { return value; }
  static T narrow(T value) { return value; }
};

struct Boolean {
  using Stored = uint8_t;
  static bool widen(uint8_t value) { return value; }
  static uint8_t narrow(bool value) { return value; }
};

// A 16-bit float, worked out from its definition so as to share no trick with the kernels.
template <int FractionBits>
struct Short {
  using Stored = uint16_t;
  static constexpr int kOne = 1 << FractionBits, kInfinity = 0x8000 - kOne;
  static constexpr int kLeast = 2 - (0x4000 >> FractionBits);  // exponent of a normal number

  static float widen(uint16_t bits) {
    const int magnitude = bits & 0x7fff, exponent = std::max(magnitude >> FractionBits, 1) - 1;
    const float value =
        magnitude > kInfinity    ? NAN
        : magnitude == kInfinity ? INFINITY
            : std::ldexp(magnitude - exponent * kOne, exponent + kLeast - FractionBits);
    return bits & 0x8000 ? -value : value;
  }

  static uint16_t narrow(float value) {
    const int sign = std::signbit(value) ? 0x8000 : 0;
    if (!std::isfinite(value)) return sign | kInfinity | std::isnan(value);
    const int exponent = std::max(std::ilogb(value), kLeast);
    const int units = std::rint(std::ldexp(double(std::fabs(value)), FractionBits - exponent));
    return sign | std::min((exponent - kLeast) * kOne + units, kInfinity);
  }
};

template <class T>
T combine(Reduction reduction, T a, T b) {
  if (reduction == Reduction::Min) return a < b || a != a ? a : b;
  if (reduction == Reduction::Max) return a > b || a != a ? a : b;
  if constexpr (std::is_floating_point_v<T>) {
    return reduction == Reduction::Prod ? a * b : a + b;
  } else {
    const uint64_t x = a, y = b;
    const uint64_t results[] = {x + y, x * y, 0, 0, 0, x & y, x | y, x ^ y};
    return T(results[int(reduction)]);
  }
}

template <class Format>
using Columns = std::vector<std::vector<typename Format::Stored>>;

template <class Format>
auto scalar(Reduction reduction, const Columns<Format>& columns) {
  auto results = columns[0];
  for (size_t i = 0; i < results.size(); ++i) {
    auto value = Format::widen(columns[0][i]);
    for (size_t c = 1; c < columns.size(); ++c) {
      value = combine(reduction, value, Format::widen(columns[c][i]));
    }
    if (reduction == Reduction::Avg) value /= decltype(value)(columns.size());
    results[i] = Format::narrow(value);
  }
  return results;
}

// Reduces in place into the first `targets` sources, which are misaligned and end at a red zone.
template <class Format>
void compare(Dtype dtype, Reduction reduction, const Columns<Format>& columns, int targets) {
  const auto wanted = scalar<Format>(reduction, columns);
  const size_t bytes = wanted.size() * sizeof wanted[0];
  for (const char* name : instruction_sets) {
    std::vector<std::unique_ptr<char[]>> memory;
    std::vector<char*> sources;
    for (const auto& column : columns) {
      sources.push_back(memory.emplace_back(new char[bytes + 1]).get() + 1);
      std::memcpy(sources.back(), column.data(), bytes);
    }
    choose_simd(name);
    std::fesetround(FE_UPWARD);  // the caller's mode must make no difference
    reduce(dtype, reduction, {sources.data(), int(sources.size()), sources.data(), targets, bytes});
    std::fesetround(FE_TONEAREST);
    CHECK(std::memcmp(sources[0], sources[targets - 1], bytes) == 0);
    auto got = wanted;
    std::memcpy(got.data(), sources[0], bytes);
    for (size_t i = 0; i < got.size(); ++i) {
      if (got[i] == wanted[i] && !std::memcmp(&got[i], &wanted[i], sizeof got[i])) continue;
      CHECK(std::isnan(Format::widen(got[i])) && std::isnan(Format::widen(wanted[i])));
    }
  }
}

template <class Format>
void check_reductions(Dtype dtype, Random& random) {
  for (int number = 0; number < 8; ++number) {
    const auto reduction = Reduction(number);
    if (dtype >= Dtype::F16 ? reduction > Reduction::Avg : reduction == Reduction::Avg) continue;
    // Every length of the last, partial vector.
    for (size_t length = 1; length <= 130; ++length) {
      Columns<Format> columns(1 + random.below(4));
      for (auto& column : columns) {
        column.resize(length);
        for (auto& element : column) {
          const uint64_t bits = random.one_in(4) ? 0 - random.below(2) : random();
          std::memcpy(&element, &bits, sizeof element);
        }
      }
      compare<Format>(dtype, reduction, columns, random.one_in(2) ? 1 : columns.size());
    }
  }
}

// Every bit pattern: alone, then with partners that lead to ties, denormals and overflow.
template <class Format>
void check_conversions(Dtype dtype, Random& random) {
  Columns<Format> columns(1);
  for (int bits = 0; bits < 0x10000; ++bits) columns[0].push_back(bits);
  compare<Format>(dtype, Reduction::Sum, columns, 1);
  columns.push_back(columns[0]);
  for (uint16_t& bits : columns[1]) ++bits;
  compare<Format>(dtype, Reduction::Avg, columns, 2);
  for (const float factor : {0.5f, 0.75f, 1.5f, 0x1p-10f}) {
    columns[1].assign(0x10000, Format::narrow(factor));
    compare<Format>(dtype, Reduction::Prod, columns, 2);
  }
  for (int number = 0; number <= int(Reduction::Avg); ++number) {
    for (uint16_t& bits : columns[1]) bits = random();
    compare<Format>(dtype, Reduction(number), columns, 1);
  }
}

}  // namespace

void check_kernels() {
  for (const char* name : {"portable", "avx2", "avx512"}) {
    if (choose_simd(name)) instruction_sets.push_back(name);
  }
  Random random(0);
  check_reductions<Boolean>(Dtype::Bool, random);
  check_reductions<Plain<int8_t>>(Dtype::I8, random);
  check_reductions<Plain<int16_t>>(Dtype::I16, random);
  check_reductions<Plain<int32_t>>(Dtype::I32, random);
  check_reductions<Plain<int64_t>>(Dtype::I64, random);
  check_reductions<Plain<uint8_t>>(Dtype::U8, random);
  check_reductions<Plain<uint16_t>>(Dtype::U16, random);
  check_reductions<Plain<uint32_t>>(Dtype::U32, random);
  check_reductions<Plain<uint64_t>>(Dtype::U64, random);
  check_reductions<Short<10>>(Dtype::F16, random);
  check_reductions<Short<7>>(Dtype::BF16, random);
  check_reductions<Plain<float>>(Dtype::F32, random);
  check_reductions<Plain<double>>(Dtype::F64, random);
  check_conversions<Short<10>>(Dtype::F16, random);
  check_conversions<Short<7>>(Dtype::BF16, random);
  for (const char* name : instruction_sets) std::printf("kernels: %s passed\n", name);
}

}  // namespace aiocoll
