// The Python face of the endpoint; _native.pyi describes it. It uses the plain C API, since the
// call into it is a large share of a small operation. The GIL guards everything in this file.
#include "python/direct.hpp"
#include "python/futures.hpp"
#include "python/fast_path.hpp"
#include "python/network.hpp"
#include "python/objects.hpp"
#include "python/operands.hpp"
#include "python/recording.hpp"
#include "python/slices.hpp"
#include "python/termination.hpp"
#include "python/threads.hpp"

namespace aiocoll {
namespace {

std::vector<int> to_ranks(PyObject* items) {
  std::vector<int> ranks;
  for_each_item(items, [&](PyObject* rank) { ranks.push_back(to_long(rank)); });
  return ranks;
}

FastFuture* as_taken(PyObject* handle) {
  return PyLong_Check(handle) || !PyObject_TypeCheck(handle, taken_type)
             ? nullptr : reinterpret_cast<FastFuture*>(handle);
}

// A handle is a future that the fast path made, or a slot's use and index as one number.
Slot* find_slot(State& s, PyObject* handle) {
  if (FastFuture* taken = as_taken(handle)) {
    return taken->slot && &state_of(taken->endpoint) == &s ? taken->slot : nullptr;
  }
  const uint64_t number = to_long(handle);
  const size_t index = number & 0xfffff;
  if (index >= s.slots.size()) return nullptr;
  Slot& slot = s.slots[index];
  return slot.owner && slot.use == number >> 20 ? &slot : nullptr;
}

PyObject* submit(PyObject*, State& s, Args args) {
  State::Blank slot = s.blank();
  slot->last_step = false;
  read_call(args[0], s.size, *slot);
  if (slot->ordered) read_program(get(args[0], NAME("program")).get(), *slot);
  slot->uneven = is_uneven(to_text(get(args[0], NAME("kind")).get()));
  const bool encrypted = get(args[0], NAME("encrypted")).get() == Py_True;
  slot->route = encrypted ? s.object_route : s.array_route;
  Ref handle = own(PyLong_FromUnsignedLongLong(uint64_t(slot->use) << 20 | slot->index));
  if (args[1] != Py_None && PyObject_SetAttr(args[1], NAME("_handle"), handle.get())) {
    throw PythonError{};
  }
  s.start(std::move(slot), args[0]);
  launch_matched(s);
  return handle.release();
}

PyObject* use_futures(PyObject*, State& s, Args args) {
  if (!PyType_Check(args[0]) ||
      !PyType_IsSubtype(reinterpret_cast<PyTypeObject*>(args[0]), taken_type)) {
    raise(PyExc_TypeError, "futures must derive from FastFuture");
  }
  s.future_type = share(args[0]);
  s.core_await = share(args[1]);
  Py_RETURN_NONE;
}

// A call that has finished, and only waits to be reported, gives up its claim here.
bool races(State& s, const Slot& slot) {
  bool any = false;
  std::vector<Slot*> finished;
  s.claims.find(slot.claim, [&](void* owner) {
    Slot* other = static_cast<Holder*>(owner)->slot;
    if (other && s.endpoint->has_finished(other)) finished.push_back(other);
    else any = true;
  });
  for (Slot* other : finished) s.claims.erase(other->claim);
  return any;
}

PyObject* offer(PyObject* self, State& s, Args args) {
  if (!s.future_type || !s.open) Py_RETURN_NONE;
  s.endpoint->expect_call();
  const Offer offer{args[0], args[1], args[2], args[3], args[4], args[5], args[6]};
  State::Blank slot = s.blank();
  Ref value = OfferReader(offer, s.rank, s.size, s.abridge.get(), *slot).read();
  if (!value) Py_RETURN_NONE;
  auto* type = reinterpret_cast<PyTypeObject*>(s.future_type.get());
  Ref future = own(type->tp_alloc(type, 0));
  Ref key = own(PyBytes_FromStringAndSize(slot->key.data(), slot->key.size()));
  // Other threads may have run since. Once closed, no collector reports what nobody polls.
  if (!s.open || s.pending >= s.max_pending) Py_RETURN_NONE;
  // A call that has to wait for another's memory needs a plan.
  if (!s.claims.empty() && races(s, *slot)) Py_RETURN_NONE;
  slot->route = s.array_route;
  slot->holder = {future.get(), slot.get()};
  if (!s.endpoint->is_sent_at_once(slot->kind, slot->inputs.bytes)) {
    s.claims.insert_apart(slot->claim);
  }

  FastFuture& taken = *(slot->taken = reinterpret_cast<FastFuture*>(future.get()));
  taken.slot = slot.get();
  taken.endpoint = Py_NewRef(self);
  taken.dispatcher = Py_NewRef(offer.dispatcher);
  taken.kind = Py_NewRef(offer.kind);
  taken.key = key.release();
  taken.peer = Py_NewRef(slot->kind >= Kind::Send ? offer.peer : Py_None);
  taken.value = value.release();
  ++s.fast_path_calls[size_t(slot->kind)];
  s.fast_path_bytes += std::max(slot->inputs.bytes, slot->outputs.bytes);
  s.start(std::move(slot), future.get());
  return future.release();
}

PyObject* poll(PyObject*, State& s, Args args) {
  auto mode = Endpoint::Mode(to_long(args[1]));
  if (FastFuture* taken = as_taken(args[0])) {
    taken->seen = true;
    // Spinning twice over would hold the loop for too long.
    if (mode == Endpoint::Spin && std::exchange(taken->spun, false)) mode = Endpoint::Watch;
  }
  Slot* slot = find_slot(s, args[0]);
  while (slot && !s.endpoint->poll(slot, mode)) {
    // Other threads run meanwhile, and may take the call.
    slot = launch_matched(s) ? find_slot(s, args[0]) : nullptr;
  }
  if (!slot) Py_RETURN_NONE;
  return s.take(*slot).release();
}

PyObject* watch_launch(PyObject*, State& s, Args args) {
  Slot* slot = find_slot(s, args[0]);
  return PyBool_FromLong(slot && s.endpoint->watch_launch(slot));
}

PyObject* take_launched(PyObject*, State& s, Args) {
  const Op* op = s.endpoint->take_launched();
  return Py_NewRef(op ? static_cast<PyObject*>(op->owner) : Py_None);
}

PyObject* withdraw(PyObject*, State& s, Args args) {
  if (Slot* slot = find_slot(s, args[0])) s.endpoint->withdraw(slot, require(kReasons, args[1]));
  Py_RETURN_NONE;
}

PyObject* refuse(PyObject*, State& s, Args args) {
  const Kind kind = require(kKinds, args[0]);
  const int peer = kind >= Kind::Send ? to_peer(args[2], kind, s.size) : kAnyRank;
  s.endpoint->refuse(kind, to_key(args[1]), peer, require(kReasons, args[3]), to_text(args[4]));
  Py_RETURN_NONE;
}

PyObject* ban(PyObject*, State& s, Args args) {
  const std::string_view key = to_key(args[0]);
  if (key.empty()) raise(PyExc_ValueError, "only a key can be withdrawn");
  s.endpoint->ban(key);
  Py_RETURN_NONE;
}

PyObject* ban_scope(PyObject*, State& s, Args args) {
  s.endpoint->ban_scope(to_key(args[0]), require(kReasons, args[1]), to_text(args[2]),
                        args[3] == Py_True);
  Py_RETURN_NONE;
}

PyObject* exit_scope(PyObject*, State& s, Args args) {
  s.endpoint->exit_scope(to_key(args[0]), args[1] == Py_True);
  Py_RETURN_NONE;
}

PyObject* end_turn(PyObject*, State& s, Args) { return PyBool_FromLong(s.endpoint->end_turn()); }

PyObject* threads(PyObject*, State& s, Args) { return wrap(s.endpoint->threads()).release(); }

PyObject* take_finished(PyObject*, State& s, Args) {
  constexpr int kMostAtOnce = 256;  // It holds the GIL.
  for (int i = 0; i < kMostAtOnce; ++i) {
    Slot* slot = static_cast<Slot*>(s.endpoint->take_finished());
    if (!slot) break;
    if (!slot->taken || slot->taken->seen || !has_succeeded(*slot)) {
      const auto [ticket, outcome] = s.retire(*slot);
      return PyTuple_Pack(2, ticket.get(), outcome.get());
    }
    s.take(*slot);  // Nobody waits for this success, and whoever asks finds it.
  }
  Py_RETURN_NONE;
}

PyObject* take_slice(PyObject*, State& s, Args) {
  std::optional<SliceCopy> copy;
  s.endpoint->take_slice([&](auto number, auto& slice) { copy.emplace(number, slice, s.rank); });
  if (!copy) Py_RETURN_NONE;
  return to_python(std::move(*copy)).release();
}

PyObject* end_slice(PyObject*, State& s, Args args) {
  s.endpoint->end_slice(to_long(args[0]), args[1] == Py_True);
  Py_RETURN_NONE;
}

PyObject* progress(PyObject*, State& s, Args args) {
  const Slot* slot = find_slot(s, args[0]);
  return PyLong_FromUnsignedLongLong(slot ? s.endpoint->progress(slot) : 0);
}

PyObject* progress_with(PyObject*, State& s, Args args) {
  return PyLong_FromUnsignedLongLong(s.endpoint->progress_with(to_long(args[0])));
}

PyObject* waiting(PyObject*, State& s, Args) {
  const std::vector<Waiting> all = s.endpoint->waiting();
  // Building tuples can run the garbage collector, and so let another thread retire a ticket.
  std::vector<Ref> tickets;
  for (const Waiting& w : all) tickets.emplace_back(Py_NewRef(static_cast<PyObject*>(w.owner)));
  return to_tuple(all, [](const Waiting& w) {
    return Py_BuildValue("OdOO", w.owner, w.age_ns / 1e9, w.running ? Py_True : Py_False,
                         to_tuple(w.ranks, PyLong_FromLong).get());
  }).release();
}

PyObject* pending(PyObject*, State& s, Args) { return PyLong_FromSize_t(s.pending); }

PyObject* remembered(PyObject*, State& s, Args) {
  return PyLong_FromSize_t(s.endpoint->counters().remembered);
}

PyObject* counters(PyObject*, State& s, Args) {
  const Counters counted = s.endpoint->counters();
  const Ref waited =
      to_tuple(counted.waited_ns, [](uint64_t ns) { return PyFloat_FromDouble(ns / 1e9); });
  const Ref calls = own(PyDict_New());
  for (const auto& [name, kind] : kKinds) {
    const uint64_t count = is_uneven(name) ? 0 : s.fast_path_calls[size_t(kind)];
    if (count && PyDict_SetItemString(calls.get(), name.data(),
                                      own(PyLong_FromUnsignedLongLong(count)).get())) {
      throw PythonError{};
    }
  }
  return Py_BuildValue("OOKKn", waited.get(), calls.get(), s.fast_path_bytes, counted.moves,
                       Py_ssize_t(s.fast_path_pending));
}

PyObject* close(PyObject*, State& s, Args args) {
  s.close(to_ranks(args[0]));
  Py_RETURN_NONE;
}

template <PyObject* (*Function)(PyObject*, State&, Args), Py_ssize_t Count>
PyMethodDef method(const char* name) {
  _PyCFunctionFast call = [](PyObject* self, Args args, Py_ssize_t count) {
    return guarded([&]() -> PyObject* {
      State& state = state_of(self);
      if (count != Count) raise(PyExc_TypeError, "wrong number of arguments");
      if (state.inherited()) Py_RETURN_NONE;
      return Function(self, state, args);
    });
  };
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call)), METH_FASTCALL,
          nullptr};
}

