// Sums over the copies that tile made, adding in the CPU's order.
// engines/cuda_sums.py writes the table, and defines VARIANT as the elements' Number, plus the flags that hold.
#include "places.cuh"
#include "numbers.cuh"

constexpr int kInTeams = 256, kShortChains = 512, kNumber = VARIANT % kInTeams;
constexpr int kFetchedWords = 64;  // the table has at least as many

struct Sum {
  i64 src_slot, src_offset, dst_slot, dst_offset, count;
  i64 width;  // the elements that a block takes at a time
};
struct Alone : Sum {
  i64 grain, copies;
  Walk walk;  // by elements; then each copy's distance
};
// A term is a turn of a line, or the copies that a line has left over.
struct Part {
  i64 terms[2][2];  // where each kind begins and ends
};
struct InTeams : Sum {
  i64 subtotals, left, turns, parts;
  i64 stride;  // between a line's copies
  i64 grain;   // 0 if there are no walks
  i64 element_axes, copy_axes, element_walk, term_walks[2], part_list, scratch;  // where each is, in words

  template <class What>
  __device__ __forceinline__ What* at(i64 word) const { return (What*)((i64*)this + word); }
};

template <class T, class Total>
DEVICE T rounded(Total total) {
  T result;
  narrow(total, result);
  return result;
}

// A thread adds up all copies of N elements. Those past the end repeat the last.
template <class T, bool kAligned>
DEVICE void sum_alone(const Alone& table, char* dst, const char* src) {
  using Total = decltype(widen(T{}));
  constexpr int N = sizeof(Total) <= 4 ? 8 : 32 / sizeof(Total);
  const u32 begin = blockIdx.x * table.width, end = min(table.count, begin + table.width);
  const i64* distances = table.walk.after();
#pragma unroll 1
  for (u32 first = begin + threadIdx.x; first < end; first += N * kThreads) {
    const Places<N> at(table.walk, [&](int k) { return min(first + k * kThreads, end - 1); });
    auto term = [&](const char* copy, int k) { return widen(kAligned ? *(const T*)(copy + (int)at.src[k]) : read<T>(copy + (int)at.src[k])); };
    // The first term is taken here: CUDA 13.0's assembler drops additions from an unrolled loop that tests for it.
    Total total[N];
#pragma unroll
    for (int k = 0; k < N; ++k) total[k] = term(src, k);
#pragma unroll 2
    for (int copy = 1; copy < (int)table.copies; ++copy)
#pragma unroll
      for (int k = 0; k < N; ++k) total[k] = combine(kSum, total[k], term(src + distances[copy], k));
#pragma unroll
    for (int k = 0; k < N; ++k)
      if (char* target = dst + (int)at.dst[k]; first + k * kThreads < end)
        kAligned ? void(*(T*)target = rounded<T>(total[k])) : write(target, rounded<T>(total[k]));
  }
}

// A chain's additions must follow each other, but its loads need not. So each chain has a team of threads that put its
// terms in shared memory, and the first of them adds those up while the next terms are on their way.
template <class Total>
struct Team {
  int member, members;
  Total* terms;

  // Every thread of the block calls this, with the same range. load(held, term) reads every `members`-th from there.
  template <class T, int N, class Index, class Load>
  __device__ __forceinline__ Total add(Index begin, Index end, bool active, Load load) const {
    T held[N] = {};
    Total total{};
#pragma unroll 1
    for (Index next = begin, added = begin; added < end; added = min(next, end), next += N * members) {
      const int some = min(next, end) - added;
      if (active && next + member < end) load(held, next + member);
      if (active && member == 0 && some) {
        total = added > begin ? combine(kSum, total, terms[0]) : terms[0];
#pragma unroll 8
        for (int term = 1; term < some; ++term) total = combine(kSum, total, terms[term]);
      }
      if (next >= end) break;
      if (members > 1 && some) __syncthreads();
#pragma unroll
      for (int k = 0; k < N; ++k)
        if (active) terms[k * members + member] = widen(held[k]);
      if (members > 1) __syncthreads();
    }
    return total;
  }
};

// The sum that subtotal `own` of an element makes of one kind of term.
template <class T, int N, bool kWalks, class Total>
DEVICE Total add_terms(const InTeams& table, const Part& part, int kind, const Team<Total>& team, const char* src, int own, bool active) {
  if constexpr (kWalks) {
    constexpr int kAtOnce = N < 4 ? N : 4;  // places, which take registers
    const Walk& walk = *table.at<Walk>(table.term_walks[kind]);
    const u32 end = part.terms[kind][1];
    src += (kind * table.turns * table.subtotals + own) * table.stride;
    return team.template add<T, N, u32>(part.terms[kind][0], end, active, [&](T* held, u32 term) {
#pragma unroll
      for (int k = 0; k < N; k += kAtOnce) {
        const Places<kAtOnce> at(walk, [&](int more) { return min(term + (k + more) * team.members, end - 1); });
#pragma unroll
        for (int more = 0; more < kAtOnce; ++more) held[k + more] = *(const T*)(src + (int)at.src[more]);
      }
    });
  } else {
    return team.template add<T, 1, u64>(part.terms[kind][0], part.terms[kind][1], active, [&](T* held, u64 term) {
      const u64 line = kind ? term : term / table.turns, turn = kind ? (term + 1) * table.turns : term;
      *held = read<T>(src + offsets(table.at<i64>(table.copy_axes), turn * table.subtotals + line * table.left + own).src);
    });
  }
}

