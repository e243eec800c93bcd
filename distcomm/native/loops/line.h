// Moving a cache line, or a part of one.
#pragma once

#include "loops/vectors.h"

namespace distcomm::INSTRUCTION_SET {

using Bytes = Vector<char, kVectorBytes>;

constexpr int64_t kLongMove = 16 << 10;  // bytes; shorter stretches gain more from prefetches that reach the next one

struct Line {
  Bytes parts[kLine / kVectorBytes];

  Line() = default;
  ALWAYS_INLINE explicit Line(const char* src) {
    for (int at = 0; at < kLine; at += kVectorBytes) parts[at / kVectorBytes] = load<Bytes>(src + at);
  }
  ALWAYS_INLINE void store_to(char* dst) const {
    for (int at = 0; at < kLine; at += kVectorBytes) store(dst + at, parts[at / kVectorBytes]);
  }
  ALWAYS_INLINE void stream_to(char* dst) const {
    for (int at = 0; at < kLine; at += kVectorBytes) stream(dst + at, parts[at / kVectorBytes]);
  }
};

// Writing these past the cache too lets neighbouring pieces complete each other's lines, which are then never fetched.
ALWAYS_INLINE void stream_edge(char* dst, const char* src, int64_t bytes) {
  const uintptr_t bounds = (uintptr_t)dst | bytes;
  if (bounds % 16 == 0)
    for (int64_t at = 0; at < bytes; at += 16) stream(dst + at, load<Vector<char, 16>>(src + at));
  else if (bounds % 4 == 0)
    for (int64_t at = 0; at < bytes; at += 4) stream(dst + at, load<int>(src + at));
  else
    memcpy(dst, src, bytes);
}

}  // namespace distcomm::INSTRUCTION_SET
