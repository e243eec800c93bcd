// Prefetching along a list of stretches. The processor cannot guess where the next one lies, and many are short.
#pragma once

#include "loops/loops.h"
#include "loops/vectors.h"

namespace distcomm::INSTRUCTION_SET {

// A position counts elements from the start of the list. The origin is where position 0 would lie, were all the
// stretches end to end with this one.
ALWAYS_INLINE char* origin(Places places, int64_t stretch, int64_t bytes_before) {
  return places.starts ? (char*)((uintptr_t)places.starts[stretch] - bytes_before) : places.first;
}

ALWAYS_INLINE int64_t length(Stretches stretches, int64_t stretch) {
  return stretches.lengths[stretch] << stretches.shift;
}

enum Use { kUnused, kRead, kWritten };

// One side of a loop, whose elements have kSize bytes.
template <Use kUse, int kSize = 1>
struct Track {
  Places places;
  const char* ahead = nullptr;  // the origin of the stretch that the prefetcher has reached

  ALWAYS_INLINE void fetch(int64_t position) const {
    if (kUse == kRead) prefetch(ahead, position * kSize);
    if (kUse == kWritten) prefetch_to_write(ahead, position * kSize);
  }
  // Steps of a line may miss the ends of a stretch. These are fetched in their turn: a jump ahead throws the
  // processor's own prefetcher off.
  ALWAYS_INLINE void enter(int64_t stretch, int64_t begin) {
    if (kUse == kUnused) return;
    if (stretch) fetch(begin - 1);
    ahead = origin(places, stretch, begin * kSize);
    if (places.starts) fetch(begin);
  }
};

class Prefetcher {
 public:
  ALWAYS_INLINE explicit Prefetcher(Stretches stretches) : stretches_(stretches) {}

  // Positions may only rise. Past the last stretch it goes straight on, where the next chunk is likely to lie; or, if
  // there is none, returns false.
  template <class... Tracks>
  ALWAYS_INLINE bool reach(int64_t position, Tracks&... tracks) {
    while (__builtin_expect(position >= end_, 0)) {
      if (next_ == stretches_.count) return false;
      (tracks.enter(next_, end_), ...);
      const int64_t end = end_ + length(stretches_, next_);
      end_ = ++next_ < stretches_.count || stretches_.last ? end : INT64_MAX;
    }
    return true;
  }

 private:
  Stretches stretches_;
  int64_t next_ = 0, end_ = 0;
};

}  // namespace distcomm::INSTRUCTION_SET
