// The copy engine's inner loop for dense stretches.
#include "loops/line.h"
#include "loops/loops.h"
#include "loops/prefetcher.h"
#include "loops/tuning.h"

namespace distcomm::INSTRUCTION_SET {
namespace {

constexpr int kBatchLines = 8;  // as many as AVX2's registers hold

template <bool kNonTemporal, bool kRefills, bool kEchoes, bool kClaims = kRefills>
class Mover {
 public:
  ALWAYS_INLINE Mover(Stretches stretches, const Moving& moving)
      : prefetcher_(stretches),
        dst_{moving.dst},
        src_{moving.src},
        fresh_{moving.fresh},
        echo_{moving.echo},
        wanted_(moving.wanted),
        alone_(stretches.count == 1) {
    for (int64_t stretch = 0, begin = 0, end; stretch < stretches.count; ++stretch, begin = end) {
      end = begin + length(stretches, stretch);
      to_ = origin(dst_.places, stretch, begin), from_ = origin(src_.places, stretch, begin);
      if (kRefills) refill_ = origin(fresh_.places, stretch, begin);
      if (kEchoes) again_ = origin(echo_.places, stretch, begin);
      if (kRefills || kEchoes || to_ != from_) move(begin, end);
    }
  }

 private:
  ALWAYS_INLINE void move(int64_t begin, int64_t end) {
    // To lines, not vectors: writing a line's halves in two turns of the loop takes a quarter longer.
    const int64_t bytes = end - begin, aligned = begin + bytes_to_line(to_ + begin);
    if (bytes < kLine || (!kNonTemporal && !kRefills && (alone_ || bytes >= kLongMove) && tuning.memcpy_long_runs)) {
      edge(begin, end), echo_edge(begin, end);
      if (alone_) return;
    } else if (kNonTemporal) {
      if (kEchoes) lead_ = echo_lead(aligned);
      edge(begin, aligned), echo_edge(begin, least(aligned + lead_, end));
      const int64_t rest = lines(batches(aligned, end), end - lead_);
      edge(rest, end), echo_edge(least(rest + lead_, end), end);
    } else {
      // The first and the last line overlap the aligned lines between them. Each is read just before the line that it
      // overlaps, and written last, since the source may be overwritten.
      const Line first(from_ + begin);
      int64_t at = batches(aligned, end - kAhead);
      if (bytes >= kLongMove && !tuning.software_prefetch)
        for (; at + kAhead <= end; at += kLine) write(at, Line(from_ + at));
      at = lines(at, end - kLine);
      const Line last(from_ + end - kLine);
      lines(at, end);
      write(begin, first);
      write(end - kLine, last);
    }
    fetch(end);
  }

  // A non-temporal echo runs ahead, so that it too writes whole lines. On AMD, two such stores whose addresses end
  // alike make a load that does so too ten times slower, so they are kept apart.
  ALWAYS_INLINE int64_t echo_lead(int64_t aligned) const {
    constexpr uintptr_t kApart = 4 * kLine;
    const int64_t lead = bytes_to_line(again_ + aligned);
    const uintptr_t past_start =
        ((uintptr_t)again_ + lead - (uintptr_t)to_ + kApart) % 4096;  // of the stretch to avoid
    return past_start && past_start < 2 * kApart ? lead + 2 * kApart - past_start : lead;
  }

  // Moves whole lines, and returns where they end.
  ALWAYS_INLINE int64_t lines(int64_t at, int64_t end) {
    for (; at + kLine <= end; at += kLine) prepare(at), write(at, Line(from_ + at));
    return at;
  }

  // On AMD a load stalls behind a recent store whose address ends alike, which halves the rate if the target lies just
  // past the source in its page, as successive allocations do. Reading several lines before writing any avoids that.
  // Returns where the batches end: at once, if none is needed.
  ALWAYS_INLINE int64_t batches(int64_t at, int64_t end) {
    if (kRefills || kEchoes || end - at < kLongMove || !tuning.batches_loads) return at;
    if (((uintptr_t)to_ - (uintptr_t)from_ - 1) % 4096 >= kBatchLines * kLine) return at;
    for (; at + kBatchLines * kLine <= end; at += kBatchLines * kLine) {
      Line read[kBatchLines];
      if (kNonTemporal)
        for (int line = 0; line < kBatchLines; ++line) prepare(at + line * kLine);
      for (int line = 0; line < kBatchLines; ++line) read[line] = Line(from_ + at + line * kLine);
      for (int line = 0; line < kBatchLines; ++line) write(at + line * kLine, read[line]);
    }
    return at;
  }

