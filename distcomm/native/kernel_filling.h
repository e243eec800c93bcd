// Plans a local kernel for one call's shapes, as distcomm/plan/kernels.py does for every call.
#pragma once

#include <memory>

#include "copy_table.h"
#include "new_calls.h"

namespace distcomm {

struct FilledKernel {
  CopyTable table;
  FilledResults results;
  bool gives_list = false;
  size_t slices = 0;
  std::vector<nb::object> identified;  // as in Tensors
};

// Null if the call is not a plain one, as a bad one never is.
std::shared_ptr<FilledKernel> fill_kernel(const NewCalls::Call& call, Handlings& handlings);

}  // namespace distcomm
