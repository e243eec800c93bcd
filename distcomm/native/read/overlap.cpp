#include "read/overlap.h"

#include <algorithm>

namespace distcomm {

bool may_overlap(const Tensors& these, const Tensors& those) {
  thread_local std::vector<std::pair<Span, bool>> spans;
  spans.clear();
  for (const Tensors* tensors : {&these, &those})
    for (Span span : tensors->spans) spans.emplace_back(span, tensors == &those);
  std::stable_sort(spans.begin(), spans.end(), [](auto& a, auto& b) { return a.first.begin < b.first.begin; });
  uintptr_t reach[2] = {};
  for (auto [span, side] : spans) {
    if (span.begin < reach[!side]) return true;
    reach[side] = std::max(reach[side], span.end);
  }
  return false;
}

bool OverlapCheck::all_in_place(const Tensors& tensors) const {
  size_t output = tensors.inputs;
  for (const Alias& alias : aliases_) {
    const bool is_empty = tensors.spans[output].begin == tensors.spans[output].end;
    const auto address = (uintptr_t)tensors.addresses[output++];
    if (!is_empty && (alias.input < 0 || (uintptr_t)tensors.addresses[alias.input] + alias.distance != address))
      return false;
  }
  return !aliases_.empty();
}

std::vector<std::pair<int, int>> OverlapCheck::suspects(Tensors& tensors) {
  const int inputs = tensors.inputs, count = inputs + aliases_.size();
  const std::vector<Span>& spans = tensors.spans;
  std::vector<std::pair<int, int>> found;
  auto compare = [&](int earlier, int output) {
    if (spans[earlier].begin >= spans[output].end || spans[output].begin >= spans[earlier].end) return;
    Alias alias = aliases_[output - inputs];
    if (alias.input == earlier &&
        (uintptr_t)tensors.addresses[earlier] + alias.distance == (uintptr_t)tensors.addresses[output])
      tensors.in_place = true;
    else
      found.emplace_back(earlier, output);
  };

  if (count <= 8) {
    for (int output = inputs; output < count; ++output)
      for (int earlier = 0; earlier < output; ++earlier) compare(earlier, output);
    return found;
  }
  if (tensors.addresses == cleared_) {
    tensors.in_place = cleared_in_place_;
    return found;
  }

  // A sweep in address order, which compares each span only with those still open.
  std::vector<std::pair<uintptr_t, int>> starts;
  for (int slot = 0; slot < count; ++slot) starts.emplace_back(spans[slot].begin, slot);
  std::stable_sort(starts.begin(), starts.end());
  std::vector<int> open_inputs, open_outputs;
  for (auto [begin, slot] : starts) {
    auto meet = [&, begin = begin, slot = slot](std::vector<int>& open) {
      open.erase(std::remove_if(open.begin(), open.end(), [&](int other) { return spans[other].end <= begin; }),
                 open.end());
      for (int other : open) compare(std::min(slot, other), std::max(slot, other));
    };
    meet(open_outputs);
    if (slot >= inputs) meet(open_inputs);
    (slot < inputs ? open_inputs : open_outputs).push_back(slot);
  }
  if (found.empty()) cleared_ = tensors.addresses, cleared_in_place_ = tensors.in_place;
  return found;
}

}  // namespace distcomm
