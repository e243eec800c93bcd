// The copy engine's inner loops for transposes: a last-axis stack, its inverse, and a transposed tensor.
//
// Both directions transpose into a cached tile and then copy the tile out, so that memory sees long runs on either side.
#include <utility>

#include "loops.h"
#include "vectors.h"

namespace distcomm::INSTRUCTION_SET {

MoveBytes move_bytes;
MoveRows move_rows;

namespace {

constexpr int kWeaveTile = 16 << 10;     // fits the first-level cache
constexpr int kUnweaveTile = 128 << 10;  // larger, since each strand gets only its share of it in one run
constexpr int kFewStrands = 8;           // the cache keeps up with this many, so they need no tile

template <class T>
struct Square {
  static constexpr int kSide = 16 / sizeof(T);
  using Row = Vector<T, kSide>;

  template <int kFirst, int... kLane>
  static ALWAYS_INLINE Row zip(Row a, Row b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kSide)...);
#else
    return __builtin_shuffle(a, b, Row{(T)(kFirst + kLane / 2 + kLane % 2 * kSide)...});
#endif
  }

  // log2(side) perfect shuffles transpose a square.
  template <class From, class To>
  static ALWAYS_INLINE void transpose(From from, To to) {
    constexpr std::make_integer_sequence<int, kSide> lanes;
    Row rows[kSide], next[kSide];
#pragma GCC unroll 16
    for (int r = 0; r < kSide; ++r) rows[r] = load<Row>(from(r));
#pragma GCC unroll 4
    for (int pass = 1; pass < kSide; pass *= 2) {
#pragma GCC unroll 8
      for (int r = 0; r < kSide / 2; ++r) {
        next[2 * r] = zip<0>(rows[r], rows[r + kSide / 2], lanes);
        next[2 * r + 1] = zip<kSide / 2>(rows[r], rows[r + kSide / 2], lanes);
      }
#pragma GCC unroll 16
      for (int r = 0; r < kSide; ++r) rows[r] = next[r];
    }
#pragma GCC unroll 16
    for (int r = 0; r < kSide; ++r) store(to(r), rows[r]);
  }
};

// With a fixed, small number of strands the compiler finds the shuffles.
template <class T, int kCount>
void weave_few(char* __restrict tile, char* const* strands, int64_t begin, int64_t length) {
  const char* from[kCount];
  for (int j = 0; j < kCount; ++j) from[j] = strands[j] + begin * sizeof(T);
  for (int64_t i = 0; i < length; ++i)
    for (int j = 0; j < kCount; ++j) store(tile + (i * kCount + j) * sizeof(T), load<T>(from[j] + i * sizeof(T)));
}

template <class T, int kCount>
void unweave_few(char* const* strands, const char* __restrict woven, int64_t length) {
  char* to[kCount];
  for (int j = 0; j < kCount; ++j) to[j] = strands[j];
#pragma GCC ivdep
  for (int64_t i = 0; i < length; ++i)
    for (int j = 0; j < kCount; ++j) store(to[j] + i * sizeof(T), load<T>(woven + (i * kCount + j) * sizeof(T)));
}

// Squares cover `extent` by stepping back at the end, so the last one overlaps its neighbour.
template <int kSide, class Visit>
ALWAYS_INLINE void each_square(int64_t extent, Visit visit) {
  for (int64_t at = 0; at < extent; at += kSide) visit(least(at, extent - kSide));
}

template <class T>
void weave_tile(char* tile, char* const* strands, int count, int64_t begin, int64_t length) {
  constexpr int64_t size = sizeof(T), side = Square<T>::kSide;
  if (count == 2) return weave_few<T, 2>(tile, strands, begin, length);
  if (count == 3) return weave_few<T, 3>(tile, strands, begin, length);
  if (count == 4) return weave_few<T, 4>(tile, strands, begin, length);
  if (count == 8 && side > 8) return weave_few<T, 8>(tile, strands, begin, length);
  if (count < side || length < side) {
    for (int j = 0; j < count; ++j)
      move_rows(tile + j * size, strands[j] + begin * size, size, {1, 0, 0}, {length, size, count * size}, false);
    return;
  }
  each_square<side>(count, [&](int64_t j) {
    const char* from[side];
    for (int r = 0; r < side; ++r) from[r] = strands[j + r] + begin * size;
    each_square<side>(length, [&](int64_t i) {
      // The hardware does not follow this many streams.
      if (i * size % kLine == 0)
        for (int r = 0; r < side; ++r) prefetch(from[r], (i + length) * size);
      Square<T>::transpose([&](int r) { return from[r] + i * size; },
                           [&](int r) { return tile + ((i + r) * count + j) * size; });
    });
  });
}

