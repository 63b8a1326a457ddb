// Who sees operations through: a caller that spins in poll(), or else the progress thread.
#include "endpoint/endpoint.hpp"

namespace aiocoll {
namespace {

// Each tick takes a core from a caller, so they are rare while only unhurried calls are made.
constexpr uint64_t kTickNs = 1000 * us;
constexpr uint64_t kSlowTickNs = 10'000 * us;
// After a spin that failed a caller does not spin for a while, which bounds the CPU of waiting.
constexpr uint64_t kSpinPauseNs = 1000 * us;
// The progress thread gives up sooner, since the caller may be computing on the same core.
constexpr uint64_t kThreadSpinNs = 50 * us;
// The most that one poll() takes from an event loop.
constexpr uint64_t kPollNs = 800 * us;
// How long, and among how many, a small operation is left for a busy caller to ask about.
constexpr uint64_t kUnhurriedNs = 400'000 * us;
constexpr size_t kUnhurriedOps = 32 * KiB;

}  // namespace

// While yields are paused, a spin ends before it would yield.
uint64_t Endpoint::patience(uint64_t wanted_ns, uint64_t now) const {
  return yields_.allows(now) ? wanted_ns : std::min(wanted_ns, log_->yield_after_ns());
}

void Endpoint::spin(Op* op, Lock& lock, uint64_t start) {
  if (ended_ != Code::Done || closing_) return;
  // Another thread is at work, or soon will be, and needs the core.
  if (attended_transfers_ || !launched_.empty()) return;
  if (op->attended && op->route != Route::Cells) return;
  if (start < spin_again_ns_ && queued_.empty()) return;
  ++spinners_;
  log_->listen(false);
  const uint64_t patience_ns = patience(log_->spin_ns(), start);
  uint64_t now = start, busy_at = start;
  while (op->state != Op::Finished && ended_ == Code::Done && launched_.empty() &&
         !may_launch() && now - start < kPollNs) {
    if (!queued_.empty()) {
      if (driving_ || queued_.front().transfer.bytes() > kCallerBytes) break;
      if (!drive(lock, patience_ns, start + kPollNs)) break;
      busy_at = now = now_ns();
      continue;
    }
    if (now - busy_at >= patience_ns) {
      spin_again_ns_ = now + kSpinPauseNs;
      break;
    }
    const bool yields = now - busy_at >= log_->yield_after_ns();
    log_->await_news(lock, yields);
    if (yields) yields_.note(now, now_ns());
    log_->read();
    if (op->state != Op::Finished) now = now_ns();
  }
  --spinners_;
}

// Works on the first transfer, without the lock, until it ends, `deadline_ns` passes or the log
// has news. False if it stood still for `patience_ns`.
bool Endpoint::drive(Lock& lock, uint64_t patience_ns, uint64_t deadline_ns) {
  Transfer& transfer = queued_.front().transfer;
  for (const int rank : shared_->departed()) {
    if (!transfer.needs(rank)) continue;
    shut_down(Code::Lost, {rank});
    return true;
  }
  driving_ = true;
  const uint64_t next = shared_->ring.watch();
  YieldChoice yields = yields_;  // For use without the lock. Losing another's note does no harm.
  lock.unlock();
  bool patient = true, any = false;
  for (uint64_t busy_at = now_ns(); !transfer.done();) {
    const bool moved = transfer.advance(scratch_);
    const uint64_t now = now_ns();
    any |= moved;
    if (moved) {
      busy_at = now;
    } else if (!(patient = now - busy_at < patience_ns)) {
      break;
    } else if (now - busy_at < shared_->yield_after_ns()) {
      pause_cpu();
    } else {
      sched_yield();
      const uint64_t back = now_ns();
      yields.note(now, back);
      if (back - now > YieldChoice::kQuickNs) break;
    }
    if (now > deadline_ns || shared_->ring.has_record(next)) break;
  }
  lock.lock();
  shared_->ring.unwatch();
  driving_ = false;
  yields_ = yields;
  moves_ += any;
  if (transfer.done()) {
    const Slice slice = std::move(queued_.front());
    queued_.pop_front();
    conclude(slice);
  }
  if (ended_ != Code::Done) shut_down(ended_, {});
  // The progress thread stood back while this one drove.
  else if (attended_transfers_ && std::this_thread::get_id() != thread_id_) log_->wake();
  log_->read();
  return patient;
}

// A caller in the middle of a burst reads the log itself, and is likely to ask soon. Attending to
// its operations would cost a wake-up for each verdict, and the collector's fight for the GIL.
void Endpoint::attend_unhurried(bool callers_busy, uint64_t now) {
  const bool can_wait = callers_busy && unhurried_.size() + attended_.size() < kUnhurriedOps;
  while (Op* op = unhurried_.front()) {
    if (can_wait && op->posted_ns + kUnhurriedNs > now) return;
    attend(op);
  }
}

// One round of the progress thread's work.
Rest Endpoint::advance(Lock& lock) {
  thread_id_ = std::this_thread::get_id();
  auto period = [&] { return pace_ == Pace::Quick ? kTickNs : kSlowTickNs; };
  const uint64_t now = now_ns();
  if (pace_ != Pace::Still && now >= ticked_at_ + period()) {
    while (fresh_.size() && fresh_.front()->serial <= serial_at_tick_) attend(fresh_.front());
    const bool busy = serial_ != serial_at_tick_ || handed_back_ != handed_back_at_tick_;
    pace_ = last_hurried_ > serial_at_tick_ ? Pace::Quick : busy ? Pace::Slow : Pace::Still;
    attend_unhurried(busy, now);
    serial_at_tick_ = serial_;
    handed_back_at_tick_ = handed_back_;
    ticked_at_ = now;
  }
  log_->read();
  if (has_transfer_to_drive() && !driving_) {
    if (drive(lock, patience(kThreadSpinNs, now), now + kTickNs)) return std::nullopt;
    if (has_transfer_to_drive() && !driving_) {
      shared_->me.interests.fetch_or(kData);
      full_fence();
      if (drive(lock, 0, 0)) return std::nullopt;
    }
  }
  if (attended_.size()) listen();
  if (may_launch()) {
    launch(lock);
    return std::nullopt;
  }
  return pace_ == Pace::Still ? 0 : period();
}

// A log between hosts has a thread of its own, which sleeps on its socket.
void Endpoint::run() {
  become_background_thread("aiocoll-native");
  for (Lock lock(control_); !closing_;) {
    const Rest rest = advance(lock);
    if (rest && !closing_) static_cast<NetworkLog&>(*log_).sleep(lock, *rest);
  }
}

Rest Endpoint::visit() {
  Lock lock(control_);
  if (closing_) return 0;
  shared_->begin_visit();
  const Rest rest = advance(lock);
  return rest ? shared_->end_visit(*rest) : rest;
}

}  // namespace aiocoll
