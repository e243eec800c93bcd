// Matches the ranks' trees leaf by leaf, and finds the first difference in their structures.
#pragma once

#include <functional>

#include "plan/description.h"

namespace distcomm {

// What all ranks bring to a collective.
struct Ranks {
  std::vector<Contribution> distinct;
  const int* indices;  // into those, by rank; null if there is only one
  int rank, size;

  int index_of(int of_rank) const { return indices ? indices[of_rank] : 0; }
  int own() const { return index_of(rank); }
};

struct MatchRules {
  bool may_be_none;    // A rank may pass None for a tensor, or for any part of the tree.
  bool mixes_numbers;  // Python numbers match whatever their types.
};

// It is given one of the tensors, this rank's if it has one; and the tensor of each distinct contribution, or null.
// It gives this rank's result, or null.
using LeafVisitor = std::function<View*(View& like, View* const* views)>;

// Visits the leaves in an order that is the same on all ranks. There is a tree for each distinct contribution.
// The results go into a tree like this rank's or, where that has None, like the first that has something.
void match(Arena& arena, const Ranks& ranks, const Node* const* trees, MatchRules rules, const LeafVisitor& visit,
           Node& into);

}  // namespace distcomm
