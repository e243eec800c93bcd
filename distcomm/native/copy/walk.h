// Cuts streams that advance together into stretches, so that one call of a loop handles many small tensors.
#pragma once

#include <algorithm>

#include "copy/stream.h"
#include "loops/loops.h"

namespace distcomm {

// One stream's way through a chunk. False if there is no such stream, or it was ended.
class Walk {
 public:
  Walk(const Stream::Cursor& cursor, int shift) : cursor_(cursor), shift_(shift) {}
  explicit operator bool() const { return (bool)cursor_; }
  void end() { cursor_ = {}, places = {}; }

  bool strided() const { return cursor_ && !cursor_.dense(); }  // from here on
  // Packs or unpacks the last cut, if that was strided.
  void transfer(char* buffer, int64_t bytes, bool non_temporal) const { before_.transfer(buffer, bytes, non_temporal); }
  Places places;  // of the last cut, if that was dense

 private:
  friend class Cut;
  Stream::Cursor cursor_, before_;
  int shift_;  // from elements to bytes
  char* starts_[kMostStretches];
};

class Cut {
 public:
  // Advances the walks by the same number of elements, at most `most`: over as many stretches as are dense in all of
  // them, or over one that is not.
  Cut(Walk* const (&walks)[4], int64_t most) {
    Walk* present[4];
    switch (std::copy_if(walks, walks + 4, present, [](const Walk* walk) { return (bool)*walk; }) - present) {
      case 0:
        lengths_[count_++] = elements = most;
        break;
      case 1:
        advance<1>(present, most);
        break;
      case 2:
        advance<2>(present, most);
        break;
      case 3:
        advance<3>(present, most);
        break;
      default:
        advance<4>(present, most);
    }
  }

  Stretches stretches(int shift, bool last) const { return {lengths_, count_, shift, last}; }
  int64_t elements = 0;

 private:
  template <int kWalks>
  void advance(Walk* const* walks, int64_t most) {
    Stream::Cursor cursors[kWalks];  // copies stay in registers
    for (int w = 0; w < kWalks; ++w) cursors[w] = walks[w]->before_ = walks[w]->cursor_;
    int64_t count = 0, left = most;
    for (bool dense = true; dense && left && count < kMostStretches; ++count) {
      int64_t length = left;
      for (int w = 0; w < kWalks; ++w) {
        dense &= (walks[w]->starts_[count] = cursors[w].dense()) != nullptr;
        length = std::min(length, cursors[w].available() >> walks[w]->shift_);
      }
      if (!dense && count) break;
      for (int w = 0; w < kWalks; ++w) cursors[w].advance(length << walks[w]->shift_);
      left -= lengths_[count] = length;
    }
    count_ = count, elements = most - left;
    for (int w = 0; w < kWalks; ++w) {
      Walk& walk = *walks[w];
      walk.cursor_ = cursors[w], walk.places = {walk.starts_[0], count > 1 ? walk.starts_ : nullptr};
    }
  }

  int64_t lengths_[kMostStretches], count_ = 0;
};

}  // namespace distcomm
