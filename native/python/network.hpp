// The methods with which Python connects a log that goes over the network, and hands it over.
#pragma once

#include "log/zmq_link.hpp"
#include "python/state.hpp"

namespace aiocoll {

inline int to_rank(PyObject* object, const State& s) { return to_peer(object, Kind::Send, s.size); }

inline PyObject* attach(PyObject*, State& s, Args args) {
  ZmqLink::Library library;
  const std::string_view functions = to_bytes(args[0]);
  if (functions.size() != sizeof library) raise(PyExc_ValueError, "these are not libzmq's functions");
  std::memcpy(&library, functions.data(), sizeof library);
  auto link = std::make_unique<ZmqLink>(library, reinterpret_cast<void*>(to_long(args[1])),
                                        to_long(args[2]), std::string(to_bytes(args[3])));
  s.endpoint->with_network([&](NetworkLog& log) { log.attach(std::move(link)); });
  Py_RETURN_NONE;
}

inline PyObject* detach(PyObject*, State& s, Args) {
  s.endpoint->with_network([](NetworkLog& log) { log.attach(nullptr); });
  Py_RETURN_NONE;
}

inline PyObject* follow(PyObject*, State& s, Args args) {
  const int rank = to_rank(args[0], s);
  s.endpoint->with_network([&](NetworkLog& log) { log.follow(rank); });
  Py_RETURN_NONE;
}

inline PyObject* depart(PyObject*, State& s, Args args) {
  const int rank = to_rank(args[0], s);
  s.endpoint->with_network([&](NetworkLog& log) { log.depart(rank); });
  Py_RETURN_NONE;
}

inline PyObject* ping(PyObject*, State& s, Args) {
  uint64_t heard = 0;
  s.endpoint->ask_who_is_missing();
  s.endpoint->with_network([&](NetworkLog& log) { heard = log.ping(); });
  return PyLong_FromUnsignedLongLong(heard);
}

inline PyObject* unacknowledged(PyObject*, State& s, Args args) {
  const int rank = to_rank(args[0], s);
  std::vector<std::string> frames;
  s.endpoint->with_network([&](NetworkLog& log) { frames = log.unacknowledged(rank); });
  return to_tuple(frames, [](const std::string& frame) {
    return PyBytes_FromStringAndSize(frame.data(), frame.size());
  }).release();
}

inline PyObject* deliver(PyObject*, State& s, Args args) {
  const int rank = to_rank(args[0], s);
  const std::string_view frame = to_bytes(args[1]);
  s.endpoint->with_network([&](NetworkLog& log) { log.deliver(rank, std::string(frame)); });
  Py_RETURN_NONE;
}

}  // namespace aiocoll