  ALWAYS_INLINE void prepare(int64_t at) {
    fetch(at);
    if (kNonTemporal && wanted_) prefetch(wanted_, at);
  }

  ALWAYS_INLINE void write(int64_t at, const Line& read) {
    const Line passed(kRefills ? Line(refill_ + at) : read),
        echoed(kNonTemporal && kEchoes ? Line(refill_ + at + lead_) : passed);
    kNonTemporal ? read.stream_to(to_ + at) : read.store_to(to_ + at);
    if (kRefills) passed.store_to(from_ + at);
    if (kEchoes) kNonTemporal ? echoed.stream_to(again_ + at + lead_) : echoed.store_to(again_ + at);
  }

  ALWAYS_INLINE void edge(int64_t begin, int64_t end) {
    if (kNonTemporal) stream_edge(to_ + begin, from_ + begin, end - begin);
    if (!kNonTemporal && to_ != from_) memcpy(to_ + begin, from_ + begin, end - begin);
    if (kRefills) memcpy(from_ + begin, refill_ + begin, end - begin);
  }

  ALWAYS_INLINE void echo_edge(int64_t begin, int64_t end) {
    if (kEchoes && kNonTemporal) stream_edge(again_ + begin, refill_ + begin, end - begin);
    if (kEchoes && !kNonTemporal) memcpy(again_ + begin, from_ + begin, end - begin);
  }

  ALWAYS_INLINE void fetch(int64_t at) {
    at += kAhead;
    if (!prefetcher_.reach(at, src_, dst_, fresh_, echo_)) return;
    src_.fetch(at), dst_.fetch(at), fresh_.fetch(at), echo_.fetch(at);
  }

  Prefetcher prefetcher_;
  Track<kNonTemporal ? kUnused : kWritten> dst_;
  Track<kClaims ? kWritten : kRead> src_;
  Track<kRefills ? kRead : kUnused> fresh_;
  Track<kEchoes && !kNonTemporal ? kWritten : kUnused> echo_;
  const char* wanted_;
  const bool alone_;
  int64_t lead_ = 0;
  char *to_ = nullptr, *from_ = nullptr, *refill_ = nullptr, *again_ = nullptr;  // the origins of the stretch in hand
};

template <bool... kOptions>
__attribute__((noinline)) void move_with(const Stretches& stretches, const Moving& moving) {
  Mover<kOptions...>(stretches, moving);
}

}  // namespace

void move(const Stretches& stretches, const Moving& moving) {
  const bool refills = moving.fresh.first, echoes = moving.echo.first, non_temporal = moving.non_temporal;
  Move* loop = echoes && refills ? (non_temporal ? move_with<true, true, true> : move_with<false, true, true>)
               : echoes          ? move_with<false, false, true>
               : refills         ? (non_temporal ? move_with<true, true, false> : move_with<false, true, false>)
               : moving.claims
                   ? (non_temporal ? move_with<true, false, false, true> : move_with<false, false, false, true>)
                   : (non_temporal ? move_with<true, false, false> : move_with<false, false, false>);
  loop(stretches, moving);
}

void move_bytes(char* dst, const char* src, int64_t bytes, bool non_temporal) {
  if (!non_temporal && (bytes < kLine || tuning.memcpy_long_runs)) return (void)memcpy(dst, src, bytes);
  const Stretches one{&bytes, 1};
  const Moving moving{{dst}, {const_cast<char*>(src)}};
  non_temporal ? (void)Mover<true, false, false>(one, moving) : (void)Mover<false, false, false>(one, moving);
}

}  // namespace distcomm::INSTRUCTION_SET
