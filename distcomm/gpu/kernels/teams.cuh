// How threads, and blocks, share one sum without changing its order. It needs places.cuh and numbers.cuh.

// What changes no sum, not even -0.
template <class T>
DEVICE T nothing(T) {
  return {};
}
DEVICE float nothing(float) { return -0.f; }
DEVICE double nothing(double) { return -0.; }
template <class T>
DEVICE Complex<T> nothing(Complex<T>) {
  return {nothing(T{}), nothing(T{})};
}

template <class Total, int N>
struct alignas(16) Batch {
  Total terms[N];
};

// A chain's additions must follow each other, but its loads need not. So each chain has a team of threads that put its
// terms in shared memory, a batch each, and the first of them adds those up while the next terms are on their way.
template <class Total, int N>
struct Team {
  int member, members;
  Batch<Total, N>* batches;

  // Every thread of the block calls this, with the same range. load(held, term) reads N terms from there on, and may
  // read anything in place of those past the end.
  template <class T, class Index, class Load>
  __device__ __forceinline__ Total add(Index begin, Index end, bool active, Load load) const {
    Total total = begin < end ? nothing(Total{}) : Total{};
    auto add_batches = [&](int count) {
#pragma unroll 2
      for (int at = 0; at < count; ++at) {
        const Batch<Total, N> batch = batches[at];
#pragma unroll
        for (int k = 0; k < N; ++k) total = combine(kSum, total, batch.terms[k]);
      }
    };
    int count = 0;
#pragma unroll 1
    for (Index next = begin; next < end; next += N * members) {
      T held[N];
      load(held, next + N * member);
      add_batches(count);
      if (members > 1 && next > begin) __syncthreads();
      const int some = min(end - next, Index(N * members));
      Batch<Total, N> batch;
#pragma unroll
      for (int k = 0; k < N; ++k) batch.terms[k] = k < some - N * member ? widen(held[k]) : nothing(total);
      if (active) batches[member] = batch;
      count = active && member == 0 ? (some + N - 1) / N : 0;
      if (members > 1) __syncthreads();
    }
    add_batches(count);
    return total;
  }
};

DEVICE void fence() {
#if __CUDA_ARCH__ >= 700
  asm volatile("fence.acq_rel.gpu;" ::: "memory");
#else
  __threadfence();
#endif
}

// Whether this is the last of `blocks` to get here. It then sees what they have written, and the counter is 0 again.
DEVICE bool arrives_last(u32* counter, u32 blocks) {
  __syncthreads();
  const bool last = threadIdx.x == 0 && (fence(), atomicInc(counter, blocks - 1)) == blocks - 1;
  if (last) fence();
  return __syncthreads_or(last);
}
