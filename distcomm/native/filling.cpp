#include "filling.h"

#include <algorithm>
#include <numeric>

namespace distcomm {
namespace {

// As np.array_split.
int64_t even_share(int64_t length, int parts, int part) { return length / parts + (part < length % parts); }

}  // namespace

bool Filling::read(nb::handle inputs, nb::handle outputs, const Tensors& tensors, const Lengths* sizes) {
  if (!inputs_.read(inputs, tensors, 0, blueprint_->handlings) || inputs_.leaves.empty()) return false;
  if (!outputs.is_none()) {
    if (blueprint_->kept.empty() || !outputs_.read(outputs, tensors, tensors.inputs, blueprint_->handlings)) return false;
    if (!(outputs_.structure == inputs_.structure)) return false;
  }
  common_ = inputs_.structure;
  common_.add(blueprint_->digest);
  for (const Leaf& leaf : inputs_.leaves)
    if (!read_leaf(leaf, sizes)) return false;
  return true;
}

bool Filling::read_leaf(const Leaf& leaf, const Lengths* sizes) {
  const Blueprint& plan = *blueprint_;
  const Axis* axes = inputs_.axes(leaf);
  Cut cut{kByNumel, 1, 1};
  int64_t length = leaf.numel;
  if (plan.axis) {
    const int ndim = leaf.ndim + plan.stacks;
    if (*plan.axis < -ndim || *plan.axis >= ndim) return false;
    cut.axis = (*plan.axis + ndim) % ndim;
    length = plan.stacks ? 1 : axes[cut.axis].extent;
    for (int axis = 0; axis < cut.axis; ++axis) cut.before *= axes[axis].extent;
    for (int axis = cut.axis + !plan.stacks; axis < leaf.ndim; ++axis) cut.after *= axes[axis].extent;
  }
  cuts_.push_back(cut);
  if (sizes && std::accumulate(sizes->begin(), sizes->end(), int64_t{0}) != length) return false;
  for (int slice = 0; slice < slices(); ++slice) {
    own_.push_back(sizes ? (*sizes)[slice] : plan.cuts ? even_share(length, size_, slice) : length);
    if (!plan.joins) common_.add(own_.back());
  }

  common_.add(leaf.handling->dtype);
  if (plan.joins && !plan.axis) return true;  // only the number of elements counts
  common_.add(leaf.ndim);
  for (int axis = 0; axis < leaf.ndim; ++axis)
    if (!plan.joins || plan.stacks || axis != cut.axis) common_.add(axes[axis].extent);
  return true;
}

// Ranks are taken to be alike, unless this one has just its share of an even split of `out`.
Lengths Filling::guess() const {
  if (!blueprint_->joins) return {};
  Lengths everyone;
  everyone.reserve(size_ * own_.size());
  for (int rank = 0; rank < size_; ++rank) everyone.insert(everyone.end(), own_.begin(), own_.end());
  for (size_t at = 0; !blueprint_->cuts && at < outputs_.leaves.size(); ++at) {
    const int64_t row = cuts_[at].before * cuts_[at].after, length = row ? outputs_.leaves[at].numel / row : 0;
    if (blueprint_->stacks || length == own_[at] * size_ || even_share(length, size_, rank_) != own_[at]) continue;
    for (int rank = 0; rank < size_; ++rank) everyone[rank * own_.size() + at] = even_share(length, size_, rank);
  }
  return everyone;
}

// Writes one plan, tensor by tensor.
class Filling::Writer {
 public:
  Writer(const Filling& call, const Lengths& everyone) : call_(call), plan_(*call.blueprint_), everyone_(everyone) {}

  std::shared_ptr<FilledPlan> write(const Tensors& tensors) {
    const size_t count = call_.inputs_.leaves.size();
    std::vector<Load> loads;
    for (size_t at = 0; at < count; ++at) {
      const size_t batch = batch_of(at, loads);
      if (batch == loads.size()) loads.push_back({call_.inputs_.leaves[at].handling->elements, 0});
      loads[batch].longest += longest_slice(at) * call_.cuts_[at].before * call_.cuts_[at].after;
    }
    ExchangeBuilder builder(plan_.ways, loads);
    for (size_t at = 0; at < count; ++at) {
      const size_t batch = batch_of(at, loads);
      send(at, batch, builder);
      if (!plan_.kept.empty() && !keep(at, batch, builder)) return nullptr;
    }
    Hash digest = call_.common_;
    digest.add(everyone_.data(), everyone_.size() * sizeof(int64_t));
    return std::make_shared<FilledPlan>(FilledPlan{
        builder.finish(plan_.op, plan_.divisor, digest.a | 1), std::move(results_), builder.bytes(), builder.slices(),
        call_.inputs_.flat, call_.blueprint_, tensors.identified});
  }

