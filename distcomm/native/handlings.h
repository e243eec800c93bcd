// What a call that is planned here does with each library's dtypes. Python is asked when one first shows up.
#pragma once

#include <array>
#include <functional>

#include "tensors.h"

namespace distcomm {

// As in distcomm/plan/handling.py.
struct Handling {
  int dtype, result_dtype;
  Element stored, sent, result;
  std::array<Element, 3> elements;
  bool is_torch;
  nb::object empty, empty_dtype;
};

class Handlings {
 public:
  explicit Handlings(std::function<Handling(nb::handle array)> ask) : ask_(std::move(ask)) {}

  // Throws if there is none.
  const Handling& of(nb::handle array, uint64_t type) {
    const auto known = known_.find(type);
    return (known != known_.end() ? known : known_.emplace(type, ask_(array)).first)->second;
  }

 private:
  std::function<Handling(nb::handle array)> ask_;
  std::unordered_map<uint64_t, Handling> known_;  // by Layout::type
};

}  // namespace distcomm