// Whether this is the last of `blocks` to get here. It then sees what they have fenced, and the counter is 0 again.
DEVICE bool arrives_last(u32* counter, u32 blocks) {
  __syncthreads();
  const bool last = threadIdx.x == 0 && atomicInc(counter, blocks - 1) == blocks - 1;
  if (last) __threadfence();
  return __syncthreads_or(last);
}

// A block takes one part of `width` elements at a time. The scratch holds each part's sums, and then the counters.
template <class T, int N, bool kWalks, class Total>
DEVICE void sum_in_teams(const InTeams& table, char* dst, const char* src, Total* terms, Total (*sums)[kThreads]) {
  const u32 subtotals = table.subtotals, teams = table.width * subtotals, number = threadIdx.x % teams, own = number % subtotals;
  const int members = kThreads / teams;
  const Team<Total> team{int(threadIdx.x / teams), members, terms + number * (N * members + 1)};  // padded over the banks
  const u32 parts = table.parts, blocks = gridDim.x / parts;
  const Part& part = table.at<Part>(table.part_list)[blockIdx.x / blocks];
#pragma unroll 1
  for (u64 begin = blockIdx.x % blocks * table.width; begin < table.count; begin += blocks * table.width) {
    const u64 index = begin + number / subtotals;
    const bool active = index < table.count && team.member < members, leads = active && team.member == 0 && own == 0;
    auto place = [&]() -> Offsets {
      if (!kWalks) return offsets(table.at<i64>(table.element_axes), index);
      const Places<1> at(*table.at<Walk>(table.element_walk), [&](int) { return index; });
      return {(int)at.src[0], (int)at.dst[0]};
    };
    const u32 left = part.terms[1][1] > part.terms[1][0] ? table.left : 0;
#pragma unroll 1
    for (int kind = 0; kind <= (left > 0); ++kind) {
      const Total sum = add_terms<T, N, kWalks>(table, part, kind, team, src + place().src, own, active && (!kind || own < left));
      if (team.member == 0) sums[kind][number] = sum;
      __syncthreads();
    }
    Total total = sums[0][number];
    if (leads) {
#pragma unroll 8
      for (u32 other = 1; other < subtotals; ++other) total = combine(kSum, total, sums[0][number + other]);
#pragma unroll 4
      for (u32 other = 0; other < left; ++other) total = combine(kSum, total, sums[1][number + other]);
    }
    if (parts > 1) {  // then each block has one turn of this loop
      const u32 count = table.count;
      Total* scratch = table.at<Total>(table.scratch);
      if (leads) scratch[blockIdx.x / blocks * count + index] = total, __threadfence();
      if (!arrives_last((u32*)(scratch + (parts * count + 3) / 4 * 4) + blockIdx.x % blocks, parts)) return;
      total = team.template add<Total, N, u32>(0, parts, active && own == 0, [&](Total* held, u32 first) {
#pragma unroll
        for (int k = 0; k < N; ++k) held[k] = scratch[min(first + k * members, parts - 1) * count + (u32)index];
      });
    }
    if (leads) write(dst + place().dst, rounded<T>(total));
    __syncthreads();
  }
}

template <class T>
DEVICE void sum_in_teams(const InTeams& table, char* dst, const char* src) {
  using Total = decltype(widen(T{}));
  constexpr int N = (sizeof(Total) <= 4 ? 16 : 64 / sizeof(Total)) / (VARIANT & kShortChains ? 2 : 1);  // loads in flight
  __shared__ Total terms[(N + 1) * kThreads], sums[2][kThreads];
  if (table.grain && (table.grain | (u64)src) % alignof(T) == 0)
    sum_in_teams<T, N, true>(table, dst, src, terms, sums);
  else
    sum_in_teams<T, 1, false>(table, dst, src, terms, sums);
}

extern "C" __global__ void __launch_bounds__(kThreads, 4) distcomm_sum(Sum* table, const NOT_COPIED Addresses addresses) {
  if (VARIANT >= kInTeams) fetch_words((const i64*)table, kFetchedWords);
  char* dst = locate(addresses, table->dst_slot, table->dst_offset);
  const char* src = locate(addresses, table->src_slot, table->src_offset);
  if (!dst) return;
  auto visit = [&](auto value) {
    using T = decltype(value);
    if constexpr (VARIANT >= kInTeams)
      sum_in_teams<T>(*(const InTeams*)table, dst, src);
    else if (const Alone& alone = *(const Alone*)table; (alone.grain | (u64)dst | (u64)src) % alignof(T))
      sum_alone<T, false>(alone, dst, src);
    else
      sum_alone<T, true>(alone, dst, src);
  };
  is_float(kNumber) ? with_float(kNumber, visit) : with_other(kNumber, visit);
}
