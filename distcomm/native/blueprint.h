// A collective's plan less its tensors, as distcomm/group/blueprints.py writes it.
#pragma once

#include <functional>
#include <utility>

#include "exchange_builder.h"
#include "handlings.h"
#include "integers.h"

namespace distcomm {

struct Blueprint {
  uint64_t digest;
  bool cuts, joins, stacks;
  std::optional<int> axis;
  std::vector<int> sent, kept;
  Op op;
  int divisor;
  Ways ways;
  std::optional<Ways> comparison;
  Handlings handlings;

  bool was_uneven = false;  // when ranks last compared their lengths, a guess would have been wrong
};

// A group's blueprints, each drawn by Python when its arguments first show up.
class Blueprints {
 public:
  using Draw = std::function<std::optional<Blueprint>(nb::handle stage)>;
  Blueprints(nb::dict sizes_at, Draw draw, int ranks) : sizes_at_(std::move(sizes_at)), draw_(std::move(draw)), ranks_(ranks) {}

  // Null if the stage has none. Its `sizes` may change with every call, so a blueprint knows only that there are some.
  std::shared_ptr<Blueprint> find(nb::object stage, Lengths& sizes);
  void clear() { std::exchange(known_, {}); }

 private:
  struct Known {
    std::shared_ptr<Blueprint> blueprint;
    std::vector<nb::object> identified;  // as in Tensors
  };

  nb::dict sizes_at_;
  Draw draw_;
  int ranks_;
  HashMap<Known> known_;
};

}  // namespace distcomm
