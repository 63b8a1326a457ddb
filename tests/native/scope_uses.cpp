// Random calls, withdrawals, exits and departures in scopes. Each call must get one verdict, meet
// only calls of the same use of its scope, and leave nothing behind.
#include "harness.hpp"
#include "match/matcher.hpp"

namespace aiocoll {
namespace {

constexpr int kRanks = 3;
const std::string kNames[] = {"@a", "@b"};

class World final : Verdicts {
 public:
  explicit World(Random& random) : random_(random) { renew(); }

  void step() {
    const int rank = pick(kRanks), scope = pick(2), percent = pick(100);
    if (matcher_->has_left(rank)) return;
    if (percent < 65) call(rank, scope);
    else if (percent < 73) withdraw();
    else if (percent < 78) append({rank, Record::Ban, kNames[scope]}, pick(2), Reason::Deadline);
    else if (percent < 98) exit(rank, scope);
    else if (matcher_->departed().size() < kRanks - 1) hand_over(rank);
  }

  void finish() {
    for (const int scope : {0, 1}) {
      const int uses = *std::max_element(exits_[scope], exits_[scope] + kRanks) + 1;
      for (int rank = 0; rank < kRanks; ++rank) {
        while (!matcher_->has_left(rank) && exits_[scope][rank] < uses) exit(rank, scope);
      }
    }
    for (const auto& [serial, open] : open_) CHECK(matcher_->has_left(open.first));
    CHECK(matcher_->remembered() == 0);
  }

 private:
  struct Entry {
    int rank;
    Record::Type type;
    std::string key;
    Kind kind = Kind::Barrier;
    int peer = kAnyRank;
    uint64_t serial = 0;
  };

  int pick(size_t count) { return random_.below(count); }
  void renew() { matcher_.reset(new Matcher(kAnyRank, kRanks, ~0u, *this)); }

  void call(int rank, int scope) {
    const std::string_view keys[] = {kOutcome, kDrained, "", "", "sk"};
    const Kind kinds[] = {Kind::Barrier, Kind::Send, Kind::Recv};
    Entry entry{rank, Record::Call, kNames[scope] + kEndOfName, kinds[pick(3)]};
    entry.serial = ++serial_;
    entry.key += is_message(entry.kind) ? "i0" : keys[pick(5)];
    const bool has_peer = entry.kind == Kind::Send || (entry.kind == Kind::Recv && pick(4));
    if (has_peer) entry.peer = pick(kRanks);
    if (!pick(12)) {
      entry.type = Record::Refusal;
      return append(entry, 0, Reason::Refused);
    }
    open_[serial_] = {rank, entry.key + std::to_string(exits_[scope][rank])};
    append(calls_.emplace_back(entry), 0, Reason::None);
    matcher_->missing(entry.key, rank, serial_);
  }

  void withdraw() {
    if (calls_.empty()) return;
    Entry entry = calls_[pick(calls_.size())];
    entry.type = Record::Withdrawal;
    if (!matcher_->has_left(entry.rank)) append(entry, 0, Reason::Withdrawn);
  }

  void exit(int rank, int scope) {
    ++exits_[scope][rank];
    append({rank, Record::Exit, kNames[scope]}, pick(2), Reason::None);
  }

  void hand_over(int rank) {
    matcher_->leave(rank, Matcher::kUnknown);
    std::string snapshot;
    matcher_->save(Writer(snapshot));
    renew();
    matcher_->restore(Reader(snapshot, kRanks), 1);
  }

  void append(const Entry& entry, uint64_t number, Reason reason) {
    Record room[2]{{0, 1, entry.serial, number, 0, uint16_t(entry.key.size()), 0,
                    int16_t(entry.rank), int16_t(entry.peer), entry.type, entry.kind, reason,
                    Record::kInlined}};
    entry.key.copy(reinterpret_cast<char*>(room + 1), sizeof(Record));
    matcher_->apply(room[0], nullptr);
  }

  // Gives the call's key and the number of its scope's use.
  std::string end(uint64_t serial) {
    const auto open = open_.extract(serial);
    CHECK(bool(open));
    return open.mapped().second;
  }

  void matched(const Round& round, uint64_t) override {
    const std::string first = end(round.arrivals[0].serial);
    for (int rank = 1; rank < kRanks; ++rank) CHECK(end(round.arrivals[rank].serial) == first);
  }
  void paired(const Post& send, const Post& receive, uint64_t) override {
    CHECK(end(send.serial) == end(receive.serial));
  }
  void failed(const Caller& caller, const Failure&) override { end(caller.serial); }
  void continued(const Record&, uint64_t) override { CHECK(false); }
  void broken(std::vector<int>) override { CHECK(false); }

  Random& random_;
  std::unique_ptr<Matcher> matcher_;
  std::vector<Entry> calls_;
  std::map<uint64_t, std::pair<int, std::string>> open_;
  int exits_[2][kRanks] = {};
  uint64_t serial_ = 1;
};

}  // namespace

void check_scopes(Random& random) {
  for (int i = 0; i < 100; ++i) {
    World world(random);
    for (int step = 0; step < 60; ++step) world.step();
    world.finish();
  }
}

}  // namespace aiocoll
