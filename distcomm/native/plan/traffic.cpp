#include "plan/traffic.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

namespace distcomm {
namespace {

constexpr int64_t kLongestLane = 1ll << 56;  // It leaves room to count a lane's bytes.

// The tensor as all_to_all joins it: by numel it has been flattened.
int axis_to_join_slices(Arena& arena, const Slices& slices, const steps::Join& step) {
  return axis_to_join(slices.axis == kByNumel ? *new_slice(arena, slices, 0) : *slices.view, step);
}

void check_same_call(const Ranks& ranks) {
  const Contribution& first = ranks.distinct[0];
  for (const Contribution& other : ranks.distinct)
    if (other.agreed != first.agreed)
      broken("calls_differ", "ranks", nb::make_tuple(first.rank, other.rank), "first", first.agreed, "second",
             other.agreed);
}

// Matches the inputs of a reshard, in which any rank may pass None.
void match_pieces(Arena& arena, const Ranks& ranks, const LeafVisitor& visit, Node& into) {
  const Node** trees = arena.make<const Node*>(ranks.distinct.size());
  for (size_t at = 0; at < ranks.distinct.size(); ++at) trees[at] = ranks.distinct[at].tree;
  match(arena, ranks, trees, {.may_be_none = true, .mixes_numbers = false}, visit, into);
}

template <class Visit>
void for_each_tensor_node(const Node& node, const Visit& visit) {
  if (node.kind == Kind::tensor) return visit(node);
  for (const Node& child : node) for_each_tensor_node(child, visit);
}

class TrafficPlanner {
 public:
  TrafficPlanner(Arena& arena, const steps::Collective& step, const Ranks& ranks, bool has_out, const TreeBoxes& boxes)
      : traffic(arena),
        arena_(arena),
        step_(step),
        ranks_(ranks),
        count_(ranks.distinct.size()),
        has_out_(has_out),
        boxes_(boxes) {}
  Traffic traffic;

  void plan() {
    check_arguments();
    const size_t expected = tree_of(ranks_.own()).count + 1;
    traffic.sent.reserve(expected), traffic.kept.reserve(expected), traffic.in_place.reserve(has_out_ * expected);
    if (step_.unit == steps::Unit::message) return plan_message();
    if (step_.unit == steps::Unit::tree) return plan_trees();
    if (step_.unit == steps::Unit::box) return plan_boxes();
    const Node** trees = arena_.make<const Node*>(count_);
    const MatchRules rules{step_.source || (step_.join && !step_.join->stack && !step_.cut), step_.fold && moves()};
    for (int piece = 0; piece < (step_.listed ? ranks_.size : 1); ++piece) {
      for (size_t at = 0; at < count_; ++at) trees[at] = step_.listed ? &tree_of(at).children[piece] : &tree_of(at);
      const bool keeps = step_.listed ? piece == ranks_.rank : !step_.kept.empty();
      const auto visit = [&](View& like, View* const* views) {
        check_axes(like);
        return step_.join ? plan_joined(like, views) : plan_slices(like, views, piece, keeps);
      };
      match(arena_, ranks_, trees, rules, std::ref(visit), keeps ? *traffic.result : *arena_.copy(Node{}));
      end_lane();
    }
  }

 private:
  const Node& tree_of(size_t at) const { return *ranks_.distinct[at].tree; }
  bool moves() const { return !step_.sent.empty() || !step_.kept.empty(); }
  nb::tuple rank_pair(size_t first, size_t second) const {
    return nb::make_tuple(ranks_.distinct[first].rank, ranks_.distinct[second].rank);
  }

  void check_arguments() const {
    check_same_call(ranks_);
    if (!step_.cut || step_.join) return;  // In all_to_all, each rank has sizes of its own.
    const auto& sizes = ranks_.distinct[ranks_.index_of(step_.source.value_or(0))].sizes;
    for (const Contribution& other : ranks_.distinct)
      if (other.sizes != sizes && (other.sizes || !step_.source))
        broken("arguments_differ", "name", "sizes", "ranks", nb::make_tuple(step_.source.value_or(0), other.rank),
               "first", sizes, "second", other.sizes);
  }

