// Finds a call's plan in the cache, or makes it. Each group has a planner, and one more serves the local kernels.
#pragma once

#include "plan/plan.h"
#include "route/cache.h"

namespace distcomm {

class Planner {
 public:
  Planner(int rank, int size) : rank_(rank), size_(size) {}

  // Recipes are kept by the call's arguments. Python writes the one that is missing.
  std::shared_ptr<Recipe> recipe(const Tensors& tensors) const { return recipes_.find(tensors.arguments); }
  void learn(const Tensors& tensors, std::shared_ptr<Recipe> recipe);

  // The plan that this call had the last time, or else one for ranks that are all alike; the header round will tell.
  // It is null if there is no recipe, or the ranks are probably not alike.
  std::shared_ptr<Plan> expected(const Tensors& tensors, std::shared_ptr<Recipe> recipe = nullptr);
  std::string describe(const Recipe& recipe, const Tensors& tensors) const {
    return describe_call(recipe, tensors, size_);
  }
  // The plan for what all ranks have described.
  std::shared_ptr<Plan> confirmed(const Recipe& recipe, const Tensors& tensors, const Descriptions& all, int device,
                                  TreeBoxes boxes);
  // What Python must work out those boxes from, or None if the call has none.
  nb::object survey(const Recipe& recipe, const Tensors& tensors, const Descriptions& all, int device) const;

  std::shared_ptr<Plan> for_sending(const Recipe& recipe, const Tensors& tensors);
  std::shared_ptr<Plan> for_receiving(const Recipe& recipe, const Tensors& tensors, std::string_view description,
                                      int device);

  void clear() { plans_.clear(), recipes_.clear(); }

 private:
  template <class Make>
  std::shared_ptr<Plan> cached(Hash key, Make make) {
    std::shared_ptr<Plan> plan = plans_.find(key);
    if (!plan && (plan = make())) plans_.put(key, plan);
    return plan;
  }

  const int rank_, size_;
  Cache<Recipe> recipes_;
  Cache<Plan> plans_;
};

}  // namespace distcomm
