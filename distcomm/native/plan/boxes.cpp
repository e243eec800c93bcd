#include "plan/boxes.h"

#include "plan/links.h"

namespace distcomm {

View* new_view(Arena& arena, View& like, const steps::Numbers& shape, const DType* dtype) {
  Axis* axes = arena.make<Axis>(shape.size());
  for (size_t axis = 0; axis < shape.size(); ++axis) axes[axis] = {shape[axis], 0};
  return new_view(arena, like, axes, shape.size(), dtype);
}

BoxView::BoxView(Arena& arena, View& tensor, const std::optional<Frame>& frame, const Box& box)
    : view(new_view(arena, tensor, box.extents)), tensor(&tensor), frame(&frame), box(&box) {}

void BoxView::place() const {
  view->slot = tensor->slot, view->offset = tensor->offset, view->swapped = tensor->swapped;
  if (*frame) {
    const std::optional<int64_t> step = flat_stride(*tensor);
    if (!step) throw NeedsDenseCopy{};
    view->offset -= (*frame)->first * *step;
    int64_t stride = *step;
    for (int axis = view->ndim; axis--; stride *= (*frame)->shape[axis]) view->axes[axis].stride = stride;
  } else {
    for (int axis = 0; axis < view->ndim; ++axis) view->axes[axis].stride = tensor->axes[axis].stride;
  }
  for (int axis = 0; axis < view->ndim; ++axis) view->offset += box->starts[axis] * view->axes[axis].stride;
}

}  // namespace distcomm
