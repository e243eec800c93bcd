// A collective's plan less its tensors, as distcomm/group/blueprints.py writes it.
#pragma once

#include <functional>
#include <unordered_map>
#include <utility>

#include "exchange_builder.h"
#include "tensors.h"

namespace distcomm {

// Of a tensor, with extents of 0 taken as 1. So no sum over ranks or tensors overflows.
constexpr int64_t kMostBytes = 1ll << 40;

using Lengths = std::vector<int64_t>;  // along a collective's axis

struct Handling {
  int dtype, result_dtype;
  Element stored, sent, result;
  std::array<Element, 3> elements;
  bool is_torch;
  nb::object empty, empty_dtype;
};

struct Blueprint {
  uint64_t digest;
  bool cuts, joins, stacks;
  std::optional<int> axis;
  std::vector<int> sent, kept;
  Op op;
  int divisor;
  Ways ways;
  std::optional<Ways> comparison;
  std::function<Handling(nb::handle array)> handling;  // throws if there is none

  std::unordered_map<uint64_t, Handling> handlings = {};  // by Layout::type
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
