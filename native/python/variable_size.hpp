// The fast path of calls whose results have sizes that only their senders know, and of objects.
// This reads their arguments and makes the first call that their plans would make, as _ops/p2p.py
// and _ops/variable_size.py have it. results.hpp goes on from there.
#pragma once

#include "python/fast_path.hpp"
#include "python/objects.hpp"

namespace aiocoll {

// As in _ops/notes.py: a row has a note's length, its sender's ticket, and the note if it fits.
struct NoteHeader {
  uint64_t bytes, ticket;
};
constexpr size_t kInlineNoteBytes = 240, kNoteRow = sizeof(NoteHeader) + kInlineNoteBytes;

// As in _ops/variable_size.py: what follows each description, and those of a rank's inputs.
constexpr char kEndOfDescription = '\xff', kEndOfOffered = '\xfe';

constexpr std::string_view kObjectOf = "object of ";

inline Ref new_bytes(size_t size) { return own(PyBytes_FromStringAndSize(nullptr, size)); }

class VariableSizeReader : public OfferReader {
 public:
  using OfferReader::OfferReader;

  // Returns what the operation resolves to so far, or null to decline.
  Ref read() {
    return or_decline([&] { return read_offer(); });
  }

 private:
  using Form = Steps::Form;

  Ref read_offer() {
    const std::string_view name = ascii(offer_.kind);
    op_.ordered = op_.uneven = op_.last_step = false;
    op_.route = s_.object_route;
    if (name == "send_object") return send_object();
    if (name == "recv_object") return receive(Form::Message, "object");
    if (name == "broadcast_object") return share_object(Form::BroadcastObject);
    if (name == "allgather_object") return share_object(Form::AllgatherObject);
    op_.route = s_.array_route;
    if (name == "recv" && offer_.out == Py_None) {
      // A channel gives the class of its futures, and takes arrays and objects alike.
      return offer_.t == Py_None ? receive(Form::Message, "array") : receive(Form::Item, "");
    }
    if (name == "allgatherv") return allgatherv();
    if (name == "scatter") return scatter();
    if (name == "alltoall") return alltoall();
    return nullptr;
  }

  bool begin(Kind kind) {
    op_.kind = kind;
    return read_key() && read_peer();
  }

  bool begin(Kind kind, Form form) {
    if (!begin(kind)) return false;
    op_.start_steps(form);
    return true;
  }

  Ref send_object() {
    if (!begin(Kind::Send)) return nullptr;
    const std::string_view encoded = encode();
    op_.inputs.add(const_cast<char*>(encoded.data()), encoded.size(), Dtype::U8);
    op_.last_step = true;
    put(kObjectOf), put_number(encoded.size()), put(" bytes");
    flush();
    return share(Py_None);
  }

  Ref receive(Form form, std::string_view signature) {
    op_.kind = Kind::Recv;
    op_.peer = kAnyRank;
    if (!read_key() || (offer_.peer != Py_None && !read_peer())) return nullptr;
    op_.start_steps(form);
    op_.signature = signature;
    return share(Py_None);
  }

  Ref share_object(Form form) {
    const bool has_root = form == Form::BroadcastObject;
    if (!begin(has_root ? Kind::Broadcast : Kind::Allgather, form)) return nullptr;
    if (!has_root || op_.peer == rank_) op_.steps->note = encode();
    if (has_root) put("broadcast_object(root="), put_number(op_.peer), put(")");
    else put("allgather_object()");
    share_notes();
    return share(offer_.t);
  }

  std::string_view encode() {
    PyObject* encoded = op_.held.emplace_back(objects::encode_small(offer_.t)).get();
    return {PyByteArray_AS_STRING(encoded), size_t(PyByteArray_GET_SIZE(encoded))};
  }

  Ref allgatherv() {
    View view;
    if (!begin(Kind::Allgather, Form::Allgatherv)) return nullptr;
    if (!take_block(offer_.t, false, view) || !view.shape.count) return nullptr;
    end_note();
    put("allgatherv("), put(view.element->name), put("[*");
    for (int i = 1; i < view.shape.count; ++i) put(","), put_number(view.shape.lengths[i]);
    put("])");
    op_.steps->as_tensor.assign(size_, view.is_tensor);
    share_notes();
    return share(Py_None);
  }

