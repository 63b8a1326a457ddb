// The wire form of plain objects. _ops/codec.py handles every type that is not here.
//
// An object is a series of tokens for a stack machine, so decoding can pause after any of them.
// A token is a kind and a number: one byte holds the kind, and either a number below 8 or how many
// bytes of it follow.
#pragma once

#include <cstring>
#include <map>

#include "python/python.hpp"

namespace aiocoll::objects {

enum Kind : uint8_t {
  kNone, kBool, kInt, kNegative, kFloat,  // the number is the value
  kText, kBytes, kExtension,              // that many bytes follow
  kList, kTuple,                          // made of that many items of the stack
  kDict, kEntries,                        // an empty dict, and that many pairs to move into it
  kInstance,                              // a type's name of that many bytes, for the top item
};

// These bound the work of one token, and of one call of `decode_some`.
constexpr size_t kEntriesAtOnce = 256, kTokensAtOnce = 65536;

// What the fast path encodes always travels with its match, which channels count on.
constexpr size_t kMostEncoded = Log::kAlwaysRoom, kMostDecoded = 16 * KiB;
// An object with no arrays ends with the length of its tokens.
using Footer = uint32_t;

class Encoder {
 public:
  // Without the first three, any value that needs them is a TypeError.
  Encoder(PyObject* convert, PyObject* registered, PyObject* path, size_t max_bytes, int max_depth)
      : convert_(convert),
        registered_(registered),
        path_(path),
        max_bytes_(max_bytes),
        max_depth_(max_depth) {}

  Ref encode(PyObject* value, bool with_footer = false) {
    add(value, 0, false);
    if (with_footer) {
      const Footer footer = size_;
      std::memcpy(grow(sizeof footer), &footer, sizeof footer);
    }
    if (PyByteArray_Resize(out_.get(), size_)) throw PythonError{};
    return std::move(out_);
  }

 private:
  void add(PyObject* value, int depth, bool in_key) {
    if (!add_plain(value, depth, in_key)) add_converted(value, depth, in_key);
  }

  // `convert_` gives an extension, the value as a built-in type, or a type's name and a state.
  void add_converted(PyObject* value, int depth, bool in_key) {
    if (!convert_) raise(PyExc_TypeError, "the value is not plain");
    const Ref plain = own(PyObject_CallFunctionObjArgs(
        convert_, share(value).get(), in_key ? Py_True : Py_False, nullptr));
    if (PyByteArray_CheckExact(plain.get())) {
      add_data(kExtension, PyByteArray_AS_STRING(plain.get()), PyByteArray_GET_SIZE(plain.get()));
      return;
    }
    PyObject *name, *state;
    if (!PyArg_ParseTuple(plain.get(), "OO", &name, &state)) throw PythonError{};
    if (!PyBytes_Check(name)) {
      if (!add_plain(state, depth, in_key)) raise(PyExc_TypeError, "the value has no plain form");
      return;
    }
    if (!add_plain(state, depth, false)) {
      check_depth(depth);
      add_converted(state, depth + 1, false);
    }
    add_data(kInstance, PyBytes_AS_STRING(name), PyBytes_GET_SIZE(name));
  }

  void check_depth(int depth) const {
    if (depth < max_depth_) return;
    PyErr_Format(PyExc_ValueError, "an object has at most %d levels, and no cycles", max_depth_);
    throw PythonError{};
  }

  // While an error is on its way out, each container adds itself and the key or index to `path_`.
  [[noreturn]] void fail_at(PyObject* container, PyObject* key, Py_ssize_t index) const {
    if (!path_) throw PythonError{};
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    const Ref step(key ? Py_BuildValue("OO", container, key)
                       : Py_BuildValue("On", container, index));
    if (step) PyList_Append(path_, step.get());
    PyErr_Restore(type, error, traceback);
    throw PythonError{};
  }

  bool add_plain(PyObject* value, int depth, bool in_key) {
    if (PyUnicode_CheckExact(value)) {
      Py_ssize_t size;
      const char* text = PyUnicode_AsUTF8AndSize(value, &size);
      if (!text) return PyErr_Clear(), false;
      add_data(kText, text, size);
    } else if (PyLong_CheckExact(value)) {
      int overflow;
      const long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
      if (overflow) return false;
      number < 0 ? add_token(kNegative, ~number) : add_token(kInt, number);
    } else if (PyFloat_CheckExact(value)) {
      const double number = PyFloat_AS_DOUBLE(value);
      uint64_t bits;
      std::memcpy(&bits, &number, sizeof bits);
      add_token(kFloat, bits);
    } else if (value == Py_None || PyBool_Check(value)) {
      add_token(value == Py_None ? kNone : kBool, value == Py_True);
    } else if (PyBytes_CheckExact(value)) {
      add_data(kBytes, PyBytes_AS_STRING(value), PyBytes_GET_SIZE(value));
    } else if (PyTuple_CheckExact(value) ||
               (!in_key && (PyList_CheckExact(value) || PyDict_CheckExact(value)))) {
      add_container(share(value), depth, in_key);
    } else if (registered_ && (PyTuple_Check(value) || (!in_key && PyList_Check(value)))) {
      Ref held = share(value);
      const int found = PyDict_Contains(registered_, reinterpret_cast<PyObject*>(Py_TYPE(value)));
      if (found < 0) throw PythonError{};
      if (found) return false;
      add_container(std::move(held), depth, in_key);
    } else {
      return false;
    }
    return true;
  }

