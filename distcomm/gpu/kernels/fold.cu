// The GPU's reduce engine: folds dense slots of staging memory in order, 16 bytes of each to a thread.
// gpu/tables.py writes the table, and puts the sources' Number in VARIANT.
// Each header uses those before it, and the blank lines keep clang-format from sorting them.
#include "places.cuh"

#include "numbers.cuh"

struct Fold {
  i64 target, count, op, writes, divisor, sources, source[1];
};

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T lane[N];
};

template <class From, class To>
DEVICE void fold(const Fold& table) {
  constexpr int N = 16 / sizeof(From);
  const i64 at = (i64)blockIdx.x * kThreads + threadIdx.x;
  if (at * N >= table.count) return;
  const int op = table.op, divisor = table.divisor;
  const i64* sources = table.source;
  decltype(widen(From{})) total[N];
  Vector<From, N> stored = ((const Vector<From, N>*)sources[0])[at];  // outside the loop, for the reason in sum.cu
#pragma unroll
  for (int i = 0; i < N; ++i) total[i] = widen(stored.lane[i]);
  for (int s = 1; s < table.sources; ++s) {
    stored = ((const Vector<From, N>*)sources[s])[at];
#pragma unroll
    for (int i = 0; i < N; ++i) total[i] = combine(op, total[i], widen(stored.lane[i]));
  }
  Vector<To, N> result;
#pragma unroll
  for (int i = 0; i < N; ++i) narrow(divisor == 1 ? total[i] : share(total[i], divisor), result.lane[i]);
  ((Vector<To, N>*)table.target)[at] = result;
}

extern "C" __global__ void __launch_bounds__(kThreads)
    distcomm_fold(const Fold* resident, const NOT_COPIED Addresses addresses) {
  const Fold* table = kRiding ? (const Fold*)addresses.riders() : resident;
  const int reads = (u64)VARIANT & 0xff, writes = number_of(table->writes);
  if (is_float(reads))
    with_float(reads,
               [&](auto from) { with_float(writes, [&](auto to) { fold<decltype(from), decltype(to)>(*table); }); });
  else
    with_other(reads, [&](auto both) { fold<decltype(both), decltype(both)>(*table); });
}
