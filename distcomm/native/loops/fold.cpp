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

  static ALWAYS_INLINE void whole(char* dst, const char* const* srcs, int sources, int64_t i, int64_t end, int divisor,
                                  bool streaming, Gaps gaps) {
    const int64_t ahead = kAhead / kInSize;
    Gaps crossed;
    for (int64_t stop = end - ahead; i < end; stop = end, crossed = gaps)
      for (; i < stop; i += kLanes) {
        if (!streaming) prefetch_to_write(dst, (i + ahead) * kOutSize + crossed.dst);
        auto read = [&](int s) {
          prefetch(srcs[s], (i + ahead) * kInSize + (s == crossed.source ? crossed.src : 0));
          return load<In>(srcs[s] + i * kInSize);
        };
        Out result = Kernel::fold(read, sources, divisor);
        streaming ? stream(dst + i * kOutSize, result) : store(dst + i * kOutSize, result);
      }
  }

  static void run(char* dst, const char* const* srcs, int sources, int64_t count, int divisor, bool streaming, const Gaps& gaps) {
    streaming = streaming && count >= 16 * kLine && (uintptr_t)dst % kOutSize == 0;
    int64_t begin = streaming ? bytes_to_line(dst) / kOutSize : 0, end = count - (count - begin) % kLanes;
    // The last vector may overlap the one before. It is folded first, since dst may be a source.
    const bool overlaps = !streaming && count >= kLanes;
    Out last{};
    if (overlaps) last = Kernel::fold([&](int s) { return load<In>(srcs[s] + (count - kLanes) * kInSize); }, sources, divisor);
    if (begin) partial(dst, srcs, sources, 0, begin, divisor);
    if (sources == 2) {
      const char* pair[2] = {srcs[0], srcs[1]};  // a local copy stays in registers
      whole(dst, pair, 2, begin, end, divisor, streaming, gaps);
    } else {
      whole(dst, srcs, sources, begin, end, divisor, streaming, gaps);
    }
    overlaps ? store(dst + (count - kLanes) * kOutSize, last) : partial(dst, srcs, sources, end, count, divisor);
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
