// Keeps a torch storage from being resized, and so freed, while a call uses its memory.
//
// torch has a flag for that, which Tensor.numpy() clears for good. It has no way to set it again,
// so this finds the flag in the C++ object, where it follows the size.
#pragma once

#include <unordered_map>

#include "python/python.hpp"

namespace aiocoll {

class Pin {
 public:
  explicit Pin(Ref storage) : storage_(std::move(storage)) {
    if (!offset_) offset_ = find_flag(storage_.get());
    bool* flag = reinterpret_cast<bool*>(object_of(storage_.get()) + offset_);
    if (!*flag && !counts().count(flag)) return;  // It could not be resized before either.
    ++counts()[flag];
    *(flag_ = flag) = false;
  }
  Pin(Pin&& other) noexcept
      : storage_(std::move(other.storage_)), flag_(std::exchange(other.flag_, nullptr)) {}

  ~Pin() {
    if (!flag_) return;
    const auto count = counts().find(flag_);
    if (--count->second) return;
    counts().erase(count);
    *flag_ = true;
  }

 private:
  // Never destroyed, since a daemon thread may still use it at exit.
  static std::unordered_map<bool*, size_t>& counts() {
    static auto& all = *new std::unordered_map<bool*, size_t>;
    return all;
  }

  static char* object_of(PyObject* storage) {
    return reinterpret_cast<char*>(to_long(get(storage, NAME("_cdata")).get()));
  }

  static size_t find_flag(PyObject* like) {
    constexpr int64_t kBytes = 4321;
    constexpr size_t kLastPlace = 64;  // of the size. No torch has had a smaller object.
    const Ref arguments = own(Py_BuildValue("(L)", static_cast<long long>(kBytes)));
    const Ref device = own(Py_BuildValue("{ss}", "device", "cpu"));
    const Ref probe = own(PyObject_Call(reinterpret_cast<PyObject*>(Py_TYPE(like)), arguments.get(),
                                        device.get()));
    char* object = object_of(probe.get());
    for (size_t at = 0; at <= kLastPlace; at += sizeof kBytes) {
      if (std::memcmp(object + at, &kBytes, sizeof kBytes)) continue;
      char* flag = static_cast<char*>(std::memchr(object + at + sizeof kBytes, 1, 2));
      if (!flag) break;
      *flag = 0;
      if (ask(probe.get(), NAME("resizable")).get() == Py_False) return flag - object;
      *flag = 1;
      break;
    }
    raise(PyExc_RuntimeError, "aiocoll cannot keep the tensors of this torch from being resized");
  }

  static inline size_t offset_ = 0;
  Ref storage_;
  bool* flag_ = nullptr;
};

}  // namespace aiocoll
