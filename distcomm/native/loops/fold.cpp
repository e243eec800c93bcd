// The reduce engine's inner loop.
#include "loops/line.h"
#include "loops/loops.h"
#include "loops/numbers.h"
#include "loops/prefetcher.h"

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
  using Out = decltype(Kernel::fold((In (*)(int)) nullptr, 0, 0));
  static constexpr int kLanes = Kernel::kLanes, kInSize = sizeof(In) / kLanes, kOutSize = sizeof(Out) / kLanes;
  static constexpr int kStep =
      kLine / (kInSize > kOutSize ? kInSize : kOutSize);  // elements in a line of the wider side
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

  // Folds the line of results that starts at element `line`, and writes [begin, end) of it past the cache.
  __attribute__((noinline)) static void stream_some(char* dst, const char* const* srcs, int sources, int64_t line,
                                                    int64_t begin, int64_t end, int divisor) {
    char results[kLine];
    for (int at = 0; at < kLine / kOutSize; at += kLanes) {
      auto read = [&](int s) { return load<In>(srcs[s] + (line + at) * kInSize); };
      store(results + at * kOutSize, Kernel::fold(read, sources, divisor));
    }
    stream_edge(dst + begin * kOutSize, results + (begin - line) * kOutSize, (end - begin) * kOutSize);
  }

  // kSources is 0 if it is not known.
  template <int kSources, bool kRefills>
  class Pass {
   public:
    ALWAYS_INLINE Pass(Stretches stretches, const Folding& folding)
        : prefetcher_(stretches),
          dst_{folding.dst},
          own_{{const_cast<char*>(folding.srcs[folding.own]), folding.own_starts}},
          fresh_{folding.fresh},
          srcs_(folding.srcs),
          sources_(kSources ? kSources : folding.sources),
          own_index_(folding.own),
          divisor_(folding.divisor),
          non_temporal_(folding.non_temporal) {
      if (kSources == 2) other_.places.first = const_cast<char*>(srcs_[!own_index_]);
      for (int64_t stretch = 0, begin = 0, end; stretch < stretches.count; ++stretch, begin = end) {
        end = begin + length(stretches, stretch);
        to_ = origin(dst_.places, stretch, begin * kOutSize);
        srcs_[own_index_] = origin(own_.places, stretch, begin * kInSize);
        if (kSources == 2) pair_[0] = srcs_[0], pair_[1] = srcs_[1];
        if (kRefills) refill_ = origin(fresh_.places, stretch, begin * kInSize);
        fold(begin, end);
      }
    }

   private:
    ALWAYS_INLINE void fold(int64_t begin, int64_t end) {
      const char* start = to_ + begin * kOutSize;
      int64_t tail = end;  // where prefetching goes on
      if (end - begin < kStep) {
        partial(to_, srcs_, sources(), begin, end, divisor_);
        refill_edge(begin, end);
      } else if (non_temporal_ && (end - begin) * kOutSize >= 16 * kLine && (uintptr_t)start % kOutSize == 0) {
        const int64_t aligned = begin + bytes_to_line(start) / kOutSize;
        non_temporal_edge(begin, begin, aligned);
        non_temporal_edge(end - kLine / kOutSize, lines<true>(aligned, end), end);
      } else {
        // The first vector and the last two lines overlap their neighbours. Each is folded before those are stored,
        // since a source may be overwritten.
        const Out first = vector_at(begin);
        tail = lines<false>(begin + -(uintptr_t)start % sizeof(Out) / kOutSize, end - kStep);
        auto place = [&](int v) { return least(tail + v * kLanes, end - kLanes); };
        Out last[2 * kVectors];
        for (int v = 0; v < 2 * kVectors; ++v) last[v] = vector_at(place(v));
        store(to_ + begin * kOutSize, first), refill(begin, 1);
        for (int v = 0; v < 2 * kVectors; ++v) store(to_ + place(v) * kOutSize, last[v]), refill(place(v), 1);
      }
      fetch(tail, !non_temporal_);
    }

    // Folds whole lines, and returns where they end.
    template <bool kNonTemporal>
    ALWAYS_INLINE int64_t lines(int64_t i, int64_t end) {
      for (; i + kStep <= end; i += kStep) {
        fetch(i, !kNonTemporal);
        Out results[kVectors];
        for (int v = 0; v < kVectors; ++v) results[v] = vector_at(i + v * kLanes);
        for (int v = 0; v < kVectors; ++v) {
          char* to = to_ + (i + v * kLanes) * kOutSize;
          kNonTemporal ? stream(to, results[v]) : store(to, results[v]);
        }
        refill(i, kVectors);
      }
      return i;
    }

    ALWAYS_INLINE Out vector_at(int64_t i) const {
      return Kernel::fold([&](int s) { return load<In>((kSources == 2 ? pair_ : srcs_)[s] + i * kInSize); }, sources(),
                          divisor_);
    }

    ALWAYS_INLINE void refill(int64_t i, int vectors) {
      for (int v = 0; kRefills && v < vectors; ++v)
        store(other_.places.first + (i + v * kLanes) * kInSize, load<In>(refill_ + (i + v * kLanes) * kInSize));
    }

    ALWAYS_INLINE void non_temporal_edge(int64_t line, int64_t begin, int64_t end) {
      stream_some(to_, srcs_, sources(), line, begin, end, divisor_);
      refill_edge(begin, end);
    }

    ALWAYS_INLINE void refill_edge(int64_t begin, int64_t end) {
      if (kRefills) memcpy(other_.places.first + begin * kInSize, refill_ + begin * kInSize, (end - begin) * kInSize);
    }

    ALWAYS_INLINE void fetch(int64_t i, bool cached) {
      i += kAhead / kInSize;
      if (!prefetcher_.reach(i, own_, other_, fresh_, dst_)) return;
      own_.fetch(i), other_.fetch(i), fresh_.fetch(i);
      if (cached) dst_.fetch(i);
      for (int s = 0; !kSources && s < sources_; ++s)
        if (s != own_index_) prefetch(srcs_[s], i * kInSize);
    }

    ALWAYS_INLINE int sources() const { return kSources ? kSources : sources_; }

    Prefetcher prefetcher_;
    Track<kWritten, kOutSize> dst_;
    Track<kRead, kInSize> own_;
    Track<kRefills ? kWritten : kSources == 2 ? kRead : kUnused, kInSize> other_{};  // of a pair
    Track<kRefills ? kRead : kUnused, kInSize> fresh_;
    const char** srcs_;
    const int sources_, own_index_, divisor_;
    const bool non_temporal_;
    // The origins of the stretch in hand. Copies of a pair's stay in registers.
    char *to_ = nullptr, *refill_ = nullptr;
    const char* pair_[2] = {};
  };

  static void plain(const Stretches& stretches, const Folding& folding) {
    folding.sources == 2 ? (void)Pass<2, false>(stretches, folding) : (void)Pass<0, false>(stretches, folding);
  }
  static void refilling(const Stretches& stretches, const Folding& folding) { Pass<2, true>(stretches, folding); }

  // A row's first and last vector overlap the aligned ones between them.
  static void rows(char* dst, const char* const* srcs, int sources, int64_t bytes, Dim rows, bool prefetches) {
    constexpr int64_t kSize = sizeof(In);
    auto fold = [&](int count, const char* const* firsts, bool is_short) __attribute__((always_inline)) {
      for (int64_t row = 0; row < rows.extent; ++row, dst += rows.dst) {
        auto vector = [&](int64_t at) __attribute__((always_inline)) {
          for (int s = 0; !is_short && prefetches && s < count; ++s) prefetch_far(firsts[s], (row + 2) * rows.src + at);
          store(dst + at, Kernel::fold([&](int s) { return load<In>(firsts[s] + row * rows.src + at); }, count, 1));
        };
        vector(0);
        const int64_t skew = is_short ? 0 : (uintptr_t)dst % kSize / kOutSize * kOutSize;
        for (int64_t at = kSize - skew; at < bytes - kSize; at += kSize) vector(at);
        vector(bytes - kSize);
      }
    };
    const char* const pair[] = {srcs[0], srcs[1]};
    const bool is_short = bytes < 8 * kLine;
    // Constants give a pair loops of its own, which take a quarter less time on short rows.
    sources != 2 ? fold(sources, srcs, is_short) : is_short ? fold(2, pair, true) : fold(2, pair, false);
  }
};

