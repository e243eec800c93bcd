// Sums over the copies that tile made, adding in the CPU's order.
// gpu/sums.py writes the table, and defines VARIANT as the elements' Number, plus the flags that hold.
// Each header uses those before it, and the blank lines keep clang-format from sorting them.
#include "places.cuh"

#include "numbers.cuh"

#include "teams.cuh"

constexpr int kInTeams = 256, kShortChains = 512, kEvenSteps = 1024, kNumber = VARIANT % kInTeams;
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
  i64 stride;                                                                    // between a line's copies
  i64 grain;                                                                     // 0 if there are no walks
  i64 element_axes, copy_axes, element_walk, term_walks[2], part_list, scratch;  // where each is, in words

  template <class What>
  __device__ __forceinline__ What* at(i64 word) const {
    return (What*)((i64*)this + word);
  }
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
    auto term = [&](const char* copy, int k) {
      return widen(kAligned ? *(const T*)(copy + (int)at.src[k]) : read<T>(copy + (int)at.src[k]));
    };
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

// The sum that subtotal `own` of an element makes of one kind of term. An inactive thread must be given a real chain.
template <class T, bool kWalks, class Total, int N>
DEVICE Total add_terms(const InTeams& table, const Part& part, int kind, const Team<Total, N>& team, const char* src,
                       int own, bool active) {
  if constexpr (kWalks) {
    const Walk& walk = *table.at<Walk>(table.term_walks[kind]);
    const u32 end = part.terms[kind][1], step = walk.src_step;
    src += (kind * table.turns * table.subtotals + own) * table.stride;
    __builtin_assume(__isGlobal(src));
    return team.template add<T, u32>(part.terms[kind][0], end, active, [&](T* held, u32 first) {
      auto term = [&](int k) { return min(first + k, end - 1); };
      if constexpr (VARIANT & kEvenSteps) {
#pragma unroll
        for (int k = 0; k < N; ++k) held[k] = *(const T*)(src + int(term(k) * step));
      } else {
        const Places<N> at(walk, term);
#pragma unroll
        for (int k = 0; k < N; ++k) held[k] = *(const T*)(src + (int)at.src[k]);
      }
    });
  } else {
    return team.template add<T, u64>(part.terms[kind][0], part.terms[kind][1], active, [&](T* held, u64 first) {
      const u64 term = min(first, (u64)part.terms[kind][1] - 1);
      const u64 line = kind ? term : term / table.turns, turn = kind ? (term + 1) * table.turns : term;
      *held =
          read<T>(src + offsets(table.at<i64>(table.copy_axes), turn * table.subtotals + line * table.left + own).src);
    });
  }
}

// A block takes one part of `width` elements at a time. The scratch holds each part's sums, and then the counters.
template <class T, int N, bool kWalks, class Total>
DEVICE void sum_in_teams(const InTeams& table, char* dst, const char* src, uint4* shared, Total (*sums)[kThreads]) {
  const u32 subtotals = table.subtotals, teams = table.width * subtotals, number = threadIdx.x % teams,
            own = number % subtotals;
  const int members = kThreads / teams;
  const int pitch = members * sizeof(Batch<Total, N>) / 16 | 1;  // an odd one spreads the teams over the banks
  const Team<Total, N> team{int(threadIdx.x / teams), members, (Batch<Total, N>*)(shared + number * pitch)};
  const u32 parts = table.parts, blocks = gridDim.x / parts;
  const Part& part = table.at<Part>(table.part_list)[blockIdx.x / blocks];
#pragma unroll 1
  for (u64 begin = blockIdx.x % blocks * table.width; begin < table.count; begin += blocks * table.width) {
    const u64 index = min(begin + number / subtotals, (u64)table.count - 1);
    const bool active = begin + number / subtotals == index && team.member < members,
               leads = active && team.member == 0 && own == 0;
    auto place = [&]() -> Offsets {
      if (!kWalks) return offsets(table.at<i64>(table.element_axes), index);
      const Places<1> at(*table.at<Walk>(table.element_walk), [&](int) { return index; });
      return {(int)at.src[0], (int)at.dst[0]};
    };
    const u32 left = part.terms[1][1] > part.terms[1][0] ? table.left : 0;
#pragma unroll 1
    for (int kind = 0; kind <= (left > 0); ++kind) {
      const bool has_one = !kind || own < left;
      const Total sum =
          add_terms<T, kWalks>(table, part, kind, team, src + place().src, has_one * own, active && has_one);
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
      if (leads) scratch[blockIdx.x / blocks * count + index] = total;
      if (!arrives_last((u32*)(scratch + (parts * count + 3) / 4 * 4) + blockIdx.x % blocks, parts)) return;
      total = team.template add<Total, u32>(0, parts, active && own == 0, [&](Total* held, u32 first) {
#pragma unroll
        for (int k = 0; k < N; ++k) held[k] = scratch[min(first + k, parts - 1) * count + (u32)index];
      });
    }
    if (leads) write(dst + place().dst, rounded<T>(total));
    __syncthreads();
  }
}

template <class T>
DEVICE void sum_in_teams(const InTeams& table, char* dst, const char* src) {
  using Total = decltype(widen(T{}));
  constexpr int N =
      (sizeof(Total) <= 4 ? 16 : 64 / sizeof(Total)) / (VARIANT & kShortChains ? 2 : 1);  // loads in flight
  __shared__ uint4 shared[(sizeof(Batch<Total, N>) / 16 + 1) * kThreads];
  __shared__ Total sums[2][kThreads];
  if (table.grain && (table.grain | (u64)src) % alignof(T) == 0)
    sum_in_teams<T, N, true>(table, dst, src, shared, sums);
  else
    sum_in_teams<T, 1, false>(table, dst, src, shared, sums);
}

extern "C" __global__ void __launch_bounds__(kThreads, 4)
    distcomm_sum(Sum* resident, const NOT_COPIED Addresses addresses) {
  const Sum* table = kRiding ? (const Sum*)addresses.riders() : resident;
  if (VARIANT & kInTeams) fetch_words((const i64*)table, kFetchedWords);
  char* dst = locate(addresses, table->dst_slot, table->dst_offset);
  const char* src = locate(addresses, table->src_slot, table->src_offset);
  if (!dst) return;
  auto visit = [&](auto value) {
    using T = decltype(value);
    if constexpr (VARIANT & kInTeams)
      sum_in_teams<T>(*(const InTeams*)table, dst, src);
    else if (const Alone& alone = *(const Alone*)table; (alone.grain | (u64)dst | (u64)src) % alignof(T))
      sum_alone<T, false>(alone, dst, src);
    else
      sum_alone<T, true>(alone, dst, src);
  };
  is_float(kNumber) ? with_float(kNumber, visit) : with_other(kNumber, visit);
}
