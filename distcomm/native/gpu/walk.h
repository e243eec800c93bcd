// Strided axes, as distcomm/gpu/kernels/places.cuh reads them.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "loops/element.h"

namespace distcomm::gpu {

constexpr int64_t kVector = 16;  // bytes

using Axes = std::vector<Dim>;  // outermost first
using Words = std::vector<int64_t>;

inline int64_t count_of(const Axes& axes) {
  int64_t count = 1;
  for (const Dim& axis : axes) count *= axis.extent;
  return count;
}

// The widest word that no step along these axes leaves unaligned.
inline int64_t grain_of(const Axes& axes) {
  int64_t grain = kVector;
  for (const Dim& axis : axes) grain = std::gcd(grain, std::gcd(axis.src, axis.dst));
  return grain;
}

// The number of axes, then each one's extent and strides.
inline Words listed(const Axes& axes) {
  Words words{(int64_t)axes.size()};
  for (const Dim& axis : axes) words.insert(words.end(), {axis.extent, axis.src, axis.dst});
  return words;
}

// Whether 32 bits are enough for every position and offset. The GPU then needs no division, which is slow there.
inline bool is_walk(const Axes& axes) {
  int64_t src = 0, dst = 0;
  for (const Dim& axis : axes) {
    src += (axis.extent - 1) * std::abs(axis.src);
    dst += (axis.extent - 1) * std::abs(axis.dst);
  }
  return std::max({count_of(axes), src, dst}) < int64_t{1} << 31;
}

// The kernels' Walk: the innermost strides, the number of other axes, and a Turn for each of those.
inline Words walk(const Axes& axes) {
  const auto pair = [](uint32_t low, uint32_t high) { return (int64_t)(low | (uint64_t)high << 32); };
  Words words{0, 0, 0};
  const Dim* inner = nullptr;
  for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
    if (axis->extent <= 1) continue;
    if (inner) {
      const int bits = 64 - __builtin_clzll(inner->extent - 1);
      const uint64_t reciprocal = ((uint64_t{1} << (31 + bits)) + inner->extent - 1) / inner->extent;
      words.push_back(pair(reciprocal, bits - 1));
      words.push_back(pair(axis->src - inner->extent * inner->src, axis->dst - inner->extent * inner->dst));
      ++words[2];
    } else {
      words = {axis->src, axis->dst, 0};
    }
    inner = &*axis;
  }
  return words;
}

}  // namespace distcomm::gpu
