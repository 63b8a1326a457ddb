// Turns a user's own arguments into an operation, when they are plainly valid. Everything else is
// declined, which leaves every error to the core. Signatures are spelled as the core spells them.
#pragma once

#include <charconv>

#include "python/arrays.hpp"
#include "python/state.hpp"

namespace aiocoll {

// The arguments of `Endpoint.offer`, in their order.
struct Offer {
  PyObject *kind, *peer, *t, *option, *out, *key, *timeout, *stream;
};

// How the signature of an array's message starts.
constexpr std::string_view kArray = "array ";

template <class Number>
std::string_view spell(Number number, char (&digits)[24]) {
  return {digits, size_t(std::to_chars(digits, std::end(digits), number).ptr - digits)};
}

class OfferReader {
 public:
  OfferReader(const Offer& offer, const State& s, Slot& op)
      : offer_(offer), s_(s), rank_(s.rank), size_(s.size), op_(op) {}

  // Returns what the operation resolves to, or null to decline.
  Ref read() {
    return or_decline([&] { return read_offer(); });
  }

 protected:
  template <class Read>
  Ref or_decline(Read read) {
    try {
      Ref result = read();
      // Autograd must notice if it has saved one of them.
      if (result && written_tensors_) {
        own(PyObject_CallOneArg(torch.increment_version, written_tensors_.get()));
      }
      return result;
    } catch (const PythonError&) {
      if (!PyErr_ExceptionMatches(PyExc_Exception)) throw;
      PyErr_Clear();
    } catch (const std::bad_alloc&) {
    }
    return nullptr;
  }

  Ref read_offer() {
    const std::string_view name = ascii(offer_.kind);
    const Kind* kind = find(kKinds, name);
    if (!kind) return nullptr;
    op_.kind = *kind;
    op_.name = uint16_t(*kind);
    op_.route = s_.array_route;
    op_.ordered = op_.uneven = false;
    op_.last_step = true;
    if (!read_key() || !read_peer() || !read_reduction()) return nullptr;
    if (op_.kind >= Kind::Send) return read_message();

    put(name);
    put("(");
    Ref result = read_arrays(name);
    if (!result) return nullptr;
    if (is_reduction(op_.kind)) put(", "), put(ascii(offer_.option));
    if (needs_peer(op_.kind)) put(", root="), put_number(op_.peer);
    put(")");
    flush();
    return result;
  }

  // Empty for anything but a str of ASCII.
  static std::string_view ascii(PyObject* text) {
    if (!PyUnicode_Check(text) || !PyUnicode_IS_ASCII(text)) return {};
    return {static_cast<const char*>(PyUnicode_DATA(text)), size_t(PyUnicode_GET_LENGTH(text))};
  }

  // As encode_key() does in Python.
  bool read_key() {
    constexpr size_t kMaxName = 256;  // MAX_NAME_BYTES
    op_.key.clear();
    if (offer_.key == Py_None) return !is_message(op_.kind);
    if (PyBool_Check(offer_.key) || !(s_.takes_keys || is_message(op_.kind))) return false;
    // A scope's ScopedKey, which is encoded already. Plain bytes are a user's mistake.
    if (PyBytes_Check(offer_.key) && !PyBytes_CheckExact(offer_.key)) {
      return is_scoped(op_.key = to_key(offer_.key));
    }
    char digits[24];
    if (PyUnicode_Check(offer_.key)) (op_.key += 's') += to_text(offer_.key);
    else (op_.key += 'i') += spell(to_long(offer_.key), digits);
    return op_.key.size() <= kMaxName + 1;
  }

  bool read_peer() {
    op_.peer = kAnyRank;
    if (!needs_peer(op_.kind) && op_.kind != Kind::Recv) return true;
    if (!PyLong_CheckExact(offer_.peer)) return false;
    int overflow;
    const long peer = PyLong_AsLongAndOverflow(offer_.peer, &overflow);
    op_.peer = peer;
    return 0 <= peer && peer < size_;
  }

