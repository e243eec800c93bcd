// The reduce engine's inner loop.
#include "loops.h"
#include "numbers.h"

namespace distcomm::INSTRUCTION_SET {
namespace {

template <Op op, class V>
ALWAYS_INLINE V combine(V a, V b) {
  if constexpr (op == Op::sum) {
    return a + b;
  } else if constexpr (op == Op::prod) {
    return a * b;
  } else if constexpr (std::is_integral_v<std::decay_t<decltype(a[0])>>) {
    return (op == Op::min ? a < b : b < a) ? a : b;
  } else if constexpr (op == Op::max) {
    return -combine<Op::min>(-a, -b);
  } else {
    // The two picks differ only for a NaN or for zeros of both signs, and their union is then a NaN or -0.
    using Bits = decltype(a < b);
    return (V)((Bits)(a < b ? a : b) | (Bits)(b < a ? b : a));
  }
}

// Each kernel folds one vector's worth of elements: `read(s)` gives them as source s stores them.
template <Op op, class From, class To>
struct Elementwise {
  using Wide = typename From::Wide;
  static constexpr int kLanes = kVectorBytes / sizeof(Wide);
  using In = Vector<typename From::Stored, kLanes>;

  template <class Read>
  static ALWAYS_INLINE auto fold(Read read, int sources, int divisor) {
    auto total = From::template widen<kLanes>(read(0));
    for (int s = 1; s < sources; ++s) total = combine<op>(total, From::template widen<kLanes>(read(s)));
    if constexpr (std::is_floating_point_v<Wide> && op == Op::sum)
      if (divisor != 1) total /= (Wide)divisor;
    return To::template narrow<kLanes>(total);
  }
};

// bfloat16 to bfloat16: even and odd elements are widened where they lie, which takes no shuffle.
template <Op op>
struct Elementwise<op, Brain, Brain> {
  static constexpr int kLanes = kVectorBytes / 2;
  using In = Vector<uint32_t, kLanes / 2>;
  using Floats = Vector<float, kLanes / 2>;

  template <class Read>
  static ALWAYS_INLINE In fold(Read read, int sources, int divisor) {
    In pairs = read(0);
    auto even = (Floats)(pairs << 16), odd = (Floats)(pairs & 0xffff0000);
    for (int s = 1; s < sources; ++s) {
      pairs = read(s);
      even = combine<op>(even, (Floats)(pairs << 16));
      odd = combine<op>(odd, (Floats)(pairs & 0xffff0000));
    }
    if (op == Op::sum && divisor != 1) even /= (float)divisor, odd /= (float)divisor;
    return Brain::round<kLanes / 2>(even) >> 16 | (Brain::round<kLanes / 2>(odd) & 0xffff0000);
  }
};

template <class Kernel>
struct Loop {
  using In = typename Kernel::In;
  using Out = decltype(Kernel::fold((In(*)(int)) nullptr, 0, 0));
  static constexpr int kLanes = Kernel::kLanes, kInSize = sizeof(In) / kLanes, kOutSize = sizeof(Out) / kLanes;
  static constexpr int kStep = kLine / (kInSize > kOutSize ? kInSize : kOutSize);  // elements in a line of the wider side
  static constexpr int kVectors = kStep / kLanes;
  static_assert(kStep % kLanes == 0);

  __attribute__((noinline)) static void partial(char* dst, const char* const* srcs, int sources, int64_t begin,
                                                int64_t end, int divisor) {
    for (int64_t i = begin; i < end; i += kLanes) {
      int64_t count = least(kLanes, end - i);
      auto read = [&](int s) {
        In padded{};
        memcpy(&padded, srcs[s] + i * kInSize, count * kInSize);
        return padded;
      };
      Out result = Kernel::fold(read, sources, divisor);
      memcpy(dst + i * kOutSize, &result, count * kOutSize);
    }
  }

  static ALWAYS_INLINE Out vector_at(int64_t i, const char* const* srcs, int sources, int divisor) {
    return Kernel::fold([&](int s) { return load<In>(srcs[s] + i * kInSize); }, sources, divisor);
  }

