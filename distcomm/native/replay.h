// Runs compiled plans on a call's tensors, and takes a repeated call from its arguments to its result without Python.
#pragma once

#include <variant>

#include "new_calls.h"
#include "rounds.h"
#include "sum_table.h"
#include "transfer.h"

namespace distcomm {

// These release the GIL while they work.
void copy(const CopyTable& table, const Tensors& tensors);
void sum(const SumTable& table, const Tensors& tensors);

// A whole plan that is one call: a compiled one on host memory, or a Python function for a GPU. That takes the packed
// addresses, and gives whether the ranks agreed, or None if it did nothing. A message's cargo is not run, but loaded.
struct Shortcut {
  std::shared_ptr<OverlapCheck> check;
  using Job = std::variant<std::shared_ptr<CopyTable>, std::shared_ptr<SumTable>, std::shared_ptr<Exchange>, nb::callable,
                           std::shared_ptr<Cargo>>;
  Job job;
  // As the methods of distcomm/tensors/results.py; None if there is nothing to do. `allocate` may decline by giving None.
  nb::object allocate, finish;

  bool run(Wire* wire, Tensors& tensors) const;
  bool is_due(Wire* wire) const;  // as in rounds.h
  // These give null if the call must take the way through Python, which knows what to do about any failure.
  nb::object prepare(Tensors& tensors, nb::handle out) const;  // `out`, or new arrays, which `tensors` gets too
  nb::object call(Wire* wire, Tensors& tensors, nb::handle out) const;
};

class Shortcuts {
 public:
  Shortcuts(Wire* wire, NewCalls* new_calls) : wire_(wire), new_calls_(new_calls) {}  // either may be null
  // A signature that Python has planned gets no blueprint, even if its shortcut is None: the digests would differ.
  void put(nb::bytes signature, nb::object shortcut);
  void drop(nb::bytes signature);
  nb::object find(Hash signature) const;  // a Shortcut, or null
  // Gives the result, or else the call's Tensors. An async call is run only if it is due.
  nb::object replay(nb::handle arguments, nb::handle inputs, nb::handle outputs, bool async = false) const;

  // The tensors of a collective that stopped half-way. An abandoned message may yet land in a result that it allocated.
  mutable nb::object interrupted = nb::none();

 private:
  nb::object attempt(const NewCalls::Call& call, bool async) const;

  Wire* wire_;
  NewCalls* new_calls_;
  HashMap<nb::object> by_signature_;
};

}  // namespace distcomm