  // Ranks may count an axis from either end, as long as it is the same one in every tensor.
  void check_axes(const View& view) const {
    const auto check = [&](steps::AxisArgument Contribution::* axis, int ndim, const std::string& name) {
      const steps::AxisArgument first = ranks_.distinct[0].*axis;
      for (size_t at = 1; at < count_; ++at) {
        const steps::AxisArgument other = ranks_.distinct[at].*axis;
        if (other != first && !(first && other && (*first < 0) != (*other < 0) &&
                                std::min(*first, *other) + ndim == std::max(*first, *other)))
          broken("arguments_differ", "name", name, "ranks", rank_pair(0, at), "first", first, "second", other);
      }
    };
    if (step_.cut) check(&Contribution::cut_axis, view.ndim, step_.cut->name);
    const int ndim = step_.cut && !step_.cut->axis ? 1 : view.ndim;
    if (step_.join) check(&Contribution::join_axis, ndim + step_.join->stack, step_.join->name);
  }

  template <class Agree>
  void check_shapes(View* const* views, Agree agree) const {
    const size_t first = std::find_if(views, views + count_, [](View* view) { return view; }) - views;
    for (size_t at = first + 1; at < count_; ++at)
      if (views[at] && !agree(*views[first], *views[at]))
        broken("nodes_differ", "path", export_path(views[first]->origin), "ranks", rank_pair(first, at), "first",
               export_view(*views[first]), "second", export_view(*views[at]));
  }

  // All ranks convert their numbers to the widest kind that any of them has.
  void convert_numbers(View& own, View* const* views) {
    int widest = step_.fold->narrowest_number;
    uint64_t kinds = 0;
    for (size_t at = 0; at < count_; ++at) {
      if (views[at]->number == NumberKind::none) return;
      widest = std::max(widest, (int)views[at]->number);
      kinds |= 1 << (int)views[at]->number;
    }
    View* given = &own;
    for (View* view = &own; view; view = view->copy_of) (given = view)->dtype = step_.fold->number_dtypes[widest];
    if (widest <= (int)NumberKind::large_integer && kinds & step_.fold->risky_numbers)
      traffic.may_overflow.push_back(given);
  }

  size_t find_batch(const BatchKey& key) {
    for (size_t at = 0; at < traffic.batches.size(); ++at)
      if (traffic.batches[at].key == key) return at;
    traffic.batches.push_back({key, 0});
    lane_lengths_.push_back(0);
    return traffic.batches.size() - 1;
  }

  // What is only moved needs no more than the same size to share a batch.
  size_t batch_for(const View& view, const DType* result) {
    const Element moved{result->element.size()};
    if (!step_.fold) return find_batch({view.on_gpu(), {moved, moved, moved}});
    return find_batch({view.on_gpu(), {view.dtype->element, view.dtype->partial, result->element}});
  }

  void add_to_lane(size_t batch, int64_t elements, const View& view) {
    if ((lane_lengths_[batch] += elements * view.dtype->words()) > kLongestLane)
      broken("too_large", "view", export_view(view));
  }

  void end_lane() {
    for (size_t at = 0; at < traffic.batches.size(); ++at)
      traffic.batches[at].longest = std::max(traffic.batches[at].longest, std::exchange(lane_lengths_[at], 0));
  }

  void allow_in_place(const Slices& source, int source_slice, const Slices& target, int target_slice) {
    if (has_out_) traffic.in_place.push_back({source, target, source_slice, target_slice});
  }

