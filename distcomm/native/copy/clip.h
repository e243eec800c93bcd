// Cuts a strided copy at a window of bytes on one of its sides. Every chunk, slice and shard is made this way.
#pragma once

#include <algorithm>

#include "copy/run.h"

namespace distcomm {

// The bytes from the first element to the end of the last, on a side that has no negative stride.
inline int64_t span_of(const Dim* dims, int ndim, Side side, int size) {
  int64_t span = size;
  for (int axis = 0; axis < ndim; ++axis) span += (dims[axis].extent - 1) * stride_on(dims[axis], side);
  return span;
}

// Covers the elements whose offsets on `side` lie in [0, limit) with a partial row, whole rows, and a partial row.
// It calls visit(src offset, dst offset, dims, ndim) for each. The strides on that side must fall from axis to axis.
template <class Visit>
void clip(const Dim* dims, int ndim, Side side, int size, int64_t src, int64_t dst, int64_t limit, const Visit& visit) {
  const int64_t start = side == kSource ? src : dst, end = start + span_of(dims, ndim, side, size);
  if (start >= limit || end <= 0) return;
  if (start >= 0 && end <= limit) return visit(src, dst, dims, ndim);
  const Dim dim = dims[0];
  const int64_t stride = stride_on(dim, side), row = span_of(dims + 1, ndim - 1, side, size);
  const int64_t first = start >= 0 ? 0 : (stride - 1 - start) / stride;
  const int64_t last = limit - start < row ? 0 : std::min(dim.extent, (limit - start - row) / stride + 1);
  const auto partial = [&](int64_t index) {
    clip(dims + 1, ndim - 1, side, size, src + index * dim.src, dst + index * dim.dst, limit, visit);
  };
  if (first > 0) partial(first - 1);
  if (first < last) {
    Dim whole[kMaxDims];
    std::copy_n(dims, ndim, whole);
    whole[0].extent = last - first;
    visit(src + first * dim.src, dst + first * dim.dst, whole, ndim);
  }
  if (last >= first && last < dim.extent) partial(last);
}

}  // namespace distcomm
