// Boxes that Python has worked out for a reshard. distcomm/plan/steps.py explains the fields.
#pragma once

#include "plan/recipe.h"
#include "plan/view.h"

namespace distcomm {

struct Box {
  steps::Numbers starts, extents;
};

struct Frame {
  steps::Numbers shape;
  int64_t first;
};

// Those of one tensor.
struct Boxes {
  std::optional<steps::Numbers> shape;
  std::optional<Frame> source_frame, target_frame;
  std::vector<std::pair<int, Box>> sent, kept;
  std::vector<std::pair<Box, Box>> copied;
  int64_t longest;
  bool has_gaps, stays;
};
using TreeBoxes = std::vector<std::shared_ptr<const Boxes>>;

// A view of one box of a tensor. It has its shape at once, and gets its place when the tensor has one.
struct BoxView {
  BoxView(Arena& arena, View& tensor, const std::optional<Frame>& frame, const Box& box);
  void place() const;

  View *view, *tensor;
  const std::optional<Frame>* frame;
  const Box* box;
};

// A new dense tensor with that shape.
View* new_view(Arena& arena, View& like, const steps::Numbers& shape, const DType* dtype = nullptr);

}  // namespace distcomm
