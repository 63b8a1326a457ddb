// Describes a slice to Python, which has a backend move it.
#pragma once

#include "python/state.hpp"

namespace aiocoll {

// What is needed of a slice once the endpoint's lock has been given up. Making it runs no Python
// code. A backend may use the memory even after the call has failed, so this keeps it alive.
struct SliceCopy {
  uint64_t number, extent;
  Kind kind;
  Reduction reduction;
  Route route;
  bool uneven, scattered;
  int peer;
  Pieces inputs, outputs;
  std::vector<Ref> keepers;
  std::shared_ptr<char> message;

  SliceCopy(uint64_t number, const Slice& slice, int rank)
      : number(number), extent(slice.match.extent) {
    const Match& match = slice.match;
    const Slot& op = static_cast<const Slot&>(match.either());
    kind = op.kind;
    reduction = op.reduction;
    route = op.route;
    uneven = op.uneven || kind == Kind::Scatter;
    scattered = match.flags & Record::kScattered;
    peer = !is_message(kind) ? op.peer : match.sender == rank ? match.receiver : match.sender;
    if (slice.source()) inputs = slice.source()->inputs;
    if (slice.sink()) outputs = slice.sink()->outputs;
    message = op.outcome.data;
    for (const Op* each : {match.source, match.sink}) {
      if (!each) continue;
      const Slot& slot = *static_cast<const Slot*>(each);
      if (!slot.taken) keepers.push_back(share(static_cast<PyObject*>(slot.owner)));
      for (const Ref& held : slot.held) keepers.push_back(share(held.get()));
    }
  }
};

// A tuple of (array, dtype), whose arrays keep `keeper` alive. Blocks in a row become one.
inline Ref to_buffers(const SliceCopy& slice, const Pieces& pieces, PyObject* keeper) {
  std::vector<Piece> list = pieces.list;
  if (!is_flat(slice.kind) && !slice.uneven && !slice.scattered && !list.empty()) {
    list = {{list[0].data, pieces.bytes, 0, list[0].dtype}};
  }
  return to_tuple(list, [&](const Piece& piece) {
    const Element& element = element_of(piece.dtype);
    npy_intp count = piece.bytes / element.bytes;
    static char nothing;  // NumPy would allocate for null.
    Ref array = own(PyArray_SimpleNewFromData(1, &count, element.numpy,
                                              piece.data ? piece.data : &nothing));
    keep_alive(array, share(keeper));
    return Py_BuildValue("Os", array.get(), element.name.data());
  });
}

inline Ref to_python(SliceCopy slice) {
  const Ref keeper = capsule(std::make_pair(std::move(slice.keepers), std::move(slice.message)));
  std::string kind(name_of(kKinds, slice.kind));
  if (slice.uneven && slice.kind != Kind::Scatter) kind += 'v';
  return own(Py_BuildValue(
      "KssiOOKOO", static_cast<unsigned long long>(slice.number), kind.c_str(),
      is_reduction(slice.kind) ? name_of(kReductions, slice.reduction).data() : "", slice.peer,
      to_buffers(slice, slice.inputs, keeper.get()).get(),
      to_buffers(slice, slice.outputs, keeper.get()).get(),
      static_cast<unsigned long long>(slice.extent), slice.scattered ? Py_True : Py_False,
      slice.route == Route::Log ? Py_True : Py_False));
}

}  // namespace aiocoll
