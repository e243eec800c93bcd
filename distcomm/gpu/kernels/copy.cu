// The GPU's copy engine: one launch walks a whole table of runs. native/gpu/rows.cpp writes the table.
// Alignment is looked at here, since a table serves whatever addresses a call has.
// Each header uses those before it, and the blank lines keep clang-format from sorting them.
#include "places.cuh"

#include "numbers.cuh"

constexpr int kBlockBytes = 16 << 10, kCastBlock = 4096, kMaxStrands = 64, kMarkedRows = 32 * 32;
constexpr int kFetchedWords = 32;  // the table is padded by as many

enum Way { kDense, kStrided, kPieces, kCast, kWeave, kUnweave };

// VARIANT has a bit for each way and word size that the table uses. The code for the others is left out, which spares
// most of the compiling, and registers.
DEVICE constexpr bool used(int way, int size = 1) { return (u64)VARIANT >> 8 * way & size; }

struct Head {
  i64 way, src_slot, src_offset, dst_slot, dst_offset;
};
struct Dense : Head {
  i64 bytes, block_bytes;
};
struct Strided : Dense {
  i64 grain, vectors, fans;
  Walk walk;  // by bytes; then the fan's distances
};
struct InPieces : Dense {
  i64 grain, row_bytes, dense, pieces, shifts_source;
  i64 axes[1];  // then the pieces' offsets, their shifts, and the piece in which each block starts
};
struct Cast : Head {
  i64 count, from, to, axes[1];
};
struct Weave : Head {
  i64 size, count, length, wide, along, pitch, step, listed, axes[1];  // then each strand's slot and offset, if listed
};

template <class Visit>
DEVICE void with_word(u64 alignment, Visit visit) {
  alignment % 16 == 0  ? visit(uint4{})
  : alignment % 8 == 0 ? visit(u64{})
  : alignment % 4 == 0 ? visit(u32{})
  : alignment % 2 == 0 ? visit(u16{})
                       : visit(u8{});
}

// Exact for a block's few bytes.
struct Divisor {
  u32 value, reciprocal = 0xffffffffu / value + 1;
  __device__ __forceinline__ int into(u32 number) const { return value == 1 ? number : __umulhi(number, reciprocal); }
};

// Four loads are in flight before the first store.
template <class Word, class Load>
DEVICE void copy_words(Word* dst, int count, Load load) {
  for (int first = threadIdx.x; first < count; first += 4 * kThreads) {
    Word held[4];
#pragma unroll
    for (int k = 0; k < 4; ++k)
      if (first + k * kThreads < count) held[k] = load(first + k * kThreads);
#pragma unroll
    for (int k = 0; k < 4; ++k)
      if (first + k * kThreads < count) dst[first + k * kThreads] = held[k];
  }
}

DEVICE void copy_dense(char* dst, const char* src, int bytes) {
  if (dst == src) return;
  with_word(((u64)dst ^ (u64)src) % 4 ? 4 : (u64)dst ^ (u64)src, [&](auto word) {
    using Word = decltype(word);
    const int head = min(bytes, (int)(-(u64)dst % sizeof word)), count = (bytes - head) / sizeof word;
    const int tail = head + count * sizeof word + threadIdx.x, skew = (u64)(src + head) % sizeof word;
    const Word* words = (const Word*)(src + head - skew);
    if (!skew)
      copy_words((Word*)(dst + head), count, [&](int at) { return words[at]; });
    else if constexpr (sizeof word == 4)  // both words hold some of the source, so they can be read
      copy_words((Word*)(dst + head), count,
                 [&](int at) { return __funnelshift_r(words[at], words[at + 1], 8 * skew); });
    if (threadIdx.x < head) dst[threadIdx.x] = src[threadIdx.x];
    if (tail < bytes) dst[tail] = src[tail];
  });
}

template <class Store>
DEVICE void for_each_copy(const Strided& run, char* dst, Store store) {
  const i64* fan = run.walk.after();
  store(dst);
#pragma unroll 2
  for (int copy = 0; copy < (int)run.fans; ++copy) store(dst + fan[copy]);
}

