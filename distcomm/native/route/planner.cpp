#include "route/planner.h"

namespace distcomm {

void Planner::learn(const Tensors& tensors, std::shared_ptr<Recipe> recipe) {
  recipe->identified = tensors.identified;
  recipes_.put(tensors.arguments, std::move(recipe));
}

std::shared_ptr<Plan> Planner::expected(const Tensors& tensors, std::shared_ptr<Recipe> recipe) {
  return cached(tensors.signature(), [&]() -> std::shared_ptr<Plan> {
    if (!recipe) recipe = this->recipe(tensors);
    if (!recipe || (recipe->schedules && recipe->schedules->ranks_differed)) return nullptr;
    if (recipe->collective && recipe->collective->unit == steps::Unit::box) return nullptr;
    return make_plan(*recipe, tensors, {rank_, size_, nullptr, tensors.device()});
  });
}

std::shared_ptr<Plan> Planner::confirmed(const Recipe& recipe, const Tensors& tensors, const Descriptions& all,
                                         int device, TreeBoxes boxes) {
  recipe.schedules->ranks_differed = all.distinct.size() > 1;
  const Hash signature = tensors.signature();
  const std::shared_ptr<Plan> last = plans_.find(signature);
  if (last && last->digest == all.digest) return last;
  // The other ranks may go back and forth between shapes. A GPU's tables take long to make, so those plans are kept.
  const auto with_digest = [&](uint64_t digest) {
    Hash key = signature;
    key.add(digest);
    return key;
  };
  std::shared_ptr<Plan> plan = plans_.find(with_digest(all.digest));
  if (!plan) plan = make_plan(recipe, tensors, {rank_, size_, &all, device, std::move(boxes)});
  if (last && last->device != kHost) plans_.put(with_digest(last->digest), last);
  plans_.put(signature, plan);
  return plan;
}

nb::object Planner::survey(const Recipe& recipe, const Tensors& tensors, const Descriptions& all, int device) const {
  if (recipe.collective.value().unit != steps::Unit::box) return nb::none();
  return survey_call(recipe, tensors, {rank_, size_, &all, device});
}

std::shared_ptr<Plan> Planner::for_sending(const Recipe& recipe, const Tensors& tensors) {
  return cached(tensors.signature(), [&] { return make_plan(recipe, tensors, {}); });
}

std::shared_ptr<Plan> Planner::for_receiving(const Recipe& recipe, const Tensors& tensors, std::string_view description,
                                             int device) {
  if (flags_of(description) & kFailed) throw std::logic_error("a message that reports a failure is being planned");
  Hash key = tensors.signature();
  key.add(description.data(), description.size());
  if (flags_of(description) & kHasGpuTensors) key.add(device);
  return cached(key, [&] {
    const Descriptions sender{{{0, description}}, {}, 0};
    return make_plan(recipe, tensors, {0, 1, &sender, device});
  });
}

}  // namespace distcomm
