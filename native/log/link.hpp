// A link carries frames between the sequencer and the other ranks, in order and encrypted.
#pragma once

#include <string>
#include <string_view>

namespace aiocoll {

// No member blocks, and only one thread at a time calls them. Except on the sequencer, the other
// end is always the sequencer, and `rank` means nothing.
class Link {
 public:
  virtual ~Link() = default;

  // False if that rank is not connected.
  virtual bool send(int rank, std::string_view frame) = 0;
  virtual bool receive(int& rank, std::string& frame) = 0;
  // Once receive() has failed, and until the next call, this becomes readable if a frame comes.
  virtual int descriptor() const = 0;
};

}  // namespace aiocoll
