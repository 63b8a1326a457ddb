// A record: one entry of a group's log, in shared memory or on the network.
#pragma once

#include <string_view>
#include <utility>

#include "match/op.hpp"

namespace aiocoll {

constexpr size_t kMaxKey = 1 * KiB;
constexpr size_t kMaxText = 8 * KiB;

inline bool starts_with(std::string_view text, std::string_view start) {
  return text.substr(0, start.size()) == start;
}

// An abridged signature lists its arrays between these two bytes, compressed, for the message of a
// mismatch. Ranks may compress differently, so only the rest has to agree: it has their digest.
inline std::string without_listing(std::string_view signature) {
  std::string rest(signature);
  const size_t begin = rest.rfind('\x02'), end = rest.find('\x03', begin);
  if (end != rest.npos) rest.erase(begin, end - begin);
  return rest;
}

// The key of a call in a scope is the scope's name, which starts with kScoped, then kEndOfName, and
// then the call's own key. No name holds that byte, which UTF-8 never uses.
constexpr char kScoped = '@', kEndOfName = '\xff';
// A barrier with one of these as its own key meets no other. The first ends when every rank has
// exited the scope, or as soon as that fails. The second follows its rank's exit, and never fails.
constexpr std::string_view kOutcome = "$", kDrained = "%";

inline bool is_scoped(std::string_view key) { return !key.empty() && key[0] == kScoped; }

inline std::pair<std::string_view, std::string_view> split_scoped(std::string_view key) {
  const size_t end = std::min(key.find(kEndOfName), key.size());
  return {key.substr(0, end), key.substr(std::min(end + 1, key.size()))};
}

// The key, the text and the payload follow this header.
struct Record {
  enum Type : uint8_t {
    Call,        // number: the bytes of its longest block. text: its signature
    Refusal,     // a call that counts but was never made. text: why
    Withdrawal,  // of the call with that serial
    Ban,         // of the key, or of a scope. number: 1 if the rank has exited that. text: why
    Leave,       // number: see Matcher::leave. text: the ranks that broke the group, as int16
    Continue,    // the next slice of the key's oldest large transfer takes its turn here
    Query,       // for which ranks does the call with that serial wait?
    Exit,        // from a scope. number: 1 if those whose names start with its name end with it
  };
  enum Flag : uint8_t {
    kInlined = 1,    // the payload is the call's whole input
    kOrdered = 2,    // see Op
    kScattered = 4,  // its blocks do not lie in a row
    kExternal = 8,   // unless inlined, its data is moved by a backend
  };

  uint64_t stamp;  // written last, by Ring::commit
  uint64_t time_ns;
  uint64_t serial;  // a rank numbers its calls from 1
  uint64_t number;
  uint32_t payload_bytes;
  uint16_t key_bytes, text_bytes;
  int16_t rank, peer;
  Type type;
  Kind kind;
  Reason reason;
  uint8_t flags;

  const char* body() const { return reinterpret_cast<const char*>(this + 1); }
  std::string_view key() const { return {body(), key_bytes}; }
  std::string_view text() const { return {body() + key_bytes, text_bytes}; }
  std::string_view payload() const { return {body() + key_bytes + text_bytes, payload_bytes}; }
  size_t bytes(size_t alignment) const {
    return round_up(sizeof(Record) + key_bytes + text_bytes + payload_bytes, alignment);
  }
};

}  // namespace aiocoll
