// A collective's plan less its tensors, as distcomm/group/blueprints.py writes it.
#pragma once

#include <functional>
#include <unordered_map>

#include "exchange_builder.h"
#include "tensors.h"

namespace distcomm {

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

}  // namespace distcomm
