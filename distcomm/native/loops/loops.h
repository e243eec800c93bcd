// Signatures of the inner loops. No pointer needs to be aligned. `non_temporal` asks for stores that bypass the cache.
//
// These files are compiled once per instruction set. They use no inline function of the standard library, since the
// linker could keep its AVX2 copy for everyone.
#pragma once

#include "loops/element.h"

namespace distcomm {

// Elements that lie densely on every side of a loop. A list has at least one stretch, and no stretch is empty.
constexpr int kMostStretches = 256;
struct Stretches {
  const int64_t* lengths;
  int64_t count;
  int shift = 0;  // each length counts 2^shift of the loop's elements
  // Nothing follows, so nothing past the end is prefetched. Each line of a page that was never touched would cost a
  // walk of the page tables, up to 4 µs a side.
  bool last = false;
};

// Where one side's stretches lie: each at its own start, or end to end from the first.
struct Places {
  char* first = nullptr;
  char* const* starts = nullptr;
};

// dst[i] = (srcs[0][i] op srcs[1][i] op ...) / divisor, left to right, rounded once. dst may be one of srcs.
// With one source this is a cast.
struct Folding {
  Places dst;
  const char** srcs;
  int sources, divisor = 1;
  bool non_temporal = false;
  int own = 0;  // the one source that may have starts; the loop then overwrites its entry in `srcs`
  char* const* own_starts = nullptr;
  // Only for a refilling loop, which has two sources and overwrites the other one with these. The processor then
  // fetches all four sides at once, which is faster than a fold and then a move.
  Places fresh = {};
};
using Fold = void(const Stretches& stretches, const Folding& folding);

// The same for rows of at least 32 `bytes` at fixed strides, with no divisor. dst is none of srcs.
// Rows of a few lines pass as one run, and are never prefetched.
using FoldRows = void(char* dst, const char* const* srcs, int sources, int64_t bytes, Dim rows, bool prefetches);

struct Folds {
  Fold* plain;
  Fold* refilling = nullptr;  // only sums of real numbers have one
  FoldRows* rows = nullptr;   // only sums that keep their type have one
};
using FindFold = Folds(Op op, Number from, Number to);

// Adds to row i of `totals` the dense row at src + offsets[i] + c * copies.src, for each copy c in order, in the type
// that `from` is combined in. There are loops for real floats only.
// The length of a row is 1, or at least kMostLanes. Both arrays have room for that many more elements.
constexpr int kMostLanes = 8;
using AddCopies = void(char* totals, const char* src, const int64_t* offsets, int64_t count, int64_t length,
                       Dim copies);
// Adds to element i of `totals` one part's sum, as in copy/sum_table.h. Its copies lie end to end in each of the
// lines from src + offsets[i] on, and have 8 or 32 subtotals.
using AddLines = void(char* totals, const char* src, const int64_t* offsets, int64_t count, Dim lines, int64_t copies,
                      int subtotals);
struct Sums {
  AddCopies* copies = nullptr;
  AddLines* lines = nullptr;
};
using FindSums = Sums(Number from);

using MoveBytes = void(char* dst, const char* src, int64_t bytes, bool non_temporal);

// Its elements are bytes. One pass that waits for several sides at once is faster than several passes.
struct Moving {
  Places dst, src;
  bool non_temporal = false;
  Places fresh = {};             // if given, these overwrite the source once it is read
  Places echo = {};              // if given, gets `fresh` too, or else the source. With `non_temporal` it needs `fresh`
  bool claims = false;           // the source will be overwritten soon, so its lines are fetched for writing
  const char* wanted = nullptr;  // a non-temporal move fetches as many bytes from here, while its stores drain
};
using Move = void(const Stretches& stretches, const Moving& moving);

// Copies outer.extent x inner.extent rows of `bytes` each.
using MoveRows = void(char* dst, const char* src, int64_t bytes, Dim outer, Dim inner, bool non_temporal);

// One or more pieces whose rows of `row` bytes lie end to end on both sides.
struct DensePieces {
  char* dst;
  const char* src;
  const Piece* pieces;
  int64_t count, row, longest;  // the most rows in a piece
};

// May also write where the pieces of runs that are not given belong.
using MovePieces = void(const DensePieces* runs, int64_t count, bool non_temporal);

// Rows of at least 64 bytes, which lie `src_pitch` apart and fill some columns of a wider tensor.
struct Columns {
  char* dst;
  const char* src;
  int64_t bytes, src_pitch;
};
using MoveColumns = void(const Columns* all, int64_t count, int64_t rows, int64_t dst_pitch);

// The source is dense along `along` and the destination along `across`. Words have 1, 2, 4, 8 or 16 bytes.
constexpr int kLeastAlong = 16, kLeastAcross = 32;  // bytes
using Transpose = void(char* dst, const char* src, int size, Dim along, Dim across);

// Element i of dense strand j goes to, or comes from, woven + i * pitch + j * size. The size is as above.
constexpr int kMaxStrands = 64;
constexpr int kFewStrands = 8;  // the cache keeps up with this many, so they need a tile only to stream from
using Weave = void(char* woven, int64_t pitch, char* const* strands, int count, int64_t length, int size,
                   bool non_temporal);
using Unweave = Weave;

}  // namespace distcomm
