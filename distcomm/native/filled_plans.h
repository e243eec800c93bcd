// Spares a repeated call its planning in compiled code. Drops its oldest plans when it has too many, or too large ones.
#pragma once

#include <deque>
#include <memory>
#include <utility>

#include "tensors.h"

namespace distcomm {

template <class Plan>
class FilledPlans {
 public:
  std::shared_ptr<Plan> find(Hash signature) const {
    const auto found = plans_.find(signature);
    return found == plans_.end() ? nullptr : found->second;
  }

  void put(Hash signature, std::shared_ptr<Plan> plan) {
    std::vector<std::shared_ptr<Plan>> dropped;  // freeing them may run any Python code, so that comes last
    while (plans_.size() >= kMostPlans || (slices_ > kMostSlices && plans_.size() > kFewPlans)) {
      dropped.push_back(std::move(plans_.extract(by_age_.front()).mapped()));
      slices_ -= dropped.back()->slices;
      by_age_.pop_front();
    }
    const auto [place, is_new] = plans_.try_emplace(signature);
    if (is_new) by_age_.push_back(signature);
    slices_ += plan->slices - (is_new ? 0 : place->second->slices);
    place->second.swap(plan);
  }

  void clear() { by_age_.clear(), slices_ = 0, std::exchange(plans_, {}); }

 private:
  static constexpr size_t kMostPlans = 256, kMostSlices = 150'000;
  static constexpr size_t kFewPlans = 8;  // these always fit, or the calls of one training step could evict each other

  HashMap<std::shared_ptr<Plan>> plans_;
  std::deque<Hash> by_age_;
  size_t slices_ = 0;
};

}  // namespace distcomm