// A thread reads the words of one vector of the destination, wherever they lie.
template <class Word>
DEVICE void gather_vectors(const Strided& run, char* dst, const char* src, u32 begin, u32 end) {
  constexpr int N = 16 / sizeof(Word);
#pragma unroll 1
  for (u32 first = begin + threadIdx.x * 16; first < end; first += kThreads * 16) {
    const Places<N> at(run.walk, [&](int k) { return first + k * (u32)sizeof(Word); });
    union {
      uint4 vector;
      Word words[N];
    } held;
#pragma unroll
    for (int k = 0; k < N; ++k) held.words[k] = *(const Word*)(src + (int)at.src[k]);
    for_each_copy(run, dst + (int)at.dst[0], [&](char* target) { *(uint4*)target = held.vector; });
  }
}

// A thread has N loads in flight. Those past the end repeat the last word.
template <class Word, int N = 4>
DEVICE void scatter_words(const Strided& run, char* dst, const char* src, u32 begin, u32 end) {
  constexpr u32 kSize = sizeof(Word), kApart = kThreads * kSize;
#pragma unroll 1
  for (u32 first = begin + threadIdx.x * kSize; first < end; first += N * kApart) {
    const Places<N> at(run.walk, [&](int k) { return min(first + k * kApart, end - kSize); });
    Word held[N];
#pragma unroll
    for (int k = 0; k < N; ++k) held[k] = *(const Word*)(src + (int)at.src[k]);
    for_each_copy(run, dst, [&](char* target) {
#pragma unroll
      for (int k = 0; k < N; ++k)
        if (first + k * kApart < end) *(Word*)(target + (int)at.dst[k]) = held[k];
    });
  }
}

DEVICE void copy_strided(const Strided& run, char* dst, const char* src, i64 block) {
  const u32 begin = block * run.block_bytes, end = min(run.bytes, begin + run.block_bytes);
  with_word(run.grain | (u64)dst | (u64)src, [&](auto word) {
    if constexpr (sizeof word < 16)
      if (run.vectors && (u64)dst % 16 == 0) return gather_vectors<decltype(word)>(run, dst, src, begin, end);
    scatter_words<decltype(word)>(run, dst, src, begin, end);
  });
}

// The shift of each of a block's rows. A set of bits marks the rows that start a piece, which spares a search.
struct Shifts {
  i64* by_row;  // only for the marked ones
  u32 *marks = (u32*)(by_row + kMarkedRows), words_with_marks;

  __device__ __forceinline__ Shifts(const InPieces& run, i64 block, i64 first_row, i64* shared) : by_row(shared) {
    const i64 *offsets = after_axes(run.axes), *shifts = offsets + run.pieces + 1, *firsts = shifts + run.pieces;
    const i64 first = firsts[block], last = firsts[block + 1];
    if (threadIdx.x < 32) marks[threadIdx.x] = 0;
    __syncthreads();
    for (i64 piece = first + threadIdx.x; piece <= last; piece += kThreads) {
      const i64 row = max(offsets[piece] - first_row, 0ll), end = offsets[piece + 1] - first_row, shift = shifts[piece];
      if (row < end && row < kMarkedRows) by_row[row] = shift, atomicOr(marks + row / 32, 1u << row % 32);
    }
    __syncthreads();
    words_with_marks = __ballot_sync(~0u, marks[threadIdx.x % 32]);
  }

  __device__ __forceinline__ i64 of(u32 row) const {
    if (const u32 earlier = marks[row / 32] << 31 - row % 32) return by_row[row - __clz(earlier)];
    const u32 word = 31 - __clz(words_with_marks & (1u << row / 32) - 1);
    return by_row[32 * word + 31 - __clz(marks[word])];
  }
};