 private:
  size_t batch_of(size_t at, const std::vector<Load>& loads) const {
    const auto same = [&](const Load& load) { return load.elements == call_.inputs_.leaves[at].handling->elements; };
    return std::find_if(loads.begin(), loads.end(), same) - loads.begin();
  }

  const int64_t* lengths(size_t at, int rank) const {
    return (plan_.joins ? &everyone_[rank * call_.own_.size()] : call_.own_.data()) + at * call_.slices();
  }
  int own_slice() const { return plan_.cuts ? call_.rank_ : 0; }
  int pieces() const { return plan_.joins ? call_.size_ : 1; }
  int64_t piece(size_t at, int sender) const { return lengths(at, sender)[own_slice()]; }

  int64_t longest_slice(size_t at) const {
    int64_t longest = 0;
    for (int rank = 0; rank < pieces(); ++rank)
      longest = std::max(longest, *std::max_element(lengths(at, rank), lengths(at, rank) + call_.slices()));
    return longest;
  }

  void send(size_t at, size_t batch, ExchangeBuilder& builder) const {
    const Leaf& leaf = call_.inputs_.leaves[at];
    const int axis = plan_.cuts ? call_.cuts_[at].axis : kByNumel;
    Slice slice{(int)at, leaf.handling->stored, leaf.handling->sent, call_.inputs_.axes(leaf), leaf.ndim, axis, 0, 0};
    for (size_t index = 0; index < plan_.sent.size(); ++index, slice.begin = slice.end) {
      slice.end += plan_.cuts ? lengths(at, call_.rank_)[index] : leaf.numel;
      builder.send(batch, plan_.sent[index], slice);
    }
  }

  bool keep(size_t at, size_t batch, ExchangeBuilder& builder) {
    const Handling& handling = *call_.inputs_.leaves[at].handling;
    const Cut cut = call_.cuts_[at];
    int64_t length = 0;
    for (int sender = 0; sender < pieces(); ++sender) length += piece(at, sender);
    const int64_t numel = cut.before * length * cut.after;
    shape_result(at, length);
    if (!FilledResults::make_dense(shape_, handling.result.size())) return false;
    if (call_.outputs_.leaves.empty())
      results_.add_new(handling, shape_, numel);
    else if (!results_.add_given(handling, shape_, numel, flattens(), call_.outputs_, alias(at)))
      return false;

    const int slot = call_.inputs_.leaves.size() + at, axis = plan_.joins ? cut.axis : kByNumel;
    Slice slice{slot, handling.result, handling.result, shape_.data(), (int)shape_.size(), axis, 0, 0};
    for (int sender = 0; sender < pieces(); ++sender, slice.begin = slice.end) {
      slice.end += plan_.joins ? piece(at, sender) : numel;
      builder.keep(batch, plan_.kept[sender], slice);
    }
    return true;
  }

  bool flattens() const { return !plan_.axis && (plan_.cuts || plan_.joins); }

  void shape_result(size_t at, int64_t length) {
    const Leaf& leaf = call_.inputs_.leaves[at];
    const int axis = call_.cuts_[at].axis;
    shape_.assign(call_.inputs_.axes(leaf), call_.inputs_.axes(leaf) + leaf.ndim);
    if (flattens()) shape_.assign(1, {length, 0});
    if (plan_.stacks) shape_.insert(shape_.begin() + axis, Axis{});
    if (plan_.axis) shape_[axis].extent = length;
  }

  // In place, this rank's own slice is one stretch of memory in both tensors.
  Alias alias(size_t at) const {
    const Leaf& leaf = call_.inputs_.leaves[at];
    const Cut cut = call_.cuts_[at];
    if (!leaf.dense || !(leaf.handling->stored == leaf.handling->result) || cut.before != 1 || (plan_.cuts && plan_.joins)) return {};
    int64_t rows = 0;  // from the input to the output: a shard starts after its whole does
    for (int rank = 0; rank < call_.rank_; ++rank) {
      if (plan_.cuts) rows += lengths(at, call_.rank_)[rank];
      if (plan_.joins) rows -= piece(at, rank);
    }
    return {(int)at, rows * cut.after * leaf.handling->result.size()};
  }

  const Filling& call_;
  const Blueprint& plan_;
  const Lengths& everyone_;
  std::vector<Axis> shape_;  // of the current tensor's result, which is dense
  FilledResults results_;
};

std::shared_ptr<FilledPlan> Filling::fill(const Lengths& everyone, const Tensors& tensors) const {
  return Writer(*this, everyone).write(tensors);
}

}  // namespace distcomm
