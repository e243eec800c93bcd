// The inner loop for sums whose results do not lie side by side in the source. Each gets a lane, so each keeps its order.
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

template <class From>
void add_copies(char* totals, const char* src, const int64_t* offsets, int64_t count, Dim copies) {
  constexpr int kSize = sizeof(typename From::Wide), kLanes = kVectorBytes / kSize;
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
