// Transposes words in registers.
#pragma once

#include <type_traits>

#include "loops/shuffle.h"

namespace distcomm::INSTRUCTION_SET {

// A square has rows of 16 bytes, within which shuffles are cheap. A wider vector holds several, one below the other.
template <int kSize, int kSquares = 1>
struct Square {
  static constexpr int kSide = 16 / kSize;
  using Word =
      std::conditional_t<kSize == 1, uint8_t,
                         std::conditional_t<kSize == 2, uint16_t, std::conditional_t<kSize == 4, uint32_t, uint64_t>>>;
  using Row = Vector<Word, kSquares * 16 / sizeof(Word)>;

  template <int kFirst>
  struct Zip {
    static constexpr Word at(int lane) {
      return lane / kSide * kSide + kFirst + lane % kSide / 2 + lane % 2 * kSquares * kSide;
    }
  };

  template <class From>
  static ALWAYS_INLINE Row read(From from, int r) {
#ifdef __AVX2__
    if constexpr (kSquares == 2) return (Row)_mm256_set_m128i(load<__m128i>(from(r + kSide)), load<__m128i>(from(r)));
#endif
    return load<Row>(from(r));
  }

  // Reads kSquares * kSide rows and writes kSide. log2(kSide) perfect shuffles transpose a square.
  template <class From, class To>
  static ALWAYS_INLINE void transpose(From from, To to) {
    Row rows[kSide], next[kSide];
#pragma GCC unroll 16
    for (int r = 0; r < kSide; ++r) rows[r] = read(from, r);
    if constexpr (kSide > 1) {
#pragma GCC unroll 4
      for (int pass = 1; pass < kSide; pass *= 2) {
#pragma GCC unroll 8
        for (int r = 0; r < kSide / 2; ++r) {
          next[2 * r] = shuffle<Zip<0>>(rows[r], rows[r + kSide / 2]);
          next[2 * r + 1] = shuffle<Zip<kSide / 2>>(rows[r], rows[r + kSide / 2]);
        }
#pragma GCC unroll 16
        for (int r = 0; r < kSide; ++r) rows[r] = next[r];
      }
    }
#pragma GCC unroll 16
    for (int r = 0; r < kSide; ++r) store(to(r), rows[r]);
  }
};

}  // namespace distcomm::INSTRUCTION_SET
