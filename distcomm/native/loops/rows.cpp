// The copy engine's inner loops for rows: at fixed strides, side by side, and in ragged pieces.
#include "loops/line.h"
#include "loops/loops.h"
#include "loops/move_list.h"
#include "loops/tuning.h"

namespace distcomm::INSTRUCTION_SET {

Move move;
MoveBytes move_bytes;

namespace {

constexpr int64_t kWorthPrefetching = 1 << 20;  // bytes; fewer are likely to be cached

template <class MoveRow>
ALWAYS_INLINE void each_row(char* dst, const char* src, Dim outer, Dim inner, MoveRow move) {
  for (int64_t o = 0; o < outer.extent; ++o) {
    char* to = dst + o * outer.dst;
    const char* from = src + o * outer.src;
#pragma GCC unroll 4
    for (int64_t i = 0; i < inner.extent; ++i) move(to + i * inner.dst, from + i * inner.src);
  }
}

template <class Word>
ALWAYS_INLINE auto spread(Word word) {
  return Vector<Word, kVectorBytes / sizeof(Word)>{} + word;
}

ALWAYS_INLINE auto spread(DoubleWord word) {
#ifdef __AVX2__
  return _mm256_broadcastsi128_si256(word);
#else
  return word;
#endif
}

// Fills at least a vector. The last overlaps the one before.
template <class Word>
ALWAYS_INLINE void fill_short(char* dst, Word word, int64_t bytes) {
  const auto words = spread(word);
  for (int64_t at = 0; at < bytes - kVectorBytes; at += kVectorBytes) store(dst + at, words);
  store(dst + bytes - kVectorBytes, words);
}

// Fills at least a line. The first vector and the last line overlap the aligned lines between them.
template <class Word>
ALWAYS_INLINE void fill(char* dst, Word word, int64_t bytes, bool prefetches) {
  constexpr int64_t size = sizeof(Word);
  const auto words = spread(word);
  auto fill_line = [&](int64_t at) {
    for (int part = 0; part < kLine; part += kVectorBytes) store(dst + at + part, words);
  };
  store(dst, words);
  for (int64_t at = -(uintptr_t)dst % kVectorBytes / size * size; at + kLine <= bytes; at += kLine) {
    if (prefetches) prefetch_to_write(dst, at + kAhead);
    fill_line(at);
  }
  fill_line(bytes - kLine);
}

// Several loads go ahead of their stores, which merge if the target is dense. Inlined, it runs out of registers.
template <class Word, bool kDense = false>
__attribute__((noinline)) void move_line(char* dst, const char* src, int64_t count, int64_t src_step,
                                         int64_t dst_step) {
  constexpr int kAtOnce = kDense ? 8 : 4;
  if (kDense) dst_step = sizeof(Word);
  for (; count >= kAtOnce; count -= kAtOnce) {
    Word words[kAtOnce];
    for (Word& word : words) word = load<Word>(src), src += src_step;
    for (Word word : words) store(dst, word), dst += dst_step;
  }
  for (; count; --count, dst += dst_step, src += src_step) store(dst, load<Word>(src));
}

// Gathers at least four words. The last four overlap those before.
template <class Word>
ALWAYS_INLINE void gather_short(char* dst, const char* src, int64_t count, int64_t src_step) {
  const auto four = [=](int64_t at) __attribute__((always_inline)) {
    Word words[4];
    for (int k = 0; k < 4; ++k) words[k] = load<Word>(src + (at + k) * src_step);
    for (int k = 0; k < 4; ++k) store(dst + (at + k) * sizeof(Word), words[k]);
  };
  for (int64_t at = 0; at < count - 4; at += 4) four(at);
  four(count - 4);
}

// Rows of one word. Fixed strides let the compiler vectorise a short fill, a reversal and every other element.
template <class Word>
void move_words(char* __restrict dst, const char* __restrict src, Dim outer, Dim inner) {
  constexpr int64_t size = sizeof(Word), kShortLine = 8, kBlock = 128;
  const auto move = [](char* to, const char* from) { store(to, load<Word>(from)); };
  const auto each_line = [&](auto visit) { each_row(dst, src, {1, 0, 0}, outer, visit); };
  const int64_t bytes = inner.extent * size;
  if (inner.dst == size && inner.src == 0 && bytes >= kVectorBytes) {
    const bool prefetches = tuning.software_prefetch;
    if (bytes < (prefetches && outer.extent * bytes >= kWorthPrefetching ? 2 : 4) * kLine)
      return each_line([=](char* to, const char* from) { fill_short(to, load<Word>(from), bytes); });
    return each_line([=](char* to, const char* from) { fill(to, load<Word>(from), bytes, prefetches); });
  }
  if (inner.dst == size && inner.extent >= 16) {
    if (inner.src == 0) return each_row(dst, src, outer, {inner.extent, 0, size}, move);
    if (inner.src == -size) return each_row(dst, src, outer, {inner.extent, -size, size}, move);
    if (inner.src == 2 * size) return each_row(dst, src, outer, {inner.extent, 2 * size, size}, move);
    return each_line(
        [=](char* to, const char* from) { move_line<Word, true>(to, from, inner.extent, inner.src, size); });
  }
  if (inner.dst == size && inner.extent >= 4)
    return each_line([=](char* to, const char* from) { gather_short<Word>(to, from, inner.extent, inner.src); });
  if (inner.extent >= least(kShortLine, outer.extent))
    return each_line(
        [=](char* to, const char* from) { move_line<Word>(to, from, inner.extent, inner.src, inner.dst); });
  // Lines this short are all overhead, so a block of them is taken column by column.
  for (int64_t first = 0; first < outer.extent; first += kBlock) {
    const int64_t count = least(kBlock, outer.extent - first);
    each_row(dst + first * outer.dst, src + first * outer.src, {1, 0, 0}, inner,
             [=](char* to, const char* from) { move_line<Word>(to, from, count, outer.src, outer.dst); });
  }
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
  const bool prefetches = tuning.software_prefetch;
  auto move = [&](int64_t at) {
    prefetch(src, at + src_ahead);
    if (prefetches) prefetch_to_write(dst, at + kAhead);
    Line(src + at).store_to(dst + at);
  };
  for (int64_t at = 0; at < bytes - kLine; at += kLine) move(at);
  move(bytes - kLine);
}

// AMD's `rep movsb`, with which glibc copies, does not read the lines that it overwrites. It is slow to start, and
// on most of their processors slow throughout unless the two lie a multiple of 32 bytes apart.
constexpr int64_t kWorthMovsb = 8 << 10;
ALWAYS_INLINE bool suits_movsb(const char* dst, const char* src) { return ((uintptr_t)dst - (uintptr_t)src) % 32 == 0; }

// Strictly in order and with no prefetches, so that the processor follows the writes.
ALWAYS_INLINE void move_row_unaided(char* dst, const char* src, int64_t bytes) {
  if (bytes >= kWorthMovsb && suits_movsb(dst, src)) return (void)memcpy(dst, src, bytes);
  if (bytes >= kLongMove) return move_bytes(dst, src, bytes, false);
  Line(src).store_to(dst);
  for (int64_t at = bytes_to_line(dst); at + kLine <= bytes; at += kLine) Line(src + at).store_to(dst + at);
  Line(src + bytes - kLine).store_to(dst + bytes - kLine);
}

// Copies side by side. The first may make a better source for the others than the row itself.
ALWAYS_INLINE void repeat_row(char* dst, const char* src, int64_t bytes, int64_t copies) {
  const bool from_first = bytes >= kWorthMovsb && !suits_movsb(dst, src) && suits_movsb(dst + bytes, dst);
  for (int64_t copy = 0; copy < copies; ++copy)
    move_row_unaided(dst + copy * bytes, copy && from_first ? dst : src, bytes);
}

void move_long_rows(char* dst, const char* src, int64_t bytes, Dim outer, Dim inner, bool non_temporal) {
  MoveList list(move, non_temporal);
  each_row(dst, src, outer, inner, [&](char* to, const char* from) { list.add(to, from, bytes); });
  list.flush(outer.extent * inner.extent * bytes >= kLongMove);  // a few rows may be one block of many
}

void move_short_rows(char* dst, const char* src, int64_t bytes, Dim outer, Dim inner) {
  if (bytes == 1) return move_words<uint8_t>(dst, src, outer, inner);
  if (bytes == 2) return move_words<uint16_t>(dst, src, outer, inner);
  if (bytes == 4) return move_words<uint32_t>(dst, src, outer, inner);
  if (bytes == 8) return move_words<uint64_t>(dst, src, outer, inner);
  if (bytes < 4) return move_word_pairs<uint16_t>(dst, src, bytes, outer, inner);
  if (bytes < 8) return move_word_pairs<uint32_t>(dst, src, bytes, outer, inner);
  if (bytes < 16) return move_word_pairs<uint64_t>(dst, src, bytes, outer, inner);
  if (bytes == 16) return move_words<DoubleWord>(dst, src, outer, inner);
  if (bytes <= 32) return move_word_pairs<Vector<char, 16>>(dst, src, bytes, outer, inner);
  int64_t last = bytes - kVectorBytes;
  each_row(dst, src, outer, inner, [last](char* to, const char* from) {
    for (int64_t at = 0; at < last; at += kVectorBytes) store(to + at, load<Bytes>(from + at));
    store(to + last, load<Bytes>(from + last));
  });
}

}  // namespace

void move_rows(char* dst, const char* src, int64_t bytes, Dim outer, Dim inner, bool non_temporal) {
  const int64_t src_ahead = 8 * (inner.src ? inner.src : outer.src);
  const bool streams_on = non_temporal && bytes >= 2 * kLine && inner.dst == bytes;
  if (bytes < 8 * kLine && streams_on && ((uintptr_t)dst | bytes | outer.dst) % 16 == 0)
    each_row(dst, src, outer, inner, [=](char* to, const char* from) {
      int64_t at = 0;
      for (; at + kLine <= bytes; at += kLine) {
        prefetch(from, at + src_ahead);
        for (int part = 0; part < kLine; part += 16) stream(to + at + part, load<Vector<char, 16>>(from + at + part));
      }
      if (at < bytes) prefetch(from, at + src_ahead), stream_edge(to + at, from + at, bytes - at);
    });
  else if (!non_temporal && bytes >= 4 * kLine && inner.src == 0 && inner.dst == bytes && !tuning.software_prefetch)
    each_row(dst, src, {1, 0, 0}, outer,
             [=](char* to, const char* from) { repeat_row(to, from, bytes, inner.extent); });
  else if (bytes >= 8 * kLine || (streams_on && bytes % 4 == 0))
    move_long_rows(dst, src, bytes, outer, inner, non_temporal);
  else if (bytes >= kLine && inner.dst == bytes && outer.extent * inner.extent * bytes >= kWorthPrefetching)
    each_row(dst, src, outer, inner,
             [=](char* to, const char* from) { move_row_of_lines(to, from, bytes, src_ahead); });
  else
    move_short_rows(dst, src, bytes, outer, inner);
}

// Row by row, so that the wide tensor is written in order.
void move_columns(const Columns* all, int64_t count, int64_t rows, int64_t dst_pitch) {
  for (int64_t row = 0; row < rows; ++row)
    for (int64_t index = 0; index < count; ++index) {
      const Columns columns = all[index];
      move_row_of_lines(columns.dst + row * dst_pitch, columns.src + row * columns.src_pitch, columns.bytes,
                        2 * columns.src_pitch);
    }
}

// Takes piece i of every run before piece i + 1, so that each tensor is filled in order. A short piece may then be
// copied with what follows it, which later pieces overwrite: a fixed length spares a mispredicted branch.
void move_pieces(const DensePieces* runs, int64_t count, bool non_temporal) {
  constexpr int64_t kShort = 2 * kLine;
  int64_t turns = 0, fixed = 0;
  for (const DensePieces* run = runs; run < runs + count; ++run) {
    if (run->count > turns) turns = run->count;
    while (!non_temporal && fixed < least(run->longest * run->row, kShort)) fixed += kVectorBytes;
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
        move_bytes(dst, src, bytes, non_temporal);
      }
    }
}

}  // namespace distcomm::INSTRUCTION_SET
