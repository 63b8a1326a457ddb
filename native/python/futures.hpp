// The compiled half of a fast-path future: an `await` that succeeds at once runs no Python code.
#pragma once

#include "python/results.hpp"

#include <structmember.h>

namespace aiocoll {

// The first `await` in each turn of this length goes through the core, which yields to the loop.
constexpr uint64_t kTurnNs = 500'000;

// What `await` iterates over when the result is there already.
struct Ready {
  PyObject_HEAD
  PyObject* value;
};

inline PyTypeObject *ready_type, *taken_type;

inline PyObject* as_future_type(PyObject* type) {
  if (!PyType_Check(type) || !PyType_IsSubtype(reinterpret_cast<PyTypeObject*>(type), taken_type)) {
    raise(PyExc_TypeError, "futures must derive from FastFuture");
  }
  return type;
}

inline PySendResult send_ready(PyObject* self, PyObject*, PyObject** result) {
  *result = std::exchange(reinterpret_cast<Ready*>(self)->value, nullptr);
  if (!*result) *result = Py_NewRef(Py_None);
  return PYGEN_RETURN;
}

inline PyObject* next_ready(PyObject* self) {
  return guarded([&]() -> PyObject* {
    PyObject* result;
    send_ready(self, nullptr, &result);
    const Ref value(result);
    // Made here, since raising a tuple would spread it over the exception's arguments.
    const Ref stop = own(PyObject_CallOneArg(PyExc_StopIteration, result));
    PyErr_SetObject(PyExc_StopIteration, stop.get());
    return nullptr;
  });
}

inline void delete_ready(PyObject* self) {
  Py_XDECREF(reinterpret_cast<Ready*>(self)->value);
  PyObject_Free(self);
  Py_DECREF(ready_type);
}

// Has a future go on from a call that nothing else will report. A signal handler may raise before
// the first step of that, and other ranks may wait for it, so it is then told once more.
inline void tell(PyObject* future, PyObject* method, PyObject* argument) {
  if (Ref(PyObject_CallMethodOneArg(future, method, argument))) return;
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  Py_XDECREF(PyObject_CallMethodOneArg(future, method, argument));
  PyErr_Restore(type, value, traceback);
  throw PythonError{};
}

// For the outcome that has been taken for it.
inline void tell_outcome(PyObject* future) {
  tell(future, NAME("finish"), reinterpret_cast<FastFuture*>(future)->outcome);
}

// Polls the future's call, if it still has one, for as long as a caller may.
inline bool spin(State& s, FastFuture& taken, uint64_t now) {
  return taken.slot && !taken.slot->busy && poll_all(s, *taken.slot, Endpoint::Spin, now);
}

inline PyObject* await_taken(PyObject* self) {
  return guarded([&]() -> PyObject* {
    FastFuture& taken = *reinterpret_cast<FastFuture*>(self);
    if (!taken.endpoint) raise(PyExc_RuntimeError, "this future belongs to no operation");
    State& s = state_of(taken.endpoint);
    const uint64_t now = now_ns();
    if (now >= s.turn_ends_ns) {
      s.turn_ends_ns = now - now % kTurnNs + kTurnNs;
    } else if (!taken.seen && !s.inherited()) {
      // Other threads run during a launch, and may take the call.
      const bool finished = spin(s, taken, now) || (launch_matched(s) && spin(s, taken, now_ns()));
      if (!finished) {
        if (taken.slot) taken.seen = taken.spun = true;
      } else if (taken.slot->has_steps) {
        if (!complete(s, *taken.slot)) {
          tell(self, NAME("_drive"), own(PyLong_FromLong(Endpoint::Watch)).get());
        }
      } else if (s.take(*taken.slot) != s.done) {
        tell_outcome(self);
      }
      if (taken.outcome == s.done.get()) {
        Ready* ready = PyObject_New(Ready, ready_type);
        if (ready) ready->value = Py_XNewRef(taken.value);
        return reinterpret_cast<PyObject*>(ready);
      }
    }
    return PyObject_CallOneArg(s.core_await.get(), self);
  });
}

// The instance's dict, which is made at its first use. Python 3.11 could collect garbage right
// then, and so let another thread make one too, which would be lost.
inline PyObject* dict_of_taken(PyObject* self, void* = nullptr) {
  const CollectionPause pause{bool(PyGC_Disable())};
  return PyObject_GenericGetDict(self, nullptr);
}

inline int assign_taken(PyObject* self, PyObject* name, PyObject* value) {
  PyObject* dict = dict_of_taken(self);
  if (!dict) return -1;
  Py_DECREF(dict);
  return PyObject_GenericSetAttr(self, name, value);
}

inline int traverse_taken(PyObject* self, visitproc visit, void* arg) {
  const FastFuture& taken = *reinterpret_cast<FastFuture*>(self);
  Py_VISIT(taken.dispatcher);
  Py_VISIT(taken.value);
  Py_VISIT(taken.outcome);
  Py_VISIT(taken.extra);
  Py_VISIT(taken.context);
  Py_VISIT(taken.notes);
  Py_VISIT(Py_TYPE(self));
  return 0;
}

inline int clear_taken(PyObject* self) {
  FastFuture& taken = *reinterpret_cast<FastFuture*>(self);
  Py_CLEAR(taken.dispatcher);
  Py_CLEAR(taken.value);
  Py_CLEAR(taken.outcome);
  Py_CLEAR(taken.extra);
  Py_CLEAR(taken.context);
  Py_CLEAR(taken.notes);
  return 0;
}

inline void delete_taken(PyObject* self) {
  PyObject_GC_UnTrack(self);
  clear_taken(self);
  const FastFuture& taken = *reinterpret_cast<FastFuture*>(self);
  if (taken.may_give_back) --state_of(taken.endpoint).receives_that_may_give_back;
  for (PyObject* field : {taken.endpoint, taken.kind, taken.key, taken.peer, taken.signature,
                          taken.handle, taken.source}) {
    Py_XDECREF(field);
  }
  PyTypeObject* type = Py_TYPE(self);
  type->tp_free(self);
  Py_DECREF(type);
}

template <class Function>
PyType_Slot slot_of(int id, Function* function) {
  return {id, reinterpret_cast<void*>(function)};
}

inline void make_future_types() {
  static PyMethodDef ready_methods[] = {
      {"send", [](PyObject* self, PyObject*) { return next_ready(self); }, METH_O, nullptr},
      {},
  };
  static PyType_Slot ready_slots[] = {
      slot_of(Py_am_send, send_ready),     slot_of(Py_tp_iternext, next_ready),
      slot_of(Py_tp_iter, PyObject_SelfIter), slot_of(Py_tp_dealloc, delete_ready),
      {Py_tp_methods, ready_methods},      {},
  };
  static PyType_Spec ready_spec = {"aiocoll._native.Ready", sizeof(Ready), 0,
                                   Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                                   ready_slots};

  static PyMemberDef members[] = {
      {"_dispatcher", T_OBJECT_EX, offsetof(FastFuture, dispatcher), READONLY, nullptr},
      {"_kind", T_OBJECT_EX, offsetof(FastFuture, kind), READONLY, nullptr},
      {"_key", T_OBJECT_EX, offsetof(FastFuture, key), READONLY, nullptr},
      {"_peer", T_OBJECT_EX, offsetof(FastFuture, peer), READONLY, nullptr},
      {"_value", T_OBJECT_EX, offsetof(FastFuture, value), 0, nullptr},
      {"_signature", T_OBJECT, offsetof(FastFuture, signature), 0, nullptr},
      {"_began_ns", T_ULONGLONG, offsetof(FastFuture, began_ns), 0, nullptr},
      {"_extra", T_OBJECT, offsetof(FastFuture, extra), 0, nullptr},
      {"_outcome", T_OBJECT, offsetof(FastFuture, outcome), READONLY, nullptr},
      {"_done", T_BOOL, offsetof(FastFuture, is_done), 0, nullptr},
      {"_seen", T_BOOL, offsetof(FastFuture, seen), 0, nullptr},
      {"_handle", T_OBJECT, offsetof(FastFuture, handle), 0, nullptr},
      {"_source", T_OBJECT, offsetof(FastFuture, source), 0, nullptr},
      {"_place", T_ULONGLONG, offsetof(FastFuture, place), 0, nullptr},
      {"_context", T_OBJECT, offsetof(FastFuture, context), 0, nullptr},
      {"_notes", T_OBJECT, offsetof(FastFuture, notes), 0, nullptr},
      {},
  };
  static PyGetSetDef properties[] = {{"__dict__", dict_of_taken, nullptr, nullptr, nullptr}, {}};
  static PyType_Slot taken_slots[] = {
      slot_of(Py_am_await, await_taken),    slot_of(Py_tp_traverse, traverse_taken),
      slot_of(Py_tp_clear, clear_taken),    slot_of(Py_tp_dealloc, delete_taken),
      slot_of(Py_tp_setattro, assign_taken), {Py_tp_members, members},
      {Py_tp_getset, properties},           {},
  };
  static PyType_Spec taken_spec = {
      "aiocoll._native.FastFuture", sizeof(FastFuture), 0,
      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, taken_slots};

  ready_type = reinterpret_cast<PyTypeObject*>(own(PyType_FromSpec(&ready_spec)).release());
  taken_type = reinterpret_cast<PyTypeObject*>(own(PyType_FromSpec(&taken_spec)).release());
}

}  // namespace aiocoll
