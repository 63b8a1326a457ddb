// The methods of an endpoint that concern direct launches. Those that may block release the GIL.
#pragma once

#include "python/futures.hpp"
#include "python/operands.hpp"

namespace aiocoll {

// Gives a call the program that launches it, if it has one.
inline void read_program(PyObject* object, Op& op) {
  if (object == Py_None) return;
  const std::string_view program = to_bytes(object);
  if (program.size() < sizeof(Program) || program.size() % sizeof(uint64_t) || !op.ordered ||
      op.kind != Kind::Allreduce || op.inputs.bytes != 1) {
    raise(PyExc_ValueError, "that call cannot be launched directly");
  }
  op.program = program;
}

// As aiocoll/_runtime/repeats.py packs them.
struct Template {
  Function get_context, is_capturing;
  uint64_t bytes, element_bytes, address_places;
  Function launch;
  uint64_t arguments[8];
};
struct Kit {
  uint64_t ready_event, done_event;
  char* flag;
};

template <class T>
T unpack(PyObject* tuple, Py_ssize_t index) {
  const std::string_view bytes = to_bytes(own(PySequence_GetItem(tuple, index)).get());
  if (bytes.size() != sizeof(T)) raise(PyExc_ValueError, "a packed struct has the wrong size");
  T value;
  std::memcpy(&value, bytes.data(), sizeof value);
  return value;
}

// The fast path for an allreduce that is like an earlier one. It takes the future's type, the
// dispatcher, the key, the array, its template, address and stream, what keeps its memory, and a
// function that makes a kit. It gives None if the call needs a plan.
inline PyObject* offer_direct(PyObject* self, State& s, Args args) {
  auto* type = reinterpret_cast<PyTypeObject*>(as_future_type(args[0]));
  if (!s.has_direct || !s.open) Py_RETURN_NONE;
  const Template form = unpack<Template>(args[4], 1);
  const uint64_t address = PyLong_AsUnsignedLongLong(args[5]);
  const uint64_t stream = PyLong_AsUnsignedLongLong(args[6]);
  if (PyErr_Occurred()) throw PythonError{};
  if (address % form.element_bytes) Py_RETURN_NONE;
  State::Blank slot = s.blank();
  if (!slot->kit) slot->kit = own(PyObject_CallNoArgs(args[8]));
  const Ref held_kit = share(slot->kit.get());  // Another thread may close, and drop the slot's.
  const Kit kit = unpack<Kit>(held_kit.get(), 0);
  uint64_t context = 0;
  int capturing = 0;
  if (form.get_context(&context) || context != s.gpu.context ||
      form.is_capturing(stream, &capturing) || capturing ||
      s.gpu.record_event(kit.ready_event, stream)) {
    Py_RETURN_NONE;
  }

  Program program{true, kit.done_event, form.launch, {}};
  for (int i = 0; i < 8; ++i) {
    program.arguments[i] = form.address_places >> i & 1 ? address : form.arguments[i];
  }
  slot->program.assign(reinterpret_cast<const char*>(&program), sizeof program);
  slot->program.append(reinterpret_cast<const char*>(&kit.ready_event), sizeof kit.ready_event);
  slot->kind = Kind::Allreduce;
  slot->name = uint16_t(Kind::Allreduce);
  slot->reduction = Reduction::Max;
  slot->route = s.array_route;
  slot->peer = kAnyRank;
  slot->key = to_key(args[2]);
  Ref signature = own(PySequence_GetItem(args[4], 0));
  slot->signature = to_text(signature.get());
  slot->ordered = true;
  slot->last_step = slot->uneven = false;
  *kit.flag = 0;
  add_buffer(slot->inputs, slot->kind, kit.flag, 1, Dtype::U8, 1);

  // The claim is not the slot's, since the call outlasts that if Python has to launch it.
  Ref future = own(type->tp_alloc(type, 0));
  auto* claim = new PlanClaim{share(self), share(future.get()), {future.get(), nullptr}, {}};
  const Ref keeper = capsule(std::unique_ptr<PlanClaim>(claim));
  Ref extra = own(PyTuple_Pack(5, args[4], held_kit.get(), args[5], args[7], keeper.get()));
  Claims::add(claim->spans, {address, address + form.bytes, 0, form.bytes, true}, &claim->holder);
  bool races = false;
  if (!s.claims.empty()) s.claims.find(claim->spans, [&](void*) { races = true; });
  // Other threads may have run since the start.
  if (races || !s.open || s.pending >= s.max_pending) Py_RETURN_NONE;
  s.claims.insert_apart(claim->spans);

  FastFuture& taken = *(slot->taken = reinterpret_cast<FastFuture*>(future.get()));
  taken.slot = slot.get();
  taken.endpoint = Py_NewRef(self);
  taken.dispatcher = Py_NewRef(args[1]);
  taken.kind = Py_NewRef(NAME("allreduce"));
  taken.key = Py_NewRef(args[2]);
  taken.peer = Py_NewRef(Py_None);
  taken.value = Py_NewRef(args[3]);
  taken.extra = extra.release();
  taken.signature = signature.release();
  taken.began_ns = now_ns();
  ++s.fast_path_calls[size_t(Kind::Allreduce)];
  s.fast_path_bytes += form.bytes;
  s.start(std::move(slot), future.get());
  // Other ranks' GPUs wait while its match goes unnoticed.
  if (s.endpoint->poll(taken.slot, Endpoint::Watch)) {
    if (s.take(*taken.slot) != s.done) tell_outcome(future.get());
  } else {
    launch_matched(s);
  }
  return future.release();
}

inline PyObject* open_direct(PyObject*, State& s, Args args) {
  GpuBinding& gpu = s.gpu;
  const std::string_view packed = to_bytes(args[0]);
  if (packed.size() != sizeof gpu || s.has_direct) raise(PyExc_ValueError, "a bad binding");
  std::memcpy(&gpu, packed.data(), sizeof gpu);
  s.endpoint->open_direct(gpu, std::string(to_bytes(args[1])));
  s.has_direct = true;
  Py_RETURN_NONE;
}

inline PyObject* close_direct(PyObject*, State& s, Args) {
  without_gil([&] { s.endpoint->close_direct(); });
  // By index, since letting go of one can run other threads, which may add slots.
  for (size_t i = 0; i < s.slots.size(); ++i) s.slots[i].kit.reset();
  Py_RETURN_NONE;
}

inline PyObject* allow_direct(PyObject*, State& s, Args args) {
  s.endpoint->allow_direct(to_long(args[0]));
  Py_RETURN_NONE;
}

inline PyObject* direct_state(PyObject*, State& s, Args) {
  const DirectState state = s.endpoint->direct_state();
  return Py_BuildValue("LLLiO", static_cast<long long>(state.next_order),
                       static_cast<long long>(state.oldest_order),
                       static_cast<long long>(state.orders), state.error,
                       state.launching ? Py_True : Py_False);
}

inline PyObject* hold_engine(PyObject*, State& s, Args) {
  without_gil([&] { s.endpoint->hold_engine(); });
  Py_RETURN_NONE;
}

inline PyObject* release_engine(PyObject*, State& s, Args) {
  s.endpoint->release_engine();
  Py_RETURN_NONE;
}

}  // namespace aiocoll
