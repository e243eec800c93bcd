#include "plan/in_place.h"

#include "plan/links.h"

namespace distcomm {
namespace {

// Finds where a slice starts and how it steps through memory. Gives false if it is no strided view at all.
bool find_layout(const Slices& slices, int at, int64_t& start, Dims& dims) {
  const View& view = *slices.view;
  const int64_t length = slices.length(at);
  if (slices.axis == kByNumel && length != view.numel) {
    const auto step = flat_stride(view);
    if (step) start = slices.bounds[at] * *step, dims.add({length, *step, *step});
    return step.has_value();
  }
  start = slices.axis == kByNumel ? 0 : slices.bounds[at] * view.axes[slices.axis].stride;
  for (int axis = 0; axis < view.ndim; ++axis) {
    const auto [extent, stride] = view.axes[axis];
    dims.add({axis == slices.axis ? length : extent, stride, stride});
  }
  return true;
}

}  // namespace

std::optional<int64_t> in_place_distance(const Traffic::InPlace& pair) {
  int64_t read_from, written_from;
  Dims read, written;
  const auto same = [](Dim a, Dim b) { return a.extent == b.extent && a.src == b.src; };
  if (pair.source.view->element() == pair.target.view->element() &&
      find_layout(pair.source, pair.source_slice, read_from, read) &&
      find_layout(pair.target, pair.target_slice, written_from, written) &&
      std::equal(read.at, read.at + read.count, written.at, written.at + written.count, same))
    return read_from - written_from;
  return {};
}

bool elements_are_apart(const View& view) {
  if (!view.numel) return true;
  Axis axes[kMaxDims];
  int ndim = 0;
  for (int axis = view.ndim; axis--;)
    if (view.axes[axis].extent > 1) axes[ndim++] = {view.axes[axis].extent, std::abs(view.axes[axis].stride)};
  const auto narrower = [](Axis a, Axis b) { return a.stride < b.stride; };
  if (!std::is_sorted(axes, axes + ndim, narrower)) std::sort(axes, axes + ndim, narrower);
  int64_t reach = view.size();
  for (int axis = 0; axis < ndim; ++axis) {
    if (axes[axis].stride < reach) return false;
    reach += axes[axis].stride * (axes[axis].extent - 1);
  }
  return true;
}

}  // namespace distcomm
