// What Python holds of an endpoint, and of its calls. The GIL guards all of it.
#pragma once

#include "python/calls.hpp"
#include "python/claims.hpp"
#include "python/history.hpp"
#include "python/pins.hpp"

namespace aiocoll {

// A child of fork has neither the endpoint's thread nor its memory, so it leaves endpoints alone.
inline unsigned forks = 0;

struct Slot;
struct State;

struct EndpointObject {
  PyObject_HEAD
  State* state;
};

// The future of a call that the fast path took, and so its ticket and its handle too.
struct FastFuture {
  PyObject_HEAD
  PyObject *endpoint, *dispatcher, *kind, *key, *peer, *value;
  PyObject* outcome;  // once a caller has taken it: Ctrl-C can lose a value that is returned
  PyObject* extra;    // what a direct launch needs, until it has succeeded
  // Set for a direct launch, and for Python to record a call that has not plainly succeeded.
  PyObject* signature;
  uint64_t began_ns;
  Slot* slot;         // until its outcome is taken
  bool seen;          // the core has asked about it, and so has to be told
  bool spun;          // awaiting it has just spun in vain
  char is_done;       // `Future._done`

  // For a call with Steps, which Python knows as an operation with a plan.
  PyObject *handle, *source;
  PyObject* context;   // what the caller has for the plan, should it need one
  PyObject* notes;     // what the plan goes on from, or the error that stopped native code
  uint64_t place;      // see State::receives
  bool may_give_back;  // it counts among State::receives_that_may_give_back
};

// What is left to do for a call of variable_size.hpp, once its first step has ended.
struct Steps {
  enum class Form {
    Message,  // A receive, which gives its message back if its task is cancelled.
    Item,     // A channel's receive, which keeps it.
    // These start by gathering a note from every rank.
    Allgatherv, Scatter, Alltoall, BroadcastObject, AllgatherObject,
  };

  Form form;
  bool has_matched, moves_data, is_over;
  int root;
  uint64_t began_ns;                    // once it has matched
  std::string note;                     // this rank's
  std::vector<std::string_view> notes;  // of memory that the slot holds
  size_t long_notes_at;                 // among what the slot holds, or 0 if all are short
  Pieces inputs, outputs;               // of the call that moves the data
  std::vector<bool> as_tensor;          // for each new array of a list
};

// The owner of a claim: the future that ends with it, and its slot if it is of the fast path.
struct Holder {
  PyObject* future;
  Slot* slot;
};

struct Slot : Op {
  uint32_t index = 0;
  uint32_t use = 0;  // part of the handle, so a stale handle finds nothing
  FastFuture* taken = nullptr;
  bool uneven = false;
  // These are for the fast path. A plan holds its own.
  uint16_t name = 0;  // a place among the history's names
  bool has_steps = false, busy = false;
  std::unique_ptr<Steps> steps;  // kept for the slot's later calls
  std::vector<Ref> held;
  std::vector<Pin> pins;
  Claims::Claim claim;
  Holder holder{};
  Ref kit;  // the events of a direct launch, which the next can use again

  uint64_t handle() const { return uint64_t(use) << 20 | index; }
  bool may_give_back() const { return has_steps && steps->form == Steps::Form::Message; }
  // Whether native code has gone on from its first step, which was the match.
  bool has_gone_on() const { return has_steps && steps->has_matched; }

