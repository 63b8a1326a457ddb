// Turns the core's calls into operations.
#pragma once

#include "python/python.hpp"

namespace aiocoll {

template <class T>
struct Named {
  std::string_view name;
  T value;
};

template <class T, size_t N>
const T* find(const Named<T> (&table)[N], std::string_view name) {
  for (const auto& entry : table) {
    if (entry.name == name) return &entry.value;
  }
  return nullptr;
}

template <class T, size_t N>
T require(const Named<T> (&table)[N], PyObject* name) {
  if (const T* value = find(table, to_text(name))) return *value;
  PyErr_Format(PyExc_ValueError, "the native core does not know %R", name);
  throw PythonError{};
}

template <class T, size_t N>
std::string_view name_of(const Named<T> (&table)[N], T value) {
  return std::find_if(table, table + N, [&](auto& entry) { return entry.value == value; })->name;
}

constexpr Named<Kind> kKinds[] = {
    {"allreduce", Kind::Allreduce}, {"send", Kind::Send},
    {"recv", Kind::Recv},           {"broadcast", Kind::Broadcast},
    {"allgather", Kind::Allgather}, {"reduce_scatter", Kind::ReduceScatter},
    {"alltoall", Kind::Alltoall},   {"barrier", Kind::Barrier},
    {"reduce", Kind::Reduce},       {"gather", Kind::Gather},
    {"scatter", Kind::Scatter},     {"allgatherv", Kind::Allgather},
    {"alltoallv", Kind::Alltoall},
};

// Only a backend makes a difference between these and their even forms.
inline bool is_uneven(std::string_view kind) { return kind == "allgatherv" || kind == "alltoallv"; }

constexpr Named<Reduction> kReductions[] = {
    {"sum", Reduction::Sum}, {"avg", Reduction::Avg}, {"prod", Reduction::Prod},
    {"min", Reduction::Min}, {"max", Reduction::Max}, {"and", Reduction::And},
    {"or", Reduction::Or},   {"xor", Reduction::Xor},
};

struct Element {
  std::string_view name;
  Dtype dtype;
  char kind;  // NumPy's letter
  size_t bytes;
  int numpy;  // the type that holds it
};

constexpr char kBrainFloat = 'E';  // NumPy has none, and no number of its own has this letter.

// The commonest come first.
constexpr Element kElements[] = {
    {"float32", Dtype::F32, 'f', 4, NPY_FLOAT32},
    {"float64", Dtype::F64, 'f', 8, NPY_FLOAT64},
    {"float16", Dtype::F16, 'f', 2, NPY_FLOAT16},
    {"bfloat16", Dtype::BF16, kBrainFloat, 2, NPY_UINT16},
    {"int64", Dtype::I64, 'i', 8, NPY_INT64},
    {"int32", Dtype::I32, 'i', 4, NPY_INT32},
    {"int16", Dtype::I16, 'i', 2, NPY_INT16},
    {"int8", Dtype::I8, 'i', 1, NPY_INT8},
    {"uint64", Dtype::U64, 'u', 8, NPY_UINT64},
    {"uint32", Dtype::U32, 'u', 4, NPY_UINT32},
    {"uint16", Dtype::U16, 'u', 2, NPY_UINT16},
    {"uint8", Dtype::U8, 'u', 1, NPY_UINT8},
    {"bool", Dtype::Bool, 'b', 1, NPY_BOOL},
};

inline const Element& element_of(Dtype dtype) {
  return *std::find_if(std::begin(kElements), std::end(kElements),
                       [&](const Element& element) { return element.dtype == dtype; });
}

constexpr Named<Dtype> kComplexDtypes[] = {{"complex64", Dtype::F32}, {"complex128", Dtype::F64}};

inline const Element* element_named(std::string_view name) {
  for (const Element& element : kElements) {
    if (element.name == name) return &element;
  }
  return nullptr;
}

inline Dtype to_dtype(PyObject* name) {
  const Element* element = element_named(to_text(name));
  return element ? element->dtype : require(kComplexDtypes, name);
}

constexpr Named<Reason> kReasons[] = {
    {"timeout", Reason::Timeout}, {"withdrawn", Reason::Withdrawn},
    {"refused", Reason::Refused}, {"key", Reason::Key},
    {"scope", Reason::Scope},     {"deadline", Reason::Deadline},
    {"left", Reason::Left},
};

constexpr Named<Route> kRoutes[] = {
    {"cells", Route::Cells}, {"engine", Route::Engine}, {"log", Route::Log}};

inline bool needs_peer(Kind kind) {
  return kind == Kind::Reduce || kind == Kind::Broadcast || kind == Kind::Gather ||
         kind == Kind::Scatter || kind == Kind::Send;
}

inline int to_peer(PyObject* object, Kind kind, int size) {
  const long peer = object == Py_None ? kAnyRank : to_long(object);
  if (peer >= size || peer < (needs_peer(kind) ? 0 : kAnyRank)) {
    raise(PyExc_ValueError, "no such rank");
  }
  return peer;
}

inline bool is_reduction(Kind kind) {
  return kind == Kind::Allreduce || kind == Kind::Reduce || kind == Kind::ReduceScatter;
}

// Into how many blocks a lone input, and a lone output, is cut.
inline size_t input_blocks(Kind kind, int size) { return has_input_blocks(kind) ? size : 1; }
inline size_t output_blocks(Kind kind, int size) {
  return kind == Kind::Allgather || kind == Kind::Gather || kind == Kind::Alltoall ? size : 1;
}

inline void add_buffer(Pieces& pieces, Kind kind, char* data, size_t bytes, Dtype dtype,
                       size_t cuts) {
  // Elements must not straddle the boundary between two ranks' slices.
  if (cuts == 1) return pieces.add(data, bytes, dtype, reduces_in_place(kind) ? sizeof(double) : 1);
  for (size_t cut = 0; cut < cuts; ++cut) {
    pieces.add(data + cut * (bytes / cuts), bytes / cuts, dtype);
  }
}

inline void read_buffers(PyObject* buffers, Kind kind, Pieces& pieces, size_t blocks) {
  const bool lone = PyObject_Length(buffers) == 1;
  for_each_item(buffers, [&](PyObject* buffer) {
    const Ref object = get(buffer, NAME("array"));
    auto* array = reinterpret_cast<PyArrayObject*>(object.get());
    if (!PyArray_Check(object.get()) || !PyArray_IS_C_CONTIGUOUS(array)) {
      raise(PyExc_ValueError, "a buffer must hold a contiguous array");
    }
    const Dtype dtype = is_reduction(kind) ? to_dtype(get(buffer, NAME("dtype")).get()) : Dtype::U8;
    add_buffer(pieces, kind, PyArray_BYTES(array), PyArray_NBYTES(array), dtype,
               lone ? blocks : 1);
  });
}

inline void read_call(PyObject* call, int size, Op& op) {
  const Kind kind = op.kind = require(kKinds, get(call, NAME("kind")).get());
  if (is_reduction(kind)) op.reduction = require(kReductions, get(call, NAME("op")).get());
  op.peer = to_peer(get(call, NAME("peer")).get(), kind, size);
  op.key = to_key(get(call, NAME("key")).get());
  op.signature = to_text(get(call, NAME("signature")).get());
  op.ordered = get(call, NAME("ordered")).get() == Py_True;
  read_buffers(get(call, NAME("inputs")).get(), kind, op.inputs, input_blocks(kind, size));
  read_buffers(get(call, NAME("outputs")).get(), kind, op.outputs, output_blocks(kind, size));
}

}  // namespace aiocoll
