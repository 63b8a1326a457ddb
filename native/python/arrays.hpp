// Reads a user's NumPy array or torch tensor, if its memory can be used just as it is.
#pragma once

#include "python/calls.hpp"

namespace aiocoll {

// `kind` is NumPy's letter. Null for a type that is left to the core.
inline const Element* element_of(char kind, size_t bytes) {
  for (const Element& element : kElements) {
    if (element.kind == kind && element.bytes == bytes) return &element;
  }
  return nullptr;
}

struct Shape {
  static constexpr int kMaxDimensions = 16;

  int count;
  npy_intp lengths[kMaxDimensions + 1];  // allgather adds one

  bool operator==(const Shape& other) const {
    return std::equal(lengths, lengths + count, other.lengths, other.lengths + other.count);
  }
};

struct View {
  char* data;
  size_t bytes;
  const Element* element;
  bool is_tensor;
  Shape shape;
};

// The parts of DLPack 1.x that its C exchange table needs.
namespace dlpack {

enum : int32_t { kCpu = 1 };
enum : uint8_t { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4, kBool = 6 };

struct Tensor {
  char* data;
  int32_t device_type, device_id, dimensions;
  uint8_t code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct Exchange {
  uint32_t major, minor;
  void *older, *allocate, *export_owned, *import_owned;
  int (*borrow)(void* object, Tensor* tensor);
};

inline const Element* element_of(const Tensor& tensor) {
  if (tensor.lanes != 1 || tensor.bits % 8) return nullptr;
  switch (tensor.code) {
    case kInt: return aiocoll::element_of('i', tensor.bits / 8);
    case kUInt: return aiocoll::element_of('u', tensor.bits / 8);
    case kFloat: return aiocoll::element_of('f', tensor.bits / 8);
    case kBool: return aiocoll::element_of('b', tensor.bits / 8);
    case kBFloat: return aiocoll::element_of(kBrainFloat, tensor.bits / 8);
    default: return nullptr;
  }
}

}  // namespace dlpack

// Found when the first tensor comes, and kept. Subclasses may mean anything, so are declined.
inline struct Torch {
  PyObject *tensor = nullptr, *parameter = nullptr, *is_grad_enabled = nullptr;
  PyObject *increment_version = nullptr, *from_numpy = nullptr;
  PyObject *int8 = nullptr, *uint8 = nullptr, *bfloat16 = nullptr;
  const dlpack::Exchange* exchange = nullptr;

  bool knows(PyObject* object) {
    PyTypeObject* type = Py_TYPE(object);
    if (!exchange) {
      const std::string_view name = type->tp_name;
      if (name == "Tensor" || name == "Parameter") load();
    }
    PyObject* given = reinterpret_cast<PyObject*>(type);
    return exchange && (given == tensor || given == parameter);
  }

  bool is_loaded() {
    try {
      if (!exchange) load();
    } catch (const PythonError&) {  // It is half imported, or has no exchange table.
      PyErr_Clear();
    }
    return exchange;
  }

  void load() {
    PyObject* module = PyDict_GetItem(PyImport_GetModuleDict(), NAME("torch"));
    if (!module) return;
    const Ref held = share(module);
    Ref tensor_type = get(module, NAME("Tensor"));
    Ref capsule = get(tensor_type.get(), NAME("__dlpack_c_exchange_api__"));
    Ref parameter_type = get(get(module, NAME("nn")).get(), NAME("Parameter"));
    Ref asker = get(module, NAME("is_grad_enabled"));
    Ref incrementer = get(get(module, NAME("_C")).get(), NAME("_increment_version"));
    Ref signed_byte = get(module, NAME("int8")), unsigned_byte = get(module, NAME("uint8"));
    Ref wrapper = get(module, NAME("from_numpy")), brain_float = get(module, NAME("bfloat16"));
    const auto* table = static_cast<const dlpack::Exchange*>(
        PyCapsule_GetPointer(capsule.get(), "dlpack_exchange_api"));
    if (!table) throw PythonError{};
    if (table->major != 1 || !table->borrow) return;
    tensor = tensor_type.release();
    parameter = parameter_type.release();
    is_grad_enabled = asker.release();
    increment_version = incrementer.release();
    int8 = signed_byte.release();
    uint8 = unsigned_byte.release();
    from_numpy = wrapper.release();
    bfloat16 = brain_float.release();
    exchange = table;
  }
} torch;

// Returns the storage, since assigning to `tensor.data` would let go of this memory.
inline Ref view_tensor(PyObject* object, bool written, View& view) {
  dlpack::Tensor tensor;
  if (torch.exchange->borrow(object, &tensor)) throw PythonError{};
  view.element = dlpack::element_of(tensor);
  if (tensor.device_type != dlpack::kCpu || !view.element || !tensor.data) return nullptr;
  if (tensor.dimensions > Shape::kMaxDimensions) return nullptr;
  view.shape.count = tensor.dimensions;
  int64_t elements = 1;
  for (int i = tensor.dimensions; i--;) {
    const int64_t length = view.shape.lengths[i] = tensor.shape[i];
    if (!length || (length > 1 && tensor.strides && tensor.strides[i] != elements)) return nullptr;
    elements *= length;
  }
  view.data = tensor.data + tensor.byte_offset;
  view.bytes = elements * view.element->bytes;
  view.is_tensor = true;
  const auto address = reinterpret_cast<uintptr_t>(view.data);
  if (address & (view.element->bytes - 1)) return nullptr;

  // torch describes its integers of under 8 bits as bytes.
  if (view.element->dtype == Dtype::I8 || view.element->dtype == Dtype::U8) {
    const Ref dtype = get(object, NAME("dtype"));
    if (dtype.get() != torch.int8 && dtype.get() != torch.uint8) return nullptr;
  }
  // DLPack does not tell of lazy negation, of autograd, or of a storage that has been shrunk.
  if (ask(object, NAME("is_neg")).get() != Py_False) return nullptr;
  if (written && get(object, NAME("requires_grad")).get() != Py_False &&
      own(PyObject_CallNoArgs(torch.is_grad_enabled)).get() != Py_False) {
    return nullptr;
  }
  Ref storage = ask(object, NAME("untyped_storage"));
  const uintptr_t begin = to_long(ask(storage.get(), NAME("data_ptr")).get());
  const uintptr_t end = begin + to_long(ask(storage.get(), NAME("nbytes")).get());
  return begin && begin <= address && address + view.bytes <= end ? std::move(storage) : nullptr;
}

// Returns what keeps the memory alive, or null for anything unusual. For a tensor it can run
// Python code, and so other threads.
inline Ref view_of(PyObject* object, bool written, View& view) {
  if (PyArray_CheckExact(object)) {
    auto* array = reinterpret_cast<PyArrayObject*>(object);
    if (!PyArray_ISNUMBER(array) || PyArray_NDIM(array) > Shape::kMaxDimensions) return nullptr;
    if (!(written ? PyArray_ISCARRAY(array) : PyArray_ISCARRAY_RO(array))) return nullptr;
    view.element = element_of(PyArray_DESCR(array)->kind, PyArray_ITEMSIZE(array));
    if (!view.element) return nullptr;
    view.data = PyArray_BYTES(array);
    view.bytes = view.element->bytes;
    view.is_tensor = false;
    view.shape.count = PyArray_NDIM(array);
    for (int i = 0; i < view.shape.count; ++i) {
      view.bytes *= view.shape.lengths[i] = PyArray_DIM(array, i);
    }
    return share(object);
  }
  return torch.knows(object) ? view_tensor(object, written, view) : nullptr;
}

// A new array of the library and dtype of `like`, or null if that is better left to the core.
inline Ref new_array(PyObject* like, const View& view, Shape shape, size_t bytes) {
  if (!view.is_tensor) {
    const int type = PyArray_TYPE(reinterpret_cast<PyArrayObject*>(like));
    return own(PyArray_SimpleNew(shape.count, shape.lengths, type));
  }
  // The core's come from NumPy, which asks for huge pages.
  if (bytes > 1024 * KiB) return nullptr;
  const std::vector<npy_intp> lengths(shape.lengths, shape.lengths + shape.count);
  const Ref size = to_tuple(lengths, PyLong_FromSsize_t);
  return own(PyObject_CallMethodOneArg(like, NAME("new_empty"), size.get()));
}

}  // namespace aiocoll
