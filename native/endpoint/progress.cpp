// Who sees operations through: a caller that spins in poll(), or else the engine thread.
#include <pthread.h>
#include <sched.h>
#include <signal.h>

#include "endpoint/endpoint.hpp"

namespace aiocoll {
namespace {

constexpr uint64_t us = 1000;
// Each tick takes a core from a caller, so they are rare while only unhurried calls are made.
constexpr uint64_t kTickNs = 1000 * us;
constexpr uint64_t kSlowTickNs = 10'000 * us;
// A caller spins long enough to outlast a peer that is just waking up. After a spin that failed
// it does not spin for a while, which bounds the CPU that waiting can take.
constexpr uint64_t kSpinNs = 200 * us;
constexpr uint64_t kSpinPauseNs = 1000 * us;
// The engine thread gives up sooner, since the caller may be computing on the same core.
constexpr uint64_t kEngineSpinNs = 50 * us;
constexpr uint64_t kYieldAfterNs = 20 * us;
// The most that one poll() takes from an event loop.
constexpr uint64_t kPollNs = 800 * us;
// How long, and among how many, a small operation is left for a busy caller to ask about.
constexpr uint64_t kUnhurriedNs = 100'000 * us;
constexpr size_t kUnhurriedOps = 32 * KiB;

}  // namespace

void Engine::spin(Op* op, Lock& lock, uint64_t start) {
  if (ended_ || closing_) return;
  if (attended_transfers_) return;  // the engine thread is at work and needs the core
  if (start < spin_again_ns_ && transfers_.empty()) return;
  // Spares the peers a system call: this thread is reading the log anyway.
  ++spinners_;
  if (me_.interests.load(std::memory_order_relaxed) & kVerdicts) me_.interests &= ~kVerdicts;
  uint64_t now = start, busy_at = start;
  while (op->state != Op::Finished && !ended_ && now - start < kPollNs) {
    if (now - busy_at > kSpinNs) {
      spin_again_ns_ = now + kSpinPauseNs;
      break;
    }
    if (!transfers_.empty()) {
      if (driving_ || transfers_.front().bytes() > kCallerBytes) break;
      if (!drive(lock, kSpinNs, start + kPollNs)) break;
      busy_at = now = now_ns();
      continue;
    }
    const uint64_t next = log_.watch();
    lock.unlock();
    for (int i = 0; i < 32 && !log_.has_record(next); ++i) relax(now - busy_at);
    lock.lock();
    log_.unwatch();
    read_log();
    flush_outbox();
    if (op->state != Op::Finished) now = now_ns();
  }
  --spinners_;
}

// Works on the first transfer, without the lock, until it ends, `deadline_ns` passes or the log
// has news. False if it stood still for `patience_ns`.
bool Engine::drive(Lock& lock, uint64_t patience_ns, uint64_t deadline_ns) {
  Transfer& transfer = transfers_.front();
  for (const int rank : matcher_.departed()) {
    if (!transfer.needs(rank)) continue;
    shut_down(Outcome::Lost, {rank});
    return true;
  }
  driving_ = true;
  const uint64_t next = log_.watch();
  lock.unlock();
  bool patient = true;
  for (uint64_t busy_at = now_ns(); !transfer.done();) {
    const bool moved = transfer.advance(transfer_scratch_);
    const uint64_t now = now_ns();
    if (moved) busy_at = now;
    else if (!(patient = now - busy_at < patience_ns)) break;
    else relax(now - busy_at);
    if (now > deadline_ns || log_.has_record(next)) break;
  }
  lock.lock();
  log_.unwatch();
  driving_ = false;
  if (transfer.done()) end_transfer(true);
  if (ended_) shut_down(ended_, {});
  // The engine thread stood back while this one drove.
  else if (attended_transfers_ && std::this_thread::get_id() != thread_id_) me_.ring();
  read_log();
  return patient;
}

void Engine::relax(uint64_t idle_ns) const {
  if (crowded_ || idle_ns > kYieldAfterNs) {
    sched_yield();
    return;
  }
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// A caller in the middle of a burst reads the log itself, and is likely to ask soon. Attending to
// its operations would cost a wake-up for each verdict, and the collector's fight for the GIL.
void Engine::attend_unhurried(bool callers_busy, uint64_t now) {
  const bool can_wait = callers_busy && unhurried_.size() + attended_.size() < kUnhurriedOps;
  while (Op* op = unhurried_.front()) {
    if (can_wait && op->posted_ns + kUnhurriedNs > now) return;
    attend(op);
  }
}

void Engine::run() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  pthread_setname_np(pthread_self(), "aiocoll-shm");

  Lock lock(control_);
  thread_id_ = std::this_thread::get_id();
  uint64_t ticked_at = 0, serial_at_tick = 0, handed_back_at_tick = 0;
  auto period = [&] { return pace_ == Pace::Quick ? kTickNs : kSlowTickNs; };
  while (!closing_) {
    const uint32_t bell = me_.bell.load();
    const uint64_t now = now_ns();
    if (pace_ != Pace::Still && now >= ticked_at + period()) {
      while (fresh_.size() && fresh_.front()->serial <= serial_at_tick) attend(fresh_.front());
      const bool busy = serial_ != serial_at_tick || handed_back_ != handed_back_at_tick;
      pace_ = last_hurried_ > serial_at_tick ? Pace::Quick : busy ? Pace::Slow : Pace::Still;
      attend_unhurried(busy, now);
      serial_at_tick = serial_;
      handed_back_at_tick = handed_back_;
      ticked_at = now;
    }
    read_log();
    flush_outbox();
    if (attended_transfers_ && !driving_) {
      if (drive(lock, kEngineSpinNs, now + kTickNs)) continue;
      if (attended_transfers_ && !driving_) {
        me_.interests.fetch_or(kData);
        full_fence();
        if (drive(lock, 0, 0)) continue;
      }
    }
    if (attended_.size()) listen();
    if (closing_) break;
    // Nobody reports that the log has room again, so a full one is retried at every tick.
    const uint64_t timeout = !outbox_.empty() ? kTickNs : pace_ == Pace::Still ? 0 : period();
    lock.unlock();
    me_.sleep(bell, timeout);
    lock.lock();
  }
}

}  // namespace aiocoll
