// One end of the stream between a rank and the sequencer. No I/O is done here.
//
// The stream is cut into numbered frames, which are kept until the other end has acknowledged them.
// That bounds what is under way, and lets a rank that closes pass the rest on by another path.
#pragma once

#include <deque>

#include "match/encoding.hpp"

namespace aiocoll {

class Connection {
 public:
  struct Header {
    uint64_t number;  // of this frame, or in an empty one of the next
    uint64_t acknowledged;
    int32_t basis;  // the last sequencer whose handover the sender has had, or -1
    uint32_t wants_answer;
  };

  // The frame that is being filled. Append one whole item to it.
  std::string& out() {
    if (!open_ || frames_.back().size() >= kFrameBytes) frames_.emplace_back(sizeof(Header), '\0');
    open_ = true;
    return frames_.back();
  }

  void ping() { owes_answer_ = wants_answer_ = true; }
  // The count of frames so far, and whether the other end has taken that many.
  uint64_t made() const { return acknowledged_ + frames_.size(); }
  bool has_delivered(uint64_t frames) const { return acknowledged_ >= frames; }
  bool has_full_frame() const { return frames_.size() > sent_ + 1; }
  // How many frames have come, empty ones included.
  uint64_t heard() const { return heard_; }
  // Whether the other end has sent an item, or has taken one.
  bool has_exchanged() const { return received_ || acknowledged_; }

  // Gives what may go now to `send`, which returns false if it cannot take it.
  template <class Send>
  void flush(int basis, Send send) {
    while (!diverted_) {
      const bool empty = sent_ == frames_.size() || in_flight_ >= kWindow;
      if (empty && !owes_answer_) break;
      std::string answer(empty ? sizeof(Header) : 0, '\0');
      std::string& frame = empty ? answer : frames_[sent_];
      if (!send(label(frame, sent_, basis))) break;
      owes_answer_ = wants_answer_ = false;
      unanswered_ = 0;
      if (empty) break;
      in_flight_ += frame.size();
      if (++sent_ == frames_.size()) open_ = false;
    }
  }

  // Every frame that may not have arrived, whatever the window. From now on flush() sends nothing,
  // since that could overtake them.
  std::vector<std::string> unacknowledged(int basis) {
    open_ = false;
    diverted_ = true;
    std::vector<std::string> all;
    for (std::string& frame : frames_) all.emplace_back(label(frame, all.size(), basis));
    for (; sent_ < frames_.size(); ++sent_) in_flight_ += frames_[sent_].size();
    return all;
  }

  // Takes in the header of a frame with a body of that size. False if the body has come before.
  bool accept(const Header& header, size_t bytes) {
    expect(header.number <= received_ && header.acknowledged <= acknowledged_ + sent_);
    ++heard_;
    for (; acknowledged_ < header.acknowledged; ++acknowledged_, --sent_) {
      in_flight_ -= frames_.front().size();
      frames_.pop_front();
    }
    owes_answer_ |= bool(header.wants_answer);
    if (!bytes || header.number < received_) return false;
    ++received_;
    owes_answer_ |= (unanswered_ += bytes + sizeof header) >= kWindow / 8;
    return true;
  }

  // Starts again with another sequencer, which is to get the frames that the last did not take.
  void restart() {
    sent_ = in_flight_ = unanswered_ = acknowledged_ = received_ = 0;
    diverted_ = owes_answer_ = wants_answer_ = false;
  }

 private:
  // Applying a frame holds the rank's lock, for about 0.1 ms at this size.
  static constexpr size_t kFrameBytes = 16 * KiB;
  static constexpr size_t kWindow = 1 * MiB;

  std::string_view label(std::string& frame, size_t index, int basis) const {
    const Header header{acknowledged_ + index, received_, basis, wants_answer_};
    std::memcpy(frame.data(), &header, sizeof header);
    return frame;
  }

  std::deque<std::string> frames_;
  size_t sent_ = 0, in_flight_ = 0, unanswered_ = 0;
  uint64_t acknowledged_ = 0, received_ = 0, heard_ = 0;
  bool open_ = false, owes_answer_ = false, wants_answer_ = false, diverted_ = false;
};

}  // namespace aiocoll
