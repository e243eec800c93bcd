// Gathers dense copies, so that prefetching runs on from each to the next.
#pragma once

#include "loops/loops.h"

namespace distcomm {
namespace {  // so that the linker cannot keep a copy that was compiled for AVX2

class MoveList {
 public:
  MoveList(Move* move, bool non_temporal) : move_(move), non_temporal_(non_temporal) {}

  void add(char* dst, const char* src, int64_t bytes) {
    dsts_[count_] = dst, srcs_[count_] = const_cast<char*>(src), lengths_[count_] = bytes;
    if (++count_ == kMostStretches) flush();
  }
  void flush(bool last = false) {  // as in Stretches
    if (count_) move_({lengths_, count_, 0, last}, {{dsts_[0], dsts_}, {srcs_[0], srcs_}, non_temporal_});
    count_ = 0;
  }

 private:
  Move* move_;
  bool non_temporal_;
  int64_t count_ = 0, lengths_[kMostStretches];
  char *dsts_[kMostStretches], *srcs_[kMostStretches];
};

}  // namespace
}  // namespace distcomm
