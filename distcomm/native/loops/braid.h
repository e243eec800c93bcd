// Weaves an odd number of strands. In 16 bytes of a strand, no two elements then land in the same lane of the woven
// vectors, so one shuffle for each strand and some blends do. The halves of a 32-byte vector do this side by side.
#pragma once

#include "loops/shuffle.h"

namespace distcomm::INSTRUCTION_SET {

// For three strands of wide elements, the compiler's own shuffles are as good.
template <class T, int kCount>
constexpr bool kBraids = kVectorBytes == 32 && kCount % 2 && sizeof(T) <= (kCount > 3 ? 8 : 2);

template <class T, int kCount>
class Braid;

#ifdef __AVX2__
template <class T, int kCount>
class Braid {
 public:
  // Both return how many elements of each strand they moved: those that fill whole vectors.
  static ALWAYS_INLINE int64_t weave(char* woven, const char* const* strands, int64_t length) {
    int64_t i = 0;
    for (; i + kLanes <= length; i += kLanes)
      weave_vectors(woven + i * kCount * sizeof(T), strands, i * sizeof(T), Each());
    return i;
  }
  static ALWAYS_INLINE int64_t unweave(char* const* strands, const char* woven, int64_t length) {
    int64_t i = 0;
    for (; i + kLanes <= length; i += kLanes)
      unweave_vectors(strands, i * sizeof(T), woven + i * kCount * sizeof(T), Each());
    return i;
  }

 private:
  static constexpr int kHalf = 16 / sizeof(T), kLanes = 2 * kHalf;
  using Lanes = Vector<T, kLanes>;
  template <int... kIndex>
  using Indices = std::integer_sequence<int, kIndex...>;
  using Each = std::make_integer_sequence<int, kCount>;

  template <int kStrand>
  struct FromWoven {
    static constexpr T at(int lane) { return lane / kHalf * kHalf + (lane * kCount + kStrand) % kHalf; }
  };
  template <int kStrand>
  struct ToWoven {
    static constexpr T at(int lane) {
      T from = 0;
      while (FromWoven<kStrand>::at(from) != (T)lane) ++from;
      return from;
    }
  };
  // Takes from the second vector the lanes that woven vector kWoven has of strand kStrand.
  template <int kWoven, int kStrand>
  struct Blend {
    static constexpr T at(int lane) { return lane + ((kWoven * kHalf + lane % kHalf) % kCount == kStrand) * kLanes; }
  };

  template <int kWoven, int... kStrand>
  static ALWAYS_INLINE void store_woven(__m128i* to, const Lanes* strands, Indices<kStrand...>) {
    Lanes woven = strands[0];
    ((woven = shuffle<Blend<kWoven, kStrand>>(woven, strands[kStrand])), ...);
    _mm256_storeu2_m128i(to + kCount + kWoven, to + kWoven, (__m256i)woven);
  }
  template <int... kIndex>
  static ALWAYS_INLINE void weave_vectors(char* to, const char* const* from, int64_t at, Indices<kIndex...> each) {
    const Lanes strands[] = {shuffle<ToWoven<kIndex>>(load<Lanes>(from[kIndex] + at), Lanes{})...};
    (store_woven<kIndex>((__m128i*)to, strands, each), ...);
  }

  template <int kStrand, int... kWoven>
  static ALWAYS_INLINE Lanes strand_of(const Lanes* woven, Indices<kWoven...>) {
    Lanes strand = woven[0];
    ((strand = shuffle<Blend<kWoven, kStrand>>(strand, woven[kWoven])), ...);
    return shuffle<FromWoven<kStrand>>(strand, strand);
  }
  template <int... kIndex>
  static ALWAYS_INLINE void unweave_vectors(char* const* to, int64_t at, const char* from, Indices<kIndex...> each) {
    const auto* halves = (const __m128i*)from;
    const Lanes woven[] = {(Lanes)_mm256_loadu2_m128i(halves + kCount + kIndex, halves + kIndex)...};
    (store(to[kIndex] + at, strand_of<kIndex>(woven, each)), ...);
  }
};
#endif

}  // namespace distcomm::INSTRUCTION_SET