PyMethodDef endpoint_methods[] = {
    method<submit, 2>("submit"),
    method<use_futures, 2>("use_futures"),
    method<offer, 7>("offer"),
    method<poll, 2>("poll"),
    method<withdraw, 2>("withdraw"),
    method<refuse, 5>("refuse"),
    method<ban, 1>("ban"),
    method<ban_scope, 4>("ban_scope"),
    method<exit_scope, 2>("exit_scope"),
    method<claim, 3>("claim"),
    method<end_turn, 0>("end_turn"),
    method<threads, 0>("threads"),
    method<take_slice, 0>("take_slice"),
    method<end_slice, 2>("end_slice"),
    method<progress, 1>("progress"),
    method<progress_with, 1>("progress_with"),
    method<open_direct, 2>("open_direct"),
    method<offer_direct, 9>("offer_direct"),
    method<close_direct, 0>("close_direct"),
    method<allow_direct, 1>("allow_direct"),
    method<direct_state, 0>("direct_state"),
    method<hold_engine, 0>("hold_engine"),
    method<release_engine, 0>("release_engine"),
    method<watch_launch, 1>("watch_launch"),
    method<take_launched, 0>("take_launched"),
    method<attach, 4>("attach"),
    method<detach, 0>("detach"),
    method<follow, 1>("follow"),
    method<depart, 1>("depart"),
    method<ping, 0>("ping"),
    method<unacknowledged, 1>("unacknowledged"),
    method<deliver, 2>("deliver"),
    method<take_finished, 0>("take_finished"),
    method<waiting, 0>("waiting"),
    method<pending, 0>("pending"),
    method<remembered, 0>("remembered"),
    method<counters, 0>("counters"),
    method<record, 6>("record"),
    method<record_fast_path, 1>("record_fast_path"),
    method<history, 0>("history"),
    method<latencies, 0>("latencies"),
    method<close, 1>("close"),
    {},
};

