// Where things lie: the tensors of a call, and the elements along strided axes.

typedef long long i64;
typedef unsigned long long u64;
typedef unsigned int u32;
typedef unsigned short u16;
typedef unsigned char u8;

#define DEVICE static __device__ __forceinline__

constexpr int kThreads = 256;
constexpr bool kRiding = (u64)VARIANT >> 48;  // whether the table comes with the addresses

// Where a call's tensors lie, by slot, as native/gpu/launch.h passes it.
struct Addresses {
  char* const* many;  // or null
  char* few[64];

  __device__ __forceinline__ const i64* riders() const { return (const i64*)(few + 32); }
};
#if __CUDA_ARCH__ >= 700
#define NOT_COPIED __grid_constant__
#else
#define NOT_COPIED
#endif

// A negative slot's offset is an address. Null is an output that is skipped.
DEVICE char* locate(const Addresses& addresses, i64 slot, i64 offset) {
  if (slot < 0) return (char*)offset;
  char* base = addresses.many ? addresses.many[slot] : addresses.few[slot];
  return base ? base + offset : nullptr;
}

// A table's fields are read one after another, so it pays to fetch all of them at once.
DEVICE void fetch_words(const i64* words, int count) {
  if (threadIdx.x < count) asm volatile("prefetch.global.L1 [%0];" ::"l"(words + threadIdx.x));
}

struct Offsets {
  i64 src, dst;
};

// Axes are a count, then an extent and two strides for each. The index along the first is left in `index`.
template <class Index>
DEVICE Offsets inner_offsets(const i64* axes, Index& index) {
  Offsets at{0, 0};
#pragma unroll 1
  for (int axis = (int)axes[0] - 1; axis > 0; --axis) {
    const i64* dim = axes + 1 + 3 * axis;
    Index outer = index / (Index)dim[0], within = index - outer * (Index)dim[0];
    at.src += within * dim[1], at.dst += within * dim[2];
    index = outer;
  }
  return at;
}

template <class Index>
DEVICE Offsets offsets(const i64* axes, Index index) {
  Offsets at = inner_offsets(axes, index);
  if (axes[0]) at.src += index * axes[2], at.dst += index * axes[3];
  return at;
}

DEVICE const i64* after_axes(const i64* axes) { return axes + 1 + 3 * axes[0]; }

// A view into a buffer of bytes may be unaligned.
template <class T>
DEVICE T read(const char* from) {
  if ((u64)from % alignof(T) == 0) return *(const T*)from;
  T value;
  for (int at = 0; at < sizeof(T); ++at) ((char*)&value)[at] = from[at];
  return value;
}

template <class T>
DEVICE void write(char* to, T value) {
  if ((u64)to % alignof(T) == 0)
    *(T*)to = value;
  else
    for (int at = 0; at < sizeof(T); ++at) to[at] = ((char*)&value)[at];
}

// An axis, for positions below 2^31. Multiplying divides by the extent of the axis within it, and its two steps are
// what its strides add to those of that axis, modulo 2^32.
struct alignas(8) Turn {
  u32 reciprocal, shift, src_step, dst_step;
};
struct Walk {
  i64 src_step, dst_step, turns;
  Turn turn[1];  // from the innermost

  __device__ __forceinline__ const i64* after() const { return (const i64*)(turn + turns); }
};

// The offsets at N positions of a walk, as ints.
template <int N>
struct Places {
  u32 src[N], dst[N];

  template <class Position>
  __device__ __forceinline__ Places(const Walk& walk, Position position) {
    u32 index[N];
#pragma unroll
    for (int k = 0; k < N; ++k)
      index[k] = position(k), src[k] = index[k] * (u32)walk.src_step, dst[k] = index[k] * (u32)walk.dst_step;
#pragma unroll 1
    for (int axis = 0; axis < (int)walk.turns; ++axis) {
      const Turn turn = walk.turn[axis];
#pragma unroll
      for (int k = 0; k < N; ++k) {
        index[k] = __umulhi(index[k], turn.reciprocal) >> turn.shift;
        src[k] += index[k] * turn.src_step, dst[k] += index[k] * turn.dst_step;
      }
    }
  }
};