// Sums are what whole models are reduced with; each refilling loop adds to the time of the build.
template <Op op, class From, class To = From>
constexpr Folds folds() {
  using Loops = Loop<Elementwise<op, From, To>>;
  if constexpr (op != Op::sum)
    return {Loops::plain};
  else if constexpr (!std::is_same_v<From, To>)
    return {Loops::plain, Loops::refilling};
  else
    return {Loops::plain, Loops::refilling, Loops::rows};
}

template <class T>
void complex_sum(const Stretches& stretches, const Folding& folding) {
  folds<Op::sum, Plain<T>>().plain({stretches.lengths, stretches.count, stretches.shift + 1, stretches.last}, folding);
}

template <class T>
void complex_prod(const Stretches& stretches, const Folding& folding) {
  struct Complex {
    T re, im;
  };
  const char** srcs = folding.srcs;
  const Places own{const_cast<char*>(srcs[folding.own]), folding.own_starts};
  for (int64_t stretch = 0, at = 0; stretch < stretches.count; ++stretch) {
    char* dst = origin(folding.dst, stretch, at);
    srcs[folding.own] = origin(own, stretch, at);
    for (const int64_t end = at + length(stretches, stretch) * sizeof(Complex); at < end; at += sizeof(Complex)) {
      auto a = load<Complex>(srcs[0] + at);
      for (int s = 1; s < folding.sources; ++s) {
        auto b = load<Complex>(srcs[s] + at);
        a = {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
      }
      store(dst + at, a);
    }
  }
}

template <Op op, class T>
constexpr Folds complex_folds() {
  return op == Op::sum ? Folds{complex_sum<T>, nullptr, folds<Op::sum, Plain<T>>().rows} : Folds{complex_prod<T>};
}

template <Op op, class From>
Folds floating(Number to) {
  switch (to) {
    case Number::f16:
      return folds<op, From, Half>();
    case Number::bf16:
      return folds<op, From, Brain>();
    case Number::f32:
      return folds<op, From, Plain<float>>();
    default:
      return folds<op, From, Plain<double>>();
  }
}

// Signed sums and products wrap to the same bits as unsigned ones.
template <Op op, class T>
constexpr Folds kInteger = folds<op, Plain<std::conditional_t<op <= Op::prod, std::make_unsigned_t<T>, T>>>();

template <Op op>
Folds find(Number from, Number to) {
  switch (from) {
    case Number::boolean:
      return op == Op::sum || op == Op::max ? folds<Op::max, Boolean>() : folds<Op::min, Boolean>();
    case Number::i8:
      return kInteger<op, int8_t>;
    case Number::i16:
      return kInteger<op, int16_t>;
    case Number::i32:
      return kInteger<op, int32_t>;
    case Number::i64:
      return kInteger<op, int64_t>;
    case Number::u8:
      return kInteger<op, uint8_t>;
    case Number::u16:
      return kInteger<op, uint16_t>;
    case Number::u32:
      return kInteger<op, uint32_t>;
    case Number::u64:
      return kInteger<op, uint64_t>;
    case Number::f16:
      return floating<op, Half>(to);
    case Number::bf16:
      return floating<op, Brain>(to);
    case Number::f32:
      return floating<op, Plain<float>>(to);
    case Number::f64:
      return floating<op, Plain<double>>(to);
    case Number::c64:
      return complex_folds<op, float>();
    case Number::c128:
      return complex_folds<op, double>();
    default:
      return {};
  }
}

}  // namespace

Folds find_fold(Op op, Number from, Number to) {
  switch (op) {
    case Op::sum:
      return find<Op::sum>(from, to);
    case Op::prod:
      return find<Op::prod>(from, to);
    case Op::min:
      return find<Op::min>(from, to);
    default:
      return find<Op::max>(from, to);
  }
}

}  // namespace distcomm::INSTRUCTION_SET