  // `convert_` runs Python, which may change the container, so its size is read afresh each time.
  void add_container(Ref held, int depth, bool in_key) {
    PyObject* const value = held.get();
    check_depth(depth);
    const std::pair place{value, 2 * depth + in_key};
    if (const auto found = walked_.find(place); found != walked_.end()) {
      char* const to = grow(found->second.size);
      std::memcpy(to, PyByteArray_AS_STRING(out_.get()) + found->second.begin, found->second.size);
      return;
    }
    const size_t begin = size_;
    Py_ssize_t at = 0;
    if (PyDict_Check(value)) {
      add_token(kDict, 0);
      size_t pairs = 0;
      for (PyObject *key, *item; PyDict_Next(value, &at, &key, &item);) {
        const Ref kept_key = share(key), kept_item = share(item);
        try {
          add(key, depth + 1, true);
          add(item, depth + 1, false);
        } catch (const PythonError&) {
          fail_at(value, key, 0);
        }
        if (++pairs == kEntriesAtOnce) add_token(kEntries, std::exchange(pairs, 0));
      }
      if (pairs) add_token(kEntries, pairs);
    } else {
      for (; at < PySequence_Fast_GET_SIZE(value); ++at) {
        try {
          add(PySequence_Fast_GET_ITEM(value, at), depth + 1, in_key);
        } catch (const PythonError&) {
          fail_at(value, nullptr, at);
        }
      }
      add_token(PyList_Check(value) ? kList : kTuple, at);
    }
    if (size_ - begin > 1024) walked_.emplace(place, Walked{std::move(held), begin, size_ - begin});
  }

  void add_token(Kind kind, uint64_t number) {
    const int bytes = number < 8 ? 0 : 8 - __builtin_clzll(number) / 8;
    char* to = grow(1 + bytes);
    *to++ = char(kind << 4 | (bytes ? 7 + bytes : number));
    for (int i = 0; i < bytes; ++i) to[i] = char(number >> 8 * i);
  }

  void add_data(Kind kind, const char* data, size_t size) {
    add_token(kind, size);
    std::memcpy(grow(size), data, size);
  }

  char* grow(size_t bytes) {
    if (bytes > max_bytes_ - size_) {
      PyErr_Format(PyExc_ValueError,
                   "an object takes at most %zu MiB, arrays apart. Send the bulk of it as arrays",
                   max_bytes_ >> 20);
      throw PythonError{};
    }
    size_ += bytes;
    if (size_ > size_t(PyByteArray_GET_SIZE(out_.get())) &&
        PyByteArray_Resize(out_.get(), size_ + size_ / 2)) {
      throw PythonError{};
    }
    return PyByteArray_AS_STRING(out_.get()) + size_ - bytes;
  }

