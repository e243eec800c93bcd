#include "copy/transposition.h"

#include <algorithm>
#include <cstdlib>

#include "copy/fetch.h"
#include "loops/instruction_set.h"
#include "loops/scratch.h"

namespace distcomm {
namespace {

constexpr int64_t kCachedMatrix = 12 << 20;  // a larger one is transposed through tiles, for the sake of main memory
constexpr int64_t kNearMatrix = 1 << 20;
constexpr int64_t kStackTile = 32 << 10;

bool is_broad(int size, Dim along, Dim across) {
  return along.extent * size >= kLeastAlong && across.extent * size >= kLeastAcross;
}

// A narrow matrix goes through a tile, which has to be set up.
bool worth_transposing(int size, Dim along, Dim across) {
  const bool dense = along.dst == across.extent * size && across.extent <= along.extent;
  return along.extent * across.extent >= (is_broad(size, along, across) || dense ? 64 : 512);
}

// The source is dense along `along` and the destination along `across`. The shorter of the two supplies the strands.
void transpose_by_tiles(char* dst, const char* src, int size, Dim along, Dim across, bool non_temporal) {
  bool weaving = across.extent <= std::min<int64_t>(along.extent, kMaxStrands);
  int64_t count = weaving ? across.extent : along.extent;
  char *strands[kMaxStrands], *source = const_cast<char*>(src);
  for (int64_t first = 0; first < count; first += kMaxStrands) {
    int some = std::min<int64_t>(kMaxStrands, count - first);
    for (int j = 0; j < some; ++j)
      strands[j] = weaving ? source + (first + j) * across.src : dst + (first + j) * along.dst;
    if (weaving)
      loops.weave(dst + first * size, along.dst, strands, some, along.extent, size, non_temporal);
    else
      loops.unweave(source + first * size, across.src, strands, some, across.extent, size, non_temporal);
  }
}

void transpose(char* dst, const char* src, int size, Dim along, Dim across, bool non_temporal) {
  // A collective's chunk may be a thin slice of a large matrix, whose rows only the tiles' loops prefetch.
  const int64_t bytes = along.extent * across.extent * size, span = across.extent * std::abs(across.src);
  const bool cached =
      !non_temporal && bytes <= kCachedMatrix && (size >= 8 || span <= std::max(4 * bytes, kNearMatrix));
  if (cached && is_broad(size, along, across)) return loops.transpose(dst, src, size, along, across);
  transpose_by_tiles(dst, src, size, along, across, non_temporal);
}

bool worth_stacking(int size, Dim along, Dim stack, Dim across) {
  const int64_t elements = along.extent * across.extent;
  if (stack.src != along.extent * size || elements * size > kStackTile / 4) return false;
  return size <= 8 && across.extent * size >= 8 && elements * stack.extent >= 512;
}

// Small matrices whose rows go on in the source from one to the next. They make more streams than the hardware follows,
// so a block of them is fetched, and then transposed as one long matrix into a tile.
void transpose_stack(char* dst, const char* src, int size, Dim along, Dim stack, Dim across) {
  const Scratch scratch(kStackTile);
  char* const tile = scratch.data;
  const int64_t row = across.extent * size, matrix = along.extent * row, step = kStackTile / matrix;
  for (int64_t left = stack.extent; left > 0; left -= step, src += step * stack.src, dst += step * stack.dst) {
    const int64_t count = std::min(step, left);
    for (int64_t k = 0; k < across.extent; ++k) fetch(src, k * across.src, count * stack.src);
    if (size == 8 && across.extent > kFewStrands) {  // such words gain too little from vectors to pay for a second pass
      for (int64_t m = 0; m < count; ++m)
        loops.transpose(dst + m * stack.dst, src + m * stack.src, size, along, across);
      continue;
    }
    for (int64_t i = 0; i < along.extent && stack.dst == row; ++i) fetch(dst, i * along.dst, count * row);
    (across.extent <= kFewStrands ? transpose_by_tiles : transpose)(tile, src, size, {count * along.extent, size, row},
                                                                    across, false);
    loops.move_rows(dst, tile, row, {along.extent, row, along.dst}, {count, matrix, stack.dst}, false);
  }
}

}  // namespace

bool copy_transposing(char* dst, const char* src, int64_t row, const Dim* dims, int ndim, bool non_temporal) {
  const Dim across = dims[--ndim];
  const bool long_fill = across.src == 0 && (across.extent >= 16 || across.extent * row >= 32);
  if (!is_word(row) || across.dst != row || long_fill) return false;
  for (int axis = 0; axis < ndim; ++axis) {
    const Dim along = dims[axis];
    if (along.src != row) continue;
    Dim others[kMaxDims];
    drop_axis(dims, ndim, axis, others);
    for (int next = 0; next < ndim - 1; ++next) {
      const Dim stack = others[next];
      if (!worth_stacking(row, along, stack, across)) continue;
      drop_axis(others, ndim - 1, next, others);
      for_each_index(others, ndim - 2,
                     [&](int64_t s, int64_t d) { transpose_stack(dst + d, src + s, row, along, stack, across); });
      return true;
    }
    if (!worth_transposing(row, along, across)) continue;
    for_each_index(others, ndim - 1,
                   [&](int64_t s, int64_t d) { transpose(dst + d, src + s, row, along, across, non_temporal); });
    return true;
  }
  return false;
}

}  // namespace distcomm
