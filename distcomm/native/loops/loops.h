// Signatures of the inner loops. No pointer needs to be aligned. `streaming` asks for stores that bypass the cache.
//
// These files are compiled once per instruction set. They use no inline function of the standard library, since the
// linker could keep its AVX2 copy for everyone.
#pragma once

#include "../element.h"

namespace distcomm {

// Bytes from the end of a dense piece to the start of the one that is handled next. Prefetching follows them, which
// matters for many small tensors. It is passed by reference: a copy would wait for the last piece's stores.
struct Gaps {
  int64_t src = 0, dst = 0;
  int source = 0;  // the one of a fold's that has the gap
  int64_t wanted = 0;  // if not 0, a streaming move fetches the bytes this far from dst, while its stores drain
  bool claims = false;  // a move's source will be overwritten next, so its lines are fetched for writing
};

// dst[i] = (srcs[0][i] op srcs[1][i] op ...) / divisor, left to right, rounded once. dst may be one of srcs.
// With one source this is a cast.
using Fold = void(char* dst, const char* const* srcs, int sources, int64_t count, int divisor, bool streaming, const Gaps& gaps);

// A fold of two sources that also overwrites one, `slot`, with as much from `fresh`. The processor then fetches all
// four streams at once, which is faster than a fold and then a move.
struct Refill {
  char* slot;
  const char* fresh;
  int64_t gap;  // of `fresh`
};
using FoldAndRefill = void(char* dst, const char* const* pair, int64_t count, int divisor, bool streaming, const Gaps& gaps,
                           const Refill& refill);

struct Folds {
  Fold* plain;
  FoldAndRefill* refilling;  // may be null
};
using FindFold = Folds(Op op, Number from, Number to);

// Adds to row i of `totals` the dense row at src + offsets[i] + c * copies.src, for each copy c in order, in the type
// that `from` is combined in. There are loops for real floats only.
// The length of a row is 1, or at least kMostLanes. Both arrays have room for that many more elements.
// Single elements whose copies lie end to end may have 8 or 32 subtotals, as in distcomm/plan/runs.py.
constexpr int kMostLanes = 8;
using AddCopies = void(char* totals, const char* src, const int64_t* offsets, int64_t count, int64_t length, Dim copies,
                       int subtotals);
using FindAddCopies = AddCopies*(Number from);

using MoveBytes = void(char* dst, const char* src, int64_t bytes, bool streaming, const Gaps& gaps);
// One pass that waits for both destinations at once is faster than two. `echo` has no gaps.
using MoveTwice = void(char* dst, char* echo, const char* src, int64_t bytes, const Gaps& gaps);

// Copies outer.extent x inner.extent rows of `bytes` each.
using MoveRows = void(char* dst, const char* src, int64_t bytes, Dim outer, Dim inner, bool streaming);

// One or more pieces whose rows of `row` bytes lie end to end on both sides.
struct DensePieces {
  char* dst;
  const char* src;
  const Piece* pieces;
  int64_t count, row, longest;  // the most rows in a piece
};

// May also write where the pieces of runs that are not given belong.
using MovePieces = void(const DensePieces* runs, int64_t count, bool streaming);

// Rows of at least 64 bytes, which lie `src_pitch` apart and fill some columns of a wider tensor.
struct Columns {
  char* dst;
  const char* src;
  int64_t bytes, src_pitch;
};
using MoveColumns = void(const Columns* all, int64_t count, int64_t rows, int64_t dst_pitch);

// Element i of dense strand j goes to, or comes from, woven + i * pitch + j * size. The size is 1, 2, 4 or 8.
constexpr int kMaxStrands = 64;
using Weave = void(char* woven, int64_t pitch, char* const* strands, int count, int64_t length, int size, bool streaming);
using Unweave = Weave;

}  // namespace distcomm
