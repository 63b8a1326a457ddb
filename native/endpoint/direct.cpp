// The endpoint's side of direct launches. No lock is held while the driver or the engine runs.
#include "endpoint/endpoint.hpp"

namespace aiocoll {
namespace {

constexpr int kRelaxedCapture = 2;
constexpr uint64_t kYieldNs = 500 * us;

// For aiocoll's own threads, whose calls are no part of a user's graph capture, nor may break it.
int take_context(const GpuBinding& gpu) {
  static thread_local uint64_t context = 0;
  if (context == gpu.context) return 0;
  int mode = kRelaxedCapture;
  int code = gpu.exchange_capture_mode(&mode);
  if (!code) code = gpu.set_context(gpu.context);
  context = code ? 0 : gpu.context;
  return code;
}

int status_of(const GpuBinding& gpu) {
  int status = 0;
  const int code = gpu.status(gpu.handle, &status);
  return code ? code : status;
}

Program head_of(const std::string& program) {
  Program head;
  std::memcpy(&head, program.data(), sizeof head);
  return head;
}

template <class GiveUp>
int run_program(const GpuBinding& gpu, const std::string& program, GiveUp give_up) {
  const Program head = head_of(program);
  for (size_t at = sizeof head; at < program.size(); at += sizeof(uint64_t)) {
    uint64_t event;
    std::memcpy(&event, program.data() + at, sizeof event);
    if (const int code = gpu.wait_event(gpu.stream, event, 0u)) return code;
  }
  const uint64_t* a = head.arguments;
  int code = head.launch(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7]);
  if (code && code != int(gpu.in_progress)) return code;
  // Until then the kernel may not be on the stream, and the event would fire too soon.
  for (const uint64_t start = now_ns(); (code = status_of(gpu)) == int(gpu.in_progress);) {
    if (give_up()) return code;
    if (now_ns() - start < kYieldNs) sched_yield();
    else std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  return code ? code : gpu.record_event(head.done_event, gpu.stream);
}

}  // namespace

void Endpoint::open_direct(const GpuBinding& gpu, std::string key) {
  Lock lock(control_);
  direct_.gpu = gpu;
  direct_.key = std::move(key);
  direct_.waiter = std::thread([this] { await_launches(); });
}

void Endpoint::close_direct() {
  Lock lock(control_);
  direct_.stopped = direct_.closing = true;
  direct_.has_launched.notify_all();
  direct_.engine_free.notify_all();
  std::thread waiter = std::move(direct_.waiter);
  lock.unlock();
  if (waiter.joinable()) waiter.join();
}

void Endpoint::allow_direct(int64_t order) {
  Lock lock(control_);
  direct_.stopped |= order < 0;
  direct_.next_order = std::max(direct_.next_order, order);
}

DirectState Endpoint::direct_state() {
  Lock lock(control_);
  const auto& oldest = direct_.launched.empty() ? direct_.matched : direct_.launched;
  return {direct_.next_order, oldest.empty() ? -1 : oldest.front().order, int64_t(orders_),
          direct_.error, !direct_.matched.empty()};
}

bool Endpoint::take_direct(Op* op, uint64_t index) {
  Direct& d = direct_;
  // The match has worked out, in the call's one byte, whether any rank needs a place agreed.
  if (op->program.empty() || op->outcome.order != d.next_order || d.stopped ||
      *op->inputs.list[0].data || d.matched.size() + d.launched.size() >= d.kMostUnconfirmed) {
    return false;
  }
  const std::thread::id self = std::this_thread::get_id();
  const bool has_context = head_of(op->program).caller_has_context;
  d.matched.push_back({op, std::move(op->program), has_context ? op->caller : std::thread::id(),
                       d.next_order++, index});
  op->outcome.order = -1;
  op->state = Op::OnGpu;
  const bool comes_back = (op->polled || op == submitting_) && d.matched.front().caller == self;
  if (!comes_back && self != thread_id_) log_->wake();
  return true;
}

bool Endpoint::may_launch() const {
  const std::thread::id self = std::this_thread::get_id();
  return !direct_.matched.empty() && !direct_.engine_busy && !direct_.error &&
         !direct_.closing && !closing_ && ended_ == Code::Done &&
         (self == thread_id_ || self == direct_.matched.front().caller);
}

bool Endpoint::has_launches() {
  Lock lock(control_);
  return may_launch();
}

void Endpoint::launch() {
  Lock lock(control_);
  launch(lock);
}

void Endpoint::launch(Lock& lock) {
  Direct& d = direct_;
  const bool own_thread = std::this_thread::get_id() == thread_id_;
  auto give_up = [&] {
    Lock again(control_);
    return closing_ || ended_ != Code::Done;
  };
  while (may_launch()) {
    DirectLaunch& next = d.matched.front();
    d.engine_busy = true;
    lock.unlock();
    int code = own_thread ? take_context(d.gpu) : 0;
    if (!code) code = run_program(d.gpu, next.program, give_up);
    lock.lock();
    d.engine_busy = false;
    if ((d.error = d.error ? d.error : code) || ended_ != Code::Done) break;
    if (next.op->launched = true; next.op->launch_watched) {
      d.unreported.push_back(next.op);
      post_work();
    }
    d.launched.push_back(std::move(next));
    d.matched.pop_front();
    d.has_launched.notify_one();
  }
  free_engine(own_thread);
}

void Endpoint::free_engine(bool launches) {
  direct_.engine_free.notify_all();
  if (!launches && !direct_.matched.empty() && ended_ == Code::Done) log_->wake();
}

void Endpoint::hold_engine() {
  Lock lock(control_);
  Direct& d = direct_;
  d.engine_free.wait(lock, [&] {
    return !d.engine_busy && (d.matched.empty() || d.error || ended_ != Code::Done);
  });
  d.engine_busy = true;
}

void Endpoint::release_engine() {
  Lock lock(control_);
  direct_.engine_busy = false;
  free_engine(false);
}

bool Endpoint::watch_launch(Op* op) {
  Lock lock(control_);
  op->launch_watched = true;
  return op->launched;
}

Op* Endpoint::take_launched() {
  Lock lock(control_);
  if (direct_.unreported.empty()) return nullptr;
  Op* op = direct_.unreported.back();
  direct_.unreported.pop_back();
  return op;
}

void Endpoint::await_launches() {
  become_background_thread("aiocoll-cuda");
  Direct& d = direct_;
  int code = take_context(d.gpu);
  Lock lock(control_);
  auto is_over = [&] { return d.closing || ended_ != Code::Done; };
  while (!code) {
    d.has_launched.wait(lock, [&] { return is_over() || !d.launched.empty(); });
    if (is_over()) return;
    const uint64_t event = head_of(d.launched.front().program).done_event;
    lock.unlock();
    code = d.gpu.synchronize_event(event);
    lock.lock();
    d.engine_free.wait(lock, [&] { return is_over() || !d.engine_busy; });
    if (is_over()) return;  // After an abort, events complete over garbage.
    if (code) break;
    d.engine_busy = true;
    lock.unlock();
    code = status_of(d.gpu);
    lock.lock();
    d.engine_busy = false;
    free_engine(false);
    if (is_over()) return;
    if (!code) confirm(d.launched.front());
  }
  d.error = d.error ? d.error : code;
  d.engine_free.notify_all();
}

// The call goes through the log once more, as a barrier, and ends when every rank's kernel has.
void Endpoint::confirm(const DirectLaunch& launch) {
  Op* op = launch.op;
  op->key = direct_.key + std::to_string(launch.index);
  direct_.launched.pop_front();
  op->kind = Kind::Barrier;
  op->signature.clear();
  op->inputs.clear();
  op->ordered = false;
  op->begun = true;
  Record record = header(Record::Call, op->kind, op->key, op->peer);
  record.serial = op->serial = ++serial_;
  record.flags = Record::kInlined | (op->route == Route::Cells ? 0 : Record::kExternal);
  op->posted_ns = record.time_ns;
  append(record, op->key, {}, op);
  if (op->state != Op::Finished) attend(op);
  if (attended_.size()) listen();
}

}  // namespace aiocoll
