// Puts a call's steps together: local stages around at most one collective, with the nearest two fused into it.
#include "plan/plan.h"

#include "plan/in_place.h"
#include "plan/stages.h"

namespace distcomm {
namespace {

constexpr int64_t kScratchAlignment = 256;

using Stages = std::pmr::vector<Stage>;

// Each fallback adds a pass. They serve a step by numel that meets a strided layout.
enum Fallback { kFused, kDenseInput, kDenseInputAndOutput };

const steps::Local kDenseCopy = steps::Copy{};

// Gives the last result. Around a collective a rank may have no data, and then there is nothing to do.
const Node* apply_steps(Arena& arena, const std::vector<steps::Local>& all, const Node* tree, const Node* out,
                        bool skips_none, Stages& stages) {
  for (const steps::Local& step : all) {
    if (skips_none && tree->kind == Kind::none) break;
    tree = stages.emplace_back(apply_step(arena, step, *tree, &step == &all.back() ? out : nullptr)).result;
  }
  return tree;
}

// `out` belongs to the call's last step.
const Node& out_of_collective(const Recipe& recipe, const Trees& trees) {
  static const Node kNone{};
  return recipe.after.empty() ? *trees.outputs : kNone;
}

class Composer {
 public:
  Composer(const Recipe& recipe, const Tensors& tensors, const Peers& peers, Fallback fallback, Plan& plan)
      : recipe_(recipe), tensors_(tensors), peers_(peers), fallback_(fallback), plan_(plan) {}

  void compose() {
    const Node* result = work_out_shapes();
    place_results(*result);
    std::optional<Stage> pack, unpack;
    if (traffic_ && fallback_ == kFused && !has_boxes()) {
      if (!before_.empty() && before_.back().can_pack) pack = std::move(before_.back()), before_.pop_back();
      if (!after_.empty() && after_[0].can_pack && after_[0].can_unpack)
        unpack = std::move(after_[0]), after_.erase(after_.begin());
    }
    for (const Stage& stage : before_) place_in_scratch(*stage.result);
    if (traffic_ && !after_.empty()) place_in_scratch(unpack ? *unpack->result : *traffic_->result);
    for (size_t at = 0; at + 1 < after_.size(); ++at) place_in_scratch(*after_[at].result);

    if (has_boxes()) place_boxes();
    if (traffic_) plan_exchange(pack, unpack);
    for (const Stage& stage : before_) add_pass(stage, plan_.before.emplace_back());
    for (const Stage& stage : after_) add_pass(stage, plan_.after.emplace_back());
    if (has_out()) check_outputs();
    for (size_t slot = 0; slot < tensors_.inputs; ++slot)
      if (const View& view = trees_.views[slot]; view.number != NumberKind::none && view.dtype != dtypes_read_[slot])
        plan_.conversions.emplace_back(slot, view.dtype->number);
    plan_.identified = tensors_.identified;
    plan_.weight += tensors_.spans.size() + plan_.results.weight();
  }

  nb::tuple survey() {
    sent_ = apply_steps(arena_, recipe_.before, trees_.inputs, nullptr, true, before_);
    return survey_pieces(arena_, gather_ranks());
  }

 private:
  bool has_boxes() const { return recipe_.collective && recipe_.collective->unit == steps::Unit::box; }
  bool has_out() const { return trees_.outputs->kind != Kind::none; }

  const Node* work_out_shapes() {
    const Node* tree = trees_.inputs;
    const bool collective = recipe_.collective.has_value();
    if (fallback_ != kFused && (!collective || !recipe_.before.empty() || has_boxes()))
      tree = (collective ? before_ : after_).emplace_back(apply_step(arena_, kDenseCopy, *tree, nullptr)).result;
    if (collective) {
      sent_ = apply_steps(arena_, recipe_.before, tree, nullptr, true, before_);
      tree =
          traffic_.emplace(plan_traffic(arena_, *recipe_.collective, gather_ranks(), has_out(), peers_.boxes)).result;
    }
    tree = apply_steps(arena_, recipe_.after, tree, trees_.outputs, collective, after_);
    if (fallback_ == kDenseInputAndOutput)
      tree = after_.emplace_back(apply_step(arena_, kDenseCopy, *tree, nullptr)).result;
    return tree;
  }