  // The result is the tensor or one slice of it: folded over the ranks, or the source rank's.
  View* plan_slices(View& like, View* const* views, int piece, bool keeps) {
    View *own = views[ranks_.own()], *source = step_.source ? views[ranks_.index_of(*step_.source)] : own;
    if (!source) {
      const size_t holder = std::find_if(views, views + count_, [](View* view) { return view; }) - views;
      broken("arguments_differ", "name", export_view(like).attr("name"), "ranks",
             nb::make_tuple(*step_.source, ranks_.distinct[holder].rank), "first", nb::none(), "second",
             export_view(*views[holder]));
    }
    check_shapes(views, [](const View& a, const View& b) { return a.has_shape_of(b); });
    if (!moves()) return nullptr;
    if (step_.fold && like.number != NumberKind::none) convert_numbers(like, views);
    const auto& sizes = ranks_.distinct[ranks_.index_of(step_.source.value_or(0))].sizes;
    Slices slices = step_.cut ? cut(arena_, *source, *step_.cut, sizes) : whole(arena_, *source);
    const DType* dtype = cast_dtype(*source, step_.dtype);
    const size_t batch = batch_for(*source, dtype);
    add_to_lane(batch, slices.widest(), like);
    if (!step_.sent.empty()) traffic.sent.push_back({slices, &step_.sent[piece], source->dtype, batch});
    if (!keeps) return nullptr;

    const int own_slice = step_.cut ? ranks_.rank : 0;
    const DType* cast = step_.fold ? dtype : nullptr;
    View* result = step_.cut ? new_slice(arena_, slices, own_slice, cast) : new_copy(arena_, *source, cast);
    result->library = like.library, result->device = like.device, result->origin = like.origin;
    result->number = NumberKind::none;
    const Slices target = whole(arena_, *result);
    traffic.kept.push_back({target, step_.kept.data(), dtype, batch});
    slices.view = own;  // Only the source rank's input is read, but on the others `out` is often that very tensor.
    if (own) allow_in_place(slices, own_slice, target, 0);
    return result;
  }

  // The result joins each rank's tensor, or each rank's slice for this one.
  View* plan_joined(View& like, View* const* views) {
    const steps::Join& how = *step_.join;
    if (step_.cut) return plan_all_to_all(views);
    const int axis = axis_to_join(like, how);
    check_shapes(views, [&](const View& a, const View& b) { return joinable(a, b, axis, how.stack); });
    const DType* dtype = cast_dtype(like, step_.dtype);
    const Slices joined = join(arena_, like, by_rank(views), ranks_.size, axis, how.stack, dtype);
    const size_t batch = batch_for(like, dtype);
    add_to_lane(batch, joined.widest(), like);
    if (!step_.kept.empty()) traffic.kept.push_back({joined, step_.kept.data(), dtype, batch});
    if (View* own = views[ranks_.own()]) {
      traffic.sent.push_back({whole(arena_, *own), step_.sent.data(), dtype, batch});
      if (!step_.kept.empty()) allow_in_place(traffic.sent.back().slices, 0, joined, ranks_.rank);
    }
    return joined.view;
  }

  View* plan_all_to_all(View* const* views) {
    check_shapes(views, [&](const View& a, const View& b) { return a.ndim == b.ndim || !step_.cut->axis; });
    Slices* cuts = arena_.make<Slices>(count_);
    View** received = arena_.make<View*>(count_);
    int64_t widest = 0;
    for (size_t at = 0; at < count_; ++at) {
      cuts[at] = cut(arena_, *views[at], *step_.cut, ranks_.distinct[at].sizes);
      received[at] = new_slice(arena_, cuts[at], ranks_.rank);
      widest = std::max(widest, cuts[at].widest());
    }
    const Slices& own = cuts[ranks_.own()];
    const int axis = axis_to_join(*received[0], *step_.join);
    for (size_t at = 1; at < count_; ++at) check_slices_join(cuts, at, axis);
    const Slices joined = join(arena_, *received[ranks_.own()], by_rank(received), ranks_.size, axis, false);
    const size_t batch = batch_for(*own.view, own.view->dtype);
    add_to_lane(batch, widest, *own.view);
    traffic.sent.push_back({own, step_.sent.data(), own.view->dtype, batch});
    traffic.kept.push_back({joined, step_.kept.data(), own.view->dtype, batch});
    // In place, each chunk must leave before the chunk that replaces it arrives. One uneven tensor shifts all later
    // ones.
    symmetric_ = symmetric_ && axis == own.axis && std::equal(own.bounds, own.bounds + own.count + 1, joined.bounds);
    if (symmetric_)
      allow_in_place(whole(arena_, *own.view), 0, whole(arena_, *joined.view), 0);
    else
      traffic.in_place.clear();
    return joined.view;
  }

