// Damages the frames of real exchanges: records, verdicts and the snapshot of a handover. A group
// may then break or give nonsense, but stays within its memory and hands every call back once.
#include <map>

#include "harness.hpp"

namespace aiocoll {
namespace {

constexpr size_t kHeader = sizeof(Connection::Header);

void mutate(std::string& frame, const std::vector<std::string>& earlier, Random& random) {
  if (frame.size() <= kHeader) return;
  const size_t from = random.one_in(10) ? 0 : kHeader;
  const size_t at = from + random.below(frame.size() - from);
  const std::string& other = earlier[random.below(earlier.size())];
  switch (random.below(12)) {
    case 0: return frame.resize(at);
    case 1: return void(frame.erase(at, 1 + random.below(16)));
    case 2: return void(frame.insert(at, other, random.below(other.size()), random.below(64)));
    case 3: return void(frame.append(other, kHeader));  // Whole items, out of their place.
    case 4:
      for (const std::string body = frame.substr(kHeader); !random.one_in(4);) frame += body;
      return;
    case 5:
    case 6: return void(frame[at] ^= 1 << random.below(8));
    case 7:
    case 8: return void(frame[at] += random.one_in(2) ? 1 : -1);
  }
  const uint64_t values[] = {0, ~uint64_t{0}, random.below(12), random(),
                             uint64_t{1} << random.below(64)};
  const size_t width = std::min(size_t{1} << random.below(4), frame.size() - at);
  std::memcpy(&frame[at], &values[random.below(std::size(values))], width);
}

// Endpoints with no links, whose frames are carried by hand.
class Victims {
 public:
  Victims(int size, Random& random) : size_(size), random_(random) {
    Options options;
    options.bypass = !random.one_in(4);
    if (random.one_in(4)) options.key_memory_ns = 0;
    for (int r = 0; r < size; ++r) endpoints_.emplace_back(nullptr, r, size, options);
  }

  // True if the group broke.
  bool run() {
    enum { kRecords, kVerdicts, kSnapshot };
    const int target = random_.below(3), turn = random_.below(4);
    for (int i = 0; i < 4; ++i) {
      for (int count = 1 + random_.below(3); count--;) add_job();
      if (random_.one_in(8)) add_sliced_message();
      carry(i == turn && target == kRecords, i == turn && target == kVerdicts);
      if (hub_ + 2 >= size_ || !(random_.one_in(8) || (i == turn && target == kSnapshot))) continue;
      endpoints_[hub_].close({});
      carry(false, target == kSnapshot);
      delivered_.clear();
      for (int r = ++hub_; r < size_; ++r) {
        endpoints_[r].with_network([&](NetworkLog& log) {
          log.depart(hub_ - 1);
          log.follow(hub_);
        });
      }
    }
    for (int i = 0; i < 3; ++i) carry(false, random_.one_in(8));
    return finish();
  }

 private:
  // Some calls are held back, so that the matcher has state to hand over.
  void add_job() {
    Mix mix{size_, 256};
    mix.leavers = random_.one_in(3) ? 0 : hub_;
    for (Call& call : jobs_.emplace_back(random_job(mix, jobs_.size(), random_))) {
      held_.push_back(&call);
    }
    for (Call* call : std::exchange(held_, {})) {
      random_.one_in(4) ? held_.push_back(call) : make(*call);
    }
  }

  void add_sliced_message() {
    static std::string memory(13 * MiB, '\0');
    Job& job = jobs_.emplace_back(2);
    job[0].kind = Kind::Send;
    job[1].kind = Kind::Recv;
    for (int i = 0; i < 2; ++i) {
      job[i].key = "sliced";
      job[i].rank = job[1 - i].peer = hub_ + random_.below(size_ - hub_);
    }
    for (Call& call : job) {
      Op& op = prepare(call, Route::Engine);
      (op.kind == Kind::Send ? op.inputs : op.outputs).add(memory.data(), memory.size(), Dtype::U8);
      endpoints_[call.rank].submit(&op);
    }
  }

  void make(Call& call) {
    Endpoint& endpoint = endpoints_[call.rank];
    if (call.twist == Call::Refuse) {
      return endpoint.refuse(call.kind, call.key, call.peer, Reason::Refused, "why");
    }
    endpoint.submit(&prepare(call, Route::Engine));
    endpoint.poll(call.op.get(), Endpoint::Watch) ? call.op.reset() : endpoint.ask_who_is_missing();
    if (call.twist == Call::Ban) endpoint.ban(call.key);
    if (call.twist == Call::Withdraw && call.op) endpoint.withdraw(call.op.get(), Reason::Timeout);
  }

  void carry(bool spoil_records, bool spoil_verdicts) {
    const int victim = hub_ + 1 + (random_.one_in(2) ? 0 : random_.below(size_ - hub_ - 1));
    for (int r = hub_ + 1; r < size_; ++r) carry(r, hub_, spoil_records && r == victim);
    for (int r = hub_ + 1; r < size_; ++r) carry(hub_, r, spoil_verdicts && r == victim);
    for (Endpoint& endpoint : endpoints_) end_slices(endpoint);
  }

  void carry(int from, int to, bool spoil) {
    std::vector<std::string> frames;
    endpoints_[from].with_network([&](NetworkLog& log) {
      log.read();
      frames = log.unacknowledged(to);
    });
    for (std::string& frame : frames) {
      uint64_t& delivered = delivered_[{from, to}];
      if (Reader(frame, size_).get<Connection::Header>().number < delivered) continue;
      ++delivered;
      auto& earlier = earlier_[from == hub_];
      earlier.push_back(frame);
      for (bool again = spoil; again; again = random_.one_in(3)) mutate(frame, earlier, random_);
      endpoints_[to].with_network([&](NetworkLog& log) { log.deliver(from, frame); });
    }
  }

  // Touches both ends of all the memory that a backend would be given.
  void end_slices(Endpoint& endpoint) {
    for (int i = 0; i < 8; ++i) {
      std::optional<uint64_t> taken;
      endpoint.take_slice([&](uint64_t number, const Slice& slice) {
        taken = number;
        for (const Op* op : {slice.source(), slice.sink()}) {
          if (!op) continue;
          for (const Pieces* pieces : {&op->inputs, &op->outputs}) {
            for (const Piece& piece : pieces->list) {
              if (piece.bytes) piece.data[0] = piece.data[piece.bytes - 1];
            }
          }
        }
      });
      if (!taken) return;
      endpoint.end_slice(*taken, true);
    }
  }

  bool finish() {
    bool broke = false;
    for (Endpoint& endpoint : endpoints_) {
      endpoint.close({});
      while (Op* op = endpoint.take_finished()) {
        broke |= op->outcome.code == Code::Lost;
        CHECK(op->outcome.code != Code::Lost || !op->outcome.ranks.empty());
        for (const int rank : op->outcome.ranks) CHECK(0 <= rank && rank < size_);
        static_cast<Call*>(op->owner)->op.reset();
      }
    }
    for (const Job& job : jobs_) {
      for (const Call& call : job) CHECK(!call.op);
    }
    return broke;
  }

  const int size_;
  Random& random_;
  int hub_ = 0;
  std::deque<Job> jobs_;
  std::vector<Call*> held_;
  std::deque<Endpoint> endpoints_;
  std::map<std::pair<int, int>, uint64_t> delivered_;
  std::vector<std::string> earlier_[2];  // records, and verdicts
};

}  // namespace

int fuzz(int groups, Random& random) {
  int broken = 0;
  while (groups--) broken += Victims(2 + random.below(3), random).run();
  return broken;
}

}  // namespace aiocoll
