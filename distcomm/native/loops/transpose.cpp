// The copy engine's inner loop for a transposed matrix that the cache can hold, straight from one side to the other.
#include "loops/loops.h"
#include "loops/square.h"

namespace distcomm::INSTRUCTION_SET {
namespace {

constexpr int kPanel = 128;  // rows of the source, whose half-read lines must stay in the first-level cache

// Writes kHeight rows of the target, from column `begin` to `end`, and fetches what lies `ahead` of them.
template <int kSize, int kHeight>
__attribute__((noinline)) void transpose_rows(char* dst, const char* src, int64_t dst_pitch, int64_t src_pitch,
                                              int64_t begin, int64_t end, int64_t ahead) {
  using Block = Square<kSize, kVectorBytes / 16>;
  constexpr int kWidth = kVectorBytes / kSize;
  const auto move = [&](int64_t column) __attribute__((always_inline)) {
    const char* from = src + column * src_pitch;
    char* to = dst + column * kSize;
#pragma GCC unroll 2
    for (int row = 0; row < kHeight; row += Block::kSide)
      Block::transpose([&](int r) { return from + r * src_pitch + row * kSize; },
                       [&](int r) { return to + (row + r) * dst_pitch; });
  };
  const auto fetch = [&](int64_t column) {
    for (int r = 0; r < kHeight; ++r) prefetch_to_write(dst + column * kSize, r * dst_pitch + ahead);
  };
  int64_t at = begin;
  // Blocks of wide words are too little work for a turn of the loop.
  for (; kSize >= 8 && at + kLine / kSize <= end; at += kLine / kSize) {
    fetch(at);
    for (int column = 0; column < kLine / kSize; column += kWidth) move(at + column);
  }
  for (; at < end; at += kWidth) {
    if (at * kSize % kLine == 0) fetch(at);
    move(least(at, end - kWidth));  // the last block overlaps its neighbour
  }
}

template <int kSize>
void transpose_words(char* dst, const char* src, Dim along, Dim across) {
  constexpr int kSide = 16 / kSize, kTall = kSize < 4 ? kSide : 2 * kSide;
  for (int64_t begin = 0; begin < across.extent; begin += kPanel) {
    const int64_t end = least(begin + kPanel, across.extent);
    for (int64_t row = 0; row < along.extent;) {
      const bool tall = row + kTall <= along.extent;
      const int64_t first = least(row, along.extent - kSide), height = tall ? kTall : kSide;
      row = first + height;
      (tall ? transpose_rows<kSize, kTall>
            : transpose_rows<kSize, kSide>)(dst + first * along.dst, src + first * kSize, along.dst, across.src, begin,
                                            end, row < along.extent ? height * along.dst : 4 * kLine);
    }
  }
}

}  // namespace

void transpose(char* dst, const char* src, int size, Dim along, Dim across) {
  (size == 1   ? transpose_words<1>
   : size == 2 ? transpose_words<2>
   : size == 4 ? transpose_words<4>
   : size == 8 ? transpose_words<8>
               : transpose_words<16>)(dst, src, along, across);
}

}  // namespace distcomm::INSTRUCTION_SET
