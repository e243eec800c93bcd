// Finds outputs whose bytes may be another tensor's too. distcomm/tensors/overlap.py settles those that are found.
#pragma once

#include <utility>

#include "read/tensors.h"

namespace distcomm {

// An output that may lie `distance` bytes after this input at no cost: each element is read before it is written.
struct Alias {
  int input = -1;
  int64_t distance = 0;
};

// Whether the span of any of these meets that of any of those.
bool may_overlap(const Tensors& these, const Tensors& those);

class OverlapCheck {
 public:
  explicit OverlapCheck(std::vector<Alias> aliases) : aliases_(std::move(aliases)) {}  // by output

  // Pairs of slots, the later one an output, whose spans meet other than as an alias. Sets tensors.in_place.
  std::vector<std::pair<int, int>> suspects(Tensors& tensors);
  // Whether there are outputs, and each lies where its alias allows.
  bool all_in_place(const Tensors& tensors) const;

 private:
  std::vector<Alias> aliases_;
  std::vector<char*> cleared_;  // the last addresses that had no suspect
  bool cleared_in_place_ = false;
};

}  // namespace distcomm
