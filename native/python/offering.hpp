// The methods of an endpoint by which the fast path starts a call.
#pragma once

#include <cmath>

#include "python/futures.hpp"

namespace aiocoll {

inline Ref to_dict(PyObject* dict) {
  if (!PyDict_CheckExact(dict)) raise(PyExc_TypeError, "a dict is needed");
  return share(dict);
}

// Takes the members of State that it sets, in their order here.
inline PyObject* prepare_offers(PyObject*, State& s, Args args) {
  s.future_type = share(as_future_type(args[0]));
  s.steps_type = share(as_future_type(args[1]));
  s.receive_type = share(as_future_type(args[2]));
  s.core_await = share(args[3]);
  s.scoped_threads = to_dict(args[4]);
  s.operations = to_dict(args[5]);
  s.disturbed_tags = to_dict(args[6]);
  if (!PySet_Check(args[7])) raise(PyExc_TypeError, "a set is needed");
  s.receives_without_out = share(args[7]);
  s.takes_keys = args[8] == Py_True;
  s.dispatcher = own(PyWeakref_NewRef(args[9], nullptr));
  s.op_timeout = PyFloat_AsDouble(args[10]);
  return PyErr_Occurred() ? nullptr : Py_NewRef(Py_None);
}

inline PyObject* take_offers(PyObject*, State& s, Args args) {
  s.takes_offers = args[0] == Py_True && s.receives_without_out;
  Py_RETURN_NONE;
}

// Negative or NaN for a timeout that is left to the core.
inline double seconds_of(const State& s, PyObject* timeout) {
  if (timeout == Py_None) return s.op_timeout;
  if (PyFloat_CheckExact(timeout)) return PyFloat_AS_DOUBLE(timeout);
  int overflow;
  return PyLong_CheckExact(timeout) ? PyLong_AsLongLongAndOverflow(timeout, &overflow) : -1;
}

inline bool is_in_thread_scope(const State& s) {
  if (!PyDict_GET_SIZE(s.scoped_threads.get())) return false;
  const Ref thread = own(PyLong_FromUnsignedLong(PyThread_get_thread_ident()));
  return PyDict_GetItem(s.scoped_threads.get(), thread.get());
}

// A call that has finished, and only waits to be reported, gives up its claim here.
inline bool races(State& s, const Slot& slot) {
  bool any = false;
  std::vector<Slot*> finished;
  s.claims.find(slot.claim, [&](void* owner) {
    Slot* other = static_cast<Holder*>(owner)->slot;
    if (other && !other->has_steps && s.endpoint->has_finished(other)) finished.push_back(other);
    else any = true;
  });
  for (Slot* other : finished) s.claims.erase(other->claim);
  return any;
}

// Whether a cancelled receive could hand its message back to this one, which then needs a plan.
// One with Steps is among the core's operations, and so only has to wait its turn.
inline bool may_inherit_message(const State& s, const Slot& slot, PyObject* key) {
  if (slot.kind != Kind::Recv) return false;
  if (s.is_disturbed(key)) return true;
  return !slot.has_steps &&
         (s.receives_that_may_give_back || PySet_GET_SIZE(s.receives_without_out.get()));
}

inline PyTypeObject* type_for(const State& s, const Slot& slot, const Offer& offer) {
  PyObject* type = s.future_type.get();
  if (slot.may_give_back()) type = s.receive_type.get();
  else if (slot.has_steps && slot.kind == Kind::Recv) type = as_future_type(offer.t);
  else if (slot.has_steps) type = s.steps_type.get();
  return reinterpret_cast<PyTypeObject*>(type);
}

inline PyObject* offer(PyObject* self, State& s, Args args) {
  if (!s.takes_offers || !s.open) Py_RETURN_NONE;
  if (s.pending >= s.max_pending) s.make_room();
  s.endpoint->expect_call();
  const Offer offer{args[0], args[1], args[2], args[3], args[4], args[5], args[6], args[7]};
  const double seconds = seconds_of(s, offer.timeout);
  if (!(seconds >= 0) || offer.stream != Py_None || is_in_thread_scope(s)) Py_RETURN_NONE;
  State::Blank slot = s.blank();
  Ref value = OfferReader(offer, s, *slot).read();
  if (!value) {
    slot.reset();
    slot.reset(s.blank().release());
    if (!(value = VariableSizeReader(offer, s, *slot).read())) Py_RETURN_NONE;
    slot->name = s.history.place_of(to_text(offer.kind));
  }
  PyTypeObject* type = type_for(s, *slot, offer);
  Ref future = own(type->tp_alloc(type, 0));
  Ref key = own(PyBytes_FromStringAndSize(slot->key.data(), slot->key.size()));
  // Other threads may have run since. Once closed, no collector reports what nobody polls.
  if (!s.open || s.pending >= s.max_pending) Py_RETURN_NONE;
  // A call that has to wait for another's memory needs a plan.
  if (!s.claims.empty() && races(s, *slot)) Py_RETURN_NONE;
  if (may_inherit_message(s, *slot, key.get())) Py_RETURN_NONE;

  FastFuture& taken = *reinterpret_cast<FastFuture*>(future.get());
  taken.endpoint = Py_NewRef(self);
  taken.dispatcher = own(PyObject_CallNoArgs(s.dispatcher.get())).release();
  taken.kind = Py_NewRef(offer.kind);
  taken.key = key.release();
  taken.peer = Py_NewRef(slot->kind >= Kind::Send ? offer.peer : Py_None);
  taken.value = value.release();
  slot->holder = {future.get(), slot.get()};
  if (!slot->claim.empty() && !s.endpoint->is_sent_at_once(slot->kind, slot->inputs.bytes)) {
    s.claims.insert_apart(slot->claim);
  }
  if (slot->has_steps) {
    taken.handle = own(PyLong_FromUnsignedLongLong(slot->handle())).release();
    taken.context = Py_NewRef(offer.option);
    taken.place = ++s.receives;
    taken.may_give_back = slot->may_give_back();
    s.receives_that_may_give_back += taken.may_give_back;
    if (PyDict_SetItem(s.operations.get(), future.get(), Py_None)) throw PythonError{};
  }
  (taken.slot = slot.get())->taken = &taken;
  ++s.fast_path_calls[slot->name];
  s.count_bytes(*slot);
  s.start(std::move(slot), future.get());
  if (std::isfinite(seconds)) {
    own(PyObject_CallMethodObjArgs(get(taken.dispatcher, NAME("fast_path")).get(), NAME("time"),
                                   future.get(), own(PyFloat_FromDouble(seconds)).get(), nullptr));
  }
  return future.release();
}

}  // namespace aiocoll
