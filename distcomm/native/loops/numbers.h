// How each dtype is held in memory (Stored), what it is combined in (Wide), and the conversions between the two.
#pragma once

#include <type_traits>

#include "loops/vectors.h"

namespace distcomm::INSTRUCTION_SET {

template <class T>
struct Plain {
  using Stored = T;
  using Wide = T;
  template <int N>
  static ALWAYS_INLINE Vector<T, N> widen(Vector<T, N> stored) {
    return stored;
  }
  template <int N, class V>
  static ALWAYS_INLINE Vector<T, N> narrow(V wide) {
    return __builtin_convertvector(wide, Vector<T, N>);
  }
};

// Any nonzero byte is true, as in NumPy.
struct Boolean : Plain<uint8_t> {
  template <int N>
  static ALWAYS_INLINE Vector<uint8_t, N> widen(Vector<uint8_t, N> stored) {
    return (Vector<uint8_t, N>)(stored != 0) & 1;
  }
};

// A double on its way to 16 bits is rounded to odd here, so that the second rounding is the only one that counts.
template <int N, class V>
ALWAYS_INLINE Vector<float, N> as_float(V wide) {
  using Mask = Vector<int32_t, N>;
  auto nearest = __builtin_convertvector(wide, Vector<float, N>);
  if constexpr (sizeof wide == sizeof nearest) {
    return nearest;
  } else {
    V back = __builtin_convertvector(nearest, V);
    Mask grew = __builtin_convertvector(wide < 0 ? back < wide : back > wide, Mask);
    Mask inexact = __builtin_convertvector(back != wide, Mask);
    return (Vector<float, N>)(((Mask)nearest + grew) | (inexact & 1));
  }
}

struct Brain {
  using Stored = uint16_t;
  using Wide = float;
  template <int N>
  static ALWAYS_INLINE Vector<float, N> widen(Vector<uint16_t, N> stored) {
#ifdef __AVX2__
    if constexpr (N == 8) return (Vector<float, N>)_mm256_slli_epi32(_mm256_cvtepu16_epi32((__m128i)stored), 16);
#endif
    return (Vector<float, N>)(__builtin_convertvector(stored, Vector<uint32_t, N>) << 16);
  }
  // The result is in the upper half of each lane.
  template <int N>
  static ALWAYS_INLINE Vector<uint32_t, N> round(Vector<float, N> value) {
    auto bits = (Vector<uint32_t, N>)value;
    return value != value ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1);
  }
  template <int N, class V>
  static ALWAYS_INLINE Vector<uint16_t, N> narrow(V wide) {
    return __builtin_convertvector(round<N>(as_float<N>(wide)) >> 16, Vector<uint16_t, N>);
  }
};

struct Half {
  using Stored = uint16_t;
  using Wide = float;
  template <int N>
  static ALWAYS_INLINE Vector<float, N> widen(Vector<uint16_t, N> stored) {
    using Floats = Vector<float, N>;
    using Bits = Vector<uint32_t, N>;
#ifdef __F16C__
    if constexpr (N == 8) return (Floats)_mm256_cvtph_ps((__m128i)stored);
#endif
    Bits bits = __builtin_convertvector(stored, Bits), magnitude = (bits & 0x7fff) << 13;
    Bits rebiased = (Bits)((Floats)magnitude * 0x1p112f);  // exact, for subnormals too
    return (Floats)((magnitude >= 0x7c00 << 13 ? magnitude | 0x7f800000 : rebiased) | (bits & 0x8000) << 16);
  }
  template <int N, class V>
  static ALWAYS_INLINE Vector<uint16_t, N> narrow(V wide) {
    using Floats = Vector<float, N>;
    using Bits = Vector<uint32_t, N>;
    Floats value = as_float<N>(wide);
#ifdef __F16C__
    if constexpr (N == 8) return (Vector<uint16_t, N>)_mm256_cvtps_ph((__m256)value, _MM_FROUND_TO_NEAREST_INT);
#endif
    Bits bits = (Bits)value, magnitude = bits & 0x7fffffff;
    Bits subnormal = (Bits)((Floats)magnitude + 0.5f) - 0x3f000000;  // the addition rounds to units of 2^-24
    Bits normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    Bits special = ((Bits)(magnitude > 0x7f800000) & 0x200) | 0x7c00;
    Bits half = magnitude >= 143 << 23 ? special : magnitude < 113 << 23 ? subnormal : normal;
    return __builtin_convertvector(half | (bits >> 16 & 0x8000), Vector<uint16_t, N>);
  }
};

}  // namespace distcomm::INSTRUCTION_SET
