#include "new_calls.h"

#include <algorithm>

namespace distcomm {

bool NewCalls::is_one_stage_on_host(const Call& call) {
  const Tensors& tensors = call.tensors;
  return !call.stages.is_none() && nb::len(call.stages) == 1 && tensors.complete && tensors.cupy_device < 0 && tensors.torch_device < 0;
}

std::optional<int64_t> FilledResults::make_dense(std::vector<Axis>& shape, int64_t size) {
  int64_t numel = 1, bytes = size;
  for (auto axis = shape.rbegin(); axis != shape.rend(); numel *= axis++->extent) {
    axis->stride = numel * size;
    if (__builtin_mul_overflow(bytes, std::max<int64_t>(axis->extent, 1), &bytes) || bytes > kMostBytes) return {};
  }
  return numel;
}

void FilledResults::add_new(const Handling& handling, const std::vector<Axis>& shape, int64_t numel) {
  const nb::object extents = nb::steal(PyTuple_New(shape.size()));
  if (!extents) throw nb::python_error();
  for (size_t axis = 0; axis < shape.size(); ++axis) PyTuple_SET_ITEM(extents.ptr(), axis, nb::int_(shape[axis].extent).release().ptr());
  new_.push_back({&handling, extents});
  new_bytes_ = std::min(new_bytes_ + numel * handling.result.size(), INT64_MAX / 2);
}

bool FilledResults::add_given(const Handling& handling, const std::vector<Axis>& shape, int64_t numel, bool any_shape,
                              const Outline& out, Alias alias) {
  const size_t at = check_.outputs();
  const Leaf& leaf = out.leaves[at];
  const Axis* axes = out.axes(leaf);
  const auto same_extent = [](Axis a, Axis b) { return a.extent == b.extent; };
  if (!leaf.dense || !leaf.writable || leaf.handling->stored.swapped() || leaf.handling->dtype != handling.result_dtype) return false;
  if (any_shape ? leaf.numel != numel : !std::equal(axes, axes + leaf.ndim, shape.begin(), shape.end(), same_extent)) return false;
  if (leaf.handling->is_torch) torch_outputs_.push_back(at);
  check_.add_output(alias);
  return true;
}

nb::object FilledResults::prepare(Tensors& tensors, const ResultSource& source, bool exchanged) {
  if (!allocates()) return !check_.outputs() || check_.suspects(tensors).empty() ? nb::none() : nb::object();
  if (new_bytes_ > source.host_memory) return {};
  const nb::object made = unless_it_raises([&]() -> nb::object {
    nb::list arrays;
    for (const auto& [handling, shape] : new_) arrays.append(handling->empty(shape, handling->empty_dtype));
    return std::move(arrays);
  });
  if (!made) return made;
  tensors.append(made);
  if (new_bytes_ >= kNewPagesFrom) tensors.map_pages(exchanged);
  return made;
}

void FilledResults::mark_written(const Tensors& tensors, const ResultSource& source) const {
  if (torch_outputs_.empty()) return;
  nb::list written;
  for (size_t at : torch_outputs_) written.append(tensors.arrays[tensors.inputs + at]);
  source.mark_written(written);
}

}  // namespace distcomm
