#include "plan/stages.h"

#include <nanobind/stl/vector.h>

namespace distcomm {
namespace {

// A tensor as a Copy reads it. Each axis of the result is one or more of the walk's axes.
class Walk {
 public:
  explicit Walk(const View& view) : view_(view) {
    for (int axis = 0; axis < view.ndim; ++axis) factors_[count_++] = {view.axes[axis], true};
  }

  void operator()(const steps::Pad& step) {
    if (step.ndim > helpers.max_dims)
      broken("result_dimensions", "view", export_view(view_), "ndim", step.ndim, "limit", helpers.max_dims);
    while (ndim_ < step.ndim) insert(0, {{1, 0}, true}), ++ndim_;
  }

  void operator()(const steps::Flatten&) {
    (*this)(steps::Pad{1});
    for (int at = 1; at < count_; ++at) factors_[at].starts_axis = false;
    ndim_ = 1, flattened_ = true;
  }

  void operator()(const steps::Repeat& step) {
    const int axis = checked_axis(view_, step.axis, ndim_, "axis"), first = first_factor(axis);
    if (!step.whole) return insert(first_factor(axis + 1), {{step.count, 0}, false});
    factors_[first].starts_axis = false;
    insert(first, {{step.count, 0}, true});
  }

  // Makes the result, and links it with the tensor.
  View* copy(Arena& arena, View& view, std::pmr::vector<Link>& links) const {
    Axis shape[kMaxDims], *walk = arena.make<Axis>(count_);
    int ndim = 0;
    for (int at = 0; at < count_; ++at) {
      walk[at] = factors_[at].axis;
      if (factors_[at].starts_axis) shape[ndim++] = {1, 0};
      shape[ndim - 1].extent = product(shape[ndim - 1].extent, walk[at].extent);
    }
    View* result = new_view(arena, view, shape, ndim);
    result->any_shape = flattened_;
    links.push_back({&view, result, kSource, kByNumel, 0, walk, count_});
    return result;
  }

 private:
  struct Factor {
    Axis axis;
    bool starts_axis;
  };

  int first_factor(int axis) const {
    int at = 0;
    for (; at < count_; ++at)
      if (factors_[at].starts_axis && !axis--) break;
    return at;
  }

  void insert(int at, Factor factor) {
    if (count_ == kMaxDims) throw std::length_error("a recipe repeats more axes than a run can have");
    std::copy_backward(factors_ + at, factors_ + count_, factors_ + count_ + 1);
    factors_[at] = factor, ++count_;
  }

  const View& view_;
  Factor factors_[kMaxDims];
  int count_ = 0, ndim_ = view_.ndim;
  bool flattened_ = false;
};

class StagePlanner {
 public:
  StagePlanner(Arena& arena, const Node& tree, const Node* out)
      : stage{arena.copy(Node{}), std::pmr::vector<Link>(arena.memory())},
        arena_(arena),
        tree_(tree),
        out_(out && out->kind != Kind::none ? out : nullptr) {
    stage.links.reserve(std::max<size_t>(tree.count, 4));
  }
  Stage stage;

  void operator()(const steps::Copy& step) {
    for_each_tensor([&](View& view, Node& into) {
      if (!step.changes.empty()) check_not_ragged(view);
      Walk walk(view);
      for (const auto& change : step.changes) std::visit(walk, change);
      View* result = walk.copy(arena_, view, stage.links);
      if (step.changes.empty()) result->offsets = view.offsets, result->any_shape = view.any_shape;
      if (result->numel < view.numel) stage.can_unpack = false;  // An unpack must use all that arrives.
      into.set(result);
    });
  }

  void operator()(const steps::Join& step) {
    std::pmr::vector<View*> views = tensors_to_join(step.any_tree);
    if (views.empty()) {
      check_not_ragged(*out_->view);
      return stage.result->set(join(arena_, *out_->view, nullptr, 0, kByNumel, false).view);
    }
    View& first = *views[0];
    const int axis = axis_to_join(first, step);
    for (const View* view : views)
      if (!joinable(first, *view, axis, step.stack))
        broken(step.stack ? "stacked_shapes" : "joined_shapes", "view", export_view(*view), "first", export_view(first),
               "axis", axis);
    const Slices joined = join(arena_, first, views.data(), views.size(), axis, step.stack);
    for (size_t at = 0; at < views.size(); ++at)
      stage.links.push_back({views[at], joined.view, kSource, axis, joined.bounds[at]});
    stage.result->set(joined.view);
  }

