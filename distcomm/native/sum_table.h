// Sums over the copies that tile made, on the CPU.
#pragma once

#include "run.h"

namespace distcomm {

struct SumTable {
  Run run;                  // from the first copy to the result
  std::vector<Dim> copies;  // source strides from one copy to the next, in the order of addition
  Element partial;          // what the sum is kept in

  void sum(Addresses addresses) const;
};

}  // namespace distcomm
