#include "plan/cuts.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

namespace distcomm {
namespace {

int along(const View& view, steps::AxisArgument given, const std::string& name) {
  const int axis = given ? checked_axis(view, *given, view.ndim, name) : kByNumel;
  if (view.offsets && axis != 0) broken("ragged_axis", "view", export_view(view), "name", name, "axis", given);
  return axis;
}

int64_t length_along(const View& view, int axis) { return axis == kByNumel ? view.numel : view.axes[axis].extent; }

// A size of -1 takes what the others leave.
void add_sizes(const View& view, int64_t length, const steps::Numbers& sizes, int64_t* bounds) {
  int64_t total = 0;
  bool has_rest = false;
  for (int64_t size : sizes) {
    has_rest |= size < 0;
    total = sum(total, std::max<int64_t>(size, 0));
  }
  if (total > length || (total < length && !has_rest))
    broken("sizes", "view", export_view(view), "sizes", sizes, "total", total, "length", length);
  for (size_t at = 0; at < sizes.size(); ++at)
    bounds[at + 1] = bounds[at] + (sizes[at] < 0 ? length - total : sizes[at]);
}

View* with_length(Arena& arena, View& like, int axis, int64_t length, const DType* dtype) {
  Axis axes[kMaxDims];
  std::copy_n(like.axes, like.ndim, axes);
  axes[std::max(axis, 0)] = {length, 0};
  View* view = new_view(arena, like, axes, axis == kByNumel ? 1 : like.ndim, dtype);
  view->any_shape = axis == kByNumel;
  return view;
}

const Offsets* join_offsets(Arena& arena, View* const* pieces, int64_t count) {
  int64_t sequences = 0;
  for (int64_t at = 0; at < count; ++at) sequences += pieces[at] ? pieces[at]->offsets->sequences : 0;
  int64_t *joined = arena.make<int64_t>(sequences + 1), *last = joined;
  *last = 0;
  for (int64_t at = 0; at < count; ++at) {
    if (!pieces[at]) continue;
    const Offsets& offsets = *pieces[at]->offsets;
    const int64_t start = *last;
    for (int64_t sequence = 1; sequence <= offsets.sequences; ++sequence) *++last = start + offsets.at[sequence];
  }
  return arena.copy(Offsets{joined, sequences, {}});
}

}  // namespace

int64_t Slices::widest() const {
  int64_t longest = 0;
  for (int64_t at = 0; at < count; ++at) longest = std::max(longest, length(at));
  for (int other = 0; axis != kByNumel && other < view->ndim; ++other)
    if (other != axis) longest *= view->axes[other].extent;
  return longest;
}

void check_not_ragged(const View& view) {
  if (view.offsets) broken("ragged", "view", export_view(view));
}

void check_reducible(const View& view, uint64_t dtypes, const std::string& op) {
  check_not_ragged(view);
  if (!view.dtype->is_in_table || !(dtypes >> view.dtype->number & 1))
    broken("not_reducible", "view", export_view(view), "op", op);
}

int checked_axis(const View& view, int64_t axis, int ndim, const std::string& name) {
  if (axis < -ndim || axis >= ndim) broken("axis", "view", export_view(view), "name", name, "axis", axis);
  return axis < 0 ? axis + ndim : axis;
}

int axis_to_cut(const View& view, const steps::Cut& step) { return along(view, step.axis, step.name); }

int axis_to_join(const View& view, const steps::Join& step) {
  if (!step.stack) return along(view, step.axis, step.name);
  check_not_ragged(view);
  return checked_axis(view, step.axis.value(), view.ndim + 1, step.name);
}

Slices whole(Arena& arena, View& view) {
  int64_t* bounds = arena.make<int64_t>(2);
  bounds[0] = 0, bounds[1] = view.numel;
  return {&view, kByNumel, 1, bounds, nullptr};
}

Slices cut(Arena& arena, View& view, const steps::Cut& step, const std::optional<steps::Numbers>& sizes) {
  const int axis = axis_to_cut(view, step);
  const int64_t parts = step.parts, length = view.offsets ? view.offsets->sequences : length_along(view, axis);
  int64_t* bounds = arena.make<int64_t>(parts + 1);
  bounds[0] = 0;
  if (sizes) {
    add_sizes(view, length, *sizes, bounds);
  } else {  // The first slices are one longer, as in np.array_split.
    const int64_t each = length / parts, longer = length % parts;
    if (longer && step.equal) broken("unequal_parts", "view", export_view(view), "length", length, "parts", parts);
    for (int64_t at = 0; at < parts; ++at) bounds[at + 1] = bounds[at] + each + (at < longer);
  }
  if (!view.offsets) return {&view, axis, parts, bounds, nullptr};
  int64_t* rows = arena.make<int64_t>(parts + 1);
  for (int64_t at = 0; at <= parts; ++at) rows[at] = view.offsets->at[bounds[at]];
  return {&view, axis, parts, rows, bounds};
}

View* new_slice(Arena& arena, const Slices& slices, int64_t at, const DType* dtype) {
  View* slice = with_length(arena, *slices.view, slices.axis, slices.length(at), dtype);
  if (!slices.sequences) return slice;
  const int64_t first = slices.sequences[at], sequences = slices.sequences[at + 1] - first;
  int64_t* offsets = arena.make<int64_t>(sequences + 1);
  for (int64_t each = 0; each <= sequences; ++each)
    offsets[each] = slices.view->offsets->at[first + each] - slices.bounds[at];
  slice->offsets = arena.copy(Offsets{offsets, sequences, {}});
  return slice;
}

View* new_copy(Arena& arena, View& view, const DType* dtype) {
  View* copy = new_view(arena, view, view.axes, view.ndim, dtype);
  copy->offsets = view.offsets;
  return copy;
}

bool joinable(const View& first, const View& second, int axis, bool stack) {
  return stack ? first.has_shape_of(second) : axis == kByNumel || first.has_shape_of(second, axis);
}

Slices join(Arena& arena, View& like, View* const* pieces, int64_t count, int axis, bool stack, const DType* dtype) {
  int64_t* bounds = arena.make<int64_t>(count + 1);
  bounds[0] = 0;
  for (int64_t at = 0; at < count; ++at)
    bounds[at + 1] = sum(bounds[at], stack ? 1 : pieces[at] ? length_along(*pieces[at], axis) : 0);
  if (stack) {
    Axis axes[kMaxDims];
    std::copy_n(like.axes, axis, axes);
    axes[axis] = {count, 0};
    std::copy(like.axes + axis, like.axes + like.ndim, axes + axis + 1);
    return {new_view(arena, like, axes, like.ndim + 1, dtype), axis, count, bounds, nullptr};
  }
  View* joined = with_length(arena, like, axis, bounds[count], dtype);
  if (like.offsets) joined->offsets = join_offsets(arena, pieces, count);
  return {joined, axis, count, bounds, nullptr};
}

}  // namespace distcomm