std::shared_ptr<char> map_segment(int fd, int size, bool subgroup) {
  const size_t bytes = Segment(nullptr, size).bytes();
  // Page tables for every cell of a large group would cost more than the faults that they save.
  // Subgroups come by the dozen, and many move little.
  const int populate = bytes <= 64 * MiB && !subgroup ? kMapPopulated : 0;
  void* memory;
  Py_BEGIN_ALLOW_THREADS
  memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | populate, fd, 0);
  Py_END_ALLOW_THREADS
  if (memory == MAP_FAILED) own(PyErr_SetFromErrno(PyExc_OSError));
  keep_from_children(memory, bytes);
  return {static_cast<char*>(memory), [bytes](char* mapped) { munmap(mapped, bytes); }};
}

PyObject* new_endpoint(PyTypeObject* type, PyObject* args, PyObject* keywords) {
  return guarded([&] {
    static const char* names[] = {"fd", "rank", "size", "salt", "key_memory", "max_pending",
                                  "crowded", "bypass", "neighbours", "array_route", "object_route",
                                  "done", "describe", "abridge", "work", "number", "threads",
                                  "places", nullptr};
    int fd, rank, size, crowded, bypass;
    unsigned long long salt, number = 0;
    double key_memory;
    Py_ssize_t max_pending;
    PyObject *neighbours, *array_route, *object_route, *done, *describe, *abridge;
    PyObject *work = Py_None, *threads = Py_None, *places = nullptr;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "iiiKdnppOOOOOO|OKOO",
                                     const_cast<char**>(names), &fd, &rank, &size, &salt, &key_memory, &max_pending, &crowded,
                                     &bypass, &neighbours, &array_route, &object_route, &done,
                                     &describe, &abridge, &work, &number, &threads, &places)) {
      throw PythonError{};
    }
    if (rank < 0 || rank >= size) raise(PyExc_ValueError, "no such rank");
    Ref self = own(type->tp_alloc(type, 0));
    State& s = *(reinterpret_cast<EndpointObject*>(self.get())->state = new State);
    s.rank = rank;
    s.size = size;
    s.max_pending = max_pending;
    s.done = share(done);
    s.describe = share(describe);
    s.abridge = share(abridge);
    s.array_route = require(kRoutes, array_route);
    s.object_route = require(kRoutes, object_route);
    if (fd >= 0) {
      s.memory = map_segment(fd, size, threads != Py_None);
    } else if (s.array_route == Route::Cells || s.object_route == Route::Cells) {
      raise(PyExc_ValueError, "there are no cells without shared memory");
    }
    Options options{salt, uint64_t(key_memory * 1e9), bool(crowded), bool(bypass),
                    to_ranks(neighbours), nullptr, number, {}, s.memory};
    if (work != Py_None) options.work = unwrap<std::shared_ptr<WorkQueue>>(work);
    if (threads != Py_None && places && s.memory) {
      options.progress = unwrap<Progress>(threads).among(to_ranks(places));
      if (options.progress.bells.size() != size_t(size)) raise(PyExc_ValueError, "wrong places");
    }
    s.endpoint = std::make_unique<Endpoint>(s.memory.get(), rank, size, options);
    s.open = true;
    return self.release();
  });
}