  void operator()(const steps::Split& step) {
    stage.can_unpack = !step.only;
    stage.can_pack = !step.dtype;  // A pack that casts as well would round once instead of twice.
    for_each_tensor([&](View& view, Node& into) {
      const Slices slices = cut(arena_, view, step.cut, step.cut.sizes);
      const auto take = [&](int64_t at, Node& node) {
        node.set(new_slice(arena_, slices, at, cast_dtype(view, step.dtype)));
        stage.links.push_back({node.view, &view, kTarget, slices.axis, slices.bounds[at]});
      };
      if (step.only) return take(*step.only, into);
      Node* parts = into.branch(arena_, Kind::list, slices.count);
      for (int64_t at = 0; at < slices.count; ++at) take(at, parts[at]);
    });
  }

  void operator()(const steps::Unstack& step) {
    for_each_tensor([&](View& view, Node& into) {
      check_not_ragged(view);
      const int axis = checked_axis(view, step.axis, view.ndim, "axis");
      const int64_t count = view.axes[axis].extent;
      if (count > step.most) broken("parts", "count", count, "limit", step.most);
      Axis axes[kMaxDims];
      std::copy(view.axes + axis + 1, view.axes + view.ndim, std::copy_n(view.axes, axis, axes));
      Node* layers = into.branch(arena_, Kind::list, count);
      for (int64_t at = 0; at < count; ++at) {
        layers[at].set(new_view(arena_, view, axes, view.ndim - 1));
        stage.links.push_back({layers[at].view, &view, kTarget, axis, at});
      }
    });
  }

  void operator()(const steps::Unflatten& step) {
    View& view = one_tensor(tree_, "x");
    check_not_ragged(view);
    int64_t taken = 0;
    const auto take = [&](const Axis* axes, int ndim, Node& node) {
      node.set(new_view(arena_, view, axes, ndim));
      stage.links.push_back({node.view, &view, kTarget, kByNumel, taken});
      taken = sum(taken, node.view->numel);
    };
    if (step.shapes) {
      Node* part = stage.result->branch(arena_, Kind::list, step.shapes->size());
      for (const steps::Numbers& shape : *step.shapes) take(axes_of(shape), shape.size(), *part++);
    } else if (out_) {
      map_leaves(arena_, *out_, *stage.result, [&](View& given, Node& into) { take(given.axes, given.ndim, into); });
    } else {
      broken("no_shapes");
    }
    if (taken != view.numel) broken("numel", "numel", view.numel, "parts", stage.links.size(), "total", taken);
  }

  void operator()(const steps::SumCopies& step) {
    View& view = one_tensor(tree_, "grad");
    check_reducible(view, step.dtypes, "sum");
    const int ndim = step.shape.size();
    bool fits = view.ndim == ndim, repeats = false;
    for (int axis = 0; fits && axis < ndim; ++axis) {
      fits = view.axes[axis].extent == product(step.shape[axis], step.counts[axis]);
      repeats |= step.counts[axis] != 1;
    }
    if (!fits) broken("tiled_shape", "view", export_view(view), "shape", step.shape, "counts", step.counts);
    View* result = new_view(arena_, view, axes_of(step.shape) + step.added_axes, ndim - step.added_axes);
    stage.links.push_back({&view, result, kSource, kByNumel, 0});
    if (repeats && result->numel) stage.sum = &step;
    stage.can_pack = stage.can_unpack = false;
    stage.result->set(result);
  }

  void operator()(const steps::Interleave&) {
    for (size_t at = 0; tree_.is_sequence() && at < tree_.count; ++at) {
      const int64_t sequences = offsets_of(tree_.children[at], "batches", at).sequences;
      if (const int64_t first = tree_.children[0].view->offsets->sequences; sequences != first)
        broken("sequence_counts", "at", at, "count", sequences, "first", first);
    }
    const std::pmr::vector<View*> batches = tensors_to_join(false);
    const int64_t sequences = batches[0]->offsets->sequences;
    int64_t* total = arena_.make<int64_t>(sequences + 1);
    std::fill_n(total, sequences + 1, 0);
    for (size_t at = 0; at < batches.size(); ++at)
      if (!joinable(*batches[0], *batches[at], 0, false))
        broken("row_shapes", "at", at, "view", export_view(*batches[at]), "first", export_view(*batches[0]));
    int64_t rows = 0;
    for (const View* batch : batches) rows = sum(rows, batch->axes[0].extent);
    View* joined = new_batch(*batches[0], rows);
    for (const View* batch : batches)
      for (int64_t at = 0; at <= sequences; ++at) total[at] += batch->offsets->at[at];
    joined->offsets = arena_.copy(Offsets{total, sequences, {}});
    link_sequences(batches, *joined, kSource);
    stage.result->set(joined);
  }

