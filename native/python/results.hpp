// Takes a call of variable_size.hpp on from its first step: it reads the ranks' notes, makes the
// new arrays, submits the call that fills them, and builds messages and objects. If what has come
// is not plain, or ranks disagree, it stops, and the operation's plan goes on from there.
#pragma once

#include "python/descriptions.hpp"
#include "python/variable_size.hpp"

namespace aiocoll {

// Making objects can run other threads, to which the slot is meanwhile a call that has not ended.
class Busy {
 public:
  explicit Busy(Slot& slot) : slot_(slot) { slot_.busy = true; }
  ~Busy() { slot_.busy = false; }

 private:
  Slot& slot_;
};

class NoteReader {
 public:
  NoteReader(State& s, Slot& slot) : s_(s), slot_(slot), steps_(*slot.steps), taken_(*slot.taken) {}

  // The slot's call has succeeded. True if it now holds another, to be submitted.
  bool read() {
    try {
      if (!steps_.has_matched && read_rows()) return true;
      if (steps_.form >= Form::BroadcastObject ? build_objects() : make_arrays()) {
        return steps_.moves_data;
      }
      taken_.notes = hand_over().release();
    } catch (const PythonError&) {
      taken_.notes = take_error().release();
    } catch (const std::bad_alloc&) {
      PyErr_NoMemory();
      taken_.notes = take_error().release();
    }
    return false;
  }

 private:
  using Form = Steps::Form;

  // True if any note is too long for its row, so that all follow in a call of their own.
  bool read_rows() {
    steps_.has_matched = true;
    const std::vector<Piece>& rows = slot_.outputs.list;
    const auto header_of = [&](int rank) {
      return Reader({rows[rank].data, kNoteRow}, s_.size).get<NoteHeader>();
    };
    char digits[24];
    (slot_.key = '#') += spell(header_of(0).ticket, digits);  // As internal_key() in Python.
    bool are_short = true;
    for (int rank = 0; rank < s_.size; ++rank) {
      const uint64_t bytes = header_of(rank).bytes;
      steps_.notes.emplace_back(rows[rank].data + sizeof(NoteHeader), bytes);
      are_short &= bytes <= kInlineNoteBytes;
    }
    if (are_short) return false;
    slot_.uneven = true;
    slot_.inputs.clear();
    slot_.outputs.clear();
    char* mine = hold_bytes(steps_.note.size());
    slot_.inputs.add(mine, steps_.note.copy(mine, steps_.note.size()), Dtype::U8);
    steps_.long_notes_at = slot_.held.size();
    for (std::string_view& note : steps_.notes) {
      char* data = hold_bytes(note.size());
      slot_.outputs.add(data, note.size(), Dtype::U8);
      note = {data, note.size()};
    }
    return true;
  }

  char* hold_bytes(size_t size) {
    return PyBytes_AS_STRING(slot_.held.emplace_back(new_bytes(size)).get());
  }

  // The plan's (notes, key, root).
  Ref hand_over() const {
    size_t at = steps_.long_notes_at;
    const Ref notes = to_tuple(steps_.notes, [&](std::string_view note) {
      return at ? Py_NewRef(slot_.held[at++].get())
                : PyBytes_FromStringAndSize(note.data(), note.size());
    });
    return own(Py_BuildValue("Oy#i", notes.get(), slot_.key.data(), Py_ssize_t(slot_.key.size()),
                             steps_.root));
  }

  bool build_objects() {
    if (steps_.form == Form::BroadcastObject) {
      return steps_.root == s_.rank || resolve(objects::decode_small(steps_.notes[steps_.root]));
    }
    // Many small objects hold the event loop as one large one does.
    size_t bytes = 0;
    for (const std::string_view note : steps_.notes) bytes += note.size();
    if (bytes > objects::kMostDecoded) return false;
    std::vector<Ref> all;
    for (int rank = 0; rank < s_.size; ++rank) {
      const std::string_view note = steps_.notes[rank];
      all.push_back(rank == s_.rank ? share(taken_.value) : objects::decode_small(note));
      if (!all.back()) return false;
    }
    return resolve(to_list(std::move(all)));
  }

  bool make_arrays() {
    if (!outputs_suit()) return false;
    const bool scatters = steps_.form == Form::Scatter;
    if (steps_.outputs.list.empty()) {
      if (!resolve(scatters ? new_output(steps_.root) : new_outputs())) return false;
    }
    if (steps_.form != Form::Allgatherv) slot_.kind = scatters ? Kind::Scatter : Kind::Alltoall;
    slot_.peer = steps_.root;
    slot_.uneven = !scatters;
    slot_.route = s_.array_route;
    std::swap(slot_.inputs, steps_.inputs);
    std::swap(slot_.outputs, steps_.outputs);
    return steps_.moves_data = true;
  }

  // Whether each rank that has given outputs expects what their senders have for it.
  bool outputs_suit() const {
    if (steps_.form == Form::Allgatherv) return true;
    std::vector<std::string_view> offered;  // What each sender has for the ranks from `to` on.
    const bool from_root = steps_.form == Form::Scatter;
    const auto expected_by = [](std::string_view note) {
      return note.substr(note.find(kEndOfOffered) + 1);
    };
    if (std::all_of(steps_.notes.begin(), steps_.notes.end(),
                    [&](std::string_view note) { return expected_by(note).empty(); })) {
      return true;
    }
    if (from_root) offered = {steps_.notes[steps_.root]};
    else offered = steps_.notes;
    for (int to = 0; to < s_.size; ++to) {
      std::string_view expected = expected_by(steps_.notes[to]);
      for (std::string_view& sent : offered) {
        const std::string_view block = without_library(next_description(sent));
        if (!expected.empty() && without_library(next_description(expected)) != block) return false;
      }
    }
    return true;
  }

