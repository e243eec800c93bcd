// Runs compiled plans on a call's tensors, and takes a repeated call from its arguments to its result without Python.
#pragma once

#include <unordered_map>
#include <variant>

#include "exchange.h"
#include "overlap.h"
#include "sum_table.h"

namespace distcomm {

// These release the GIL while they work.
void copy(const CopyTable& table, const Tensors& tensors);
void sum(const SumTable& table, const Tensors& tensors);
bool agree(Wire& wire, uint64_t digest);
bool exchange(const Exchange& exchange, Wire& wire, const Tensors& tensors);

// A whole plan that is one compiled call, on host memory.
struct Shortcut {
  std::shared_ptr<OverlapCheck> check;
  using Job = std::variant<std::shared_ptr<CopyTable>, std::shared_ptr<SumTable>, std::shared_ptr<Exchange>>;
  Job job;
  nb::object allocate, finish;  // as the methods of distcomm/tensors/results.py; None if there is nothing to do

  bool run(Wire* wire, Tensors& tensors) const;
  // The call's result. Null if it must take the way through Python, which knows what to do about any failure.
  nb::object call(Wire* wire, Tensors& tensors, nb::handle out) const;
};

class Shortcuts {
 public:
  explicit Shortcuts(Wire* wire) : wire_(wire) {}  // null for local stages
  void put(nb::bytes signature, nb::object shortcut);  // None removes it
  nb::object replay(nb::handle arguments, nb::handle inputs, nb::handle outputs) const;

  // The tensors of a collective that stopped half-way. An abandoned message may yet land in a result that it allocated.
  mutable nb::object interrupted = nb::none();

 private:
  struct FirstWord {
    size_t operator()(Hash hash) const { return hash.a; }
  };
  Wire* wire_;
  std::unordered_map<Hash, nb::object, FirstWord> by_signature_;
};

}  // namespace distcomm