void delete_endpoint(PyObject* self) {
  State* state = reinterpret_cast<EndpointObject*>(self)->state;
  if (state && !state->inherited()) {
    state->close({});
    for (Slot& slot : state->slots) Py_XDECREF(static_cast<PyObject*>(slot.owner));
    delete state;
  }
  PyTypeObject* type = Py_TYPE(self);
  type->tp_free(self);
  Py_DECREF(type);
}

PyType_Slot endpoint_slots[] = {
    {Py_tp_new, reinterpret_cast<void*>(new_endpoint)},
    {Py_tp_dealloc, reinterpret_cast<void*>(delete_endpoint)},
    {Py_tp_methods, endpoint_methods},
    {},
};
PyType_Spec endpoint_spec = {"aiocoll._native.Endpoint", sizeof(EndpointObject), 0,
                           Py_TPFLAGS_DEFAULT, endpoint_slots};

PyObject* segment_bytes(PyObject*, PyObject* size) {
  return guarded([&] { return PyLong_FromSize_t(Segment(nullptr, to_long(size)).bytes()); });
}

PyObject* new_file(PyObject*, PyObject*) {
  const int fd = anonymous_file();
  return fd < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(fd);
}

PyObject* select_simd(PyObject*, PyObject* name) {
  return guarded([&]() -> PyObject* {
    if (!choose_simd(name == Py_None ? nullptr : to_text(name).data())) Py_RETURN_NONE;
    return PyUnicode_FromString(chosen_simd());
  });
}