  static std::string_view next_description(std::string_view& text) {
    const std::string_view first = text.substr(0, text.find(kEndOfDescription));
    text.remove_prefix(std::min(first.size() + 1, text.size()));
    return first;
  }

  Ref new_outputs() {
    std::vector<Ref> all;
    for (int sender = 0; sender < s_.size; ++sender) {
      if (!all.emplace_back(new_output(sender))) return nullptr;
    }
    return to_list(std::move(all));
  }

  // The array for what that rank has for this one.
  Ref new_output(int sender) {
    std::string_view note = steps_.notes[sender];
    for (int to = 0; to < s_.rank && steps_.form != Form::Allgatherv; ++to) next_description(note);
    Description coming;
    if (!coming.parse(next_description(note))) return nullptr;
    if (steps_.form != Form::Scatter) coming.is_tensor = steps_.as_tensor[sender];
    if (!coming.can_be_made()) return nullptr;
    Ref storage = coming.storage();
    steps_.outputs.add(data_of(storage), coming.bytes, Dtype::U8);
    slot_.held.push_back(share(storage.get()));
    return coming.present(std::move(storage));
  }

  bool resolve(Ref value) {
    if (!value) return false;
    Py_SETREF(taken_.value, value.release());
    return true;
  }

  State& s_;
  Slot& slot_;
  Steps& steps_;
  FastFuture& taken_;
};

// A poll has handed the slot back. True if its operation's next call has been submitted.
inline bool submit_next(State& s, Slot& slot) {
  if (!slot.has_steps || slot.kind == Kind::Recv || slot.outcome) return false;
  Steps& steps = *slot.steps;
  if (steps.is_over || steps.moves_data) return false;
  steps.began_ns = began_ns_of(slot);
  const Busy busy(slot);
  if ((steps.is_over = !NoteReader(s, slot).read())) return false;
  s.count_bytes(slot);
  s.endpoint->submit(&slot);
  return true;
}

// As Endpoint::poll, through all the calls that native code makes for an operation.
inline bool poll_all(State& s, Slot& slot, Endpoint::Mode mode, uint64_t now = now_ns()) {
  if (!s.endpoint->poll(&slot, mode, now)) return false;
  while (submit_next(s, slot)) {
    // Another thread may have found the slot busy, and gone to sleep.
    if (!s.endpoint->poll(&slot, mode == Endpoint::Peek ? Endpoint::Watch : mode)) return false;
  }
  return true;
}

// What a receive with no output has got. Null if that is not plain.
inline Ref build_message(const Slot& slot) {
  // Up to this size, a copy costs less than what would keep the memory alive.
  constexpr size_t kMostCopied = 1 * KiB;
  const Outcome& outcome = slot.outcome;
  const std::string_view signature = outcome.texts[0];
  if (starts_with(signature, kObjectOf)) {
    size_t bytes = 0;
    std::from_chars(&signature[0] + kObjectOf.size(), &signature[0] + signature.size(), bytes);
    if (bytes != outcome.data_bytes) return nullptr;  // Arrays follow it.
    return objects::decode_small({outcome.data.get(), bytes});
  }
  Description sent;
  if (!starts_with(signature, kArray) || !sent.parse(signature.substr(kArray.size())) ||
      sent.bytes != outcome.data_bytes || !sent.can_be_made()) {
    return nullptr;
  }
  if (sent.bytes <= kMostCopied) {
    Ref storage = sent.storage();
    std::memcpy(data_of(storage), outcome.data.get(), sent.bytes);
    return sent.present(std::move(storage));
  }
  Ref storage = sent.storage(outcome.data.get());
  keep_alive(storage, capsule(outcome.data));
  return sent.present(std::move(storage));
}

// True if a receive now has its result. The message counts as read, and cannot be given back.
inline bool read_message(State& s, Slot& slot) {
  FastFuture& taken = *slot.taken;
  const Busy busy(slot);  // First, since freeing what was built in vain runs other threads too.
  Ref value, source;
  try {
    source = own(PyLong_FromLong(slot.outcome.rank));
    value = build_message(slot);
  } catch (const PythonError&) {
    // The plan meets the same error, and reports it, unless it came from a signal handler.
    PyErr_ExceptionMatches(PyExc_Exception) ? PyErr_Clear() : raise_later(take_error());
  } catch (const std::bad_alloc&) {
  }
  if (!value || taken.seen || s.is_disturbed(taken.key)) return false;
  Py_SETREF(taken.value, value.release());
  taken.source = source.release();
  s.receives_that_may_give_back -= std::exchange(taken.may_give_back, false);
  s.fast_path_bytes += slot.outcome.data_bytes;
  slot.outcome = {};
  return true;
}

// Ends an operation whose last call has been handed back, unless Python has a part in that.
inline bool complete(State& s, Slot& slot) {
  FastFuture& taken = *slot.taken;
  if (!has_succeeded(slot) || taken.notes || taken.seen) return false;
  if (slot.kind == Kind::Recv && !read_message(s, slot)) return false;
  taken.is_done = true;
  taken.outcome = Py_NewRef(s.done.get());
  Py_CLEAR(taken.handle);
  if (PyDict_DelItem(s.operations.get(), reinterpret_cast<PyObject*>(&taken))) PyErr_Clear();
  s.retire(slot);
  return true;
}

}  // namespace aiocoll
