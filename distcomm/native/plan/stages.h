// Applies a local step of a recipe to all tensors of a tree.
#pragma once

#include "copy/sum_table.h"
#include "plan/links.h"

namespace distcomm {

// Its results have their shapes at once, and its links become runs only when both sides have been placed. So the same
// stage serves alone, and as a collective's pack or unpack.
struct Stage {
  Node* result;
  std::pmr::vector<Link> links;
  const steps::SumCopies* sum = nullptr;  // If so, its one link is from the copies to their sum.
  bool can_pack = true, can_unpack = true;

  SumTable sum_table() const;
};

// `out` is the caller's if this is the call's last step, and otherwise null. Some steps take their shapes from it.
Stage apply_step(Arena& arena, const steps::Local& step, const Node& tree, const Node* out);

}  // namespace distcomm
