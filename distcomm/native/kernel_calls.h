// Runs the local kernels that only copy, planned here, so that new shapes need no planning in Python.
#pragma once

#include "filled_plans.h"
#include "kernel_filling.h"

namespace distcomm {

class KernelCalls : public NewCalls {
 public:
  KernelCalls(Handlings handlings, ResultSource source) : handlings_(std::move(handlings)), source_(std::move(source)) {}
  nb::object shortcut(const Call& call) override;

 private:
  Handlings handlings_;
  const ResultSource source_;
  FilledPlans<FilledKernel> plans_;
};

}  // namespace distcomm