  bool read_reduction() {
    if (!is_reduction(op_.kind)) return true;
    const Reduction* reduction = find(kReductions, ascii(offer_.option));
    if (reduction) op_.reduction = *reduction;
    return reduction;
  }

  Ref read_message() {
    const bool sending = op_.kind == Kind::Send;
    View view;
    if (!hold(sending ? offer_.t : offer_.out, !sending, view)) return nullptr;
    (sending ? op_.inputs : op_.outputs).add(view.data, view.bytes, view.element->dtype);
    put(kArray);
    sending ? describe(view) : put(view);
    flush();
    return share(sending ? Py_None : offer_.out);
  }

  Ref read_arrays(std::string_view name) {
    const bool is_root = op_.peer == rank_;
    switch (op_.kind) {
      case Kind::Barrier: return share(Py_None);
      case Kind::Allreduce: return read_in_place(op_.inputs, true);
      case Kind::Reduce: return read_in_place(op_.inputs, is_root);
      case Kind::Broadcast: return read_in_place(is_root ? op_.inputs : op_.outputs, !is_root);
      case Kind::Allgather:
      case Kind::ReduceScatter:
      case Kind::Alltoall: return is_uneven(name) ? nullptr : read_with_output();
      case Kind::Gather: return is_root ? read_with_output() : read_without_output();
      default: return nullptr;
    }
  }

  Ref read_without_output() {
    View view;
    return take(offer_.t, op_.inputs, false, view) ? share(Py_None) : nullptr;
  }

  Ref read_in_place(Pieces& pieces, bool written) {
    PyObject* t = offer_.t;
    View view;
    bool taken;
    if (PyList_CheckExact(t) || PyTuple_CheckExact(t)) taken = take_list(pieces, written);
    else if (PyDict_CheckExact(t) || PyODict_CheckExact(t)) taken = take_dict(pieces, written);
    else taken = take(t, pieces, written, view);
    return taken ? share(t) : nullptr;
  }

  Ref read_with_output() {
    View in, out;
    if (!hold(offer_.t, false, in)) return nullptr;
    Shape shape = in.shape;
    size_t bytes = in.bytes;
    if (op_.kind == Kind::Allgather || op_.kind == Kind::Gather) {
      bytes *= size_;
      if (offer_.option == Py_False) {
        std::copy_n(in.shape.lengths, shape.count++, shape.lengths + 1);
        shape.lengths[0] = size_;
      } else if (offer_.option != Py_True || !shape.count ||
                 __builtin_mul_overflow(shape.lengths[0], size_, shape.lengths)) {
        return nullptr;
      }
    } else if (!shape.count || shape.lengths[0] % size_) {
      return nullptr;
    } else if (op_.kind == Kind::ReduceScatter) {
      shape.lengths[0] /= size_;
      bytes /= size_;
    }
    Ref result = offer_.out == Py_None ? new_array(offer_.t, in, shape, bytes) : share(offer_.out);
    if (!result || !hold(result.get(), true, out)) return nullptr;
    if (out.element != in.element || !(out.shape == shape)) return nullptr;
    if (in.data < out.data + out.bytes && out.data < in.data + in.bytes) return nullptr;
    const Dtype dtype = in.element->dtype;
    add_buffer(op_.inputs, op_.kind, in.data, in.bytes, dtype, input_blocks(op_.kind, size_));
    add_buffer(op_.outputs, op_.kind, out.data, out.bytes, dtype, output_blocks(op_.kind, size_));
    put(in);
    return result;
  }

  bool take_list(Pieces& pieces, bool written) {
    // A copy, since reading a tensor lets other threads run.
    const Ref items = own(PySequence_Tuple(offer_.t));
    return take_fused("[]", PyTuple_GET_SIZE(items.get()), pieces, [&](size_t index, View& view) {
      return take(PyTuple_GET_ITEM(items.get(), index), pieces, written, view);
    });
  }

