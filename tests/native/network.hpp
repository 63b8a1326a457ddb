// Links in memory, and the part that the control channel has in a close (aiocoll/_log/link.py).
#pragma once

#include <fcntl.h>

#include "harness.hpp"

namespace aiocoll {

class Network {
 public:
  explicit Network(int size) : endpoints_(size), muted_(size), sockets_(size * size) {}

  void add(int rank, Endpoint& endpoint) {
    std::lock_guard lock(control_);
    endpoints_[rank] = &endpoint;
    connect(rank);
  }

  void mute(int rank) { muted_[rank] = true; }

  // After that rank's endpoint has closed.
  void leave(int rank) {
    std::lock_guard lock(control_);
    for (int to = 0; to < size(); ++to) {
      std::vector<std::string> frames;
      if (rank == hub_ || to == hub_) on(rank, [&](auto& log) { frames = log.unacknowledged(to); });
      for (const std::string& frame : frames) on(to, [&](auto& log) { log.deliver(rank, frame); });
    }
    endpoints_[rank] = nullptr;
    const bool hands_over = rank == hub_;
    while (hub_ < size() && !endpoints_[hub_]) ++hub_;
    for (int other = size(); other--;) {
      on(other, [&](auto& log) { log.depart(rank); });
      if (!hands_over) continue;
      on(other, [&](auto& log) { log.follow(hub_); });
      connect(other);
    }
  }

 private:
  // As ZeroMQ's descriptor does, it signals only a frame that follows a failed receive, and any use
  // of the socket takes the signal.
  struct Socket {
    Socket() { CHECK(pipe2(signal, O_NONBLOCK) == 0); }
    ~Socket() {
      for (const int end : signal) close(end);
    }

    void put(int from, std::string_view frame) {
      std::lock_guard lock(mutex);
      frames.emplace_back(from, frame);
      if (std::exchange(drained, false)) CHECK(write(signal[1], "", 1) == 1);
    }
    void take_signal() {
      for (char byte; read(signal[0], &byte, 1) == 1;) {}
    }

    std::mutex mutex;
    std::deque<std::pair<int, std::string>> frames;
    bool drained = false;
    int signal[2];
  };

  class MemoryLink final : public Link {
   public:
    MemoryLink(Network& network, int rank)
        : network_(network), rank_(rank), hub_(network.hub_), own_(network.socket(hub_, rank)) {}

    bool send(int rank, std::string_view frame) override {
      if (rank_ == hub_ && !callers_.count(rank)) return false;
      own_.take_signal();
      if (network_.muted_[rank_]) return true;
      network_.socket(hub_, rank_ == hub_ ? rank : hub_).put(rank_, frame);
      return true;
    }

    bool receive(int& rank, std::string& frame) override {
      std::lock_guard lock(own_.mutex);
      own_.take_signal();
      if ((own_.drained = own_.frames.empty())) return false;
      std::tie(rank, frame) = std::move(own_.frames.front());
      own_.frames.pop_front();
      callers_.insert(rank);
      return true;
    }

    int descriptor() const override { return own_.signal[0]; }

   private:
    Network& network_;
    const int rank_, hub_;
    Socket& own_;
    std::set<int> callers_;
  };

  int size() const { return endpoints_.size(); }
  Socket& socket(int hub, int rank) { return sockets_[hub * size() + rank]; }

  template <class Use>
  void on(int rank, Use use) {
    if (endpoints_[rank]) endpoints_[rank]->with_network(use);
  }

  void connect(int rank) {
    on(rank, [&](auto& log) { log.attach(std::make_unique<MemoryLink>(*this, rank)); });
  }

  std::mutex control_;
  std::vector<Endpoint*> endpoints_;  // null once that rank has left
  std::vector<std::atomic<bool>> muted_;
  std::vector<Socket> sockets_;
  int hub_ = 0;
};

}  // namespace aiocoll
