// Makes the array that a description such as "float32[2,3] from numpy" asks for, if that is plain.
// `Description` in _arrays/adapter.py has the format, and handles every other.
#pragma once

#include <charconv>

#include "python/arrays.hpp"

namespace aiocoll {

// What two descriptions of one array have in common, whichever libraries they name.
inline std::string_view without_library(std::string_view description) {
  return description.substr(0, description.rfind(" from "));
}

struct Description {
  const Element* element = nullptr;
  int dimensions = 0;
  npy_intp lengths[NPY_MAXDIMS];
  size_t bytes = 0;
  bool is_tensor = false;

  // False if it is of a GPU, or of a dtype that is left to the core.
  bool parse(std::string_view text) {
    const size_t open = text.find('[');
    if (open == text.npos || !(element = element_named(text.substr(0, open)))) return false;
    bytes = element->bytes;
    const char *at = text.data() + open + 1, *end = text.data() + text.size();
    while (at != end && *at != ']') {
      size_t length;
      const auto [next, error] = std::from_chars(at + (dimensions > 0), end, length);
      if (error != std::errc() || dimensions == NPY_MAXDIMS) return false;
      if (__builtin_mul_overflow(bytes, length, &bytes)) return false;
      lengths[dimensions++] = length;
      at = next;
    }
    const std::string_view rest(at, end - at);
    is_tensor = rest == "] from torch";
    return is_tensor || rest == "] from numpy";
  }

  // Whether this process can make it here and now. The core imports torch, on another thread.
  bool can_be_made() const { return is_tensor ? torch.is_loaded() : element->kind != kBrainFloat; }

  // A NumPy array for its elements: a new one, or one that looks at `data`.
  Ref storage(char* data = nullptr) const {
    return own(PyArray_New(&PyArray_Type, dimensions, lengths, element->numpy, nullptr, data, 0,
                           data ? NPY_ARRAY_CARRAY : 0, nullptr));
  }

  // As present() in Python. For a tensor it can run other threads.
  Ref present(Ref storage) const {
    if (!is_tensor) return storage;
    Ref tensor = own(PyObject_CallOneArg(torch.from_numpy, storage.get()));
    if (element->kind != kBrainFloat) return tensor;
    return own(PyObject_CallMethodOneArg(tensor.get(), NAME("view"), torch.bfloat16));
  }
};

inline char* data_of(const Ref& array) {
  return PyArray_BYTES(reinterpret_cast<PyArrayObject*>(array.get()));
}

}  // namespace aiocoll
