// The sequencer orders and matches the records of a group that spans hosts. No I/O, no clock.
//
// It sends each rank only the verdicts on that rank's calls, with small collectives already worked
// out. So the traffic for one grows with the ranks, and not with their square.
#pragma once

#include <unordered_set>

#include "log/connection.hpp"
#include "match/matcher.hpp"
#include "match/payload.hpp"

namespace aiocoll {

// The first byte of each item that the sequencer sends. NetworkLog::apply reads the rest.
enum class Verdict : uint8_t {
  Matched, Paired, Failed, Continued, Missing, Probe, Broken, Input, Handover,
};

// Beside a record's flags in Verdict::Matched: it has no result, and names a Verdict::Input instead.
constexpr uint8_t kExchanged = 128;

// Telling every rank about every other would grow with the square of the group.
constexpr int kStragglers = 4;

class Sequencer final : Verdicts {
 public:
  using Calls = std::unordered_map<uint64_t, Op*>;

  // `calls` are the unmatched ones of its own rank, by serial. `basis` is whose `snapshot` it is.
  Sequencer(int rank, int size, uint64_t key_memory_ns, const Calls& calls, int basis,
            std::string_view snapshot, uint64_t now);

  // `frame` is aligned for records, which are stamped in place.
  void receive(int rank, std::string& frame, uint64_t now);
  // For a rank that is known to have closed, whether or not its Leave has come.
  void depart(int rank);
  // Asks every other rank whether it is still there. Until each has answered, or left, is_in_doubt().
  void probe();
  bool is_in_doubt();
  // Hands over to the next in line. Records that come after this are sent again, to that rank.
  // False if there was nothing to send.
  bool retire();

  // Calls send(rank, frame) as Connection::flush does.
  template <class Send>
  void flush(Send send) {
    while (!due_.empty()) {
      const int rank = due_.front();
      due_.pop_front();
      is_due_[rank] = false;
      connections_[rank].flush(basis_, [&](auto frame) { return send(rank, frame); });
    }
  }
  std::vector<std::string> unacknowledged(int rank);
  size_t remembered() const { return matcher_.remembered(); }

 private:
  void matched(const Round& round, uint64_t) override;
  void paired(const Post& send, const Post& receive, uint64_t) override;
  void failed(const Caller& caller, const Failure& failure) override;
  void continued(const Record& record, uint64_t) override;
  void broken(std::vector<int> ranks) override;

  void apply(int rank, Record& record, size_t room, uint64_t now);
  void send_input(uint64_t serial, std::string_view payload);
  std::string& tell(int rank, Verdict verdict);
  void flush_later(int rank);

  const int rank_, size_, basis_;
  const Calls& calls_;
  Matcher matcher_;
  Reducer reducer_;
  std::vector<Connection> connections_;
  std::deque<int> due_;
  std::vector<bool> is_due_;
  std::vector<std::pair<int, uint64_t>> probes_;  // a rank, and the frames that it must take
  std::unordered_set<uint64_t> inputs_sent_;      // the serials of its own rank's calls
  std::string result_;
  std::vector<size_t> result_ends_;
  bool changed_ = false;  // since the snapshot that it started from
  bool over_ = false;     // it has retired, or the group is broken
};

}  // namespace aiocoll