  Ranks gather_ranks() {
    const steps::Collective& step = *recipe_.collective;
    const Descriptions* descriptions = peers_.descriptions;
    Ranks ranks{{}, nullptr, peers_.rank, peers_.size};
    if (step.unit == steps::Unit::message && descriptions) {
      ranks.distinct.push_back(Contribution::read(arena_, 0, descriptions->distinct[0].text, peers_.device));
      return ranks;
    }
    check_contribution(arena_, step, *sent_, peers_.size);
    const Node& out = out_of_collective(recipe_, trees_);
    std::string own = describe(arena_, step, *sent_, out);  // Matching needs the texts of the keys, too.
    if (descriptions) {
      plan_.digest = descriptions->digest;
      ranks.indices = descriptions->index_of.data();
      ranks.distinct.reserve(descriptions->distinct.size());
      for (const auto& [rank, text] : descriptions->distinct)
        ranks.distinct.push_back(ranks.index_of(rank) == ranks.own()
                                     ? Contribution::own(rank, step, *sent_, out)
                                     : Contribution::read(arena_, rank, text, peers_.device));
      return ranks;
    }
    ranks.distinct.push_back(Contribution::own(0, step, *sent_, out));
    if (step.unit == steps::Unit::message) {
      plan_.description = own;  // A copy has no spare room.
      plan_.weight += own.size() / 128;
      return ranks;
    }
    Digest digest;
    const Hash hash = Digest::hash_of(own);
    for (int rank = 0; rank < peers_.size; ++rank) digest.add(hash);
    plan_.digest = digest.value();
    plan_.results.size_is_a_guess = step.join || step.unit == steps::Unit::tree;
    return ranks;
  }

  void place_results(const Node& result) {
    if (has_out())
      plan_.results.place_in_out(arena_, result, *trees_.outputs);
    else
      plan_.results.place_in_new_arrays(arena_, result, tensors_.inputs, traffic_ && after_.empty());
    const View* first_on_gpu = nullptr;
    const auto add_slot = [&](const View& view) {
      plan_.on_gpu.push_back(view.on_gpu());
      if (!view.on_gpu()) return;
      if (!first_on_gpu) first_on_gpu = &view, plan_.device = view.device;
      if (view.device != plan_.device)
        broken("two_gpus", "first", export_view(*first_on_gpu), "second", export_view(view));
      (view.library == Library::torch ? plan_.gpu_has_torch : plan_.gpu_has_cupy) = true;
    };
    std::for_each(trees_.views, trees_.views + tensors_.spans.size(), add_slot);
    if (!has_out()) for_each_leaf(result, add_slot);
    plan_.on_gpu.push_back(false), plan_.on_gpu.push_back(true);
  }

  void place_in_scratch(const Node& tree) {
    for_each_leaf(tree, [&](View& view) {
      int64_t& used = plan_.scratch[view.on_gpu()];
      view.slot = plan_.on_gpu.size() - 2 + view.on_gpu(), view.offset = used;
      used += divide_up(view.numel * view.size(), kScratchAlignment) * kScratchAlignment;
      if (used > kTooLarge / 2) broken("too_large", "view", export_view(view));
      if (view.on_gpu()) plan_.device = view.device;
    });
  }

  // What this rank has already is copied after the exchange, and needs no lane.
  void place_boxes() {
    for (const BoxView& box : traffic_->boxes) box.place();
    Pass& pass = plan_.after.emplace_back();
    for (const auto& [source, target, stays] : traffic_->own_boxes)
      for_each_run({source, target, kSource, source->ndim ? 0 : kByNumel, 0},
                   [&, stays = stays](Run& run, const Dim* dims, int ndim) {
                     const bool on_gpu = plan_.on_gpu[run.dst];
                     stays && !on_gpu ? pass.add_unless_in_place(run, dims, ndim) : pass.add(run, dims, ndim, on_gpu);
                   });
    plan_.weight += traffic_->boxes.size() / 4;
    if (has_out() && recipe_.after.empty()) {  // The gaps in `out` are left alone, which a dense copy would not do.
      if (fallback_ == kDenseInputAndOutput && !traffic_->with_gaps.empty()) broken("out_not_flat");
      return;
    }
    for (const View* result : traffic_->with_gaps)
      if (plan_.zeroed.empty() || plan_.zeroed.back() != result->slot) plan_.zeroed.push_back(result->slot);
  }

  // The tensors between a fused stage and the collective exist only on the wire.
  FusedRuns fuse(const Stage& stage, const Node& tree, Side wire_side) {
    FusedRuns runs;
    for_each_leaf(tree, [&](View& view) {
      runs.emplace_back();
      view.slot = -(int)runs.size();
      view.make_dense();
    });
    const RunVisitor add = [&](Run& run, const Dim* dims, int ndim) {
      runs[-1 - std::min(run.src, run.dst)].push_back(in_order(run, dims, ndim, wire_side));
    };
    for (const Link& link : stage.links) for_each_run(link, add);
    return runs;
  }