  // Folds whole lines from `i` on, and returns where they end.
  template <bool kStreaming, bool kRefills>
  static ALWAYS_INLINE int64_t lines(char* dst, const char* const* srcs, int sources, int64_t i, int64_t count,
                                     int divisor, Gaps gaps, Refill refill) {
    // Refilling cuts pieces where either of two streams has a gap, so a long look would often miss the other's.
    const int64_t ahead = (kRefills && count * kInSize < 4 * kAhead ? kAhead / 2 : kAhead) / kInSize;
    const char* own = kRefills ? srcs[srcs[0] == refill.slot] : nullptr;
    auto fold_until = [&](int64_t stop, Gaps crossed, int64_t fresh_gap) __attribute__((always_inline)) {
      for (; i + kStep <= stop; i += kStep) {
        const int64_t next = (i + ahead) * kInSize;
        if (!kStreaming) prefetch_to_write(dst, (i + ahead) * kOutSize + crossed.dst);
        if (kRefills)
          prefetch(own, next + crossed.src), prefetch_to_write(refill.slot, next), prefetch(refill.fresh, next + fresh_gap);
        else
          for (int s = 0; s < sources; ++s) prefetch(srcs[s], next + (s == gaps.source ? crossed.src : 0));
        Out results[kVectors];
        for (int v = 0; v < kVectors; ++v) results[v] = vector_at(i + v * kLanes, srcs, sources, divisor);
        for (int v = 0; v < kVectors; ++v) {
          char* to = dst + (i + v * kLanes) * kOutSize;
          kStreaming ? stream(to, results[v]) : store(to, results[v]);
        }
        if (kRefills) refill_vectors(refill, i, kVectors);
      }
    };
    for (bool near_end = false; i + kStep <= count; near_end = true)
      fold_until(near_end ? count : count - ahead, near_end ? gaps : Gaps{}, near_end ? refill.gap : 0);
    return i;
  }

  static ALWAYS_INLINE void refill_vectors(Refill refill, int64_t i, int vectors) {
    for (int v = 0; v < vectors; ++v)
      store(refill.slot + (i + v * kLanes) * kInSize, load<In>(refill.fresh + (i + v * kLanes) * kInSize));
  }

  template <bool kRefills>
  static ALWAYS_INLINE void whole(char* dst, const char* const* srcs, int sources, int64_t count, int divisor,
                                  bool streaming, const Gaps& gaps, const Refill& refill) {
    auto edge = [&](int64_t begin, int64_t end) __attribute__((always_inline)) {
      partial(dst, srcs, sources, begin, end, divisor);
      if (kRefills) memcpy(refill.slot + begin * kInSize, refill.fresh + begin * kInSize, (end - begin) * kInSize);
    };
    if (count < kStep) return edge(0, count);
    if (streaming && count >= 16 * kLine && (uintptr_t)dst % kOutSize == 0) {
      const int64_t begin = bytes_to_line(dst) / kOutSize;
      edge(0, begin);
      return edge(lines<true, kRefills>(dst, srcs, sources, begin, count, divisor, gaps, refill), count);
    }
    // The first vector and the last line overlap the aligned lines between them. They are folded first and stored last,
    // since a source may be overwritten.
    const Out first = vector_at(0, srcs, sources, divisor);
    Out last[kVectors];
    for (int v = 0; v < kVectors; ++v) last[v] = vector_at(count - kStep + v * kLanes, srcs, sources, divisor);
    lines<false, kRefills>(dst, srcs, sources, -(uintptr_t)dst % sizeof(Out) / kOutSize, count, divisor, gaps, refill);
    store(dst, first);
    for (int v = 0; v < kVectors; ++v) store(dst + (count - kStep + v * kLanes) * kOutSize, last[v]);
    if (kRefills) refill_vectors(refill, 0, 1), refill_vectors(refill, count - kStep, kVectors);
  }

