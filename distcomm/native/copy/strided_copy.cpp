#include "copy/strided_copy.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "copy/transposition.h"
#include "loops/instruction_set.h"
#include "loops/scratch.h"
#include "loops/tuning.h"

namespace distcomm {
namespace {

constexpr Dim kOnce{1, 0, 0};
// The rows that kCachedCopy is for, and what a copy with shorter ones may touch.
constexpr int64_t kMemcpyRow = 8 << 10;
constexpr int64_t kNearCopy = 1 << 20, kNearRepeats = 3 << 20, kMemcpyNearRow = 512;
// Shorter rows glibc copies with vectors and no prefetches, which suits any processor's second-level cache.
constexpr int64_t kMovsbRow = 2 << 10, kNearestCopy = 256 << 10;

void swap_bytes(char* data, int64_t count, Element element) {
  int word = element.complex() ? element.size() / 2 : element.size();
  for (char *at = data, *end = data + count * element.size(); at < end; at += word) std::reverse(at, at + word);
}

void convert_line(char* dst, const char* src, Element from, Element to, Dim line, bool non_temporal) {
  constexpr int64_t kBlock = 512;
  Fold* cast =
      from.unswapped() == to.unswapped() ? nullptr : loops.find_fold(Op::sum, from.number(), to.number()).plain;
  if (!from.swapped() && !to.swapped() && line.src == from.size() && line.dst == to.size())
    return cast({&line.extent, 1}, {{dst}, &src, 1, 1, non_temporal});
  const Scratch scratch(2 * kBlock * 16);
  char *const before = scratch.data, *const after = before + kBlock * 16;
  const char* source = before;
  char* result = cast ? after : before;
  for (int64_t at = 0; at < line.extent; at += kBlock) {
    int64_t count = std::min(kBlock, line.extent - at);
    loops.move_rows(before, src + at * line.src, from.size(), kOnce, {count, line.src, from.size()}, false);
    if (from.swapped()) swap_bytes(before, count, from);
    if (cast) cast({&count, 1}, {{after}, &source, 1});
    if (to.swapped()) swap_bytes(result, count, to);
    loops.move_rows(dst + at * line.dst, result, to.size(), kOnce, {count, to.size(), line.dst}, false);
  }
}

// For innermost axes too short to be worth a loop: a block of `axis` takes the place of the second.
void copy_along(char* dst, const char* src, int64_t row, const Dim* dims, int ndim, int axis) {
  constexpr int64_t kBlock = 128;
  Dim others[kMaxDims], along = dims[axis];
  drop_axis(dims, ndim - 1, axis, others);
  for_each_index(others, axis, [&](int64_t from, int64_t to) {
    for (int64_t at = 0; at < along.extent; at += kBlock) {
      const Dim block{std::min(kBlock, along.extent - at), along.src, along.dst};
      for_each_index(others + axis, ndim - 2 - axis, [&](int64_t s, int64_t d) {
        loops.move_rows(dst + to + at * along.dst + d, src + from + at * along.src + s, row, block, dims[ndim - 1],
                        false);
      });
    }
  });
}

// The other copies must have rows worth a loop.
bool worth_gathering_once(int64_t row, const Dim* dims, int ndim, int axis) {
  constexpr int64_t kLongRow = 1 << 10, kLongCopy = 8 << 10;  // bytes
  const Dim copies = dims[axis];
  if (row >= kLongRow || copies.src || !dims[ndim - 1].src) return false;
  int64_t rows = 1;  // that lie end to end in a copy
  for (int at = ndim - 1; at > axis && dims[at].dst == rows * row; --at) rows *= dims[at].extent;
  if (row > 16) return rows * row >= kLongCopy && copies.extent > 2;
  return (rows >= 4 || rows * row >= 32) && rows * (copies.extent - 1) >= 10;
}

// A scattered source that `axis` repeats: the other copies are made from the first, whose rows are longer.
void gather_once(char* dst, const char* src, Element element, int64_t row, const Dim* dims, int ndim, int axis,
                 bool non_temporal) {
  Dim some[kMaxDims];
  drop_axis(dims, ndim, axis, some);
  copy_simple(dst, src, element, element, row, some, ndim - 1, false);
  std::transform(dims, dims + ndim, some, [](Dim dim) { return Dim{dim.extent, dim.dst, dim.dst}; });
  some[axis] = {dims[axis].extent - 1, 0, dims[axis].dst};
  some[ndim - 1] = {dims[ndim - 1].extent * row / element.size(), element.size(), element.size()};
  int64_t touched = element.size();
  for (int at = 0; at < ndim; ++at) touched *= some[at].extent;
  Dim simple[kMaxDims];
  ndim = simplify(some, ndim, element, element, simple, row);
  if (!non_temporal && suits_memcpy(row, simple, ndim, touched))
    return copy_by_memcpy(dst + dims[axis].dst, dst, row, simple, ndim);
  copy_simple(dst + dims[axis].dst, dst, element, element, row, simple, ndim, non_temporal);
}

}  // namespace

int simplify(const Dim* dims, int ndim, Element from, Element to, Dim* simple, int64_t& row) {
  int count = 0;
  for (int axis = 0; axis < ndim; ++axis) {
    if (dims[axis].extent == 1) continue;
    int at = count++;
    for (; at > 0 && std::abs(simple[at - 1].dst) < std::abs(dims[axis].dst); --at) simple[at] = simple[at - 1];
    simple[at] = dims[axis];
  }
  int kept = 0;
  for (int axis = 0; axis < count; ++axis) {
    Dim dim = simple[axis];
    if (kept && simple[kept - 1].src == dim.src * dim.extent && simple[kept - 1].dst == dim.dst * dim.extent)
      dim.extent *= simple[--kept].extent;
    simple[kept++] = dim;
  }
  row = to.size();
  if (from == to && kept && simple[kept - 1].src == row && simple[kept - 1].dst == row) row *= simple[--kept].extent;
  return kept;
}

void copy_simple(char* dst, const char* src, Element from, Element to, int64_t row, const Dim* dims, int ndim,
                 bool non_temporal) {
  if (!(from == to)) {
    Dim line = ndim ? dims[ndim - 1] : kOnce;
    return for_each_index(dims, std::max(ndim - 1, 0),
                          [&](int64_t s, int64_t d) { convert_line(dst + d, src + s, from, to, line, non_temporal); });
  }
  if (ndim == 0) {
    if (dst != src) loops.move_bytes(dst, src, row, non_temporal);
    return;
  }
  Dim inner = dims[ndim - 1];
  for (int axis = 0; axis < ndim - 1; ++axis)
    if (worth_gathering_once(row, dims, ndim, axis))
      return gather_once(dst, src, from, row, dims, ndim, axis, non_temporal);
  if (copy_transposing(dst, src, row, dims, ndim, non_temporal)) return;
  Dim outer = ndim > 1 ? dims[ndim - 2] : kOnce;
  const int64_t stores = inner.src ? inner.extent : std::min(inner.extent, 1 + inner.extent * row / 16);
  if (ndim > 2 && is_word(row) && stores < 16 && outer.extent * stores < 64) {
    const Dim* longest = std::max_element(dims, dims + ndim - 2, [](Dim a, Dim b) { return a.extent < b.extent; });
    if (longest->extent > outer.extent) return copy_along(dst, src, row, dims, ndim, longest - dims);
  }
  for_each_index(dims, std::max(ndim - 2, 0),
                 [&](int64_t s, int64_t d) { loops.move_rows(dst + d, src + s, row, outer, inner, non_temporal); });
}

bool suits_memcpy(int64_t row, const Dim* dims, int ndim, int64_t touched) {
  if (row < kMemcpyNearRow || touched > kCachedCopy) return false;
  if (!tuning.memcpy_in_cache) return row < kMovsbRow && touched <= kNearestCopy;
  const bool repeats = std::any_of(dims, dims + ndim, [](Dim dim) { return !dim.src; });
  return row >= kMemcpyRow || touched <= (repeats ? kNearRepeats : kNearCopy);
}

// A long row that is repeated goes in blocks, each read from the first-level cache for all but its first copy.
void copy_by_memcpy(char* dst, const char* src, int64_t row, const Dim* dims, int ndim) {
  constexpr int64_t kBlock = 12 << 10;
  Dim sorted[kMaxDims];
  const auto reads_on = [](Dim dim) { return dim.src != 0; };
  Dim* copies = std::copy_if(dims, dims + ndim, sorted, reads_on);
  const int repeated = std::remove_copy_if(dims, dims + ndim, copies, reads_on) - copies;
  const int64_t block = repeated && row >= 2 * kBlock ? kBlock : row;
  for_each_index(sorted, ndim - repeated, [&](int64_t from, int64_t to) {
    for (int64_t at = 0; at < row; at += block)
      for_each_index(copies, repeated, [&](int64_t, int64_t copy) {
        if (dst + to + copy != src + from) memcpy(dst + to + copy + at, src + from + at, std::min(block, row - at));
      });
  });
}

void copy_strided(char* dst, const char* src, Element from, Element to, const Dim* dims, int ndim, bool non_temporal) {
  Dim simple[kMaxDims];
  int64_t row;
  ndim = simplify(dims, ndim, from, to, simple, row);
  copy_simple(dst, src, from, to, row, simple, ndim, non_temporal);
}

}  // namespace distcomm
