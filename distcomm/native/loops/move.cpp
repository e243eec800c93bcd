// The copy engine's inner loops for dense bytes and for rows of them.
#include "loops.h"
#include "vectors.h"

namespace distcomm::INSTRUCTION_SET {

void move_bytes(char* dst, const char* src, int64_t bytes, bool streaming) {
  using Bytes = Vector<char, kVectorBytes>;
  if (!streaming || bytes < 8 * kLine) {
    memcpy(dst, src, bytes);
    return;
  }
  int64_t at = bytes_to_line(dst);
  memcpy(dst, src, at);
  for (; at + kLine <= bytes; at += kLine)
    for (int part = 0; part < kLine; part += kVectorBytes) stream(dst + at + part, load<Bytes>(src + at + part));
  memcpy(dst + at, src + at, bytes - at);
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

// Rows of one word. Fixed strides let the compiler vectorise a fill, a reversal and every other element.
template <class Word>
void move_words(char* __restrict dst, const char* __restrict src, Dim outer, Dim inner) {
  constexpr int64_t size = sizeof(Word);
  auto move = [](char* to, const char* from) { store(to, load<Word>(from)); };
  if (inner.dst == size && inner.extent >= 16) {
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

}  // namespace

void move_rows(char* dst, const char* src, int64_t bytes, Dim outer, Dim inner, bool streaming) {
  using Bytes = Vector<char, kVectorBytes>;
  if (bytes == 1) return move_words<uint8_t>(dst, src, outer, inner);
  if (bytes == 2) return move_words<uint16_t>(dst, src, outer, inner);
  if (bytes == 4) return move_words<uint32_t>(dst, src, outer, inner);
  if (bytes == 8) return move_words<uint64_t>(dst, src, outer, inner);
  if (bytes < 4) return move_word_pairs<uint16_t>(dst, src, bytes, outer, inner);
  if (bytes < 8) return move_word_pairs<uint32_t>(dst, src, bytes, outer, inner);
  if (bytes < 16) return move_word_pairs<uint64_t>(dst, src, bytes, outer, inner);
  if (bytes <= 32) return move_word_pairs<Vector<char, 16>>(dst, src, bytes, outer, inner);
  if (bytes < 8 * kLine) {
    int64_t last = bytes - kVectorBytes;
    return each_row(dst, src, outer, inner, [last](char* to, const char* from) {
      for (int64_t at = 0; at < last; at += kVectorBytes) store(to + at, load<Bytes>(from + at));
      store(to + last, load<Bytes>(from + last));
    });
  }
  each_row(dst, src, outer, inner, [=](char* to, const char* from) { move_bytes(to, from, bytes, streaming); });
}

}  // namespace distcomm::INSTRUCTION_SET