template <class Word, int N = 4>
DEVICE void copy_pieces(const InPieces& run, char* dst, const char* src, i64 block, i64* shared) {
  const i64* axes = run.axes;
  const u64 begin = block * run.block_bytes, first_row = begin / run.row_bytes,
            skipped = begin - first_row * run.row_bytes;
  const u32 bytes = min(run.block_bytes, run.bytes - (i64)begin);
  const Shifts shifts(run, block, first_row, shared);
  // Beyond the first row, positions are small enough for a reciprocal.
  const u32 rest = min(run.row_bytes - skipped, (u64)bytes);
  const Divisor by{(u32)min(run.row_bytes, (i64)kBlockBytes)};
#pragma unroll 1
  for (u32 done = 0; done < bytes; done += N * kThreads * sizeof(Word)) {
    auto position = [&](int k) -> u32 { return done + (threadIdx.x + k * kThreads) * sizeof(Word); };
    Word held[N];
    char* target[N];
#pragma unroll
    for (int k = 0; k < N; ++k) {
      const u32 at = min(position(k), bytes - (u32)sizeof(Word)), row = at < rest ? 0 : 1 + by.into(at - rest);
      const i64 in_row = row ? at - rest - (row - 1) * by.value : skipped + at, own = first_row + row,
                shifted = own + shifts.of(row);
      u64 index = axes[0] > 1 ? (u64)in_row / run.dense : 0;
      const i64 within = in_row - index * run.dense;
      const Offsets inner = inner_offsets(axes, index);
      held[k] = *(const Word*)(src + (run.shifts_source ? shifted : own) * axes[2] + inner.src + within);
      target[k] = dst + (run.shifts_source ? own : shifted) * axes[3] + inner.dst + within;
    }
#pragma unroll
    for (int k = 0; k < N; ++k)
      if (position(k) < bytes) *(Word*)target[k] = held[k];
  }
}

DEVICE void copy_cast(const Cast& run, char* dst, const char* src, i64 block) {
  const u64 end = min(run.count, (block + 1) * kCastBlock);
  with_float(number_of(run.from), [&](auto from) {
    with_float(number_of(run.to), [&](auto to) {
#pragma unroll 1
      for (u64 index = block * kCastBlock + threadIdx.x; index < end; index += kThreads) {
        Offsets at = offsets(run.axes, index);
        narrow(widen(read<decltype(from)>(src + at.src)), to);
        write(dst + at.dst, to);
      }
    });
  });
}

// Moves `count` elements between global memory and their cells of the tile. Neighbouring threads take neighbouring
// ones, and each has several loads in flight. A null address is skipped.
template <class T, bool kLoading, class Address, class Cell>
DEVICE void move_elements(int count, Address address, Cell cell) {
  constexpr int N = 4;
#pragma unroll 1
  for (int first = threadIdx.x; first < count; first += N * kThreads) {
    T held[N];
#pragma unroll
    for (int k = 0; k < N; ++k)
      if (const int at = first + k * kThreads; char* place = at < count ? address(at) : nullptr)
        kLoading ? void(held[k] = read<T>(place)) : write(place, cell(at));
#pragma unroll
    for (int k = 0; k < N; ++k)
      if (kLoading && first + k * kThreads < count) cell(first + k * kThreads) = held[k];
  }
}

// The same for the first `count` elements of an aligned vector.
template <class T, bool kLoading, class Cell>
DEVICE void move_vector(int count, char* address, Cell cell) {
  constexpr int N = 16 / sizeof(T);
  if (count == N) {
    union {
      uint4 vector;
      T words[N];
    } held;
    if (kLoading) held.vector = *(const uint4*)address;
#pragma unroll
    for (int k = 0; k < N; ++k) kLoading ? cell(k) = held.words[k] : held.words[k] = cell(k);
    if (!kLoading) *(uint4*)address = held.vector;
  } else {
#pragma unroll 1
    for (int k = 0; k < count; ++k) kLoading ? cell(k) = ((T*)address)[k] : ((T*)address)[k] = cell(k);
  }
}

