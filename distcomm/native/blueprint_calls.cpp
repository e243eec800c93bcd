#include "blueprint_calls.h"

#include "rounds.h"

namespace distcomm {

std::optional<Filling> BlueprintCalls::read(const Call& call) {
  const Tensors& tensors = call.tensors;
  if (!is_one_stage_on_host(call)) return {};
  return unless_it_raises([&]() -> std::optional<Filling> {
    Lengths sizes;
    std::shared_ptr<Blueprint> found = blueprints_.find(call.stages[0], sizes);
    if (!found) return {};
    Filling filling(std::move(found), source_.rank, source_.size);
    if (!filling.read(call.inputs, call.outputs, tensors, sizes.empty() ? nullptr : &sizes)) return {};
    return filling;
  });
}

nb::object BlueprintCalls::shortcut(const Call& call) {
  if (wire_.claims || wire_.running) return {};
  const Running running(wire_);  // between rounds too, where Python code may run
  nb::object result = negotiate(call, false).result;
  call.tensors.refused = call.tensors.compared = !result;
  wire_.finished += bool(result);
  return result;
}

// Only the first round, since other lengths may make the call a long one.
nb::object BlueprintCalls::shortcut_if_due(const Call& call) {
  const auto cached = plans_.find(call.tensors.signature);
  if (!cached || !is_due(cached->exchange, wire_)) return {};
  const Running running(wire_);
  nb::object result = run(cached, call).result;
  call.tensors.refused = !result;
  wire_.finished += bool(result);
  return result;
}

// Every rank must count the same header rounds: two that fail, or else one more after a comparison that succeeded.
BlueprintCalls::Outcome BlueprintCalls::negotiate(const Call& call, bool refused) {
  if (const auto cached = refused || call.stages.is_none() ? nullptr : plans_.find(call.tensors.signature)) {
    if (Outcome outcome = run(cached, call); outcome.result) return outcome;
    refused = true;
  }
  const std::optional<Filling> filling = read(call);
  const auto attempt = [&](const Lengths& everyone) {
    const std::shared_ptr<FilledPlan> plan = filling->fill(everyone, call.tensors);
    Outcome outcome = plan ? run(plan, call) : refuse();
    if (outcome.result) plans_.put(call.tensors.signature, plan);
    return outcome;
  };
  // Where a guess would probably be wrong, the comparison is tried as the first round too.
  const bool compares_first = !refused && filling && filling->blueprint().was_uneven;
  if (!refused && !compares_first)
    if (Outcome outcome = filling ? attempt(filling->guess()) : refuse(); outcome.result) return outcome;

  if (!filling || !filling->blueprint().comparison) return refuse();
  bool compared = compares_first && compare_lengths(*filling);
  if (!compared) compared = compare_lengths(*filling);  // the second round
  if (!compared) return {};
  filling->blueprint().was_uneven = heard_ != filling->guess();
  return attempt(heard_);
}

BlueprintCalls::Outcome BlueprintCalls::refuse() { return agree(wire_, kRefusal), Outcome{}; }

// An all_gather of the ranks' lengths. Its header says that their calls differ in nothing else.
bool BlueprintCalls::compare_lengths(const Filling& filling) {
  told_ = filling.own();
  const int64_t count = told_.size();
  heard_.resize(source_.size * count);
  const Element word{sizeof(int64_t)};
  const Axis own{count, word.size()}, all{(int64_t)heard_.size(), word.size()};
  ExchangeBuilder builder(*filling.blueprint().comparison, {{{word, word, word}, count}});
  builder.send(0, source_.rank, {0, word, word, &own, 1, kByNumel, 0, count});
  for (int rank = 0; rank < source_.size; ++rank)
    builder.keep(0, rank, {1, word, word, &all, 1, kByNumel, rank * count, (rank + 1) * count});
  char* const addresses[] = {(char*)told_.data(), (char*)heard_.data()};
  return exchange(builder.finish(Op::sum, 1, filling.common()), wire_, addresses, false);
}

BlueprintCalls::Outcome BlueprintCalls::run(const std::shared_ptr<FilledPlan>& plan, const Call& call) {
  Tensors& tensors = call.tensors;
  const bool allocates = plan->results.allocates();
  const nb::object made = plan->results.prepare(tensors, source_.results, true);
  if (!made) return refuse();
  if (!exchange(plan->exchange, wire_, tensors.addresses.data(), tensors.in_place)) {
    if (allocates) tensors.drop_outputs();
    return {};
  }
  plan->results.mark_written(tensors, source_.results);
  if (!allocates) return {nb::borrow(call.outputs), plan->moved_bytes};
  const bool bare = call.inputs.is(tensors.arrays[0]);
  return {bare ? tensors.arrays[1] : source_.result_tree(call.inputs, made, plan->flat), plan->moved_bytes};
}

}  // namespace distcomm
