// Fills in a blueprint with the shapes of one call.
#pragma once

#include "blueprint.h"
#include "new_calls.h"

namespace distcomm {

struct FilledPlan {
  Exchange exchange;
  FilledResults results;
  int64_t moved_bytes;
  size_t slices;
  bool flat;
  std::shared_ptr<const Blueprint> blueprint;  // it owns the handlings
  std::vector<nb::object> identified;          // as in Tensors
};

class Filling {
 public:
  Filling(std::shared_ptr<Blueprint> blueprint, int rank, int size) : blueprint_(std::move(blueprint)), rank_(rank), size_(size) {}

  // False if the call is not one for this blueprint, as a bad one never is.
  bool read(nb::handle inputs, nb::handle outputs, const Tensors& tensors, const Lengths* sizes);

  Blueprint& blueprint() const { return *blueprint_; }
  uint64_t common() const { return common_.a | 1; }  // a digest of all that must be the same on every rank
  const Lengths& own() const { return own_; }  // by tensor, and then by slice if the collective cuts

  // For a collective that joins, `everyone` has each rank's lengths in turn. The plan's digest covers them, so ranks
  // that agree on it have all guessed right.
  Lengths guess() const;
  std::shared_ptr<FilledPlan> fill(const Lengths& everyone, const Tensors& tensors) const;  // null if `out` does not fit

 private:
  struct Cut {
    int axis;
    int64_t before, after;  // elements of the axes that precede and follow it
  };
  class Writer;

  bool read_leaf(const Leaf& leaf, const Lengths* sizes);
  int slices() const { return blueprint_->cuts ? size_ : 1; }

  std::shared_ptr<Blueprint> blueprint_;
  int rank_, size_;
  Outline inputs_, outputs_;
  std::vector<Cut> cuts_;  // by tensor
  Lengths own_;
  Hash common_;
};

}  // namespace distcomm
