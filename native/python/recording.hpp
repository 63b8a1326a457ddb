// The methods of an endpoint that concern its history.
#pragma once

#include "python/state.hpp"

namespace aiocoll {

// Adds an operation that Python has just ended: its kind, key, peer, signature, start and outcome.
inline PyObject* record(PyObject*, State& s, Args args) {
  const uint64_t began_ns = to_long(args[4]);
  const Timing timing{began_ns, std::max(began_ns, now_ns()), s.history.place_of(to_text(args[0])),
                  s.history.place_of(to_text(args[5])),
                  args[2] == Py_None ? kAnyRank : int32_t(to_long(args[2]))};
  s.history.add({timing, to_bytes(args[1]), to_bytes(args[3])});
  Py_RETURN_NONE;
}

inline PyObject* record_fast_path(PyObject*, State& s, Args args) {
  s.records_fast_path = args[0] == Py_True;
  Py_RETURN_NONE;
}

inline Ref to_names(const std::vector<std::string>& names) {
  return to_tuple(names, [](const std::string& name) { return PyUnicode_FromString(name.c_str()); });
}

inline PyObject* history(PyObject*, State& s, Args) {
  // Copied before a tuple is made, which can let other threads add to it.
  std::string untaken;
  const uint64_t now = now_ns();
  s.endpoint->for_oldest(History::kMostOperations, [&](const Op& op) {
    const Slot& slot = static_cast<const Slot&>(op);
    if (!slot.timed) return;
    const bool ok = op.state == Op::Finished && has_succeeded(op) && !slot.has_steps;
    History::pack(entry_of(slot, ok ? op.ended_ns : now, ok ? History::kOk : History::kPending),
                  untaken, untaken.size());
  });
  // Those whose results are being built have been handed back, and have not ended.
  for (const Slot& slot : s.slots) {
    if (slot.busy) History::pack(entry_of(slot, now, History::kPending), untaken, untaken.size());
  }
  // At the same moment, or one that ended in between would be missed or show twice.
  std::vector<Ref> in_python, began;
  PyObject* operation;
  for (Py_ssize_t at = 0; in_python.size() < History::kMostOperations &&
                          PyDict_Next(s.operations.get(), &at, &operation, nullptr);) {
    in_python.push_back(share(operation));
    began.push_back(get(operation, NAME("_began_ns")));
  }
  const Ref ended = s.history.packed();
  const std::vector<std::string> names = s.history.names();
  return Py_BuildValue("OOy#OO", to_names(names).get(), ended.get(), untaken.data(),
                       Py_ssize_t(untaken.size()), to_list(std::move(in_python)).get(),
                       to_list(std::move(began)).get());
}

inline PyObject* latencies(PyObject*, State& s, Args) {
  const std::vector<std::string> names = s.history.names();
  const std::vector<History::Histogram> histograms = s.history.histograms();
  const std::vector<uint64_t> bounds(std::begin(kLatencyBoundsNs), std::end(kLatencyBoundsNs));
  auto to_seconds = [](uint64_t ns) { return PyFloat_FromDouble(ns / 1e9); };
  const Ref counted = to_tuple(histograms, [](const History::Histogram& each) {
    return Py_BuildValue("Od", to_tuple(each.counts, PyLong_FromUnsignedLongLong).get(),
                         each.total_ns / 1e9);
  });
  return PyTuple_Pack(3, to_tuple(bounds, to_seconds).get(), to_names(names).get(), counted.get());
}

}  // namespace aiocoll
