// The inner loops for sums of real floats. Each result gets a lane, so each keeps its order.
#include "loops.h"
#include "numbers.h"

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

// The last vector overlaps the one before it, so it is summed before that is stored.
template <class From, int N>
ALWAYS_INLINE void add_row(char* totals, const char* src, int64_t length, Dim copies) {
  using Stored = typename From::Stored;
  using Wide = typename From::Wide;
  auto sum_at = [&](int64_t at) {
    auto total = load<Vector<Wide, N>>(totals + at * sizeof(Wide));
    for (int64_t copy = 0; copy < copies.extent; ++copy)
      total += From::template widen<N>(load<Vector<Stored, N>>(src + copy * copies.src + at * (int64_t)sizeof(Stored)));
    return total;
  };
  const auto last = sum_at(length - N);
  for (int64_t at = 0; at < length - N; at += N) store(totals + at * sizeof(Wide), sum_at(at));
  store(totals + (length - N) * sizeof(Wide), last);
}

template <class From>
void add_copies(char* totals, const char* src, const int64_t* offsets, int64_t count, int64_t length, Dim copies) {
  constexpr int kSize = sizeof(typename From::Wide), kLanes = kVectorBytes / kSize;
  if (length > 1) {
    for (int64_t row = 0; row < count; ++row) {
      for (int64_t ahead = 0; row + 2 < count && ahead < least(copies.extent * copies.src, 2048); ahead += kLine)
        prefetch(src, offsets[row + 2] + ahead);
      add_row<From, kLanes>(totals + row * length * kSize, src + offsets[row], length, copies);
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

AddCopies* find_add_copies(Number from) {
  switch (from) {
    case Number::f16: return add_copies<Half>;
    case Number::bf16: return add_copies<Brain>;
    case Number::f32: return add_copies<Plain<float>>;
    case Number::f64: return add_copies<Plain<double>>;
    default: return nullptr;
  }
}

}  // namespace distcomm::INSTRUCTION_SET