  void plan_exchange(const std::optional<Stage>& pack, const std::optional<Stage>& unpack) {
    if (pack)
      for (const Traffic::Move& move : traffic_->sent) move.slices.view->dtype = move.dtype;  // The stage's runs cast.
    AllLanes all = make_lanes(*traffic_, pack ? fuse(*pack, *sent_, kTarget) : FusedRuns(),
                              unpack ? fuse(*unpack, *traffic_->result, kSource) : FusedRuns());
    const steps::Collective& step = *recipe_.collective;
    if (step.unit != steps::Unit::message) {
      const Op op = step.fold ? step.fold->op : Op::sum;
      plan_.exchange.emplace(
          make_exchange(all, *recipe_.schedules, op, step.fold ? step.fold->divisor : 1, plan_.digest));
    } else if (all.gpu.empty()) {
      Segments segments =
          all.host.empty() ? Segments() : std::move((step.sent.empty() ? all.host[0].kept : all.host[0].sent)[0]);
      plan_.payload =
          std::make_shared<Payload>(Payload{{all.parts, std::move(segments)}, all.sent_bytes + all.kept_bytes});
    }
    plan_.moved_bytes = std::max(all.sent_bytes, all.kept_bytes);
    plan_.weight += (all.segments + (all.parts ? 4 * all.parts->size() : 0)) / 4;
    // Even a rank that has none of the data takes part on its GPU.
    if (!all.gpu.empty() && plan_.device == kHost) plan_.device = peers_.device;
    plan_.gpu_lanes = std::move(all.gpu), plan_.parts = std::move(all.parts);
    for (const View* number : traffic_->may_overflow) plan_.may_overflow.push_back(number->slot);
  }

  void add_pass(const Stage& stage, Pass& pass) {
    if (stage.sum) {
      pass.sum = stage.sum_table(), pass.sums_on_gpu = stage.links[0].whole->on_gpu();
      return;
    }
    pass.host.reserve(stage.links.size());
    const RunVisitor add = [&](Run& run, const Dim* dims, int ndim) {
      plan_.weight += run.pieces.size() / 4;
      pass.add(run, dims, ndim, plan_.on_gpu[run.dst]);
    };
    for (const Link& link : stage.links) for_each_run(link, add);
  }

  void check_outputs() {
    const int inputs = tensors_.inputs, slots = tensors_.spans.size();
    std::vector<Alias> aliases(slots - inputs);
    if (traffic_)
      for (const Traffic::InPlace& pair : traffic_->in_place) {
        const int source = pair.source.view->slot, target = pair.target.view->slot;
        if (source < 0 || source >= inputs || target < inputs || target >= slots) continue;
        if (const auto distance = in_place_distance(pair)) aliases[target - inputs] = {source, *distance};
      }
    plan_.overlap = OverlapCheck(std::move(aliases));
    for (int slot = inputs; slot < slots; ++slot)
      if (!elements_are_apart(trees_.views[slot])) plan_.tangled_outputs.push_back(slot);
  }

  const DType** read_dtypes() {
    const DType** dtypes = arena_.make<const DType*>(tensors_.inputs);
    for (size_t slot = 0; slot < tensors_.inputs; ++slot) dtypes[slot] = trees_.views[slot].dtype;
    return dtypes;
  }

  const Recipe& recipe_;
  const Tensors& tensors_;
  const Peers& peers_;
  const Fallback fallback_;
  Plan& plan_;
  Arena arena_;
  const Trees trees_{arena_, tensors_};
  const DType** const dtypes_read_ = read_dtypes();
  Stages before_{arena_.memory()}, after_{arena_.memory()};
  const Node* sent_ = nullptr;
  std::optional<Traffic> traffic_;
};

}  // namespace

std::string describe_call(const Recipe& recipe, const Tensors& tensors, int size) {
  Arena arena;
  Stages stages(arena.memory());
  const Trees trees(arena, tensors);
  const Node* sent = apply_steps(arena, recipe.before, trees.inputs, nullptr, true, stages);
  check_contribution(arena, recipe.collective.value(), *sent, size);
  return describe(arena, *recipe.collective, *sent, out_of_collective(recipe, trees));
}

nb::tuple survey_call(const Recipe& recipe, const Tensors& tensors, const Peers& peers) {
  Plan unused;
  return Composer(recipe, tensors, peers, kFused, unused).survey();
}

std::shared_ptr<Plan> make_plan(const Recipe& recipe, const Tensors& tensors, const Peers& peers) {
  for (Fallback fallback : {kFused, kDenseInput, kDenseInputAndOutput}) {
    try {
      auto plan = std::make_shared<Plan>();
      Composer(recipe, tensors, peers, fallback, *plan).compose();
      return plan;
    } catch (NeedsDenseCopy) {
    }
  }
  throw std::logic_error("dense tensors could not be linked");
}

Pass Plan::chunk_pass(const Batch& batch, int64_t round, int lane, int64_t start, int64_t count, bool packs, int slot,
                      int64_t offset) const {
  const int64_t begin = batch.chunk(round, lane).begin + start;
  const int size = batch.elements[packs ? kInputForm : kResultForm].size();
  const Side wire_side = packs ? kTarget : kSource;
  Pass pass;
  const auto add = [&](Run& run, const Dim* dims, int ndim) {
    const bool is_on_gpu = on_gpu[packs ? run.src : run.dst];
    (packs ? run.dst : run.src) = slot;
    run.offset(wire_side) += offset;
    const Dims merged(dims, ndim);
    pass.add(run, merged.at, merged.count, is_on_gpu);
  };
  (packs ? batch.inputs : batch.outputs).at(lane).for_each_run(begin * size, count * size, wire_side, add);
  return pass;
}

}  // namespace distcomm
