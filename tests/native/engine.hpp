// A backend for all of a group's ranks. Each rank's slices block those behind them, so it stands
// still unless all ranks are given theirs in one order.
#pragma once

#include "harness.hpp"

namespace aiocoll {

class Engine {
 public:
  explicit Engine(int size) : queues_(size) {}

  // Takes that rank's slices, and moves every slice that all of its ranks have come to.
  void serve(int rank, Endpoint& endpoint) {
    std::lock_guard lock(mutex_);
    for (bool more = true; std::exchange(more, false);) {
      endpoint.take_slice([&](uint64_t number, const Slice& slice) {
        more = true;
        queues_[rank].push_back({&endpoint, number, slice.match, slice.match.either().key,
                                 copy(slice.source()), copy(slice.sink())});
        // As in the binding, since a call that fails lets go of its message at once.
        queues_[rank].back().sink.outcome.data = slice.match.either().outcome.data;
      });
    }
    for (size_t r = 0; r < queues_.size();) r = move_first(r) ? 0 : r + 1;
  }

  // The operation's memory is about to be freed, so its slices will never end.
  void abandon(int rank, const Op* op) {
    std::lock_guard lock(mutex_);
    for (Task& task : queues_[rank]) {
      task.abandoned |= task.match.source == op || task.match.sink == op;
    }
  }

 private:
  struct Task {
    Endpoint* endpoint;
    uint64_t number;
    Match match;
    std::string key;
    Op source, sink;
    bool abandoned = false;
  };

  static Op copy(const Op* op) {
    Op part;
    if (!op) return part;
    part.kind = op->kind;
    part.reduction = op->reduction;
    part.peer = op->peer;
    part.inputs = op->inputs;
    part.outputs = op->outputs;
    return part;
  }

  bool move_first(int rank) {
    if (queues_[rank].empty()) return false;
    const Task& first = queues_[rank].front();
    const int sender = first.match.sender, receiver = first.match.receiver;
    std::vector<int> ranks;
    for (int r = 0; r < int(queues_.size()); ++r) {
      if (sender != kAnyRank && r != sender && r != receiver) continue;
      if (queues_[r].empty()) return false;
      const Task& task = queues_[r].front();
      if (task.abandoned || task.match.sender != sender || task.match.receiver != receiver) {
        return false;
      }
      CHECK(task.key == first.key && task.match.extent == first.match.extent);
      ranks.push_back(r);
    }
    sender == kAnyRank ? move_collective() : move_message(sender, receiver);
    for (const int r : ranks) {
      queues_[r].front().endpoint->end_slice(queues_[r].front().number, true);
      queues_[r].pop_front();
    }
    return true;
  }

  void move_message(int sender, int receiver) {
    const Op& source = queues_[sender].front().source;
    std::string bytes(payload_bytes(source), '\0');
    write_payload(source, bytes.data());
    queues_[receiver].front().sink.outputs.fill_from(bytes.data(), 0, bytes.size());
  }

  // As if the inputs had come in records. verify() works the results out in another way.
  void move_collective() {
    Round round;
    for (const auto& queue : queues_) {
      const size_t at = round.store.size(), bytes = payload_bytes(queue.front().source);
      round.arrivals.push_back({1, 0, at, uint32_t(bytes), 0});
      round.store.resize(at + bytes);
      write_payload(queue.front().source, &round.store[at]);
    }
    Reducer reducer;
    for (size_t r = 0; r < queues_.size(); ++r) {
      run_inlined(round, queues_[r].front().sink, r, reducer);
    }
  }

  std::mutex mutex_;
  std::vector<std::deque<Task>> queues_;
};

}  // namespace aiocoll