PyObject* convert_floats(PyObject*, PyObject* args) {
  return guarded([&]() -> PyObject* {
    PyArrayObject *from, *to;
    PyObject* name;
    if (!PyArg_ParseTuple(args, "O!O!U", &PyArray_Type, &from, &PyArray_Type, &to, &name)) {
      throw PythonError{};
    }
    const Dtype half = to_dtype(name);
    const bool widens = PyArray_ITEMSIZE(from) == 2;
    if (!PyArray_IS_C_CONTIGUOUS(from) || !PyArray_IS_C_CONTIGUOUS(to) || !PyArray_ISWRITEABLE(to) ||
        PyArray_SIZE(from) != PyArray_SIZE(to) || PyArray_ITEMSIZE(widens ? to : from) != 4 ||
        PyArray_ITEMSIZE(widens ? from : to) != 2) {
      raise(PyExc_ValueError, "the arrays must be contiguous and of one size, in 16 and 32 bits");
    }
    const size_t count = PyArray_SIZE(from);
    Py_BEGIN_ALLOW_THREADS
    convert(half, widens, PyArray_BYTES(to), PyArray_BYTES(from), count);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
  });
}

PyMethodDef functions[] = {
    {"convert", convert_floats, METH_VARARGS, nullptr},
    {"segment_bytes", segment_bytes, METH_O, nullptr},
    {"work_queue", work_queue, METH_NOARGS, nullptr},
    {"await_work", await_work, METH_O, nullptr},
    {"begin_exit", begin_exit, METH_NOARGS, nullptr},
    {"hold_sigterm", termination::hold, METH_O, nullptr},
    {"await_sigterm", termination::await_held, METH_NOARGS, nullptr},
    {"release_sigterm", termination::release_held, METH_NOARGS, nullptr},
    {"stop_holding_sigterm", termination::stop_holding, METH_NOARGS, nullptr},
    {"pin", pin, METH_O, nullptr},
    {"encode_object", objects::encode, METH_VARARGS, nullptr},
    {"decode_some", objects::decode_some, METH_VARARGS, nullptr},
    {"anonymous_file", new_file, METH_NOARGS, nullptr},
    {"select_simd", select_simd, METH_O, nullptr},
    {},
};
PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_native", nullptr, -1, functions, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace aiocoll

PyMODINIT_FUNC PyInit__native() {
  using namespace aiocoll;
  import_array();
  return guarded([] {
    make_future_types();
    pthread_atfork(nullptr, nullptr, [] { ++forks; });
    Ref module = own(PyModule_Create(&definition));
    const Ref type = own(PyType_FromSpec(&endpoint_spec));
    if (PyModule_AddObjectRef(module.get(), "Endpoint", type.get()) ||
        PyModule_AddType(module.get(), taken_type)) {
      throw PythonError{};
    }
    return module.release();
  });
}
