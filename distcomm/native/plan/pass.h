// A pass is the copies of one stage, or of one chunk. The host's run here; distcomm/gpu/ makes tables of the others.
#pragma once

#include <optional>

#include "copy/copy_table.h"
#include "copy/sum_table.h"
#include "read/tensors.h"

namespace distcomm {

struct Pass {
  CopyTable host;
  std::vector<Run> gpu;
  std::optional<SumTable> sum;  // in the place of those
  bool sums_on_gpu = false;

  // Each of these is skipped if its two slots have the same address.
  struct Identity {
    int source, target;
    CopyTable copy;
  };
  std::vector<Identity> identities;

  // Takes a run without its axes, and then those.
  void add(Run& run, const Dim* dims, int ndim, bool on_gpu);
  void add_unless_in_place(Run& run, const Dim* dims, int ndim);  // on the host
  bool uses_host() const { return sum ? !sums_on_gpu : host.bytes() > 0 || !identities.empty(); }
  void run_on_host(const Tensors& tensors) const;  // It releases the GIL for a long copy.
};

}  // namespace distcomm