  void operator()(const steps::Deinterleave& step) {
    View& view = one_tensor(tree_, "x");
    const Offsets own = offsets_of(tree_, "x", 0), total = Offsets::in(step.total);
    if (own.sequences != total.sequences || !std::equal(own.at, own.at + own.sequences + 1, total.at))
      broken("sequence_lengths", "offsets", export_offsets(own), "total", step.total);
    std::pmr::vector<View*> batches(arena_.memory());
    Node* parts = stage.result->branch(arena_, Kind::list, step.offsets.size());
    for (const nb::object& array : step.offsets) {
      const Offsets* offsets = arena_.copy(Offsets::in(array));
      View* batch = batches.emplace_back(new_batch(view, offsets->at[offsets->sequences]));
      batch->offsets = offsets;
      parts++->set(batch);
    }
    link_sequences(batches, view, kTarget);
  }

 private:
  template <class Visit>
  void for_each_tensor(const Visit& visit) {
    map_leaves(arena_, tree_, *stage.result, visit);
  }

  static View& one_tensor(const Node& node, const char* name) {
    if (node.kind != Kind::tensor) broken("one_tensor", "name", name, "found", export_node(node));
    return *node.view;
  }

  static const Offsets& offsets_of(const Node& node, const char* name, size_t at) {
    if (node.kind != Kind::tensor || !node.view->offsets)
      broken("not_ragged", "name", name, "at", at, "found", export_node(node));
    return *node.view->offsets;
  }

  const Axis* axes_of(const steps::Numbers& shape) {
    Axis* axes = arena_.make<Axis>(shape.size());
    for (size_t axis = 0; axis < shape.size(); ++axis) axes[axis] = {shape[axis], 0};
    return axes;
  }

  // There are none only if `out` is one tensor, which then gives the dtype.
  std::pmr::vector<View*> tensors_to_join(bool any_tree) {
    std::pmr::vector<View*> views(arena_.memory());
    if (!tree_.is_sequence() && !(any_tree && tree_.kind == Kind::dict))
      broken("not_a_list", "found", export_node(tree_));
    views.reserve(tree_.count);
    for (const Node& child : tree_) {
      if (child.kind != Kind::tensor && !any_tree)
        one_tensor(child, ("x[" + std::to_string(&child - tree_.children) + "]").c_str());
      for_each_leaf(child, [&](View& view) { views.push_back(&view); });
    }
    if (views.empty() && !(any_tree && out_ && out_->kind == Kind::tensor)) broken("nothing_to_join");
    for (const View* view : views)
      if (view->dtype != views[0]->dtype || view->device != views[0]->device || !view->offsets != !views[0]->offsets)
        broken("joined_types", "view", export_view(*view), "first", export_view(*views[0]));
    return views;
  }

  View* new_batch(View& like, int64_t rows) {
    Axis axes[kMaxDims];
    std::copy_n(like.axes, like.ndim, axes);
    axes[0].extent = rows;
    return new_view(arena_, like, axes, like.ndim);
  }

  // Sequence `i` of the joined batch is sequence `i` of each batch in turn.
  void link_sequences(const std::pmr::vector<View*>& batches, const View& joined, Side batch_side) {
    const int64_t sequences = joined.offsets->sequences, *starts = joined.offsets->at;
    for (const View* batch : batches) {
      stage.links.push_back({batch, &joined, batch_side, 0, 0, nullptr, 0, starts});
      if (batch == batches.back()) break;
      int64_t* ends = arena_.make<int64_t>(sequences);
      for (int64_t at = 0; at < sequences; ++at)
        ends[at] = starts[at] + batch->offsets->at[at + 1] - batch->offsets->at[at];
      starts = ends;
    }
    stage.can_pack = stage.can_unpack = false;
  }

  Arena& arena_;
  const Node& tree_;
  const Node* out_;
};

}  // namespace

SumTable Stage::sum_table() const {
  const View &copies = *links[0].part, &total = *links[0].whole;
  Dims first, lines, line;
  for (int axis = 0; axis < copies.ndim; ++axis) {
    const int64_t extent = sum->shape[axis], stride = copies.axes[axis].stride;
    first.add({extent, stride, axis < sum->added_axes ? 0 : total.axes[axis - sum->added_axes].stride});
    (axis < sum->line_start ? lines : line).add({sum->counts[axis], extent * stride, 0});
  }
  Run run{copies.slot, total.slot, copies.offset, total.offset, copies.element(), total.element(), first.list(), {}};
  if (!copies.numel) return {std::move(run), {}, {{0, 0, 0}}, copies.dtype->partial, 1, 1};
  return {std::move(run), lines.list(), line.list(), copies.dtype->partial, sum->subtotals, sum->parts};
}

Stage apply_step(Arena& arena, const steps::Local& step, const Node& tree, const Node* out) {
  StagePlanner planner(arena, tree, out);
  std::visit(planner, step);
  return std::move(planner.stage);
}

}  // namespace distcomm
