// Sums over the copies that tile made: a thread for each element of the result, adding in the CPU's order.
// engines/cuda.py writes the table, and defines VARIANT as the elements' Number.
#include "numbers.cuh"

struct Sum {
  i64 src_slot, src_offset, dst_slot, dst_offset, count, axes[1];  // then the axes of the copies
};

template <class T>
DEVICE void sum(const Sum& table, char* dst, const char* src) {
  const i64 *axes = table.axes, *copies = after_axes(axes), *innermost = after_axes(copies) - 3;
  const i64 extent = innermost[0], stride = innermost[1];
  i64 count = 1;
  for (int axis = 0; axis < copies[0]; ++axis) count *= copies[1 + 3 * axis];
  for (u64 index = (u64)blockIdx.x * kThreads + threadIdx.x; index < table.count; index += (u64)gridDim.x * kThreads) {
    const Offsets at = offsets(axes, index);
    decltype(widen(T{})) total{};
    for (u64 first = 0; first < count; first += extent) {
      const char* line = src + at.src + offsets(copies, first).src;
#pragma unroll 4
      for (i64 copy = 0; copy < extent; ++copy) {
        auto term = widen(read<T>(line + copy * stride));
        total = first || copy ? combine(kSum, total, term) : term;
      }
    }
    T result;
    narrow(total, result);
    write(dst + at.dst, result);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) distcomm_sum(const Sum* table, char* const* addresses) {
  char* dst = locate(addresses, table->dst_slot, table->dst_offset);
  const char* src = locate(addresses, table->src_slot, table->src_offset);
  if (!dst) return;
  auto visit = [&](auto value) { sum<decltype(value)>(*table, dst, src); };
  is_float(VARIANT) ? with_float(VARIANT, visit) : with_other(VARIANT, visit);
}