  void start_steps(Steps::Form form) {
    if (!steps) steps = std::make_unique<Steps>();
    has_steps = true;
    steps->form = form;
    steps->has_matched = steps->moves_data = steps->is_over = false;
    steps->long_notes_at = 0;
    steps->note.clear();
    steps->notes.clear();
    steps->inputs.clear();
    steps->outputs.clear();
    steps->as_tensor.clear();
  }
};

// Nothing is left for Python to explain, or to launch.
inline bool has_succeeded(const Op& op) { return !op.outcome && op.outcome.order < 0; }

// Whether a finished call can end without Python: nobody waits for it, and whoever asks finds it.
inline bool needs_no_report(const Slot& slot) {
  return slot.taken && !slot.has_steps && !slot.taken->seen && has_succeeded(slot);
}

inline uint64_t began_ns_of(const Slot& slot) {
  return slot.has_gone_on() ? slot.steps->began_ns : slot.posted_ns;
}

// Of a call that the fast path took. A direct launch turns its operation into a barrier on the way.
inline HistoryEntry entry_of(const Slot& slot, uint64_t ended_ns, uint16_t outcome) {
  const FastFuture& taken = *slot.taken;
  if (taken.signature) {
    return {{taken.began_ns, ended_ns, slot.name, outcome, kAnyRank},
            to_bytes(taken.key), to_text(taken.signature)};
  }
  const int peer = is_message(slot.kind) ? slot.peer : kAnyRank;
  return {{began_ns_of(slot), ended_ns, slot.name, outcome, peer}, to_bytes(taken.key),
          slot.signature};
}

struct State {
  unsigned forks_at_birth = forks;
  int rank = 0, size = 0;
  size_t max_pending = 0;
  std::shared_ptr<char> memory;
  bool open = false, has_direct = false;
  Route array_route = Route::Cells, object_route = Route::Cells;
  GpuBinding gpu{};
  Claims claims;
  Ref done, describe, abridge;
  Ref future_type, steps_type, receive_type, core_await;
  bool takes_offers = false, takes_keys = false;
  double op_timeout = 0;
  Ref dispatcher;      // a weak reference, since it holds the endpoint
  Ref scoped_threads;  // a dict, by the identity of each thread whose calls all need plans
  // The core's: its unfinished operations that have plans, and what its Inbox knows of receives.
  Ref operations = own(PyDict_New()), disturbed_tags, receives_without_out;
  size_t receives_that_may_give_back = 0;  // the fast path's share of the last
  uint64_t receives = 0;                   // numbers them in the order in which they get messages
  uint64_t turn_ends_ns = 0;
  std::deque<Slot> slots;
  std::vector<Slot*> idle;
  History history;
  std::vector<uint64_t> fast_path_calls = std::vector<uint64_t>(history.names().size());
  uint64_t fast_path_bytes = 0;
  bool records_fast_path = true;
  std::unique_ptr<Endpoint> endpoint;
  size_t pending = 0, fast_path_pending = 0;

  bool inherited() const { return forks_at_birth != forks; }

  // Whether a cancelled receive with that tag has a message to give back, or may get one.
  bool is_disturbed(PyObject* key) const {
    return PyDict_GET_SIZE(disturbed_tags.get()) && PyDict_GetItem(disturbed_tags.get(), key);
  }

  void count_bytes(const Op& op) { fast_path_bytes += std::max(op.inputs.bytes, op.outputs.bytes); }

  // Gives a slot back, unless its call was started.
  struct Recycle {
    State& state;
    void operator()(Slot* slot) const { state.recycle(*slot); }
  };
  using Blank = std::unique_ptr<Slot, Recycle>;

  Blank blank() {
    if (idle.empty()) {
      // Room for every slot, so that giving one back cannot fail.
      if (idle.capacity() <= slots.size()) idle.reserve(2 * slots.size() + 1);
      Slot& slot = slots.emplace_back();
      slot.index = slots.size() - 1;
      idle.push_back(&slot);
    }
    Blank slot(idle.back(), {*this});
    idle.pop_back();
    return slot;
  }

  void start(Blank blank, PyObject* ticket) {
    Slot& slot = *blank.release();
    slot.owner = Py_NewRef(ticket);
    slot.timed = slot.taken && (records_fast_path || slot.has_steps);
    ++pending;
    fast_path_pending += slot.taken && !slot.has_steps;
    endpoint->submit(&slot);
  }

  // Ends the slot's call, and hands over its ticket and outcome.
  std::pair<Ref, Ref> retire(Slot& slot) {
    // Before any Python code can run, nothing leads to the slot any more.
    const Blank blank(&slot, {*this});
    Ref ticket(static_cast<PyObject*>(std::exchange(slot.owner, nullptr)));
    ++slot.use;
    --pending;
    const bool plain = slot.outcome.code == Code::Done && slot.outcome.order < 0;
    if (slot.timed) record(slot);
    FastFuture* taken = std::exchange(slot.taken, nullptr);
    fast_path_pending -= taken && !slot.has_steps;
    if (taken) taken->slot = nullptr;
    if (taken && taken->extra && !plain) slot.kit.reset();
    else if (taken && taken->extra) slot.held.emplace_back(std::exchange(taken->extra, nullptr));
    if (plain) return {std::move(ticket), share(done.get())};
    Outcome outcome = std::exchange(slot.outcome, {});
    if (taken && !slot.has_steps && outcome.code == Code::Received) {
      return {std::move(ticket), share(done.get())};
    }
    try {
      return {std::move(ticket), to_python(std::move(outcome))};
    } catch (const PythonError&) {
      if (!PyErr_ExceptionMatches(PyExc_Exception)) throw;
      // Such as a RecursionError. The call fails with it, since nothing could end it any more.
      return {std::move(ticket), take_error()};
    }
  }

