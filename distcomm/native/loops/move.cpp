// The copy engine's inner loops for dense bytes and for rows of them.
#include "../processor.h"
#include "loops.h"
#include "vectors.h"

namespace distcomm::INSTRUCTION_SET {

namespace {

using Bytes = Vector<char, kVectorBytes>;

// glibc copies with `rep movsb`. AMD's processors run that up to 20 times slower at some distances between the two,
// and Skylake servers keep too few lines in flight without prefetches.
ALWAYS_INLINE bool memcpy_is_quick() { return !is_amd() && !is_skylake_server(); }

struct Line {
  Bytes parts[kLine / kVectorBytes];

  ALWAYS_INLINE explicit Line(const char* src) {
    for (int at = 0; at < kLine; at += kVectorBytes) parts[at / kVectorBytes] = load<Bytes>(src + at);
  }
  ALWAYS_INLINE void store_to(char* dst) const {
    for (int at = 0; at < kLine; at += kVectorBytes) store(dst + at, parts[at / kVectorBytes]);
  }
  ALWAYS_INLINE void stream_to(char* dst) const {
    for (int at = 0; at < kLine; at += kVectorBytes) stream(dst + at, parts[at / kVectorBytes]);
  }
};

enum Stores { kStreamed, kCached, kEchoed };

// Moves whole lines from `at` on, and returns where they end.
template <Stores kStores>
ALWAYS_INLINE int64_t move_lines(char* dst, char* echo, const char* src, int64_t at, int64_t bytes, Gaps gaps) {
  // Only the next gap is known, so a short piece cannot look further than its own length past one.
  const int64_t ahead = gaps.src || (gaps.dst && kStores != kStreamed) ? least(bytes, kAhead) : kAhead;
  auto move_until = [&](int64_t stop, Gaps crossed) {
    for (; at + kLine <= stop; at += kLine) {
      gaps.claims ? prefetch_to_write(src, at + ahead + crossed.src) : prefetch(src, at + ahead + crossed.src);
      if (kStores != kStreamed) prefetch_to_write(dst, at + ahead + crossed.dst);
      if (kStores == kStreamed && gaps.wanted) prefetch(dst, at + gaps.wanted);
      if (kStores == kEchoed) prefetch_to_write(echo, at + ahead);
      const Line line(src + at);
      kStores == kStreamed ? line.stream_to(dst + at) : line.store_to(dst + at);
      if (kStores == kEchoed) line.store_to(echo + at);
    }
  };
  move_until(bytes - ahead, {});
  move_until(bytes, gaps);
  return at;
}

// Moves at least a line. The first vector and the last line overlap the aligned lines between them.
template <Stores kStores>
ALWAYS_INLINE void move_cached(char* dst, char* echo, const char* src, int64_t bytes, const Gaps& gaps) {
  store(dst, load<Bytes>(src));
  if (kStores == kEchoed) store(echo, load<Bytes>(src));
  move_lines<kStores>(dst, echo, src, -(uintptr_t)dst % kVectorBytes, bytes, gaps);
  const Line last(src + bytes - kLine);
  last.store_to(dst + bytes - kLine);
  if (kStores == kEchoed) last.store_to(echo + bytes - kLine);
}

// Streaming these too lets neighbouring pieces complete each other's lines, which are then never fetched.
ALWAYS_INLINE void stream_edge(char* dst, const char* src, int64_t bytes) {
  const uintptr_t bounds = (uintptr_t)dst | bytes;
  if (bounds % 16 == 0)
    for (int64_t at = 0; at < bytes; at += 16) stream(dst + at, load<Vector<char, 16>>(src + at));
  else if (bounds % 4 == 0)
    for (int64_t at = 0; at < bytes; at += 4) stream(dst + at, load<int>(src + at));
  else
    memcpy(dst, src, bytes);
}

}  // namespace

void move_bytes(char* dst, const char* src, int64_t bytes, bool streaming, const Gaps& gaps) {
  if (streaming && bytes >= kVectorBytes) {
    const int64_t aligned = -(uintptr_t)dst % kVectorBytes;
    stream_edge(dst, src, aligned);
    const int64_t end = move_lines<kStreamed>(dst, nullptr, src, aligned, bytes, gaps);
    stream_edge(dst + end, src + end, bytes - end);
  } else if (bytes < kLine || memcpy_is_quick()) {
    memcpy(dst, src, bytes);
  } else {
    move_cached<kCached>(dst, nullptr, src, bytes, gaps);
  }
}

void move_twice(char* dst, char* echo, const char* src, int64_t bytes, const Gaps& gaps) {
  if (bytes >= kLine && !memcpy_is_quick()) return move_cached<kEchoed>(dst, echo, src, bytes, gaps);
  memcpy(echo, src, bytes);
  memcpy(dst, echo, bytes);
}

namespace {

template <class Move>
ALWAYS_INLINE void each_row(char* dst, const char* src, Dim outer, Dim inner, Move move) {
  for (int64_t o = 0; o < outer.extent; ++o) {
    char* to = dst + o * outer.dst;
    const char* from = src + o * outer.src;
#pragma GCC unroll 4
    for (int64_t i = 0; i < inner.extent; ++i) move(to + i * inner.dst, from + i * inner.src);
  }
}

// Fills at least a line. The first vector and the last line overlap the aligned lines between them.
template <class Word>
ALWAYS_INLINE void fill(char* dst, Word word, int64_t bytes) {
  constexpr int64_t size = sizeof(Word);
  const auto words = Vector<Word, kVectorBytes / size>{} + word;
  auto fill_line = [&](int64_t at) {
    for (int part = 0; part < kLine; part += kVectorBytes) store(dst + at + part, words);
  };
  store(dst, words);
  for (int64_t at = -(uintptr_t)dst % kVectorBytes / size * size; at + kLine <= bytes; at += kLine) {
    prefetch_to_write(dst, at + kAhead);
    fill_line(at);
  }
  fill_line(bytes - kLine);
}

// Rows of one word. Fixed strides let the compiler vectorise a short fill, a reversal and every other element.
template <class Word>
void move_words(char* __restrict dst, const char* __restrict src, Dim outer, Dim inner) {
  constexpr int64_t size = sizeof(Word);
  auto move = [](char* to, const char* from) { store(to, load<Word>(from)); };
  if (inner.dst == size && inner.extent >= 16) {
    if (const int64_t bytes = inner.extent * size; inner.src == 0 && bytes >= kLine)
      return each_row(dst, src, {1, 0, 0}, outer, [=](char* to, const char* from) { fill(to, load<Word>(from), bytes); });
    if (inner.src == 0) return each_row(dst, src, outer, {inner.extent, 0, size}, move);
    if (inner.src == -size) return each_row(dst, src, outer, {inner.extent, -size, size}, move);
    if (inner.src == 2 * size) return each_row(dst, src, outer, {inner.extent, 2 * size, size}, move);
  }
  each_row(dst, src, outer, inner, move);
}

// Rows of one to two words: the second word overlaps the first.
template <class Word>
void move_word_pairs(char* dst, const char* src, int64_t bytes, Dim outer, Dim inner) {
  int64_t last = bytes - sizeof(Word);
  each_row(dst, src, outer, inner, [last](char* to, const char* from) {
    Word head = load<Word>(from), tail = load<Word>(from + last);
    store(to, head);
    store(to + last, tail);
  });
}

// For a destination that is written in order. The last line overlaps the one before.
ALWAYS_INLINE void move_row_of_lines(char* dst, const char* src, int64_t bytes, int64_t src_ahead) {
  auto move = [&](int64_t at) {
    prefetch(src, at + src_ahead);
    prefetch_to_write(dst, at + kAhead);
    Line(src + at).store_to(dst + at);
  };
  for (int64_t at = 0; at < bytes - kLine; at += kLine) move(at);
  move(bytes - kLine);
}

void move_short_rows(char* dst, const char* src, int64_t bytes, Dim outer, Dim inner) {
  if (bytes == 1) return move_words<uint8_t>(dst, src, outer, inner);
  if (bytes == 2) return move_words<uint16_t>(dst, src, outer, inner);
  if (bytes == 4) return move_words<uint32_t>(dst, src, outer, inner);
  if (bytes == 8) return move_words<uint64_t>(dst, src, outer, inner);
  if (bytes < 4) return move_word_pairs<uint16_t>(dst, src, bytes, outer, inner);
  if (bytes < 8) return move_word_pairs<uint32_t>(dst, src, bytes, outer, inner);
  if (bytes < 16) return move_word_pairs<uint64_t>(dst, src, bytes, outer, inner);
  if (bytes <= 32) return move_word_pairs<Vector<char, 16>>(dst, src, bytes, outer, inner);
  int64_t last = bytes - kVectorBytes;
  each_row(dst, src, outer, inner, [last](char* to, const char* from) {
    for (int64_t at = 0; at < last; at += kVectorBytes) store(to + at, load<Bytes>(from + at));
    store(to + last, load<Bytes>(from + last));
  });
}

}  // namespace

void move_rows(char* dst, const char* src, int64_t bytes, Dim outer, Dim inner, bool streaming) {
  constexpr int64_t kWorthPrefetching = 1 << 20;  // bytes; fewer are likely to be cached
  const int64_t src_ahead = 8 * (inner.src ? inner.src : outer.src);
  const Gaps gaps{inner.src - bytes, inner.dst - bytes};
  if (bytes >= 8 * kLine || (streaming && bytes >= 2 * kLine && bytes % 4 == 0 && inner.dst == bytes))
    each_row(dst, src, outer, inner, [=](char* to, const char* from) { move_bytes(to, from, bytes, streaming, gaps); });
  else if (bytes >= kLine && inner.dst == bytes && outer.extent * inner.extent * bytes >= kWorthPrefetching)
    each_row(dst, src, outer, inner, [=](char* to, const char* from) { move_row_of_lines(to, from, bytes, src_ahead); });
  else
    move_short_rows(dst, src, bytes, outer, inner);
}

// Row by row, so that the wide tensor is written in order.
void move_columns(const Columns* all, int64_t count, int64_t rows, int64_t dst_pitch) {
  for (int64_t row = 0; row < rows; ++row)
    for (int64_t index = 0; index < count; ++index) {
      const Columns columns = all[index];
      move_row_of_lines(columns.dst + row * dst_pitch, columns.src + row * columns.src_pitch, columns.bytes, 2 * columns.src_pitch);
    }
}

// Takes piece i of every run before piece i + 1, so that each tensor is filled in order. A short piece may then be
// copied with what follows it, which later pieces overwrite: a fixed length spares a mispredicted branch.
void move_pieces(const DensePieces* runs, int64_t count, bool streaming) {
  constexpr int64_t kShort = 2 * kLine;
  int64_t turns = 0, fixed = 0;
  for (const DensePieces* run = runs; run < runs + count; ++run) {
    if (run->count > turns) turns = run->count;
    while (!streaming && fixed < least(run->longest * run->row, kShort)) fixed += kVectorBytes;
  }
  for (int64_t turn = 0; turn < turns; ++turn)
    for (const DensePieces* run = runs; run < runs + count; ++run) {
      if (turn >= run->count) continue;
      const Piece piece = run->pieces[turn], last = run->pieces[run->count - 1];
      prefetch((const char*)(run->pieces + turn), 8 * kLine);  // the data evicts the table
      const int64_t bytes = piece.extent * run->row;
      char* dst = run->dst + piece.dst;
      const char* src = run->src + piece.src;
      if (bytes <= fixed && piece.dst + fixed <= last.dst && piece.src + fixed <= last.src) {
#pragma GCC unroll 8
        for (int at = 0; at < kShort; at += kVectorBytes)
          if (at < fixed) store(dst + at, load<Bytes>(src + at));
      } else {
        move_bytes(dst, src, bytes, streaming, {});
      }
    }
}

}  // namespace distcomm::INSTRUCTION_SET
