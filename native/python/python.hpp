// Helpers for Python's C API. This, and the headers that use it, are for module.cpp alone.
#pragma once

#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>

#include <utility>

#include "endpoint/endpoint.hpp"
#include "python/exit.hpp"

namespace aiocoll {

using Args = PyObject* const*;

// Thrown once a Python exception has been set.
struct PythonError {};

[[noreturn]] inline void raise(PyObject* type, const char* message) {
  PyErr_SetString(type, message);
  throw PythonError{};
}

struct Unref {
  void operator()(PyObject* object) const {
    stop_if_finalizing();
    Py_DECREF(object);
  }
};
using Ref = std::unique_ptr<PyObject, Unref>;

inline Ref own(PyObject* object) {
  if (!object) throw PythonError{};
  return Ref(object);
}

inline Ref share(PyObject* object) { return Ref(Py_NewRef(object)); }

inline Ref get(PyObject* object, PyObject* name) { return own(PyObject_GetAttr(object, name)); }

inline void set(PyObject* object, PyObject* name, PyObject* value) {
  if (PyObject_SetAttr(object, name, value)) throw PythonError{};
}

inline Ref ask(PyObject* object, PyObject* method) {
  return own(PyObject_CallMethodNoArgs(object, method));
}

template <class Work>
void without_gil(Work work) {
  PyThreadState* thread = PyEval_SaveThread();
  work();
  PyEval_RestoreThread(thread);
}

// A Python object that owns `value`.
template <class T>
Ref capsule(T value) {
  auto held = std::make_unique<T>(std::move(value));
  Ref object = own(PyCapsule_New(held.get(), nullptr, [](PyObject* self) {
    delete static_cast<T*>(PyCapsule_GetPointer(self, nullptr));
  }));
  held.release();
  return object;
}

// Has an array keep what owns its memory.
inline void keep_alive(const Ref& array, Ref owner) {
  if (PyArray_SetBaseObject(reinterpret_cast<PyArrayObject*>(array.get()), owner.release())) {
    throw PythonError{};
  }
}

// Clears the exception that has been set, and gives it.
inline Ref take_error() {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  Ref error(value), rest[] = {Ref(type), Ref(traceback)};
  return error;
}

// Has the main thread raise it at its next step.
inline void raise_later(Ref error) {
  auto raise_it = [](void* held) {
    const Ref error(static_cast<PyObject*>(held));
    PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(error.get())), error.get());
    return -1;
  };
  if (!Py_AddPendingCall(raise_it, error.get())) error.release();
}

// Python 3.11 collects garbage every few hundred new containers, and now and then walks all of its
// heap to do so. Later versions wait for native code to return, and this makes it do the same.
struct CollectionPause {
  bool was_enabled;
  ~CollectionPause() {
    if (was_enabled) PyGC_Enable();
  }
};

// Interned at its first use, and kept.
#define NAME(text)                                                                 \
  ([] {                                                                            \
    static PyObject* const name = own(PyUnicode_InternFromString(text)).release(); \
    return name;                                                                   \
  }())

inline long to_long(PyObject* object) {
  const long value = PyLong_AsLong(object);
  if (value == -1 && PyErr_Occurred()) throw PythonError{};
  return value;
}

inline std::string_view to_text(PyObject* object) {
  Py_ssize_t size;
  const char* text = PyUnicode_AsUTF8AndSize(object, &size);
  if (!text) throw PythonError{};
  if (size_t(size) > kMaxText) raise(PyExc_ValueError, "the text is too long");
  return {text, size_t(size)};
}

inline std::string_view to_key(PyObject* object) {
  if (!PyBytes_Check(object) || size_t(PyBytes_GET_SIZE(object)) > kMaxKey) {
    raise(PyExc_ValueError, "a key must be at most 1 KiB of bytes");
  }
  return {PyBytes_AS_STRING(object), size_t(PyBytes_GET_SIZE(object))};
}

// No catch-all: at exit, Python ends a daemon thread by unwinding it through here.
template <class Body>
PyObject* guarded(Body body) {
  try {
    return body();
  } catch (const PythonError&) {
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

// Calls visit(item) for each item of a list or tuple.
template <class Visit>
void for_each_item(PyObject* items, Visit visit) {
  const Ref tuple = own(PySequence_Tuple(items));
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(tuple.get()); ++i) {
    visit(PyTuple_GET_ITEM(tuple.get(), i));
  }
}

inline std::string_view to_bytes(PyObject* object) {
  if (!PyBytes_Check(object)) raise(PyExc_TypeError, "bytes are needed");
  return {PyBytes_AS_STRING(object), size_t(PyBytes_GET_SIZE(object))};
}

template <class Items, class Convert>
Ref to_tuple(const Items& items, Convert convert) {
  Ref tuple = own(PyTuple_New(items.size()));
  for (size_t i = 0; i < items.size(); ++i) {
    PyTuple_SET_ITEM(tuple.get(), i, own(convert(items[i])).release());
  }
  return tuple;
}

inline Ref to_list(std::vector<Ref> items) {
  Ref list = own(PyList_New(items.size()));
  for (size_t i = 0; i < items.size(); ++i) PyList_SET_ITEM(list.get(), i, items[i].release());
  return list;
}

}  // namespace aiocoll
