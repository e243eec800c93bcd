// Sums over the copies that tile made, on the CPU.
#pragma once

#include "copy/run.h"

namespace distcomm {

// Adds up the run's source at each index of `lines` and then `line`, in row-major order and in the element `partial`.
//
// The copies are cut into `parts`, whose sums are added in order. Each part is an even share of the lines or, if the
// parts outnumber those, of one line's turns. In a turn, each of the `subtotals` takes the next copy. The copies that a
// line has left over get one more subtotal each. A part's sum is that of its subtotals, in order.
struct SumTable {
  Run run;  // from the first copy to the result
  std::vector<Dim> lines, line;
  Element partial;
  int64_t subtotals, parts;

  void sum(Addresses addresses, bool non_temporal) const;
  int64_t bytes() const;  // that it touches, on both sides
};

}  // namespace distcomm
