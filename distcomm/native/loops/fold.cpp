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
  template <bool kStreaming>
  static ALWAYS_INLINE int64_t lines(char* dst, const char* const* srcs, int sources, int64_t i, int64_t count,
                                     int divisor, Gaps gaps) {
    constexpr int64_t ahead = kAhead / kInSize;
    Gaps crossed;
    for (int64_t stop = count - ahead; i + kStep <= count; stop = count, crossed = gaps)
      for (; i + kStep <= stop; i += kStep) {
        if (!kStreaming) prefetch_to_write(dst, (i + ahead) * kOutSize + crossed.dst);
        for (int s = 0; s < sources; ++s) {
          const int64_t at = (i + ahead) * kInSize + (s == gaps.source ? crossed.src : 0);
          s == gaps.claimed ? prefetch_to_write(srcs[s], at) : prefetch(srcs[s], at);
        }
        for (int part = 0; part < kStep; part += kLanes) {
          const Out result = vector_at(i + part, srcs, sources, divisor);
          kStreaming ? stream(dst + (i + part) * kOutSize, result) : store(dst + (i + part) * kOutSize, result);
        }
      }
    return i;
  }

  static ALWAYS_INLINE void whole(char* dst, const char* const* srcs, int sources, int64_t count, int divisor,
                                  bool streaming, const Gaps& gaps) {
    if (streaming && count >= 16 * kLine && (uintptr_t)dst % kOutSize == 0) {
      const int64_t begin = bytes_to_line(dst) / kOutSize;
      partial(dst, srcs, sources, 0, begin, divisor);
      return partial(dst, srcs, sources, lines<true>(dst, srcs, sources, begin, count, divisor, gaps), count, divisor);
    }
    // The first vector and the last line overlap the aligned lines between them. They are folded first and stored last,
    // since dst may be a source.
    const Out first = vector_at(0, srcs, sources, divisor);
    Out last[kStep / kLanes];
    for (int part = 0; part < kStep; part += kLanes) last[part / kLanes] = vector_at(count - kStep + part, srcs, sources, divisor);
    lines<false>(dst, srcs, sources, -(uintptr_t)dst % sizeof(Out) / kOutSize, count, divisor, gaps);
    store(dst, first);
    for (int part = 0; part < kStep; part += kLanes) store(dst + (count - kStep + part) * kOutSize, last[part / kLanes]);
  }

  static void run(char* dst, const char* const* srcs, int sources, int64_t count, int divisor, bool streaming, const Gaps& gaps) {
    if (count < kStep) {
      partial(dst, srcs, sources, 0, count, divisor);
    } else if (sources == 2) {
      const char* pair[2] = {srcs[0], srcs[1]};  // a local copy stays in registers
      whole(dst, pair, 2, count, divisor, streaming, gaps);
    } else {
      whole(dst, srcs, sources, count, divisor, streaming, gaps);
    }
  }
};

template <Op op, class From, class To = From>
constexpr Fold* kFold = Loop<Elementwise<op, From, To>>::run;

template <class T>
void complex_sum(char* dst, const char* const* srcs, int sources, int64_t count, int divisor, bool streaming, const Gaps& gaps) {
  kFold<Op::sum, Plain<T>>(dst, srcs, sources, 2 * count, divisor, streaming, gaps);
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
Fold* floating(Number to) {
  switch (to) {
    case Number::f16: return kFold<op, From, Half>;
    case Number::bf16: return kFold<op, From, Brain>;
    case Number::f32: return kFold<op, From, Plain<float>>;
    default: return kFold<op, From, Plain<double>>;
  }
}

// Signed sums and products wrap to the same bits as unsigned ones.
template <Op op, class T>
constexpr Fold* kInteger = kFold<op, Plain<std::conditional_t<op <= Op::prod, std::make_unsigned_t<T>, T>>>;

template <Op op>
Fold* find(Number from, Number to) {
  switch (from) {
    case Number::boolean: return op == Op::sum || op == Op::max ? kFold<Op::max, Boolean> : kFold<Op::min, Boolean>;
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
    case Number::c64: return op == Op::sum ? complex_sum<float> : complex_prod<float>;
    case Number::c128: return op == Op::sum ? complex_sum<double> : complex_prod<double>;
    default: return nullptr;
  }
}

}  // namespace

Fold* find_fold(Op op, Number from, Number to) {
  switch (op) {
    case Op::sum: return find<Op::sum>(from, to);
    case Op::prod: return find<Op::prod>(from, to);
    case Op::min: return find<Op::min>(from, to);
    default: return find<Op::max>(from, to);
  }
}

}  // namespace distcomm::INSTRUCTION_SET
