// The methods of an endpoint that concern direct launches. Those that may block release the GIL.
#pragma once

#include "python/state.hpp"

namespace aiocoll {

inline std::string_view bytes_of(PyObject* object) {
  if (!PyBytes_Check(object)) raise(PyExc_TypeError, "bytes are needed");
  return {PyBytes_AS_STRING(object), size_t(PyBytes_GET_SIZE(object))};
}

// Gives a call the program that launches it, if it has one.
inline void read_program(PyObject* object, Op& op) {
  if (object == Py_None) return;
  const std::string_view program = bytes_of(object);
  if (program.size() < sizeof(Program) || program.size() % sizeof(uint64_t) || !op.ordered ||
      op.kind != Kind::Allreduce || op.inputs.bytes != 1) {
    raise(PyExc_ValueError, "that call cannot be launched directly");
  }
  op.program = program;
}

// Launches what this thread has seen match. True if there was any.
inline bool launch_matched(State& s) {
  if (!s.has_direct || !s.endpoint->has_launches()) return false;
  without_gil([&] { s.endpoint->launch(); });
  return true;
}

inline PyObject* open_direct(PyObject*, State& s, Args args) {
  GpuBinding gpu;
  const std::string_view packed = bytes_of(args[0]);
  if (packed.size() != sizeof gpu || s.has_direct) raise(PyExc_ValueError, "a bad binding");
  std::memcpy(&gpu, packed.data(), sizeof gpu);
  s.endpoint->open_direct(gpu, std::string(bytes_of(args[1])));
  s.has_direct = true;
  Py_RETURN_NONE;
}

inline PyObject* close_direct(PyObject*, State& s, Args) {
  without_gil([&] { s.endpoint->close_direct(); });
  Py_RETURN_NONE;
}

inline PyObject* allow_direct(PyObject*, State& s, Args args) {
  s.endpoint->allow_direct(to_long(args[0]));
  Py_RETURN_NONE;
}

inline PyObject* direct_state(PyObject*, State& s, Args) {
  const DirectState state = s.endpoint->direct_state();
  return Py_BuildValue("LLLi", static_cast<long long>(state.next_order),
                       static_cast<long long>(state.oldest_order),
                       static_cast<long long>(state.orders), state.error);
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