  // Every rank checks what every rank receives, so that all of them report the mismatch.
  void check_slices_join(const Slices* cuts, size_t other, int axis) {
    const Slices &first = cuts[0], &second = cuts[other];
    if (axis == kByNumel || first.axis == kByNumel) return;
    for (int rank = 0; rank < ranks_.size; ++rank) {
      bool fits = true;
      for (int each = 0; each < first.view->ndim; ++each)
        fits &= each == axis || (each == first.axis ? first.length(rank) == second.length(rank)
                                                    : first.view->axes[each].extent == second.view->axes[each].extent);
      if (!fits)
        broken("slices_differ", "receiver", rank, "ranks", rank_pair(0, other), "first", export_view(*first.view),
               "second", export_view(*second.view), "first_slice", export_view(*new_slice(arena_, first, rank)),
               "second_slice", export_view(*new_slice(arena_, second, rank)));
      if (axis == first.axis) return;  // The slices' lengths do not matter then.
    }
  }

  View* const* by_rank(View* const* views) {
    by_rank_.resize(ranks_.size);
    for (int rank = 0; rank < ranks_.size; ++rank) by_rank_[rank] = views[ranks_.index_of(rank)];
    return by_rank_.data();
  }

  // Whole trees travel, however they differ, and the result is the list of those that arrive.
  void plan_trees() {
    const auto piece = [&](size_t at, int to) -> const Node& {
      return step_.listed ? tree_of(at).children[to] : tree_of(at);
    };
    for (size_t at = 0; at < count_; ++at)
      for (size_t to = 0; to < step_.sent.size(); ++to) {
        for_each_leaf(piece(at, to), [&](View& view) { add_to_lane(batch_for(view, view.dtype), view.numel, view); });
        end_lane();
      }
    for (size_t to = 0; to < step_.sent.size(); ++to)
      for_each_leaf(piece(ranks_.own(), to), [&](View& view) {
        traffic.sent.push_back({whole(arena_, view), &step_.sent[to], view.dtype, batch_for(view, view.dtype)});
      });
    Node* results = traffic.result->branch(arena_, Kind::list, ranks_.size);
    for (int sender = 0; sender < ranks_.size; ++sender) {
      map_leaves(arena_, piece(ranks_.index_of(sender), ranks_.rank), results[sender], [&](View& view, Node& into) {
        into.set(new_copy(arena_, view));
        traffic.kept.push_back(
            {whole(arena_, *into.view), &step_.kept[sender], view.dtype, batch_for(view, view.dtype)});
        if (sender == ranks_.rank && !step_.listed)
          allow_in_place(whole(arena_, view), 0, traffic.kept.back().slices, 0);
      });
    }
  }

  void plan_boxes() {
    size_t next = 0;
    const auto visit = [&](View& like, View* const* views) {
      return plan_boxes(like, views[ranks_.own()], *boxes_.at(next++));
    };
    match_pieces(arena_, ranks_, std::ref(visit), *traffic.result);
    end_lane();
  }

  View* plan_boxes(View& like, View* own, const Boxes& boxes) {
    const DType* dtype = cast_dtype(like, step_.dtype);
    const size_t batch = batch_for(like, dtype);
    add_to_lane(batch, boxes.longest, like);
    View* result = boxes.shape ? new_view(arena_, like, *boxes.shape, dtype) : nullptr;
    const auto read = [&](const Box& box) {
      return traffic.boxes.emplace_back(arena_, *own, boxes.source_frame, box).view;
    };
    const auto written = [&](const Box& box) {
      return traffic.boxes.emplace_back(arena_, *result, boxes.target_frame, box).view;
    };
    for (const auto& [lane, box] : boxes.sent) traffic.sent.push_back({whole(arena_, *read(box)), &lane, dtype, batch});
    if (!result) return nullptr;

    result->any_shape = boxes.target_frame.has_value();
    for (const auto& [lane, box] : boxes.kept)
      traffic.kept.push_back({whole(arena_, *written(box)), &lane, dtype, batch});
    for (const auto& [from, to] : boxes.copied)
      traffic.own_boxes.push_back({read(from), written(to), boxes.stays && from.starts == to.starts});
    if (boxes.stays) allow_in_place(whole(arena_, *own), 0, whole(arena_, *result), 0);
    if (boxes.has_gaps) traffic.with_gaps.push_back(result);
    return result;
  }

