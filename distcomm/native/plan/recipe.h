// A recipe says what a call does, without knowing any tensor's shape. distcomm/plan/steps.py explains each step.
#pragma once

#include <optional>
#include <string>
#include <variant>

#include "exchange/exchange.h"
#include "read/helpers.h"

namespace distcomm::steps {

using Numbers = std::vector<int64_t>;
using AxisArgument = std::optional<int64_t>;  // As the caller gave it. Without one, a tensor goes by numel.

struct Pad {
  int64_t ndim;
};
struct Flatten {};
struct Repeat {
  int64_t axis, count;
  bool whole;
};
struct Copy {
  std::vector<std::variant<Pad, Flatten, Repeat>> changes;
};

struct Join {
  AxisArgument axis;
  bool stack, any_tree;
  std::string name;
};

struct Cut {
  AxisArgument axis;
  int64_t parts;
  std::optional<Numbers> sizes;
  bool equal;
  std::string name;
};
struct Split {
  Cut cut;
  std::optional<int64_t> only;
  const DType* dtype;
};
struct Unstack {
  int64_t axis, most;
};
struct Unflatten {
  std::optional<std::vector<Numbers>> shapes;
};

struct SumCopies {
  Numbers shape, counts;
  int added_axes, line_start;
  int64_t subtotals, parts;
  uint64_t dtypes;
};

struct Interleave {};
struct Deinterleave {
  std::vector<nb::object> offsets;
  nb::object total;
};

struct Fold {
  std::string name;
  Op op;
  int divisor;
  uint64_t dtypes;
  std::vector<const DType*> number_dtypes;
  int narrowest_number;
  uint64_t risky_numbers;
};

enum class Unit { tensor, tree, message, box };

struct Collective {
  std::string agreed;
  Unit unit;
  std::vector<int> sent, kept;
  std::optional<Fold> fold;
  std::optional<Cut> cut;
  std::optional<Join> join;
  std::optional<int> source;
  const DType* dtype;
  bool listed;
  std::string layouts;
};

using Local = std::variant<Copy, Join, Split, Unstack, Unflatten, SumCopies, Interleave, Deinterleave>;

}  // namespace distcomm::steps

namespace distcomm {

// As in distcomm/host/transport.py.
struct Schedule {
  std::shared_ptr<const Route> route;
  Slots slots;
  int lanes;
  bool recut;
  std::vector<int> forms;
};

// The two schedules of a collective on the host, which it chooses between by size.
struct Schedules {
  Schedule small, large;
  int64_t small_lane;
  int cache_sharers;
  // Whether the ranks' tensors differed the last time, so that it is not worth guessing that they are alike.
  bool ranks_differed = false;
};

struct Recipe {
  std::vector<steps::Local> before, after;  // Without a collective, all steps come after.
  std::optional<steps::Collective> collective;
  std::shared_ptr<Schedules> schedules;  // null for a message
  nb::object written;                    // Python's own record of it
  std::vector<nb::object> identified;    // as in Tensors
  size_t weight = 1;                     // in the cache
};

}  // namespace distcomm
