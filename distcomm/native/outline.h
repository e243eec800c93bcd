// A tree of host tensors, read for planning in compiled code.
#pragma once

#include "handlings.h"
#include "integers.h"

namespace distcomm {

constexpr int kMostAxes = 31;  // a stack adds one, and distcomm/tensors/view.py allows 32

struct Leaf {
  const Handling* handling;
  size_t first_axis;
  int ndim;
  int64_t numel;
  bool dense, writable;
};

class Outline {
 public:
  // False if the tree holds anything that only Python can plan. Its tensors must be those from `first_slot` on.
  bool read(nb::handle tree, const Tensors& tensors, size_t first_slot, Handlings& handlings);
  const Axis* axes(const Leaf& leaf) const { return axes_.data() + leaf.first_axis; }

  Hash structure;  // without the tensors. It holds no address, so ranks can compare it
  std::vector<Leaf> leaves;
  bool flat = true;  // no child of the root is a container or None

 private:
  friend class OutlineReader;
  std::vector<Axis> axes_;
};

}  // namespace distcomm
