// The Python face of the endpoint; _native.pyi describes it. It uses the plain C API, since the
// call into it is a large share of a small operation. The GIL guards everything in this file.
#include "python/direct.hpp"
#include "python/futures.hpp"
#include "python/network.hpp"
#include "python/objects.hpp"
#include "python/offering.hpp"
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
  return slot.owner && slot.handle() == number && !slot.busy ? &slot : nullptr;
}

PyObject* submit(PyObject*, State& s, Args args) {
  State::Blank slot = s.blank();
  slot->last_step = false;
  read_call(args[0], s.size, *slot);
  if (slot->ordered) read_program(get(args[0], NAME("program")).get(), *slot);
  slot->uneven = is_uneven(to_text(get(args[0], NAME("kind")).get()));
  const bool encrypted = get(args[0], NAME("encrypted")).get() == Py_True;
  slot->route = encrypted ? s.object_route : s.array_route;
  Ref handle = own(PyLong_FromUnsignedLongLong(slot->handle()));
  if (args[1] != Py_None) {
    if (slot->kind == Kind::Recv) {
      set(args[1], NAME("_place"), own(PyLong_FromUnsignedLongLong(++s.receives)).get());
    }
    set(args[1], NAME("_handle"), handle.get());
  }
  s.start(std::move(slot), args[0]);
  launch_matched(s);
  return handle.release();
}

PyObject* poll(PyObject*, State& s, Args args) {
  auto mode = Endpoint::Mode(to_long(args[1]));
  if (FastFuture* taken = as_taken(args[0])) taken->seen = true;
  Slot* slot = find_slot(s, args[0]);
  // Spinning twice over would hold the loop for too long.
  if (slot && slot->taken && mode == Endpoint::Spin && std::exchange(slot->taken->spun, false)) {
    mode = Endpoint::Watch;
  }
  while (slot && !poll_all(s, *slot, mode)) {
    // Other threads run meanwhile, and may take the call.
    slot = launch_matched(s) ? find_slot(s, args[0]) : nullptr;
  }
  if (!slot) Py_RETURN_NONE;
  // Whoever spins reads the result next.
  const bool may_complete = slot->has_steps && (!slot->may_give_back() || mode == Endpoint::Spin);
  if (may_complete && complete(s, *slot)) Py_RETURN_NONE;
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
  Slot* slot = find_slot(s, args[0]);
  if (slot && !slot->has_gone_on()) s.endpoint->withdraw(slot, require(kReasons, args[1]));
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
  // It holds the GIL, and one result that it builds can take as long as many that it does not.
  constexpr int kMostAtOnce = 256;
  const uint64_t until_ns = now_ns() + kTurnNs;
  bool is_late = false;
  for (int i = 0; i < kMostAtOnce && !is_late; ++i) {
    Slot* slot = static_cast<Slot*>(s.endpoint->take_finished());
    if (!slot) break;
    // Nobody waits for these successes, and whoever asks finds them.
    if (slot->has_steps) {
      if (!poll_all(s, *slot, Endpoint::Watch) || (!slot->may_give_back() && complete(s, *slot))) {
        is_late = now_ns() > until_ns;
        continue;
      }
    } else if (needs_no_report(*slot)) {
      s.take(*slot);
      continue;
    }
    const auto [ticket, outcome] = s.retire(*slot);
    return PyTuple_Pack(2, ticket.get(), outcome.get());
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

PyObject* make_room(PyObject*, State& s, Args) { return PyBool_FromLong(s.make_room()); }

PyObject* pending(PyObject*, State& s, Args) { return PyLong_FromSize_t(s.pending); }

PyObject* remembered(PyObject*, State& s, Args) {
  return PyLong_FromSize_t(s.endpoint->counters().remembered);
}

PyObject* counters(PyObject*, State& s, Args) {
  const Counters counted = s.endpoint->counters();
  const Ref waited =
      to_tuple(counted.waited_ns, [](uint64_t ns) { return PyFloat_FromDouble(ns / 1e9); });
  const Ref calls = own(PyDict_New());
  for (size_t name = 0; name < s.fast_path_calls.size(); ++name) {
    const uint64_t count = s.fast_path_calls[name];
    if (count && PyDict_SetItemString(calls.get(), s.history.names()[name].c_str(),
                                      own(PyLong_FromUnsignedLongLong(count)).get())) {
      throw PythonError{};
    }
  }
  return Py_BuildValue("OOKKn", waited.get(), calls.get(), s.fast_path_bytes, counted.moves,
                       Py_ssize_t(s.fast_path_pending) + PyDict_Size(s.operations.get()));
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
    method<prepare_offers, 11>("prepare_offers"),
    method<take_offers, 1>("take_offers"),
    method<offer, 8>("offer"),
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
    method<make_room, 0>("make_room"),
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
