// The two threads that work for an endpoint. A subgroup's endpoint uses those of its parent.
#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "log/segment.hpp"

namespace aiocoll {

// Tells a collector, by their numbers, which endpoints have something for it to take.
class WorkQueue {
 public:
  void post(uint64_t number) {
    std::unique_lock lock(mutex_);
    numbers_.push_back(number);
    lock.unlock();
    posted_.notify_one();
  }

  uint64_t await() {
    std::unique_lock lock(mutex_);
    posted_.wait(lock, [&] { return !numbers_.empty(); });
    const uint64_t number = numbers_.front();
    numbers_.pop_front();
    return number;
  }

 private:
  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<uint64_t> numbers_;
};

// How long a progress thread may sleep, with zero for no limit. Nothing if it has more to do.
using Rest = std::optional<uint64_t>;

// The progress thread of logs in shared memory. It runs while it has any to visit.
class ProgressThread {
 public:
  class Visited {
   public:
    virtual Rest visit() = 0;

   protected:
    ~Visited() = default;
  };

  // It sleeps on `bell`, which lies in `memory`.
  ProgressThread(Bell& bell, std::shared_ptr<void> memory)
      : bell_(bell), memory_(std::move(memory)) {}

  void add(Visited& visited) {
    const std::lock_guard changing(changing_);
    const std::lock_guard lock(mutex_);
    if (!thread_.joinable()) thread_ = std::thread([this] { run(); });
    visited_.push_back(&visited);
    ring(bell_);
  }

  // No visit is under way once this returns.
  void remove(Visited& visited) {
    const std::lock_guard changing(changing_);
    std::unique_lock lock(mutex_);
    visited_.erase(std::find(visited_.begin(), visited_.end(), &visited));
    ring(bell_);  // The round under way may now pass over another.
    left_.wait(lock, [&] { return current_ != &visited; });
    const bool last = visited_.empty();
    lock.unlock();
    if (last) thread_.join();
  }

 private:
  void run() {
    become_background_thread("aiocoll-native");
    for (std::unique_lock lock(mutex_); !visited_.empty();) {
      const uint32_t rings = bell_.load();
      Rest rest = 0;
      for (size_t i = 0; i < visited_.size(); ++i) {
        Visited* const visited = current_ = visited_[i];
        lock.unlock();
        const Rest its = visited->visit();
        lock.lock();
        current_ = nullptr;
        left_.notify_one();
        if (!its || (rest && *its && (!*rest || *its < *rest))) rest = its;
      }
      if (!rest) continue;
      lock.unlock();
      futex_wait(bell_, rings, *rest);
      lock.lock();
    }
  }

  Bell& bell_;
  const std::shared_ptr<void> memory_;
  std::mutex changing_;  // held while the thread is started or joined
  std::mutex mutex_;
  std::condition_variable left_;
  std::vector<Visited*> visited_;
  Visited* current_ = nullptr;
  std::thread thread_;
};

// A rank's progress thread, and the bells of those of all ranks of a group.
struct Progress {
  std::shared_ptr<ProgressThread> thread;
  std::vector<Bell*> bells;

  // For a subgroup of these ranks.
  Progress among(const std::vector<int>& ranks) const {
    Progress theirs{thread, {}};
    for (const int rank : ranks) theirs.bells.push_back(bells.at(rank));
    return theirs;
  }
};

}  // namespace aiocoll