  bool take_dict(Pieces& pieces, bool written) {
    struct Item {
      std::string_view label;
      Ref spelled, array;
    };
    std::vector<Item> items;
    PyObject *key, *array;
    for (Py_ssize_t at = 0; PyDict_Next(offer_.t, &at, &key, &array);) {
      if (!PyUnicode_CheckExact(key)) return false;
      Ref spelled = own(PyObject_Repr(key));
      const std::string_view label = ascii(spelled.get());
      if (label.empty()) return false;
      items.push_back({label, std::move(spelled), share(array)});
    }
    std::sort(items.begin(), items.end(), [](auto& a, auto& b) { return a.label < b.label; });
    return take_fused("{}", items.size(), pieces, [&](size_t index, View& view) {
      put(items[index].label);
      put(": ");
      return take(items[index].array.get(), pieces, written, view);
    });
  }

  template <class TakeItem>
  bool take_fused(std::string_view brackets, size_t count, Pieces& pieces, TakeItem take_item) {
    put(brackets.substr(0, 1));
    flush();
    const size_t begin = op_.signature.size();
    for (size_t index = 0; index < count; ++index) {
      View view;
      if (index) put(", ");
      if (!take_item(index, view)) return false;
    }
    flush();
    if (overlap(pieces.list)) return false;
    const Ref text = own(PyObject_CallFunction(s_.abridge.get(), "s#n", &op_.signature[begin],
                                               op_.signature.size() - begin, count));
    op_.signature.resize(begin);
    put(to_text(text.get()));
    put(brackets.substr(1));
    return true;
  }

  static bool overlap(std::vector<Piece> pieces) {
    std::sort(pieces.begin(), pieces.end(), [](auto& a, auto& b) { return a.data < b.data; });
    const char* reach = nullptr;
    for (const Piece& piece : pieces) {
      if (!piece.bytes) continue;
      if (piece.data < reach) return true;
      reach = piece.data + piece.bytes;
    }
    return false;
  }

  bool take(PyObject* array, Pieces& pieces, bool written, View& view) {
    if (!hold(array, written, view)) return false;
    add_buffer(pieces, op_.kind, view.data, view.bytes, view.element->dtype, 1);
    put(view);
    return true;
  }

  bool hold(PyObject* array, bool written, View& view) {
    Ref keeper = view_of(array, written, view);
    if (!keeper) return false;
    if (view.is_tensor) op_.pins.emplace_back(share(keeper.get()));
    op_.held.push_back(std::move(keeper));
    const auto begin = reinterpret_cast<uintptr_t>(view.data);
    Claims::add(op_.claim, {begin, begin + view.bytes, 0, view.bytes, written}, &op_.holder);
    if (written && view.is_tensor) {
      if (!written_tensors_) written_tensors_ = own(PyList_New(0));
      if (PyList_Append(written_tensors_.get(), array)) throw PythonError{};
    }
    if (!is_reduction(op_.kind)) return true;
    const bool real = view.element->dtype >= Dtype::F16;
    return real ? op_.reduction <= Reduction::Avg : op_.reduction != Reduction::Avg;
  }

  // Text gathers on the stack, since each call on a string costs as much as the rest of this.
  void put(std::string_view text) {
    if (text.size() > sizeof text_ - used_) {
      flush();
      op_.signature += text;
    } else {
      for (const char letter : text) text_[used_++] = letter;
    }
  }

  void put_number(npy_intp number) {
    char digits[24];
    put(spell(number, digits));
  }

  void put(const View& view) {
    put(view.element->name);
    put("[");
    for (int i = 0; i < view.shape.count; ++i) {
      if (i) put(",");
      put_number(view.shape.lengths[i]);
    }
    put("]");
  }

  void describe(const View& view) {
    put(view);
    put(view.is_tensor ? " from torch" : " from numpy");
  }

  void flush() { op_.signature.append(text_, std::exchange(used_, 0)); }

  const Offer& offer_;
  const State& s_;
  const int rank_, size_;
  Slot& op_;
  Ref written_tensors_;
  size_t used_ = 0;
  char text_[256];
};

}  // namespace aiocoll
