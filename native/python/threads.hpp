// What Python holds of the threads that a group shares with its subgroups.
#pragma once

#include <typeinfo>

#include "python/state.hpp"

namespace aiocoll {

template <class T>
struct Wrapped {
  T value;
  unsigned forks_at_birth = forks;
};

// A Python object that owns `value`. A child of fork has neither its threads nor its memory.
template <class T>
Ref wrap(T value) {
  auto held = std::make_unique<Wrapped<T>>(Wrapped<T>{std::move(value)});
  Ref object = own(PyCapsule_New(held.get(), typeid(T).name(), [](PyObject* self) {
    auto* wrapped = static_cast<Wrapped<T>*>(PyCapsule_GetPointer(self, typeid(T).name()));
    if (wrapped->forks_at_birth == forks) delete wrapped;
  }));
  held.release();
  return object;
}

template <class T>
const T& unwrap(PyObject* object) {
  const auto* wrapped = static_cast<Wrapped<T>*>(PyCapsule_GetPointer(object, typeid(T).name()));
  if (!wrapped) throw PythonError{};
  return wrapped->value;
}

inline PyObject* work_queue(PyObject*, PyObject*) {
  return guarded([] { return wrap(std::make_shared<WorkQueue>()).release(); });
}

inline PyObject* await_work(PyObject*, PyObject* queue) {
  return guarded([&] {
    WorkQueue& work = *unwrap<std::shared_ptr<WorkQueue>>(queue);
    uint64_t number;
    without_gil([&] { number = work.await(); });
    return PyLong_FromUnsignedLongLong(number);
  });
}

}  // namespace aiocoll
