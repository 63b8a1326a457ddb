// A link over a ZeroMQ socket that Python has set up, and closes once the link is gone.
#pragma once

#include <cerrno>
#include <cstring>

#include "log/link.hpp"

namespace aiocoll {

class ZmqLink final : public Link {
 public:
  struct Message {
    alignas(8) unsigned char opaque[64];
  };
  // The functions of the libzmq that pyzmq has loaded, in the order of `LIBZMQ` in Python.
  struct Library {
    int (*send)(void* socket, const void* data, size_t bytes, int flags);
    int (*msg_init)(Message*);
    int (*msg_recv)(Message*, void* socket, int flags);
    void* (*msg_data)(Message*);
    int (*msg_more)(Message*);
    int (*msg_close)(Message*);
  };

  // On the sequencer the socket is a ROUTER, and a rank's name is `secret` and then its number, as
  // an int16. Elsewhere it is a DEALER, and `secret` is empty.
  ZmqLink(const Library& zmq, void* socket, int descriptor, std::string secret)
      : zmq_(zmq), socket_(socket), descriptor_(descriptor), secret_(std::move(secret)) {}

  bool send(int rank, std::string_view frame) override {
    const int16_t number = rank;
    name_.assign(secret_).append(reinterpret_cast<const char*>(&number), sizeof number);
    if (!secret_.empty() && !put(name_, kMore)) return false;
    for (; frame.size() > kPartBytes; frame.remove_prefix(kPartBytes)) {
      if (!put(frame.substr(0, kPartBytes), kMore)) return false;
    }
    return put(frame, 0);
  }

  bool receive(int& rank, std::string& frame) override {
    for (;;) {
      name_.clear();
      frame.clear();
      bool more;
      if (!get(secret_.empty() ? frame : name_, more)) return false;
      while (more && get(frame, more)) {}
      if (secret_.empty()) return true;
      int16_t number;
      if (name_.size() != secret_.size() + sizeof number) continue;
      unsigned char differs = 0;  // In constant time, so that the secret cannot be guessed.
      for (size_t i = 0; i < secret_.size(); ++i) differs |= name_[i] ^ secret_[i];
      std::memcpy(&number, &name_[secret_.size()], sizeof number);
      rank = number;
      if (!differs) return true;
    }
  }

  int descriptor() const override { return descriptor_; }

 private:
  static constexpr int kDontWait = 1, kMore = 2;
  static constexpr size_t kPartBytes = 96 * 1024;  // as in LogSocket

  bool put(std::string_view bytes, int flags) {
    while (zmq_.send(socket_, bytes.data(), bytes.size(), flags | kDontWait) < 0) {
      if (errno != EINTR) return false;
    }
    return true;
  }

  bool get(std::string& to, bool& more) {
    Message message;
    zmq_.msg_init(&message);
    int bytes;
    while ((bytes = zmq_.msg_recv(&message, socket_, kDontWait)) < 0 && errno == EINTR) {}
    more = bytes >= 0 && zmq_.msg_more(&message);
    if (bytes >= 0) to.append(static_cast<const char*>(zmq_.msg_data(&message)), bytes);
    zmq_.msg_close(&message);
    return bytes >= 0;
  }

  const Library zmq_;
  void* const socket_;
  const int descriptor_;
  const std::string secret_;
  std::string name_;
};

}  // namespace aiocoll
