// The shapes that come of cutting and joining tensors along an axis, by numel, or by sequences.
// Local kernels and collectives both use them.
#pragma once

#include "plan/recipe.h"
#include "plan/view.h"

namespace distcomm {

constexpr int kByNumel = -1;  // in the place of an axis

// Slice `k` of a tensor is from `bounds[k]` to `bounds[k + 1]` along the axis.
struct Slices {
  View* view;
  int axis;
  int64_t count;
  const int64_t* bounds;
  const int64_t* sequences;  // For a Ragged, these are the same bounds in sequences.

  int64_t length(int64_t at) const { return bounds[at + 1] - bounds[at]; }
  int64_t widest() const;  // the elements of the longest
};

void check_not_ragged(const View& view);
void check_reducible(const View& view, uint64_t dtypes, const std::string& op);
inline const DType* cast_dtype(const View& view, const DType* wanted) {
  return wanted && view.dtype->is_float ? wanted : view.dtype;
}

// An axis counted from the front, among `ndim`.
int checked_axis(const View& view, int64_t axis, int ndim, const std::string& name);
int axis_to_cut(const View& view, const steps::Cut& step);
int axis_to_join(const View& view, const steps::Join& step);

Slices whole(Arena& arena, View& view);
// `sizes` replaces those of the step, since they may be another rank's.
Slices cut(Arena& arena, View& view, const steps::Cut& step, const std::optional<steps::Numbers>& sizes);
// A new tensor with the shape of one slice.
View* new_slice(Arena& arena, const Slices& slices, int64_t at, const DType* dtype = nullptr);
View* new_copy(Arena& arena, View& view, const DType* dtype = nullptr);

bool joinable(const View& first, const View& second, int axis, bool stack);
// A new tensor that joins the pieces, and the slices that they become. A null piece is an empty one.
Slices join(Arena& arena, View& like, View* const* pieces, int64_t count, int axis, bool stack,
            const DType* dtype = nullptr);

}  // namespace distcomm
