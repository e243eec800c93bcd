#include "route/first_attempt.h"

#include "exchange/rounds.h"

namespace distcomm {

bool run_on_host(const Plan& plan, Wire* wire, const Tensors& tensors, bool agreed) {
  for (const Pass& pass : plan.before) pass.run_on_host(tensors);
  if (plan.exchange && !(agreed && plan.exchange->is_empty()) &&
      !exchange(*plan.exchange, *wire, tensors.addresses.data(), tensors.in_place))
    return false;
  for (const Pass& pass : plan.after) pass.run_on_host(tensors);
  return true;
}

bool bind_plainly(Plan& plan, Tensors& tensors) {
  if (plan.needs_python()) return false;
  if (!plan.results.allocates()) return plan.overlap.suspects(tensors).empty();
  plan.results.allocate(tensors);
  return true;
}

bool FirstAttempt::is_due(const Plan& plan) const {
  return plan.device == kHost && plan.exchange && plan.exchange->is_short() && wire_->meet(kHandingOver);
}

// The GPU's function takes the packed addresses, and gives whether it has run the call. A collective's also takes the
// reading, and whether the call is all in place.
bool FirstAttempt::run(const Plan& plan, const Tensors& tensors, PythonFunction gpu_launch) {
  bool done;
  if (plan.device == kHost)
    done = run_on_host(plan, wire_, tensors);
  else if (wire_)
    done = gpu_launch(tensors.packed_addresses(), nb::cast(tensors), plan.overlap.all_in_place(tensors)).is(Py_True);
  else
    done = gpu_launch(tensors.packed_addresses()).is(Py_True);
  if (wire_) wire_->finished += done;
  return done;
}

std::shared_ptr<Plan> FirstAttempt::plan_and_run(Tensors& tensors, bool async) {
  if (tensors.failure || !may_start()) return nullptr;
  const Turn turn(wire_);
  bool needs_descriptions = false;
  std::shared_ptr<Plan> plan = unless_it_fails(tensors, [&]() -> std::shared_ptr<Plan> {
    std::shared_ptr<Plan> found = planner_.expected(tensors);
    needs_descriptions = !found && planner_.recipe(tensors);
    if (!found || (async && (found->device != kHost || !found->exchange->is_short()))) return nullptr;
    if (found->device != kHost) {
      if (found->gpu_launch.is_none()) return nullptr;
      if (found->results.allocates() && !PythonFunction(found->gpu_ready)().is(Py_True)) return nullptr;
    }
    return bind_plainly(*found, tensors) ? found : nullptr;
  });
  if (plan && (!async || is_due(*plan)) && run(*plan, tensors, nb::handle(plan->gpu_launch))) return plan;
  tensors.drop_appended();
  // A rank that has a plan is waiting in the header round. Refusing now lets both go through Python at the same time.
  if (wire_ && needs_descriptions && !async) agree(*wire_, 0);
  return nullptr;
}

nb::object FirstAttempt::call(nb::handle arguments, nb::handle inputs, nb::handle outputs, bool async) {
  std::optional<Tensors> tensors;
  std::shared_ptr<Plan> plan;
  try {
    plan = plan_and_run(tensors.emplace(arguments, inputs, outputs), async);
    if (!plan) return nb::cast(std::move(*tensors));
  } catch (...) {
    if (wire_) interrupted = nb::make_tuple(tensors ? nb::cast(std::move(*tensors)) : nb::none());
    throw;
  }
  return plan->results.finish(*tensors, outputs);
}

bool FirstAttempt::step(const Plan& plan, const Tensors& tensors, nb::handle gpu_launch, bool async) {
  if (!may_start() || (async && !is_due(plan))) return false;
  const Turn turn(wire_);
  try {
    return run(plan, tensors, gpu_launch);
  } catch (...) {
    if (wire_) interrupted = nb::tuple();
    throw;
  }
}

}  // namespace distcomm