template <class T>
void unweave_tile(char* const* strands, const char* woven, int64_t pitch, int count, int64_t length) {
  constexpr int64_t size = sizeof(T), side = Square<T>::kSide;
  if (pitch == count * size) {
    if (count == 2) return unweave_few<T, 2>(strands, woven, length);
    if (count == 3) return unweave_few<T, 3>(strands, woven, length);
    if (count == 4) return unweave_few<T, 4>(strands, woven, length);
    if (count == 8 && side > 8) return unweave_few<T, 8>(strands, woven, length);
  }
  if (count < side || length < side) {
    for (int j = 0; j < count; ++j) move_rows(strands[j], woven + j * size, size, {1, 0, 0}, {length, pitch, size}, false);
    return;
  }
  each_square<side>(length, [&](int64_t i) {
    each_square<side>(count, [&](int64_t j) {
      if (j * size % kLine == 0)
        for (int r = 0; r < side; ++r) prefetch(woven, (i + r + 16) * pitch + j * size);
      Square<T>::transpose([&](int r) { return woven + (i + r) * pitch + j * size; },
                           [&](int r) { return strands[j + r] + i * size; });
    });
  });
}

template <class Visit>
ALWAYS_INLINE void with_word(int size, Visit visit) {
  size == 1 ? visit(uint8_t{}) : size == 2 ? visit(uint16_t{}) : size == 4 ? visit(uint32_t{}) : visit(uint64_t{});
}

}  // namespace

void weave(char* woven, int64_t pitch, char* const* strands, int count, int64_t length, int size, bool streaming) {
  alignas(kLine) char tile[kWeaveTile + kLine * kMaxStrands];
  int64_t row = count * size, step = (kWeaveTile / count + kLine - 1) / kLine * kLine / size;
  const bool direct = !streaming && count <= kFewStrands && pitch == row;
  for (int64_t begin = 0; begin < length; begin += step) {
    int64_t rows = least(step, length - begin);
    char* target = direct ? woven + begin * pitch : tile;
    with_word(size, [&](auto word) { weave_tile<decltype(word)>(target, strands, count, begin, rows); });
    if (direct) continue;
    if (pitch == row)
      move_bytes(woven + begin * pitch, tile, rows * row, streaming);
    else
      move_rows(woven + begin * pitch, tile, row, {1, 0, 0}, {rows, row, pitch}, streaming);
  }
}

void unweave(char* woven, int64_t pitch, char* const* strands, int count, int64_t length, int size, bool streaming) {
  alignas(kLine) char tile[kUnweaveTile + kLine * kMaxStrands];
  int64_t bytes = least(kUnweaveTile / count / kLine * kLine, 4096), step = bytes / size;
  int64_t row = bytes + kLine;  // the padding keeps the tile's rows out of each other's cache sets
  const bool direct = !streaming && count <= kFewStrands;
  for (int64_t begin = 0; begin < length; begin += step) {
    int64_t rows = least(step, length - begin);
    char* targets[kMaxStrands];
    for (int j = 0; j < count; ++j) targets[j] = direct && strands[j] ? strands[j] + begin * size : tile + j * row;
    with_word(size, [&](auto word) { unweave_tile<decltype(word)>(targets, woven + begin * pitch, pitch, count, rows); });
    for (int j = 0; j < count && !direct; ++j)
      if (strands[j]) move_bytes(strands[j] + begin * size, targets[j], rows * size, streaming);
  }
}

}  // namespace distcomm::INSTRUCTION_SET
