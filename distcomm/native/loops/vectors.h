// Vectors in the compiler's portable notation, which it maps to SSE2, AVX2 or NEON.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#define ALWAYS_INLINE inline __attribute__((always_inline))

namespace distcomm::INSTRUCTION_SET {

#ifdef __AVX2__
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif
constexpr int kLine = 64;
constexpr int64_t kAhead = 2048;  // bytes by which dense reads are prefetched

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N>
using Vector = typename VectorOf<T, N>::type;

using DoubleWord = Vector<long long, 2>;

template <class T>
ALWAYS_INLINE T load(const char* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
ALWAYS_INLINE void store(char* to, T value) {
  memcpy(to, &value, sizeof value);
}

// `to` is aligned to the vector's size.
template <class V>
ALWAYS_INLINE void stream(char* to, V value) {
#ifdef __SANITIZE_ADDRESS__
  store(to, value);  // the sanitizer does not see the stores below
#endif
#ifdef __AVX2__
  if constexpr (sizeof value == 32) return _mm256_stream_si256((__m256i*)to, (__m256i)value);
#endif
#ifdef __x86_64__
  if constexpr (sizeof value == 16) return _mm_stream_si128((__m128i*)to, (__m128i)value);
  if constexpr (sizeof value == 4) return _mm_stream_si32((int*)to, (int)value);
#endif
  store(to, value);
}

// Prefetching never faults, so `ahead` may point past the end of the data.
ALWAYS_INLINE void prefetch(const char* from, int64_t ahead) {
  __builtin_prefetch((const char*)((uintptr_t)from + ahead));
}
// Into the second-level cache only, for lines so far ahead that they would crowd the first.
ALWAYS_INLINE void prefetch_far(const char* from, int64_t ahead) {
  __builtin_prefetch((const char*)((uintptr_t)from + ahead), 0, 2);
}
// Takes the line from whichever core last read it, which a plain prefetch would leave for the store to wait on.
ALWAYS_INLINE void prefetch_to_write(const char* to, int64_t ahead) {
  __builtin_prefetch((char*)((uintptr_t)to + ahead), 1);
}

ALWAYS_INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

ALWAYS_INLINE int64_t bytes_to_line(const char* at) { return -(uintptr_t)at % kLine; }

}  // namespace distcomm::INSTRUCTION_SET
