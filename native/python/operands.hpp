// Claims and pins for the calls that go through a plan. Each lasts as long as the object returned.
#pragma once

#include <unordered_set>

#include "python/state.hpp"

namespace aiocoll {

inline Span span_of(PyObject* object, bool written) {
  if (!PyArray_Check(object)) raise(PyExc_TypeError, "an array is needed");
  auto* array = reinterpret_cast<PyArrayObject*>(object);
  uintptr_t begin = reinterpret_cast<uintptr_t>(PyArray_BYTES(array));
  size_t width = PyArray_ITEMSIZE(array), period = 0;
  if (PyArray_IS_C_CONTIGUOUS(array)) {
    for (int i = 0; i < PyArray_NDIM(array); ++i) width *= PyArray_DIM(array, i);
    return {begin, begin + width, 0, width, written};
  }
  std::vector<std::pair<size_t, size_t>> axes;  // stride and length
  for (int i = 0; i < PyArray_NDIM(array); ++i) {
    const npy_intp stride = PyArray_STRIDE(array, i), length = PyArray_DIM(array, i);
    if (stride < 0) begin += stride * (length - 1);
    if (length > 1) axes.emplace_back(std::abs(stride), length);
  }
  std::sort(axes.begin(), axes.end());
  size_t reach = width;
  for (const auto& [stride, length] : axes) {
    reach += stride * (length - 1);
    if (!period && stride <= width) width = reach;
    else period = std::gcd(period, stride);
  }
  return {begin, begin + reach, period, width, written};
}

struct PlanClaim {
  Ref endpoint, future;
  Holder holder;
  Claims::Claim spans;

  ~PlanClaim() { state_of(endpoint.get()).claims.erase(spans); }
};

// Takes a future, the (array, written) pairs that it is to use, and whether they are a send's.
// Gives the claim, and the futures whose claims it races with. With None for the future, no later
// call meets the claim.
inline PyObject* claim(PyObject* self, State& s, Args args) {
  std::unique_ptr<PlanClaim> claim(
      new PlanClaim{share(self), share(args[0]), {args[0], nullptr}, {}});
  size_t bytes = 0;
  for_each_item(args[1], [&](PyObject* pair) {
    PyObject* array;
    int written;
    if (!PyArg_ParseTuple(pair, "Op", &array, &written)) throw PythonError{};
    const Span span = span_of(array, written);
    bytes += span.end - span.begin;
    Claims::add(claim->spans, span, &claim->holder);
  });
  std::unordered_set<PyObject*> seen;
  std::vector<Ref> earlier;
  if (!s.claims.empty()) {
    s.claims.find(claim->spans, [&](void* owner) {
      PyObject* future = static_cast<Holder*>(owner)->future;
      if (seen.insert(future).second) earlier.push_back(share(future));
    });
  }
  const bool sending = args[2] == Py_True;
  const bool copied = earlier.empty() && sending && s.endpoint->is_sent_at_once(Kind::Send, bytes);
  if (!copied && args[0] != Py_None) s.claims.insert(claim->spans);
  const Ref futures = to_tuple(earlier, [](const Ref& each) { return Py_NewRef(each.get()); });
  return PyTuple_Pack(2, capsule(std::move(claim)).get(), futures.get());
}

inline PyObject* pin(PyObject*, PyObject* storages) {
  return guarded([&] {
    std::vector<Pin> pins;
    for_each_item(storages, [&](PyObject* storage) { pins.emplace_back(share(storage)); });
    return capsule(std::move(pins)).release();
  });
}

}  // namespace aiocoll