  // A message is one lane of bytes. The widest dtypes go first, so that every element is aligned with no padding.
  void plan_message() {
    bool on_gpu = false;
    for_each_leaf(tree_of(0), [&](View& view) { on_gpu |= view.on_gpu(); });
    const size_t batch = find_batch({on_gpu, {{{1}, {1}, {1}}}});
    const bool sends = !step_.sent.empty();
    std::pmr::vector<Traffic::Move>& moves = sends ? traffic.sent : traffic.kept;
    const auto add = [&](View& view) {
      moves.push_back({whole(arena_, view), (sends ? step_.sent : step_.kept).data(), view.dtype, batch});
      add_to_lane(batch, view.numel * view.element().size(), view);
    };
    if (sends) {
      for_each_leaf(tree_of(0), add);
    } else {
      map_leaves(arena_, tree_of(0), *traffic.result, [&](View& view, Node& into) {
        into.set(new_copy(arena_, view));
        add(*into.view);
      });
    }
    end_lane();
    const auto wider = [](const Traffic::Move& a, const Traffic::Move& b) {
      return a.dtype->element.size() > b.dtype->element.size();
    };
    if (!std::is_sorted(moves.begin(), moves.end(), wider)) std::stable_sort(moves.begin(), moves.end(), wider);
  }

  Arena& arena_;
  const steps::Collective& step_;
  const Ranks& ranks_;
  const size_t count_;
  const bool has_out_;
  const TreeBoxes& boxes_;
  std::pmr::vector<int64_t> lane_lengths_{arena_.memory()};  // by batch, of the lane that is being added up
  std::pmr::vector<View*> by_rank_{arena_.memory()};
  bool symmetric_ = true;
};

}  // namespace

void check_contribution(Arena& arena, const steps::Collective& step, const Node& tree, int size) {
  if (step.listed && !tree.is_sequence()) broken("pieces_type", "found", export_node(tree));
  if (step.listed && (int)tree.count != size) broken("pieces_count", "found", export_node(tree), "size", size);
  for_each_leaf(tree, [&](View& view) {
    if (step.unit == steps::Unit::box) check_not_ragged(view);
    // Ints and bools are converted to suit the op, once the other ranks' numbers are known.
    if (step.fold && (view.number == NumberKind::none || view.number == NumberKind::complex))
      check_reducible(view, step.fold->dtypes, step.fold->name);
    if (step.cut && (step.cut->sizes || step.join)) {
      const Slices slices = cut(arena, view, *step.cut, step.cut->sizes);
      if (step.join) axis_to_join_slices(arena, slices, *step.join);
    } else if (step.cut) {
      axis_to_cut(view, *step.cut);
    } else if (step.join) {
      axis_to_join(view, *step.join);
    }
  });
}

nb::tuple survey_pieces(Arena& arena, const Ranks& ranks) {
  check_same_call(ranks);
  nb::list index_of, layouts, outputs, shapes, inputs;
  for (int rank = 0; rank < ranks.size; ++rank) index_of.append(ranks.index_of(rank));
  for (const Contribution& each : ranks.distinct) {
    nb::list pieces;
    for_each_tensor_node(*each.out, [&](const Node& node) {
      pieces.append(nb::make_tuple(export_path(&node), export_shape(*node.view)));
    });
    layouts.append(each.layouts), outputs.append(pieces);
  }
  // A tensor's path is its place in the matched tree, where a view holds the number of its visit as its slot.
  const auto visit = [&](View& like, View* const* views) {
    View* numbered = arena.copy(like);
    numbered->slot = shapes.size();
    nb::list by_index;
    for (size_t at = 0; at < ranks.distinct.size(); ++at)
      by_index.append(views[at] ? nb::object(export_shape(*views[at])) : nb::none());
    shapes.append(by_index), inputs.append(nb::none());
    return numbered;
  };
  Node& matched = *arena.copy(Node{});
  match_pieces(arena, ranks, std::ref(visit), matched);
  for_each_tensor_node(matched, [&](const Node& node) {
    inputs[node.view->slot] = nb::make_tuple(export_path(&node), shapes[node.view->slot]);
  });
  return nb::make_tuple(index_of, layouts, outputs, inputs);
}

Traffic plan_traffic(Arena& arena, const steps::Collective& step, const Ranks& ranks, bool has_out,
                     const TreeBoxes& boxes) {
  TrafficPlanner planner(arena, step, ranks, has_out, boxes);
  planner.plan();
  return std::move(planner.traffic);
}

}  // namespace distcomm
