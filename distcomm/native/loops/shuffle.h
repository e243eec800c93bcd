// Rearranges the lanes of vectors in an order that is known when compiling.
#pragma once

#include <utility>

#include "loops/vectors.h"

namespace distcomm::INSTRUCTION_SET {

// Lane i of the result is lane Pick::at(i) of `a` followed by `b`.
template <class Pick, class V, int... kLane>
ALWAYS_INLINE V shuffle(V a, V b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::at(kLane)...);
#else
  return __builtin_shuffle(a, b, V{Pick::at(kLane)...});
#endif
}

template <class Pick, class V>
ALWAYS_INLINE V shuffle(V a, V b) {
  return shuffle<Pick>(a, b, std::make_integer_sequence<int, sizeof a / sizeof a[0]>());
}

}  // namespace distcomm::INSTRUCTION_SET
