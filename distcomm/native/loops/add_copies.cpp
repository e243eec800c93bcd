// The inner loops for sums of real floats. Each result gets a lane, so each keeps its order.
#include "loops/loops.h"
#include "loops/numbers.h"
#include "loops/tuning.h"

namespace distcomm::INSTRUCTION_SET {
namespace {

template <class From, int N>
ALWAYS_INLINE void add_lanes(char* totals, const char* src, const int64_t* offsets, Dim copies) {
  using Stored = typename From::Stored;
  auto total = load<Vector<typename From::Wide, N>>(totals);
  int64_t own[N];
  for (int lane = 0; lane < N; ++lane) own[lane] = offsets[lane];
  for (int64_t copy = 0; copy < copies.extent; ++copy, src += copies.src) {
    Vector<Stored, N> stored;
#pragma GCC unroll 8
    for (int lane = 0; lane < N; ++lane) stored[lane] = load<Stored>(src + own[lane]);
    total += From::template widen<N>(stored);
  }
  store(totals, total);
}

// Memory is quickest when fetched in order, so copies that lie end to end are prefetched so, not as they are read.
struct Prefetcher {
  uintptr_t next;
  bool on;

  ALWAYS_INLINE void advance(int64_t bytes) {
    for (int64_t line = 0; on && line < bytes; line += kLine) prefetch_far((const char*)next, line);
    next += bytes;
  }
};

// Adds `kChains` vectors of each copy, starting at element `at`. The chains do not wait for each other.
template <class From, int N, int kChains>
ALWAYS_INLINE void add_vectors(char* to, const char* totals, const char* src, int64_t at, Dim copies,
                               Prefetcher& fetch) {
  using Stored = Vector<typename From::Stored, N>;
  using Wide = Vector<typename From::Wide, N>;
  Wide sums[kChains];
  for (int chain = 0; chain < kChains; ++chain)
    sums[chain] = load<Wide>(totals + at * (sizeof(Wide) / N) + chain * sizeof(Wide));
  src += at * (sizeof(Stored) / N);
#pragma GCC unroll 2
  for (int64_t copy = 0; copy < copies.extent; ++copy, src += copies.src) {
    fetch.advance(kChains * sizeof(Stored));
    for (int chain = 0; chain < kChains; ++chain)
      sums[chain] += From::template widen<N>(load<Stored>(src + chain * sizeof(Stored)));
  }
  for (int chain = 0; chain < kChains; ++chain) store(to + chain * sizeof(Wide), sums[chain]);
}

// The last vector may overlap the one before it, so it is summed before that is stored.
template <class From, int N>
ALWAYS_INLINE void add_row(char* totals, const char* src, int64_t length, Dim copies, Prefetcher fetch) {
  constexpr int kSize = sizeof(typename From::Wide);
  char last[N * kSize] = {};
  if (Prefetcher again = fetch; length % N) add_vectors<From, N, 1>(last, totals, src, length - N, copies, again);
  int64_t at = 0;
  for (; at + 4 * N <= length; at += 4 * N)
    add_vectors<From, N, 4>(totals + at * kSize, totals, src, at, copies, fetch);
  for (; at + N <= length; at += N) add_vectors<From, N, 1>(totals + at * kSize, totals, src, at, copies, fetch);
  if (length % N) memcpy(totals + (length - N) * kSize, last, sizeof last);
}

// Each lane is a subtotal. Those of the copies that are left over are the last lanes of a turn that ends with the line.
template <class From, int N, int kSubtotals>
void add_lines_in(char* totals, const char* src, const int64_t* offsets, int64_t count, Dim lines, int64_t copies) {
  using Stored = typename From::Stored;
  using Wide = typename From::Wide;
  constexpr int kVectors = kSubtotals / N;
  const int left = copies % kSubtotals;
  const int64_t ahead = lines.extent > 1 ? kAhead / 4 : tuning.software_prefetch ? kAhead : 0;
  for (int64_t row = 0; row < count; ++row) {
    Vector<Wide, N> sums[kVectors], left_over[kVectors];
    for (int part = 0; part < kVectors; ++part) sums[part] = left_over[part] = -Vector<Wide, N>{};
    const char* line = src + offsets[row];
    auto add_turn = [&](auto& to, int64_t at) {
      for (int part = 0; part < kVectors; ++part)
        to[part] += From::template widen<N>(load<Vector<Stored, N>>(line + (at + part * N) * sizeof(Stored)));
    };
    for (int64_t number = 0; number < lines.extent; ++number, line += lines.src) {
      for (int64_t at = 0; at + kSubtotals <= copies; at += kSubtotals) {
        if (ahead) prefetch(line, at * sizeof(Stored) + ahead);
        add_turn(sums, at);
      }
      if (left) add_turn(left_over, copies - kSubtotals);
    }
    Wide total = sums[0][0], last[kSubtotals];
#pragma GCC unroll 32
    for (int lane = 1; lane < kSubtotals; ++lane) total += sums[lane / N][lane % N];
    for (int part = 0; left && part < kVectors; ++part) store((char*)(last + part * N), left_over[part]);
    for (int lane = kSubtotals - left; lane < kSubtotals; ++lane) total += last[lane];
    store(totals + row * sizeof(Wide), load<Wide>(totals + row * sizeof(Wide)) + total);
  }
}

template <class From>
void add_lines(char* totals, const char* src, const int64_t* offsets, int64_t count, Dim lines, int64_t copies,
               int subtotals) {
  constexpr int kLanes = kVectorBytes / sizeof(typename From::Wide);
  (subtotals == 8 ? add_lines_in<From, kLanes, 8> : add_lines_in<From, kLanes, 32>)(totals, src, offsets, count, lines,
                                                                                    copies);
}

template <class From>
void add_copies(char* totals, const char* src, const int64_t* offsets, int64_t count, int64_t length, Dim copies) {
  constexpr int kSize = sizeof(typename From::Wide), kLanes = kVectorBytes / kSize;
  if (length > 1) {
    // A row prefetches a later one or, if it is alone, the copies that follow.
    const int64_t bytes = length * sizeof(typename From::Stored), skipped = 1 + kAhead / (bytes * copies.extent);
    int64_t ahead = copies.extent * copies.src;
    for (int64_t row = 0; row < count; ++row) {
      if (row + skipped < count) ahead = offsets[row + skipped] - offsets[row];
      const Prefetcher fetch{(uintptr_t)src + offsets[row] + ahead, copies.src == bytes};
      add_row<From, kLanes>(totals + row * length * kSize, src + offsets[row], length, copies, fetch);
    }
    return;
  }
  if (count <= kLanes / 2 && kSize == sizeof(typename From::Stored))
    return add_lanes<From, kLanes / 2>(totals, src, offsets, copies);
  for (int64_t at = 0; at < count; at += kLanes) {
    for (int lane = 0; lane < kLanes && at + 2 * kLanes + lane < count; ++lane)
      for (int64_t ahead = 0; ahead < least(copies.extent * copies.src, 512); ahead += kLine)
        prefetch(src, offsets[at + 2 * kLanes + lane] + ahead);
    add_lanes<From, kLanes>(totals + at * kSize, src, offsets + at, copies);
  }
}

}  // namespace

Sums find_sums(Number from) {
  switch (from) {
    case Number::f16:
      return {add_copies<Half>, add_lines<Half>};
    case Number::bf16:
      return {add_copies<Brain>, add_lines<Brain>};
    case Number::f32:
      return {add_copies<Plain<float>>, add_lines<Plain<float>>};
    case Number::f64:
      return {add_copies<Plain<double>>, add_lines<Plain<double>>};
    default:
      return {};
  }
}

}  // namespace distcomm::INSTRUCTION_SET
