// Takes a call along its route without returning to Python: read, find or make the plan, allocate, agree and run.
//
// Whatever else a call needs is in distcomm/runtime/calls.py, which goes on with the same steps: a recipe that is
// missing, ranks that differ, outputs that overlap, a GPU's tables, and every error.
#pragma once

#include "route/planner.h"

namespace distcomm {

// Runs a plan's passes and its exchange on the host. Gives false if the ranks do not agree; `out` is untouched then.
// `agreed` says that they have done so for the GPU's tensors.
bool run_on_host(const Plan& plan, Wire* wire, const Tensors& tensors, bool agreed = false);

// Allocates the results, or checks `out`. Gives false if the call needs Python.
bool bind_plainly(Plan& plan, Tensors& tensors);

// Gives null if `body` breaks a rule or runs out of memory, which Python will meet again and report. Any other
// exception may be a signal handler's, and would not come again, so it becomes the reading's failure.
template <class Body>
auto unless_it_fails(Tensors& tensors, Body body) -> decltype(body()) {
  try {
    return body();
  } catch (const BrokenRule&) {
  } catch (const std::bad_alloc&) {
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    if (!error.matches(PyExc_MemoryError)) tensors.failure = nb::borrow(error.value());
  }
  tensors.drop_appended();
  return {};
}

class FirstAttempt {
 public:
  FirstAttempt(Planner& planner, Wire* wire) : planner_(planner), wire_(wire) {}  // Local kernels have no wire.

  // Gives the call's result, or else its Tensors. An async call is run only if that is quicker than handing it over.
  nb::object call(nb::handle arguments, nb::handle inputs, nb::handle outputs, bool async);
  // The same for a bound step, which has its plan and its addresses. Gives whether it has run.
  bool step(const Plan& plan, const Tensors& tensors, nb::handle gpu_launch, bool async);

  // Set by an exception that has ended a collective half-way. An abandoned message may yet land in its tensors.
  nb::object interrupted = nb::none();

 private:
  bool may_start() const { return !wire_ || !(wire_->claims || wire_->holder || wire_->refused); }
  bool run(const Plan& plan, const Tensors& tensors, PythonFunction gpu_launch);
  bool is_due(const Plan& plan) const;
  std::shared_ptr<Plan> plan_and_run(Tensors& tensors, bool async);

  Planner& planner_;
  Wire* const wire_;
};

}  // namespace distcomm