// Element i of strand j is at woven + i * pitch + j * size. A block transposes one tile through shared memory.
template <class T, bool kWeaving>
DEVICE void weave(const Weave& run, char* dst, char* src, const Addresses& addresses, i64 block, T* tile,
                  char** strands) {
  constexpr int N = 16 / sizeof(T);
  const u32 across = (run.count + run.wide - 1) / run.wide, down = (run.length + run.along - 1) / run.along;
  const i64 j0 = (u32)block % across * run.wide, i0 = (u32)block / across % down * run.along;
  const Offsets outer = offsets(run.axes, (u32)block / across / down);
  const int count = min(run.wide, run.count - j0), length = min(run.along, run.length - i0);
  const int row = run.along + (sizeof(T) < 4 ? 4 / sizeof(T) : 1);  // the padding spreads a column over the banks
  const i64 pitch = run.pitch;
  if (!dst && (kWeaving || !run.listed)) return;
  char* woven = (kWeaving ? dst + outer.dst : src + outer.src) + i0 * pitch + j0 * sizeof(T);
  char* own = nullptr;
  if (threadIdx.x < count) {
    const i64 j = j0 + threadIdx.x, *listed = after_axes(run.axes) + 2 * j;
    own = run.listed ? locate(addresses, listed[0], listed[1])
                     : (kWeaving ? src + outer.src : dst + outer.dst) + j * run.step;
    strands[threadIdx.x] = own = own ? own + i0 * sizeof(T) : nullptr;
  }
  const bool strands_are_aligned = __syncthreads_and((u64)own % 16 == 0);

  auto move_strands = [&] {
    if (!strands_are_aligned) {
      const Divisor by{(u32)length};
      auto address = [&](int at) {
        char* strand = strands[by.into(at)];
        return strand ? strand + (at - by.into(at) * length) * sizeof(T) : nullptr;
      };
      return move_elements<T, kWeaving>(length * count, address,
                                        [&](int at) -> T& { return tile[at + by.into(at) * (row - length)]; });
    }
    const int units = (length + N - 1) / N;
#pragma unroll 4
    for (int unit = threadIdx.x; unit < units * count; unit += kThreads) {
      const int j = unit / units, i = (unit - j * units) * N;
      if (char* strand = strands[j])
        move_vector<T, kWeaving>(min(N, length - i), strand + i * sizeof(T),
                                 [&](int k) -> T& { return tile[j * row + i + k]; });
    }
  };
  auto move_woven = [&] {
    const Divisor by{(u32)count};
    const i64 gap = pitch - count * (i64)sizeof(T);
    auto address = [&](int at) { return woven + by.into(at) * gap + at * sizeof(T); };
    auto cell = [&](int at) -> T& { return tile[(at - by.into(at) * count) * row + by.into(at)]; };
    if (((u64)woven | (gap ? pitch | gap : 0)) % 16) return move_elements<T, !kWeaving>(length * count, address, cell);
#pragma unroll 4
    for (int first = threadIdx.x * N; first < length * count; first += kThreads * N)
      move_vector<T, !kWeaving>(min(N, length * count - first), address(first),
                                [&](int k) -> T& { return cell(first + k); });
  };
  kWeaving ? move_strands() : move_woven();
  __syncthreads();
  kWeaving ? move_woven() : move_strands();
}

// The first row is fetched even before the entry.
DEVICE i64 fetch_entry(const i64* table) {
  fetch_words(table + gridDim.x, kFetchedWords);
  const i64 entry = table[blockIdx.x];
  if ((u32)entry != gridDim.x) fetch_words(table + (u32)entry, kFetchedWords);
  return entry;
}

constexpr int kResidentBlocks = used(kPieces) ? 4 : 6;  // pieces need more registers

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    distcomm_copy(const i64* table, const NOT_COPIED Addresses addresses) {
  __shared__ u64 tile[kBlockBytes / 8 + kMaxStrands];
  __shared__ char* strands[kMaxStrands];
  const i64 entry = kRiding ? (i64)blockIdx.x << 32 : fetch_entry(table), block = entry >> 32;
  const Head& head = *(const Head*)(kRiding ? addresses.riders() : table + (u32)entry);
  char* src = locate(addresses, head.src_slot, head.src_offset);
  char* dst = locate(addresses, head.dst_slot, head.dst_offset);
  if (used(kDense) && head.way == kDense) {
    const Dense& run = (const Dense&)head;
    const i64 start = block * run.block_bytes;
    if (dst) copy_dense(dst + start, src + start, min(run.block_bytes, run.bytes - start));
  } else if (used(kStrided) && head.way == kStrided) {
    if (dst) copy_strided((const Strided&)head, dst, src, block);
  } else if (used(kPieces) && head.way == kPieces) {
    const InPieces& run = (const InPieces&)head;
    auto copy = [&](auto word) { copy_pieces<decltype(word)>(run, dst, src, block, (i64*)tile); };
    if (dst) with_word(run.grain | (u64)dst | (u64)src, copy);
  } else if (used(kCast) && head.way == kCast) {
    if (dst) copy_cast((const Cast&)head, dst, src, block);
  } else {
    const Weave& run = (const Weave&)head;
    with_word(run.size, [&](auto word) {
      using T = decltype(word);
      if constexpr (used(kWeave, sizeof word))
        if (head.way == kWeave) weave<T, true>(run, dst, src, addresses, block, (T*)tile, strands);
      if constexpr (used(kUnweave, sizeof word))
        if (head.way == kUnweave) weave<T, false>(run, dst, src, addresses, block, (T*)tile, strands);
    });
  }
}
