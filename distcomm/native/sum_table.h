// Sums over the copies that tile made, on the CPU.
#pragma once

#include "run.h"

namespace distcomm {

// As Sum in distcomm/plan/runs.py.
struct SumTable {
  Run run;  // from the first copy to the result
  std::vector<Dim> lines, line;
  Element partial;
  int64_t subtotals, parts;

  void sum(Addresses addresses, bool streaming) const;
  int64_t bytes() const;  // that it touches, on both sides
};

}  // namespace distcomm
