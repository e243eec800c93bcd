// A link is a copy between two tensors that may not have been placed yet. Once they are, it becomes runs.
#pragma once

#include "copy/stream.h"
#include "plan/cuts.h"

namespace distcomm {

// These layouts cannot be linked by a few runs, so the plan needs a dense tensor between them.
struct NeedsDenseCopy {};

// The axes of a run, as few as walk the same elements in the same order.
struct Dims {
  Dim at[kMaxDims];
  int count = 0;

  Dims() {}
  Dims(const Dim* dims, int ndim) { add(dims, ndim); }
  void add(Dim inner) {
    if (inner.extent == 1) return;
    if (Dim* outer = at + count - 1;
        count && outer->src == inner.src * inner.extent && outer->dst == inner.dst * inner.extent)
      *outer = {outer->extent * inner.extent, inner.src, inner.dst};
    else
      at[count++] = inner;
  }
  void add(const Dim* dims, int ndim) {
    for (int axis = 0; axis < ndim; ++axis) add(dims[axis]);
  }
  std::vector<Dim> list() const { return {at, at + count}; }
};

// The step from each element to the next in row-major order, if that is always the same.
std::optional<int64_t> flat_stride(const Axis* axes, int ndim, int size);
inline std::optional<int64_t> flat_stride(const View& view) { return flat_stride(view.axes, view.ndim, view.size()); }

// All of `part`, and the slice of `whole` that begins at `start` along the axis.
struct Link {
  const View *part, *whole;
  Side part_side;
  int axis;  // The part lacks it if it has one dimension fewer.
  int64_t start;

  // If these are given, the part is walked by them instead of its own axes. A zero stride then repeats it.
  const Axis* walk = nullptr;
  int walk_ndim = 0;
  // If these are given, each of the part's sequences starts at its own row of the whole.
  const int64_t* sequence_starts = nullptr;
};

void for_each_run(const Link& link, const RunVisitor& visit);

// The same copy, walked so that the addresses on one side rise.
Run in_order(Run run, const Dim* dims, int ndim, Side side);

// One side of a run that is in order is a dense array of (any, `extent`, `row` bytes). This adds the runs for
// [:, begin:end] of it, as a dense array of its own.
void narrow(const Run& run, Side side, int64_t row, int64_t extent, int64_t begin, int64_t end, std::vector<Run>& runs);

}  // namespace distcomm