  // As retire(), for the caller whose poll has ended the call.
  Ref take(Slot& slot) {
    FastFuture* taken = slot.has_steps ? nullptr : slot.taken;
    // Set first, since letting go of arrays can run other threads, which must not miss the end.
    if (taken && has_succeeded(slot)) taken->outcome = Py_NewRef(done.get());
    auto [ticket, outcome] = retire(slot);
    if (taken && !taken->outcome) taken->outcome = Py_NewRef(outcome.get());
    return std::move(outcome);
  }

  // At the limit, ends a call that is pending only because the collector is behind. True if so.
  bool make_room() {
    const auto wanted = [](const Op& op) { return needs_no_report(static_cast<const Slot&>(op)); };
    Op* op = endpoint->take_finished_if(wanted);
    if (op) take(*static_cast<Slot*>(op));
    return op;
  }

  // Runs no Python code. A lack of memory costs the entry, and not the call.
  void record(const Slot& slot) {
    FastFuture& taken = *slot.taken;
    if (slot.has_steps ? taken.outcome == done.get() : has_succeeded(slot)) {
      try {
        history.add(entry_of(slot, slot.ended_ns, History::kOk));
      } catch (const std::bad_alloc&) {
      }
      taken.began_ns = 0;
    } else if (!taken.signature) {
      taken.signature = PyUnicode_FromString(slot.signature.c_str());
      if (taken.signature) taken.began_ns = began_ns_of(slot);
      else PyErr_Clear();
    }
    // Until Python has explained or launched the call, a trace or a close must still find it.
    if (!has_succeeded(slot) && !slot.has_steps &&
        PyDict_SetItem(operations.get(), reinterpret_cast<PyObject*>(&taken), Py_None)) {
      PyErr_Clear();
    }
  }

  void recycle(Slot& slot) {
    stop_if_finalizing();
    claims.erase(slot.claim);
    slot.pins.clear();
    slot.held.clear();
    slot.signature.clear();
    slot.program.clear();
    slot.ordered = slot.has_steps = false;
    slot.inputs.clear();
    slot.outputs.clear();
    idle.push_back(&slot);
  }

  Ref to_python(Outcome outcome) const;

  void close(std::vector<int> lost) {
    open = false;
    // The progress thread may be in the driver, whose callbacks may want the GIL.
    if (has_direct) without_gil([&] { endpoint->close(std::move(lost)); });
    else if (endpoint) endpoint->close(std::move(lost));
    memory.reset();
  }
};

inline State& state_of(PyObject* endpoint) { return *reinterpret_cast<EndpointObject*>(endpoint)->state; }

// Launches what this thread has seen match. True if there was any.
inline bool launch_matched(State& s) {
  if (!s.has_direct || !s.endpoint->has_launches()) return false;
  without_gil([&] { s.endpoint->launch(); });
  return true;
}

inline Ref to_array(Outcome& outcome) {
  if (!outcome.data) return Ref(Py_NewRef(Py_None));
  npy_intp bytes = outcome.data_bytes;
  Ref array = own(PyArray_SimpleNewFromData(1, &bytes, NPY_UINT8, outcome.data.get()));
  keep_alive(array, capsule(std::move(outcome.data)));
  return array;
}

// For a function that does nothing but give a value, which must not be lost. What a signal handler
// raises in it is raised at the main thread's next step instead.
inline Ref call_to_the_end(PyObject* function, PyObject* arguments) {
  if (Ref result{PyObject_CallObject(function, arguments)}) return result;
  if (PyErr_ExceptionMatches(PyExc_MemoryError) || PyErr_ExceptionMatches(PyExc_RecursionError)) {
    throw PythonError{};
  }
  Ref error = take_error();
  Ref result = own(PyObject_CallObject(function, arguments));
  raise_later(std::move(error));
  return result;
}

inline Ref State::to_python(Outcome outcome) const {
  static const char* const codes[] = {"done", "received", "mismatch", "withdrawn",
                                      "gone", "lost",     "aborted",  "no memory",
                                      "engine failed"};
  const char* reason =
      outcome.reason == Reason::None ? "" : name_of(kReasons, outcome.reason).data();
  const Ref ranks = to_tuple(outcome.ranks, PyLong_FromLong);
  const Ref texts = to_tuple(outcome.texts, [](const std::string& text) {
    return PyUnicode_DecodeUTF8(text.data(), text.size(), "replace");
  });
  const Ref fields = own(Py_BuildValue("sisOOOLO", codes[int(outcome.code)], outcome.rank, reason,
                                       ranks.get(), texts.get(), to_array(outcome).get(),
                                       static_cast<long long>(outcome.order),
                                       outcome.of_send ? Py_True : Py_False));
  return call_to_the_end(describe.get(), fields.get());
}

}  // namespace aiocoll