  Ref scatter() {
    View mine, out;
    if (!begin(Kind::Scatter, Form::Scatter)) return nullptr;
    const bool is_root = op_.peer == rank_;
    if (is_root && !(is_list(offer_.t) ? take_blocks(offer_.t, false, mine) : take_rows(mine))) {
      return nullptr;
    }
    put({&kEndOfOffered, 1});
    if (offer_.out != Py_None) {
      if (!take_block(offer_.out, true, out) || (is_root && !fits(out, mine))) return nullptr;
    }
    end_note();
    put("scatter(root="), put_number(op_.peer), put(")");
    share_notes();
    return share(offer_.out);
  }

  Ref alltoall() {
    View mine, out;
    if (!is_list(offer_.t) || !begin(Kind::Alltoall, Form::Alltoall)) return nullptr;
    if (!take_blocks(offer_.t, false, mine)) return nullptr;
    put({&kEndOfOffered, 1});
    if (offer_.out != Py_None) {
      if (!is_list(offer_.out) || !take_blocks(offer_.out, true, out)) return nullptr;
      if (!fits(out, mine)) return nullptr;
    }
    end_note();
    put("alltoall(list of "), put(mine.element->name), put(")");
    share_notes();
    return share(offer_.out);
  }

  static bool is_list(PyObject* t) { return PyList_CheckExact(t) || PyTuple_CheckExact(t); }

  // Whether this rank's own block can go to its output, and no output meets another block.
  bool fits(const View& out, const View& mine) const {
    std::vector<Piece> all = op_.steps->inputs.list;
    all.insert(all.end(), op_.steps->outputs.list.begin(), op_.steps->outputs.list.end());
    return out.element == mine.element && out.shape == mine.shape && !overlap(std::move(all));
  }

  // One array for each rank, all of one dtype. `mine` is this rank's.
  bool take_blocks(PyObject* list, bool written, View& mine) {
    const Ref items = own(PySequence_Tuple(list));  // Reading a tensor lets other threads run.
    if (PyTuple_GET_SIZE(items.get()) != size_) return false;
    const Element* element = nullptr;
    for (int rank = 0; rank < size_; ++rank) {
      View other, &view = rank == rank_ ? mine : other;
      if (!take_block(PyTuple_GET_ITEM(items.get(), rank), written, view)) return false;
      if (std::exchange(element, view.element) != view.element && rank) return false;
      if (!written) op_.steps->as_tensor.push_back(view.is_tensor);
    }
    return true;
  }

  // The same, from dimension 0 of one array.
  bool take_rows(View& part) {
    if (!hold(offer_.t, false, part) || !part.shape.count) return false;
    if (part.shape.lengths[0] % size_) return false;
    part.shape.lengths[0] /= size_;
    part.bytes /= size_;
    for (int rank = 0; rank < size_; ++rank, part.data += part.bytes) add_block(part, false);
    return true;
  }

  bool take_block(PyObject* array, bool written, View& view) {
    if (!hold(array, written, view)) return false;
    add_block(view, written);
    return true;
  }

  void add_block(const View& view, bool written) {
    (written ? op_.steps->outputs : op_.steps->inputs).add(view.data, view.bytes, Dtype::U8);
    describe(view);
    put({&kEndOfDescription, 1});
  }

  // What has been put so far is the note, and not the signature.
  void end_note() {
    flush();
    op_.steps->note.swap(op_.signature);
  }

  // The first call gathers a row from every rank.
  void share_notes() {
    static uint64_t tickets = uint64_t{1} << 63;  // Those of plans count from 0.
    flush();
    Steps& steps = *op_.steps;
    steps.root = std::exchange(op_.peer, kAnyRank);
    op_.kind = Kind::Allgather;
    op_.route = s_.object_route;
    char* row = PyBytes_AS_STRING(op_.held.emplace_back(new_bytes((size_ + 1) * kNoteRow)).get());
    const NoteHeader header{steps.note.size(), tickets++};
    std::memset(row, 0, kNoteRow);
    std::memcpy(row, &header, sizeof header);
    steps.note.copy(row + sizeof header, kInlineNoteBytes);
    op_.inputs.add(row, kNoteRow, Dtype::U8);
    for (int rank = 0; rank < size_; ++rank) op_.outputs.add(row += kNoteRow, kNoteRow, Dtype::U8);
  }
};

}  // namespace aiocoll
