#include "kernel_calls.h"

#include "replay.h"

namespace distcomm {

nb::object KernelCalls::shortcut(const Call& call) {
  Tensors& tensors = call.tensors;
  std::shared_ptr<FilledKernel> plan = plans_.find(tensors.signature);
  if (!plan) {
    if (!is_one_stage_on_host(call) || !(plan = unless_it_raises([&] { return fill_kernel(call, handlings_); }))) return {};
    plans_.put(tensors.signature, plan);
  }
  const nb::object made = plan->results.prepare(tensors, source_, false);
  if (!made) return made;
  copy(plan->table, tensors);
  plan->results.mark_written(tensors, source_);
  return made.is_none() ? nb::borrow(call.outputs) : plan->gives_list ? made : tensors.arrays.back();
}

}  // namespace distcomm
