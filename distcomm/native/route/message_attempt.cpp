#include "route/message_attempt.h"

namespace distcomm {
namespace {

// It is negative for all but a plain int from 0 to `most`. Python accepts or reports the rest.
int up_to(int most, nb::handle number) {
  int overflow = 1;
  const int64_t value = PyLong_CheckExact(number.ptr()) ? PyLong_AsLongLongAndOverflow(number.ptr(), &overflow) : 0;
  return overflow || value > most ? -1 : std::max<int64_t>(value, -1);
}

nb::handle item(nb::handle pair, int at) { return PyTuple_GET_ITEM(pair.ptr(), at); }

bool keeps_failure(const Tensors& tensors, Transfers& call) {
  if (tensors.failure) call.failure = tensors.failure;
  return tensors.failure.is_valid();
}

}  // namespace

void Transfers::end() {
  if (sending) post_->end(*sending);
  if (receiving) post_->end(*receiving);
}

nb::object Transfers::finish(nb::handle out) { return plan_->results.finish(receiving->tensors(), out); }

nb::object MessageAttempt::call(nb::handle sent, nb::handle received, nb::handle tag, double patience) const {
  Transfers call(post_);
  std::optional<Tensors> outputs;
  if (!begin(sent, received, tag, outputs, call) || !complete(outputs, patience, call))
    return nb::cast(std::move(call));
  return call.receiving ? call.finish(item(received, 1)) : nb::none();
}

bool MessageAttempt::begin(nb::handle sent, nb::handle received, nb::handle given_tag, std::optional<Tensors>& outputs,
                           Transfers& call) const {
  const bool sends = !sent.is_none(), receives = !received.is_none();
  const int tag = up_to(max_tag_, given_tag);
  const int to = sends ? up_to(size_ - 1, item(sent, 1)) : 0;
  const int source = receives ? up_to(size_ - 1, item(received, 0)) : 0;
  if (tag < 0 || to < 0 || source < 0) return false;
  if (receives && keeps_failure(outputs.emplace(nb::none(), nb::none(), item(received, 1)), call)) return false;
  if (receives && outputs->device() != kHost) return false;
  if (sends) {
    Tensors inputs(nb::none(), item(sent, 0), nb::none());
    if (keeps_failure(inputs, call) || inputs.device() != kHost) return false;
    const std::shared_ptr<Plan> plan = unless_it_fails(inputs, [&] { return planner_.for_sending(*send_, inputs); });
    if (keeps_failure(inputs, call) || !plan || (receives && may_overlap(inputs, *outputs))) return false;
    call.send(to, tag, receives, plan->description, plan->moved_bytes);
    call.sending->load(plan->payload, std::move(inputs));
  }
  if (receives) call.receive(source, tag, sends);
  return true;
}

bool MessageAttempt::complete(std::optional<Tensors>& outputs, double patience, Transfers& call) const {
  for (;;) {
    Transfer* busy[2];
    size_t count = 0;
    for (Transfer* transfer : {call.sending.get(), call.receiving.get()}) {
      if (!transfer) continue;
      if (transfer->failed()) return false;
      if (transfer == call.receiving.get() && !transfer->busy() && !call.loaded() && !load(*outputs, call))
        return false;
      if (transfer->busy()) busy[count++] = transfer;
    }
    if (!count) return true;
    post_.wait(busy, count, patience, false);
    if (std::all_of(busy, busy + count, std::mem_fn(&Transfer::busy))) return false;
  }
}

bool MessageAttempt::load(Tensors& outputs, Transfers& call) const {
  const std::string& description = call.receiving->description();
  if (flags_of(description) & (kFailed | kHasGpuTensors)) return false;
  call.plan_ = unless_it_fails(outputs, [&] {
    const std::shared_ptr<Plan> plan = planner_.for_receiving(*receive_, outputs, description, kHost);
    return bind_plainly(*plan, outputs) ? plan : nullptr;
  });
  if (keeps_failure(outputs, call) || !call.plan_) return false;
  call.receiving->load(call.plan_->payload, std::move(outputs));
  return true;
}

}  // namespace distcomm
