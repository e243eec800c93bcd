// The copy engine's inner loops for transposes: a last-axis stack, its inverse, and a transposed tensor.
//
// Both directions transpose into a cached tile and then copy the tile out, so that memory sees long runs on either
// side.
#include "loops/braid.h"
#include "loops/loops.h"
#include "loops/scratch.h"
#include "loops/square.h"
#include "loops/tuning.h"

namespace distcomm::INSTRUCTION_SET {

MoveBytes move_bytes;
MoveRows move_rows;

namespace {

constexpr int kWeaveTile = 16 << 10;      // fits the first-level cache
constexpr int kUnweaveTile = 128 << 10;   // larger, since each strand gets only its share of it in one run
constexpr int kFewStrandsTile = 4 << 10;  // small, so that the next tile's reads overlap this one's non-temporal stores

template <int kValue>
using Count = std::integral_constant<int, kValue>;

// With a fixed, small number of strands the compiler finds the shuffles.
template <class T, int kCount>
void weave_few(char* __restrict tile, char* const* strands, int64_t begin, int64_t length) {
  const char* from[kCount];
  for (int j = 0; j < kCount; ++j) from[j] = strands[j] + begin * sizeof(T);
  int64_t i = 0;
  if constexpr (kBraids<T, kCount>) i = Braid<T, kCount>::weave(tile, from, length);
  for (; i < length; ++i)
    for (int j = 0; j < kCount; ++j) store(tile + (i * kCount + j) * sizeof(T), load<T>(from[j] + i * sizeof(T)));
}

template <class T, int kCount>
void unweave_few(char* const* strands, const char* __restrict woven, int64_t length) {
  char* to[kCount];
  for (int j = 0; j < kCount; ++j) to[j] = strands[j];
  int64_t i = 0;
  if constexpr (kBraids<T, kCount>) i = Braid<T, kCount>::unweave(to, woven, length);
  // Stores are slow if they keep changing lines, so wide words go a line of each strand at a time.
  for (constexpr int kTall = kLine / sizeof(T); sizeof(T) == 16 && i + kTall <= length; i += kTall)
    for (int j = 0; j < kCount; ++j) {
      prefetch(woven, i * kCount * sizeof(T) + j * kLine + kAhead), prefetch_to_write(to[j], i * sizeof(T) + 8 * kLine);
      for (int64_t k = i; k < i + kTall; ++k)
        store(to[j] + k * sizeof(T), load<T>(woven + (k * kCount + j) * sizeof(T)));
    }
#pragma GCC ivdep
  for (; i < length; ++i)
    for (int j = 0; j < kCount; ++j) store(to[j] + i * sizeof(T), load<T>(woven + (i * kCount + j) * sizeof(T)));
}

// Calls `visit` with the count as a constant, and returns true, if the loops above serve it.
template <class T, class Visit>
ALWAYS_INLINE bool with_few(int count, Visit visit) {
  auto among = [&](auto... few) { return ((count == few && (visit(few), true)) || ...); };
  if constexpr (kBraids<T, 5>)
    if (among(Count<5>(), Count<7>())) return true;
  if constexpr (Square<sizeof(T)>::kSide > 8)
    if (among(Count<8>())) return true;
  return among(Count<2>(), Count<3>(), Count<4>());
}

// Squares cover `extent` by stepping back at the end, so the last one overlaps its neighbour.
template <int kSide, class Visit>
ALWAYS_INLINE void each_square(int64_t extent, Visit visit) {
  for (int64_t at = 0; at < extent; at += kSide) visit(least(at, extent - kSide));
}

template <class T>
void weave_tile(char* tile, char* const* strands, int count, int64_t begin, int64_t length) {
  constexpr int64_t size = sizeof(T), side = Square<sizeof(T)>::kSide;
  if (with_few<T>(count, [&](auto few) { weave_few<T, few>(tile, strands, begin, length); })) return;
  if (count < side || length < side) {
    // A square's rows are then too long, and each is partly overwritten by the next. The last rows go one by one.
    int64_t i = 0;
    for (; count > 1 && i + 2 * side <= length; i += side)
      Square<sizeof(T)>::transpose([&](int r) { return strands[least(r, count - 1)] + (begin + i) * size; },
                                   [&](int r) { return tile + (i + r) * count * size; });
    for (int j = 0; j < count; ++j)
      move_rows(tile + (i * count + j) * size, strands[j] + (begin + i) * size, size, {1, 0, 0},
                {length - i, size, count * size}, false);
    return;
  }
  each_square<side>(count, [&](int64_t j) {
    const char* from[side];
    for (int r = 0; r < side; ++r) from[r] = strands[j + r] + begin * size;
    each_square<side>(length, [&](int64_t i) {
      // The hardware does not follow this many streams.
      if (i * size % kLine == 0)
        for (int r = 0; r < side; ++r) prefetch(from[r], (i + length) * size);
      Square<sizeof(T)>::transpose([&](int r) { return from[r] + i * size; },
                                   [&](int r) { return tile + ((i + r) * count + j) * size; });
    });
  });
}

template <class T>
void unweave_tile(char* const* strands, const char* woven, int64_t pitch, int count, int64_t length) {
  constexpr int64_t size = sizeof(T), side = Square<sizeof(T)>::kSide;
  const bool dense = pitch == count * size;
  if (dense && with_few<T>(count, [&](auto few) { unweave_few<T, few>(strands, woven, length); })) return;
  constexpr int64_t tall = size < 8 ? side : kLine / size;  // as in unweave_few
  if (count < side || length < tall) {
    // A square's rows then reach into the next ones, and its spare columns are dropped.
    int64_t i = 0;
    for (char dropped[16]; dense && count > 1 && count < side && i + 2 * side <= length; i += side)
      Square<sizeof(T)>::transpose([&](int r) { return woven + (i + r) * pitch; },
                                   [&](int r) { return r < count ? strands[r] + i * size : dropped; });
    for (int j = 0; j < count; ++j)
      move_rows(strands[j] + i * size, woven + i * pitch + j * size, size, {1, 0, 0}, {length - i, pitch, size}, false);
    return;
  }
  constexpr int kRowsAhead = 16;
  each_square<tall>(length, [&](int64_t i) {
    // Steps of a line may miss a row's end. The line after that is the next strands', and costs little beside it.
    for (int r = 0; r < tall && !dense && pitch > 4 * kLine; ++r) {
      const int64_t last = (i + r + kRowsAhead) * pitch + count * size - 1;
      prefetch(woven, last), prefetch_far(woven, last + kLine);
    }
    each_square<side>(count, [&](int64_t j) {
      if (j * size % kLine == 0)
        for (int r = 0; r < tall; ++r) prefetch(woven, (i + r + kRowsAhead) * pitch + j * size);
      char* to[side];
      for (int r = 0; r < side; ++r) to[r] = strands[j + r] + i * size;
      for (int r = 0; r < side && size >= 8; ++r) prefetch_to_write(to[r], 4 * kLine);
#pragma GCC unroll 4
      for (int k = 0; k < tall; k += side)
        Square<sizeof(T)>::transpose([&](int r) { return woven + (i + k + r) * pitch + j * size; },
                                     [&](int r) { return to[r] + k * size; });
    });
  });
}

template <class Visit>
ALWAYS_INLINE void with_word(int size, Visit visit) {
  size == 1   ? visit(uint8_t{})
  : size == 2 ? visit(uint16_t{})
  : size == 4 ? visit(uint32_t{})
  : size == 8 ? visit(uint64_t{})
              : visit(DoubleWord{});
}

}  // namespace

void weave(char* woven, int64_t pitch, char* const* strands, int count, int64_t length, int size, bool non_temporal) {
  const Scratch scratch(kWeaveTile + kLine * kMaxStrands);
  char* const tile = scratch.data;
  const int64_t row = count * size, bytes = non_temporal && count <= kFewStrands ? kFewStrandsTile : kWeaveTile;
  const int64_t step = (bytes / count + kLine - 1) / kLine * kLine / size;
  const bool direct =
      !non_temporal && pitch == row && (count <= kFewStrands || (size >= 8 && !tuning.tiles_wide_words));
  for (int64_t begin = 0; begin < length; begin += step) {
    int64_t rows = least(step, length - begin);
    char* target = direct ? woven + begin * pitch : tile;
    with_word(size, [&](auto word) { weave_tile<decltype(word)>(target, strands, count, begin, rows); });
    if (direct) continue;
    if (pitch == row)
      move_bytes(woven + begin * pitch, tile, rows * row, non_temporal);
    else
      move_rows(woven + begin * pitch, tile, row, {1, 0, 0}, {rows, row, pitch}, non_temporal);
  }
}

void unweave(char* woven, int64_t pitch, char* const* strands, int count, int64_t length, int size, bool non_temporal) {
  const Scratch scratch(kUnweaveTile + kLine * kMaxStrands);
  char* const tile = scratch.data;
  const int64_t most = non_temporal && count <= kFewStrands ? kFewStrandsTile / 4 : 4096;  // for each strand
  const int64_t bytes = least(kUnweaveTile / count / kLine * kLine, most), step = bytes / size;
  int64_t row = bytes + kLine;  // the padding keeps the tile's rows out of each other's cache sets
  const bool direct = !non_temporal && count <= kFewStrands;
  for (int64_t begin = 0; begin < length; begin += step) {
    int64_t rows = least(step, length - begin);
    char* targets[kMaxStrands];
    for (int j = 0; j < count; ++j) targets[j] = direct && strands[j] ? strands[j] + begin * size : tile + j * row;
    with_word(size,
              [&](auto word) { unweave_tile<decltype(word)>(targets, woven + begin * pitch, pitch, count, rows); });
    for (int j = 0; j < count && !direct; ++j)
      if (strands[j]) move_bytes(strands[j] + begin * size, targets[j], rows * size, non_temporal);
  }
}

}  // namespace distcomm::INSTRUCTION_SET
