// The ranks of one scenario, what joins them, and the threads that call them.
#pragma once

#include <sys/mman.h>

#include <functional>

#include "engine.hpp"
#include "network.hpp"

namespace aiocoll {

// Where the log is, and what moves large calls.
enum Setting { kCellsOnOneHost = 1, kEngineOnOneHost = 2, kAcrossHosts = 4 };

class Group {
 public:
  Group(int size, Setting setting, Random& random)
      : setting(setting), ranks(size), random_(random), engine_(size), network_(size) {
    options.bypass = !random.one_in(4);
    options.salt = random();
    options.crowded = random.one_in(2);
    memory_ = static_cast<char*>(
        mmap(nullptr, bytes(), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
    CHECK(memory_ != MAP_FAILED);
  }
  ~Group() {
    join();
    for (auto& rank : ranks) {
      if (rank) rank->stop();
    }
    ranks.clear();
    munmap(memory_, bytes());
  }

  int size() const { return ranks.size(); }

  // Until a rank is open it reads nothing, so the others can write only one lap of the log.
  // With a `parent`, this group's ranks are its last ones, from the highest down.
  void open(int begin, int end, const Group* parent = nullptr) {
    std::vector<int> places;
    for (int r = 0; parent && r < size(); ++r) places.push_back(parent->size() - 1 - r);
    for (int r = begin; r < end; ++r) {
      options.work = std::make_shared<WorkQueue>();
      if (parent) options.progress = parent->ranks[places[r]]->endpoint.threads().among(places);
      ranks[r] = std::make_unique<Rank>(setting == kAcrossHosts ? nullptr : memory_, r, size(),
                                        options, setting == kCellsOnOneHost ? nullptr : &engine_);
      if (setting == kAcrossHosts) network_.add(r, ranks[r]->endpoint);
    }
  }

  // With `hasty`, its socket sends nothing more, as when its process exits at once.
  void close(int rank, std::vector<int> lost = {}, bool hasty = false) {
    if (hasty) network_.mute(rank);
    ranks[rank]->endpoint.close(std::move(lost));
    if (setting == kAcrossHosts) network_.leave(rank);
  }

  void spawn(int begin, int end, std::function<void(Rank&, Random&)> work) {
    for (int r = begin; r < end; ++r) {
      threads_.emplace_back([work, rank = ranks[r].get(), seed = random_()] {
        Random random(seed);
        work(*rank, random);
      });
    }
  }

  void spawn(std::vector<Job>& jobs) {
    spawn(0, size(), [&](Rank& rank, Random& random) {
      rank.start(jobs, random);
      rank.await(jobs, random);
    });
  }

  void join() {
    for (std::thread& thread : threads_) thread.join();
    threads_.clear();
  }

  void run(std::vector<Job>& jobs) {
    spawn(jobs);
    join();
    for (const Job& job : jobs) verify(job, false);
  }

  void barrier(const std::string& key = "") {
    std::vector<Job> jobs;
    Job& job = jobs.emplace_back(size());
    for (int r = 0; r < size(); ++r) {
      job[r].rank = r;
      job[r].key = key;
    }
    run(jobs);
  }

  std::vector<Job> jobs(const Mix& mix, int count) {
    std::vector<Job> all;
    while (count--) all.push_back(random_job(mix, ++jobs_made_, random_));
    return all;
  }

  Segment segment() const { return {memory_, size()}; }

  bool log_is_full() const {
    return segment().log_tail() + 2 * Segment::kMaxRecord > segment().log_bytes();
  }

  void forbid_memory() { CHECK(mprotect(memory_, bytes(), PROT_NONE) == 0); }

  const Setting setting;
  Options options;
  std::vector<std::unique_ptr<Rank>> ranks;

 private:
  size_t bytes() const { return Segment(nullptr, size()).bytes(); }

  Random& random_;
  Engine engine_;
  Network network_;
  char* memory_;
  int jobs_made_ = 0;
  std::vector<std::thread> threads_;
};

// The scenarios of lending.cpp.
using Script = void(Group&, Random&);
Script loans, refused_loans, after_refusal, foreign_lender, lender_aborts, leaves_while_lending;
// That of launches.cpp.
Script direct_launches;

}  // namespace aiocoll
