// Writes and reads the values that cross the network. Reading never trusts its input.
#pragma once

#include <cstring>
#include <stdexcept>
#include <string_view>

#include "match/op.hpp"

namespace aiocoll {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "values travel as they lie in memory");

// Input that no rank running this code would send.
struct Malformed : std::runtime_error {
  Malformed() : std::runtime_error("malformed input") {}
};

inline void expect(bool condition) {
  if (!condition) throw Malformed();
}

class Writer {
 public:
  explicit Writer(std::string& to) : to_(to) {}

  template <class... T>
  void put(const T&... values) {
    (to_.append(reinterpret_cast<const char*>(&values), sizeof values), ...);
  }
  void count(size_t items) { put(uint32_t(items)); }
  void text(std::string_view bytes) {
    count(bytes.size());
    to_ += bytes;
  }
  void ranks(const std::vector<int>& ranks) {
    count(ranks.size());
    for (const int rank : ranks) put(int16_t(rank));
  }
  void failure(const Failure& failure) {
    put(failure.code, failure.reason, uint8_t(failure.of_send), int16_t(failure.rank));
    ranks(failure.ranks);
    count(failure.texts.size());
    for (const std::string& each : failure.texts) text(each);
  }

 private:
  std::string& to_;
};

class Reader {
 public:
  // `size` is the group's.
  Reader(std::string_view from, int size) : rest_(from), size_(size) {}

  bool empty() const { return rest_.empty(); }
  std::string_view rest() const { return rest_; }

  std::string_view take(size_t bytes) {
    expect(bytes <= rest_.size());
    const std::string_view taken = rest_.substr(0, bytes);
    rest_.remove_prefix(bytes);
    return taken;
  }
  template <class T>
  T get() {
    T value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }
  template <class Enum>
  Enum up_to(Enum last) {
    const Enum value = get<Enum>();
    expect(value <= last);
    return value;
  }
  // Every item takes a byte at least, so a false count cannot ask for much memory.
  size_t count() {
    const size_t items = get<uint32_t>();
    expect(items <= rest_.size());
    return items;
  }
  std::string_view text() { return take(count()); }
  int rank(int least = 0) {
    const int rank = get<int16_t>();
    expect(least <= rank && rank < size_);
    return rank;
  }
  std::vector<int> ranks() {
    std::vector<int> all(count());
    for (int& each : all) each = rank();
    return all;
  }
  uint64_t extent() {
    const uint64_t bytes = get<uint64_t>();
    expect(bytes <= kMaxExtent);
    return bytes;
  }
  Failure failure() {
    Failure failure;
    failure.code = up_to(Code::Gone);
    failure.reason = up_to(Reason::Left);
    failure.of_send = get<uint8_t>();
    failure.rank = rank();
    failure.ranks = ranks();
    failure.texts.resize(count());
    for (std::string& each : failure.texts) each = text();
    expect(failure.code != Code::Received);
    expect(failure.code != Code::Mismatch || failure.texts.size() == failure.ranks.size());
    return failure;
  }

 private:
  std::string_view rest_;
  const int size_;
};

}  // namespace aiocoll