  PyObject* const convert_;
  PyObject* const registered_;  // a dict whose keys are types
  PyObject* const path_;
  const size_t max_bytes_;
  const int max_depth_;
  Ref out_ = own(PyByteArray_FromStringAndSize(nullptr, 256));
  size_t size_ = 0;
  // A large container that recurs is walked once a level, so that a huge object is refused quickly.
  struct Walked {
    Ref container;
    size_t begin, size;
  };
  std::map<std::pair<PyObject*, int>, Walked> walked_;
};

inline void require(bool sound) {
  if (!sound) raise(PyExc_ValueError, "the object is damaged");
}

inline bool calls_python(uint8_t head) { return head >> 4 == kExtension || head >> 4 == kInstance; }
inline bool makes_container(uint8_t head) { return kList <= head >> 4 && head >> 4 <= kEntries; }

// Runs the first token of `data`, and removes it.
inline void run_token(std::string_view& data, PyObject* stack, PyObject* restore, PyObject* build) {
  const auto take = [&](uint64_t bytes) {
    require(bytes <= data.size());
    return std::exchange(data, data.substr(bytes)).data();
  };
  const auto pop = [&](uint64_t count) {
    const Py_ssize_t size = PyList_GET_SIZE(stack);
    require(count <= uint64_t(size));
    Ref items = own(PyList_New(count));
    std::copy_n(PySequence_Fast_ITEMS(stack) + size - count, count,
                PySequence_Fast_ITEMS(items.get()));
    Py_SET_SIZE(stack, size - count);
    return items;
  };
  const uint8_t head = *take(1);
  uint64_t number = head & 8 ? 0 : head & 7;
  for (int i = 0; i < (head & 15) - 7; ++i) number |= uint64_t(uint8_t(*take(1))) << 8 * i;
  double real;
  std::memcpy(&real, &number, sizeof real);
  const CollectionPause pause{makes_container(head) && PyGC_Disable()};
  PyObject* value = nullptr;
  switch (head >> 4) {
    case kNone: value = Py_NewRef(Py_None); break;
    case kBool: value = PyBool_FromLong(number != 0); break;
    case kInt: value = PyLong_FromLongLong(number); break;
    case kNegative: value = PyLong_FromLongLong(~number); break;
    case kFloat: value = PyFloat_FromDouble(real); break;
    case kText: value = PyUnicode_DecodeUTF8(take(number), number, nullptr); break;
    case kBytes: value = PyBytes_FromStringAndSize(take(number), number); break;
    case kExtension: value = PyObject_CallFunction(restore, "y#", take(number), number); break;
    case kList: value = pop(number).release(); break;
    case kTuple: value = PyList_AsTuple(pop(number).get()); break;
    case kDict: value = PyDict_New(); break;
    case kEntries: {
      require(number <= kEntriesAtOnce);
      const Ref popped = pop(1 + 2 * number);
      PyObject** const items = PySequence_Fast_ITEMS(popped.get());
      require(PyDict_CheckExact(items[0]));
      for (size_t i = 1; i < 2 * number; i += 2) {
        if (PyDict_SetItem(items[0], items[i], items[i + 1])) throw PythonError{};
      }
      value = Py_NewRef(items[0]);
      break;
    }
    case kInstance: {
      const Ref state = pop(1);
      value = PyObject_CallFunction(build, "y#O", take(number), number,
                                    PyList_GET_ITEM(state.get(), 0));
      break;
    }
    default: require(false);
  }
  if (PyList_Append(stack, own(value).get())) throw PythonError{};
}

// The whole of a small object of built-in types, as codec.encode gives it. It raises for any other.
inline Ref encode_small(PyObject* value) {
  constexpr int kDepth = 16;
  return Encoder(nullptr, nullptr, nullptr, kMostEncoded, kDepth).encode(value, true);
}

// The reverse, or null for any other.
inline Ref decode_small(std::string_view data) {
  if (data.size() < sizeof(Footer) || data.size() > kMostDecoded) return nullptr;
  Footer tokens;
  std::memcpy(&tokens, data.data() + data.size() - sizeof tokens, sizeof tokens);
  if (tokens != data.size() - sizeof tokens) return nullptr;
  try {
    const Ref stack = own(PyList_New(0));
    for (data.remove_suffix(sizeof tokens); !data.empty();) {
      if (calls_python(data[0])) return nullptr;
      run_token(data, stack.get(), nullptr, nullptr);
    }
    require(PyList_GET_SIZE(stack.get()) == 1);
    return share(PyList_GET_ITEM(stack.get(), 0));
  } catch (const PythonError&) {
    PyErr_Clear();  // The core meets the same error, and reports it.
    return nullptr;
  }
}

inline PyObject* encode(PyObject*, PyObject* args) {
  PyObject *value, *convert, *registered, *path;
  Py_ssize_t max_bytes;
  int max_depth;
  if (!PyArg_ParseTuple(args, "OOO!O!ni", &value, &convert, &PyDict_Type, &registered,
                        &PyList_Type, &path, &max_bytes, &max_depth)) {
    return nullptr;
  }
  return guarded([&] {
    return Encoder(convert, registered, path, max_bytes, max_depth).encode(value).release();
  });
}

inline PyObject* decode_some(PyObject*, PyObject* args) {
  Py_buffer view;
  PyObject *stack, *restore, *build;
  if (!PyArg_ParseTuple(args, "y*O!OO", &view, &PyList_Type, &stack, &restore, &build)) {
    return nullptr;
  }
  PyObject* const used = guarded([&] {
    std::string_view data(static_cast<const char*>(view.buf), view.len);
    for (size_t i = 0; i < kTokensAtOnce && !data.empty(); ++i) {
      run_token(data, stack, restore, build);
    }
    return PyLong_FromSize_t(view.len - data.size());
  });
  PyBuffer_Release(&view);
  return used;
}

}  // namespace aiocoll::objects
