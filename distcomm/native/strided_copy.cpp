#include "strided_copy.h"

#include <algorithm>
#include <cstdlib>

#include "instruction_set.h"

namespace distcomm {
namespace {

constexpr Dim kOnce{1, 0, 0};
constexpr int64_t kCachedMatrix = 12 << 20;  // a larger one is transposed through tiles, for the sake of main memory
constexpr int64_t kNearMatrix = 1 << 20;

void drop_axis(const Dim* dims, int ndim, int axis, Dim* others) {
  std::copy(dims + axis + 1, dims + ndim, std::copy(dims, dims + axis, others));
}

void swap_bytes(char* data, int64_t count, Element element) {
  int word = element.complex() ? element.size() / 2 : element.size();
  for (char *at = data, *end = data + count * element.size(); at < end; at += word) std::reverse(at, at + word);
}

void convert_line(char* dst, const char* src, Element from, Element to, Dim line, bool streaming) {
  constexpr int64_t kBlock = 512;
  Fold* cast = from.unswapped() == to.unswapped() ? nullptr : loops.find_fold(Op::sum, from.number(), to.number()).plain;
  if (!from.swapped() && !to.swapped() && line.src == from.size() && line.dst == to.size())
    return cast({&line.extent, 1}, {{dst}, &src, 1, 1, streaming});
  alignas(64) char before[kBlock * 16], after[kBlock * 16];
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

bool is_broad(int size, Dim along, Dim across) {
  return along.extent * size >= kLeastAlong && across.extent * size >= kLeastAcross;
}

// A narrow matrix goes through a tile, which has to be set up.
bool worth_transposing(int size, Dim along, Dim across) {
  const bool dense = along.dst == across.extent * size && across.extent <= along.extent;
  return along.extent * across.extent >= (is_broad(size, along, across) || dense ? 64 : 512);
}

// The source is dense along `along` and the destination along `across`. The shorter of the two supplies the strands.
void transpose(char* dst, const char* src, int size, Dim along, Dim across, bool streaming) {
  // A collective's chunk may be a thin slice of a large matrix, whose rows only the tiles' loops prefetch.
  const int64_t bytes = along.extent * across.extent * size, span = across.extent * std::abs(across.src);
  const bool cached = !streaming && bytes <= kCachedMatrix && (size == 8 || span <= std::max(4 * bytes, kNearMatrix));
  if (!is_word(size) || (cached && is_broad(size, along, across))) return loops.transpose(dst, src, size, along, across);
  bool weaving = across.extent <= std::min<int64_t>(along.extent, kMaxStrands);
  int64_t count = weaving ? across.extent : along.extent;
  char *strands[kMaxStrands], *source = const_cast<char*>(src);
  for (int64_t first = 0; first < count; first += kMaxStrands) {
    int some = std::min<int64_t>(kMaxStrands, count - first);
    for (int j = 0; j < some; ++j) strands[j] = weaving ? source + (first + j) * across.src : dst + (first + j) * along.dst;
    if (weaving)
      loops.weave(dst + first * size, along.dst, strands, some, along.extent, size, streaming);
    else
      loops.unweave(source + first * size, across.src, strands, some, across.extent, size, streaming);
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
        loops.move_rows(dst + to + at * along.dst + d, src + from + at * along.src + s, row, block, dims[ndim - 1], false);
      });
    }
  });
}

// The other copies must have rows worth a loop. Words of 8 and 16 bytes are gathered almost as fast as they are copied.
bool worth_gathering_once(int64_t row, Dim copies, Dim inner) {
  if (row > 16 || copies.src || !inner.src || inner.dst != row) return false;
  return inner.extent * row >= 32 && std::abs(copies.dst) >= 128 && 4 * (copies.extent - 1) >= row;
}

// A scattered source that `axis` repeats: the other copies are made from the first, whose rows are longer.
void gather_once(char* dst, const char* src, Element element, int64_t row, const Dim* dims, int ndim, int axis, bool streaming) {
  Dim some[kMaxDims];
  drop_axis(dims, ndim, axis, some);
  copy_simple(dst, src, element, element, row, some, ndim - 1, false);
  std::transform(dims, dims + ndim, some, [](Dim dim) { return Dim{dim.extent, dim.dst, dim.dst}; });
  some[axis] = {dims[axis].extent - 1, 0, dims[axis].dst};
  some[ndim - 1] = {dims[ndim - 1].extent * row / element.size(), element.size(), element.size()};
  copy_strided(dst + dims[axis].dst, dst, element, element, some, ndim, streaming);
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

void copy_simple(char* dst, const char* src, Element from, Element to, int64_t row, const Dim* dims, int ndim, bool streaming) {
  if (!(from == to)) {
    Dim line = ndim ? dims[ndim - 1] : kOnce;
    return for_each_index(dims, std::max(ndim - 1, 0),
                          [&](int64_t s, int64_t d) { convert_line(dst + d, src + s, from, to, line, streaming); });
  }
  if (ndim == 0) {
    if (dst != src) loops.move_bytes(dst, src, row, streaming);
    return;
  }
  Dim inner = dims[ndim - 1];
  for (int axis = 0; axis < ndim - 1; ++axis)
    if (worth_gathering_once(row, dims[axis], inner)) return gather_once(dst, src, from, row, dims, ndim, axis, streaming);
  bool long_fill = inner.src == 0 && inner.extent >= 16;
  if ((is_word(row) || row == 16) && inner.dst == row && !long_fill)
    for (int axis = 0; axis < ndim - 1; ++axis) {
      if (dims[axis].src != row || !worth_transposing(row, dims[axis], inner)) continue;
      Dim others[kMaxDims];
      drop_axis(dims, ndim - 1, axis, others);
      return for_each_index(others, ndim - 2,
                            [&](int64_t s, int64_t d) { transpose(dst + d, src + s, row, dims[axis], inner, streaming); });
    }
  Dim outer = ndim > 1 ? dims[ndim - 2] : kOnce;
  if (ndim > 2 && is_word(row) && inner.extent < 16 && outer.extent * inner.extent < 64) {
    const Dim* longest = std::max_element(dims, dims + ndim - 2, [](Dim a, Dim b) { return a.extent < b.extent; });
    if (longest->extent > outer.extent) return copy_along(dst, src, row, dims, ndim, longest - dims);
  }
  for_each_index(dims, std::max(ndim - 2, 0),
                 [&](int64_t s, int64_t d) { loops.move_rows(dst + d, src + s, row, outer, inner, streaming); });
}

void copy_strided(char* dst, const char* src, Element from, Element to, const Dim* dims, int ndim, bool streaming) {
  Dim simple[kMaxDims];
  int64_t row;
  ndim = simplify(dims, ndim, from, to, simple, row);
  copy_simple(dst, src, from, to, row, simple, ndim, streaming);
}

}  // namespace distcomm
