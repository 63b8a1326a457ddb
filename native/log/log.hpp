// A log puts the records of all of a group's ranks in one order, and has them matched.
#pragma once

#include <mutex>

#include "match/payload.hpp"
#include "match/record.hpp"

namespace aiocoll {

using Lock = std::unique_lock<std::mutex>;

// A call that has matched. `source` and `sink` are one operation for a collective. For a message,
// the one that is not this rank's is null.
struct Match {
  Op *source, *sink;
  int sender, receiver;  // kAnyRank in a collective
  uint64_t extent, first_step;
  uint8_t flags;
  uint64_t arrived_ns = 0;  // when its last rank came, if this host's clock tells

  Op& either() const { return sink ? *sink : *source; }
};

// What a log tells its rank, under that rank's lock. It may append from inside these.
class Listener {
 public:
  // If it was inlined, the result is in place.
  virtual void matched(const Match& match) = 0;
  virtual void paired(const Match& match, std::string_view signature, std::string_view payload) = 0;
  virtual void failed(Op* op, const Failure& failure) = 0;
  virtual void continued(std::string_view key, int sender, int receiver, uint64_t first_step) = 0;
  virtual void waited(int rank, uint64_t ns) = 0;
  virtual void departed(int rank) = 0;
  virtual void broken(std::vector<int> ranks) = 0;

 protected:
  ~Listener() = default;
};

// Every member is called under the rank's lock.
class Log {
 public:
  static constexpr size_t kAlwaysRoom = 4 * KiB;  // see has_room()

  virtual ~Log() = default;

  virtual size_t most_inlined(Kind kind) const = 0;
  // Whether a payload of this size would not add too much to those that wait for their match.
  virtual bool has_room(size_t) const { return true; }
  // `op` is the call, in a record of one. A Leave is the last, and no verdict follows it.
  virtual void append(const Record& header, std::string_view key, std::string_view text, Op* op) = 0;
  // Gives the listener the verdicts that have come, and passes on records that had to wait.
  virtual void read() = 0;
  // For which ranks an unmatched collective waits, as far as is known.
  virtual std::vector<int> missing(const Op& op) = 0;
  virtual size_t remembered() const = 0;

  // For a caller that spins: how long that is worth it, and after how long it yields its core.
  virtual uint64_t spin_ns() const = 0;
  virtual uint64_t yield_after_ns() const = 0;
  // A short wait for news, without the lock.
  virtual void await_news(Lock& lock, bool yields) = 0;
  // Whether the next verdict is to wake the progress thread. Not while a caller spins.
  virtual void listen(bool wanted) = 0;
  // Wakes the progress thread, or else ends its next sleep at once.
  virtual void wake() = 0;
};

// Writes all of a record but its stamp.
inline void write_record(char* to, const Record& header, std::string_view key,
                         std::string_view text, const Op* op) {
  constexpr size_t kStamp = sizeof header.stamp;
  std::memcpy(to + kStamp, reinterpret_cast<const char*>(&header) + kStamp, sizeof header - kStamp);
  to += sizeof header;
  to += key.copy(to, key.size());
  to += text.copy(to, text.size());
  if (header.payload_bytes) write_payload(*op, to);
}

}  // namespace aiocoll