  static void plain(char* dst, const char* const* srcs, int sources, int64_t count, int divisor, bool streaming, const Gaps& gaps) {
    if (sources != 2) return whole<false>(dst, srcs, sources, count, divisor, streaming, gaps, {});
    const char* pair[2] = {srcs[0], srcs[1]};  // a local copy stays in registers
    whole<false>(dst, pair, 2, count, divisor, streaming, gaps, {});
  }

  static void refilling(char* dst, const char* const* srcs, int64_t count, int divisor, bool streaming, const Gaps& gaps,
                        const Refill& refill) {
    const char* pair[2] = {srcs[0], srcs[1]};
    whole<true>(dst, pair, 2, count, divisor, streaming, gaps, refill);
  }
};

// Sums are what whole models are reduced with; each refilling loop adds to the time of the build.
template <Op op, class From, class To = From>
constexpr Folds folds() {
  using Loops = Loop<Elementwise<op, From, To>>;
  if constexpr (op == Op::sum) return {Loops::plain, Loops::refilling};
  else return {Loops::plain, nullptr};
}

template <class T>
void complex_sum(char* dst, const char* const* srcs, int sources, int64_t count, int divisor, bool streaming, const Gaps& gaps) {
  folds<Op::sum, Plain<T>>().plain(dst, srcs, sources, 2 * count, divisor, streaming, gaps);
}

template <class T>
void complex_prod(char* dst, const char* const* srcs, int sources, int64_t count, int, bool, const Gaps&) {
  struct Complex {
    T re, im;
  };
  for (int64_t at = 0; at < count * (int64_t)sizeof(Complex); at += sizeof(Complex)) {
    auto a = load<Complex>(srcs[0] + at);
    for (int s = 1; s < sources; ++s) {
      auto b = load<Complex>(srcs[s] + at);
      a = {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
    }
    store(dst + at, a);
  }
}

template <Op op, class From>
Folds floating(Number to) {
  switch (to) {
    case Number::f16: return folds<op, From, Half>();
    case Number::bf16: return folds<op, From, Brain>();
    case Number::f32: return folds<op, From, Plain<float>>();
    default: return folds<op, From, Plain<double>>();
  }
}

// Signed sums and products wrap to the same bits as unsigned ones.
template <Op op, class T>
constexpr Folds kInteger = folds<op, Plain<std::conditional_t<op <= Op::prod, std::make_unsigned_t<T>, T>>>();

template <Op op>
Folds find(Number from, Number to) {
  switch (from) {
    case Number::boolean: return op == Op::sum || op == Op::max ? folds<Op::max, Boolean>() : folds<Op::min, Boolean>();
    case Number::i8: return kInteger<op, int8_t>;
    case Number::i16: return kInteger<op, int16_t>;
    case Number::i32: return kInteger<op, int32_t>;
    case Number::i64: return kInteger<op, int64_t>;
    case Number::u8: return kInteger<op, uint8_t>;
    case Number::u16: return kInteger<op, uint16_t>;
    case Number::u32: return kInteger<op, uint32_t>;
    case Number::u64: return kInteger<op, uint64_t>;
    case Number::f16: return floating<op, Half>(to);
    case Number::bf16: return floating<op, Brain>(to);
    case Number::f32: return floating<op, Plain<float>>(to);
    case Number::f64: return floating<op, Plain<double>>(to);
    case Number::c64: return {op == Op::sum ? complex_sum<float> : complex_prod<float>, nullptr};
    case Number::c128: return {op == Op::sum ? complex_sum<double> : complex_prod<double>, nullptr};
    default: return {};
  }
}

}  // namespace

Folds find_fold(Op op, Number from, Number to) {
  switch (op) {
    case Op::sum: return find<Op::sum>(from, to);
    case Op::prod: return find<Op::prod>(from, to);
    case Op::min: return find<Op::min>(from, to);
    default: return find<Op::max>(from, to);
  }
}

}  // namespace distcomm::INSTRUCTION_SET
