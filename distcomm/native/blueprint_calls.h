// Runs collectives from blueprints, so that new shapes need neither Python's planning nor a description round.
#pragma once

#include "filled_plans.h"
#include "filling.h"

namespace distcomm {

// As in distcomm/group/blueprints.py.
struct BlueprintSource {
  int rank, size;
  nb::dict sizes_at;
  Blueprints::Draw draw;
  nb::object result_tree;
  ResultSource results;
};

class BlueprintCalls : public NewCalls {
 public:
  struct Outcome {
    nb::object result;  // null if the ranks must describe their calls. None is a result
    int64_t bytes = 0;
  };

  BlueprintCalls(Wire& wire, BlueprintSource source)
      : wire_(wire), source_(std::move(source)), blueprints_(source_.sizes_at, source_.draw, source_.size) {}

  // For a caller that holds the group's turn: the first header round unless it has been `refused`, and then the
  // comparison of lengths. A rank takes part in both even if it has no blueprint, as with stages of None.
  Outcome negotiate(const Call& call, bool refused);
  // The same for a new call, unless another is under way.
  nb::object shortcut(const Call& call) override;
  nb::object shortcut_if_due(const Call& call) override;
  void clear() { plans_.clear(), blueprints_.clear(); }

 private:
  std::optional<Filling> read(const Call& call);
  bool compare_lengths(const Filling& filling);
  // Each of these two is one header round.
  Outcome run(const std::shared_ptr<FilledPlan>& plan, const Call& call);
  Outcome refuse();

  Wire& wire_;
  const BlueprintSource source_;
  Blueprints blueprints_;
  FilledPlans<FilledPlan> plans_;
  Lengths told_, heard_;  // members, since MPI may still use them after a comparison that was abandoned
};

}  // namespace distcomm
