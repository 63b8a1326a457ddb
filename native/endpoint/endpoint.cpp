// The calls, their records and their verdicts. moving.cpp has the transfers that follow a match,
// and progress.cpp the loops that wait for both.
#include "endpoint/endpoint.hpp"

#include "endpoint/message_memory.hpp"

namespace aiocoll {
namespace {

constexpr size_t kMaxBlamed = (Segment::kMaxLeaveRecord - sizeof(Record)) / sizeof(int16_t);
// Twice as many as a stall warning or a status shows.
constexpr size_t kMostAskedAbout = 32;
constexpr uint64_t kPromptNs = 10 * us;

std::unique_ptr<Log> make_log(char* memory, int rank, int size, const Options& options,
                              Listener& listener) {
  if (!memory) return std::make_unique<NetworkLog>(rank, size, options.key_memory_ns, listener);
  return std::make_unique<SharedLog>(memory, rank, size, options.salt, options.key_memory_ns,
                                     options.crowded, options.progress.bells, listener);
}

// The longest payload of any rank, if the call matches and is one whose sizes all ranks know.
size_t longest_payload(const Op& op, int size) {
  if (!op.inputs.list.empty()) return payload_bytes(op);
  return op.outputs.bytes * (has_input_blocks(op.kind) ? size : 1);
}

}  // namespace

Endpoint::Endpoint(char* memory, int rank, int size, const Options& options)
    : rank_(rank),
      size_(size),
      bypass_(options.bypass),
      neighbours_(options.neighbours),
      work_(options.work),
      number_(options.number),
      log_(make_log(memory, rank, size, options, *this)),
      shared_(memory ? static_cast<SharedLog*>(log_.get()) : nullptr),
      waited_ns_(size),
      slicer_(size),
      progress_(options.progress) {
  if (!shared_) {
    thread_ = std::thread([this] { run(); });
    return;
  }
  if (!progress_.thread) {
    for (int r = 0; r < size; ++r) progress_.bells.push_back(&shared_->segment.bell(r));
    progress_.thread = std::make_shared<ProgressThread>(*progress_.bells[rank], options.mapping);
  }
  progress_.thread->add(*this);
}

Endpoint::~Endpoint() {
  close({});
  close_direct();
}

void Endpoint::submit(Op* op) {
  Lock lock(control_);
  op->state = Op::Matching;
  op->attended = op->polled = op->begun = op->faulted = op->launched = op->launch_watched = false;
  if (!op->program.empty()) op->caller = std::this_thread::get_id();
  op->partner = kAnyRank;
  op->ended_ns = 0;
  op->serial = ++serial_;
  fresh_.adopt(op);
  if (ended_ != Code::Done) {
    op->posted_ns = now_ns();
    failed(op, ending(*op));
    return attend(op);
  }
  Record record = header(Record::Call, op->kind, op->key, op->peer);
  op->posted_ns = record.time_ns;
  record.serial = op->serial;
  record.number = op->extent();
  const size_t payload = payload_bytes(*op), longest = longest_payload(*op, size_);
  const bool external = op->route != Route::Cells;
  // These have no other way to travel.
  const bool must = op->ordered || op->route == Route::Log;
  size_t most = must || bypass_ || !external ? log_->most_inlined(op->kind) : 0;
  // Shared memory is a shorter way to a neighbour than by the sequencer.
  if (is_message(op->kind) && !op->ordered &&
      std::binary_search(neighbours_.begin(), neighbours_.end(), op->peer)) {
    most = std::min(most, Log::kAlwaysRoom);
  }
  if (payload <= most && (must || log_->has_room(payload))) {
    record.flags = Record::kInlined;
    record.payload_bytes = payload;
  }
  if (op->ordered) record.flags |= Record::kOrdered;
  if (external) {
    record.flags |= Record::kExternal;
    if (!op->inputs.lie_in_a_row() || !op->outputs.lie_in_a_row()) {
      record.flags |= Record::kScattered;
    }
  }
  const bool unhurried = op->last_step && longest <= most;
  if (unhurried) unhurried_.adopt(op);
  else last_hurried_ = op->serial;
  submitting_ = op;
  append(record, op->key, op->signature, op);
  submitting_ = nullptr;
  if (external ? longest > most : std::max(op->inputs.bytes, op->outputs.bytes) > kCallerBytes) {
    attend(op);
    listen();
  } else if (const Pace needed = unhurried ? Pace::Slow : Pace::Quick; pace_ < needed) {
    pace_ = needed;
    log_->wake();
  }
}

bool Endpoint::poll(Op* op, Mode mode, uint64_t now) {
  Lock lock(control_);
  if (op->state != Op::Finished) {
    op->polled = true;
    log_->read();
    if (mode == Spin && op->state != Op::Finished) spin(op, lock, now);
    if (mode != Peek && op->state != Op::Finished) attend(op);
    if (attended_.size()) listen();
    op->polled = false;
    if (op->state != Op::Finished) return false;
  }
  // For the last rank to arrive that would be no time at all, so a prompt poll's time stands in.
  if (op->ended_ns == op->posted_ns && now - op->posted_ns < kPromptNs) op->ended_ns = now;
  OpList::release(op);
  ++handed_back_;
  return true;
}

void Endpoint::withdraw(Op* op, Reason reason) {
  Lock lock(control_);
  if (op->state != Op::Matching) return;
  Record record = header(Record::Withdrawal, op->kind, op->key, op->peer);
  record.serial = op->serial;
  record.reason = reason;
  append(record, op->key);
}

void Endpoint::refuse(Kind kind, std::string_view key, int peer, Reason reason,
                      std::string_view why) {
  Lock lock(control_);
  Record record = header(Record::Refusal, kind, key, peer);
  record.serial = ++serial_;
  record.reason = reason;
  append(record, key, why);
}

void Endpoint::ban(std::string_view key) {
  Lock lock(control_);
  Record record = header(Record::Ban, Kind::Barrier, key, 0);
  record.reason = Reason::Key;
  append(record, key);
}

void Endpoint::ban_scope(std::string_view name, Reason reason, std::string_view why,
                         bool has_exited) {
  Lock lock(control_);
  Record record = header(Record::Ban, Kind::Barrier, name, 0);
  record.reason = reason;
  record.number = has_exited;
  append(record, name, why.substr(0, kMaxText));
}

void Endpoint::exit_scope(std::string_view name, bool has_children) {
  Lock lock(control_);
  Record record = header(Record::Exit, Kind::Barrier, name, 0);
  record.number = has_children;
  append(record, name);
}

void Endpoint::post_work() {
  if (work_ && !std::exchange(posted_, true)) work_->post(number_);
}

bool Endpoint::end_turn() {
  Lock lock(control_);
  const bool any =
      finished_.size() || launched_.count(next_to_take_) || !direct_.unreported.empty();
  if (closed_ && !any) return false;  // It stays marked as posted, so nothing follows.
  posted_ = false;
  if (any) post_work();
  return true;
}

Op* Endpoint::take_finished() {
  Lock lock(control_);
  Op* op = finished_.front();
  if (op) OpList::release(op);
  return op;
}

std::vector<Waiting> Endpoint::waiting() {
  Lock lock(control_);
  log_->read();
  const uint64_t now = now_ns();
  std::vector<Waiting> all;
  for (OpList* list : {&finished_, &attended_, &unhurried_, &fresh_}) {
    for (Op* op = list->front(); op; op = op->next) {
      all.push_back({op->owner, now - op->posted_ns, op->state != Op::Matching, awaited_by(*op)});
    }
  }
  return all;
}

std::vector<int> Endpoint::awaited_by(const Op& op) {
  std::vector<int> ranks;
  if (op.state == Op::Matching) {
    if (!is_message(op.kind)) return log_->missing(op);
    if (op.peer != kAnyRank) ranks = {op.peer};
  } else if (op.state != Op::Finished) {
    const bool in_cells = op.state == Op::Running && op.route == Route::Cells && !queued_.empty();
    for (int r = 0; r < size_; ++r) {
      const bool involved = op.partner == kAnyRank || op.partner == r;
      if (r != rank_ && (in_cells ? queued_.front().transfer.awaits(r) : involved)) {
        ranks.push_back(r);
      }
    }
  }
  return ranks;
}

void Endpoint::ask_who_is_missing() {
  Lock lock(control_);
  std::vector<std::pair<uint64_t, std::string>> oldest;
  for (Op* op = attended_.front(); op && oldest.size() < kMostAskedAbout; op = op->next) {
    if (op->state == Op::Matching && !is_message(op->kind)) oldest.emplace_back(op->serial, op->key);
  }
  for (const auto& [serial, key] : oldest) {
    Record record = header(Record::Query, Kind::Barrier, key, 0);
    record.serial = serial;
    append(record, key);
  }
}

Counters Endpoint::counters() {
  Lock lock(control_);
  return {waited_ns_, log_->remembered(), moves_};
}

void Endpoint::close(std::vector<int> lost) {
  Lock lock(control_);
  if (std::exchange(closing_, true)) return has_closed_.wait(lock, [&] { return closed_; });
  log_->wake();
  lock.unlock();
  shared_ ? progress_.thread->remove(*this) : thread_.join();
  lock.lock();
  // Callers inside poll() use the shared memory without the lock.
  while (spinners_) {
    lock.unlock();
    sched_yield();
    lock.lock();
  }
  log_->read();
  const Code code = lost.empty() ? Code::Aborted : Code::Lost;
  shut_down(code, std::move(lost));
  if (!shared_) static_cast<NetworkLog&>(*log_).close_pipe();
  progress_ = {};
  closed_ = true;
  has_closed_.notify_all();
  post_work();
}

void Endpoint::matched(const Match& match) {
  if (match.sink->ordered) {
    match.sink->outcome.order = orders_++;
    if (take_direct(match.sink, ordered_collectives_++)) return;
  }
  match.flags & Record::kInlined ? finish(match.sink, match.arrived_ns) : start_transfer(match);
}

void Endpoint::paired(const Match& match, std::string_view signature, std::string_view payload) {
  const int64_t order = match.flags & Record::kOrdered ? orders_++ : -1;
  if (Op* op = match.source) {
    op->outcome.order = order;
    op->partner = match.receiver;
  }
  if (Op* op = match.sink) {
    Outcome& outcome = op->outcome;
    outcome.order = order;
    outcome.code = Code::Received;
    outcome.rank = op->partner = match.sender;
    if (!op->last_step) outcome.texts.emplace_back(signature);
    if (op->outputs.list.empty()) {
      outcome.data = allocate_message(match.extent);
      outcome.data_bytes = match.extent;
      // With no memory the transfer still runs, into nothing, so the sender is not left waiting.
      if (outcome.data) op->outputs.add(outcome.data.get(), match.extent, Dtype::U8);
      else outcome.code = Code::NoMemory;
    }
    op->outputs.fill_from(payload.data(), 0, payload.size());
  }
  if (!(match.flags & Record::kInlined)) return start_transfer(match);
  if (match.source) finish(match.source, match.arrived_ns);
  if (match.sink) finish(match.sink, match.arrived_ns);
}

void Endpoint::failed(Op* op, const Failure& failure) {
  // A rank has left without confirming, so the kernels may have finished over garbage.
  if (op->state == Op::OnGpu && ended_ == Code::Done) {
    return broken(failure.ranks.empty() ? std::vector{rank_} : failure.ranks);
  }
  op->outcome = {failure, nullptr, 0, -1};
  finish(op);
}

Record Endpoint::header(Record::Type type, Kind kind, std::string_view key, int peer) const {
  return {0, now_ns(), 0, 0, 0, uint16_t(key.size()), 0, int16_t(rank_), int16_t(peer),
          type, kind, Reason::None, 0};
}

void Endpoint::append(Record header, std::string_view key, std::string_view text, Op* op) {
  header.text_bytes = text.size();
  if (ended_ == Code::Done || header.type == Record::Leave) log_->append(header, key, text, op);
}

// An inlined call ends when its last rank arrives, which spares it a reading of the clock.
void Endpoint::finish(Op* op, uint64_t arrived_ns) {
  op->state = Op::Finished;
  if (op->timed && !op->ended_ns) op->ended_ns = arrived_ns ? arrived_ns : now_ns();
  if (op->launch_watched) {
    auto& ops = direct_.unreported;
    ops.erase(std::remove(ops.begin(), ops.end(), op), ops.end());
  }
  if (op->polled) {
    OpList::release(op);
  } else if (op->attended) {
    finished_.adopt(op);
    post_work();
  }
}

void Endpoint::attend(Op* op) {
  if (std::exchange(op->attended, true)) return;
  if (op->state == Op::Finished) return finish(op);
  attended_.adopt(op);
  if (op->state == Op::Running && op->route == Route::Cells && !attended_transfers_++) log_->wake();
}

// Has the next verdict wake the progress thread.
void Endpoint::listen() {
  if (ended_ == Code::Done && !spinners_) log_->listen(true);
}

// Fails what is left and tells the other ranks, naming `ranks` to them if the group is broken.
void Endpoint::shut_down(Code code, std::vector<int> ranks) {
  if (ended_ == Code::Done) {
    ended_ = code;
    lost_ = std::move(ranks);
    const std::vector<int16_t> blamed(lost_.begin(),
                                      lost_.begin() + std::min(lost_.size(), kMaxBlamed));
    Record record = header(Record::Leave, Kind::Barrier, {}, 0);
    record.number = finished_external_;
    append(record, {},
           {reinterpret_cast<const char*>(blamed.data()), blamed.size() * sizeof(int16_t)});
  }
  direct_.engine_free.notify_all();
  direct_.has_launched.notify_all();
  // A transfer's buffers are in use until its driver comes back, which then calls this again.
  if (driving_) return;
  slicer_.clear();
  queued_.clear();
  launched_.clear();
  attended_transfers_ = 0;
  for (OpList* list : {&attended_, &unhurried_, &fresh_}) {
    while (Op* op = list->front()) {
      op->attended = true;
      op->state == Op::Finished ? finish(op) : failed(op, ending(*op));
    }
  }
}

Failure Endpoint::ending(const Op& op) const {
  const bool own_fault = op.faulted && lost_ == std::vector{rank_};
  return {own_fault ? Code::EngineFailed : ended_, 0, Reason::None, lost_, {}};
}

}  // namespace aiocoll
