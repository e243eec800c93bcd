#include "message_calls.h"

namespace distcomm {
namespace {

// Negative unless it is an integer from 0 to `most`.
int up_to(int most, nb::handle number) {
  const std::optional<int64_t> value = unless_it_raises([&] { return read_integer(number, 0); });
  return value && *value <= most ? *value : -1;
}

nb::handle item(nb::handle pair, int at) { return nb::borrow<nb::tuple>(pair)[at]; }

const std::shared_ptr<Cargo>& cargo_of(const nb::object& shortcut) {
  return std::get<std::shared_ptr<Cargo>>(nb::inst_ptr<Shortcut>(shortcut)->job);
}

}  // namespace

Begun::~Begun() {
  if (sending) post_->end(*sending);
  if (receiving) post_->end(*receiving);
}

nb::object Begun::finish() { return finish_.is_none() ? result_ : finish_(std::move(receiving->tensors()), result_); }

nb::object MessageCalls::replay(nb::handle sent, nb::handle received, nb::handle tag, double patience) const {
  Begun begun(post_);
  std::optional<Tensors> outputs;
  if (!begin(sent, received, tag, outputs, begun) || !complete(outputs ? item(received, 1) : nb::none(), outputs, patience, begun))
    return nb::cast(std::move(begun));
  return begun.receiving ? begun.finish() : nb::none();
}

bool MessageCalls::begin(nb::handle sent, nb::handle received, nb::handle given_tag, std::optional<Tensors>& outputs,
                         Begun& begun) const {
  const bool sends = !sent.is_none(), receives = !received.is_none();
  const int tag = up_to(max_tag_, given_tag);
  const int to = sends ? up_to(size_ - 1, item(sent, 1)) : 0, source = receives ? up_to(size_ - 1, item(received, 0)) : 0;
  if (tag < 0 || to < 0 || source < 0) return false;
  if (receives && !outputs.emplace(nb::none(), nb::none(), item(received, 1)).complete) return false;
  if (sends) {
    Tensors inputs(nb::none(), item(sent, 0), nb::none());
    const nb::object shortcut = inputs.complete ? halves_.find(inputs.signature) : nb::object();
    if (!shortcut || (receives && may_overlap(inputs, *outputs))) return false;
    const std::shared_ptr<Cargo>& cargo = cargo_of(shortcut);
    begun.sending = post_.send(to, tag, receives, cargo->description, cargo->bytes);
    begun.sending->load(cargo, std::move(inputs));
  }
  if (receives) begun.receiving = post_.receive(source, tag, sends);
  return true;
}

bool MessageCalls::complete(nb::handle out, std::optional<Tensors>& outputs, double patience, Begun& begun) const {
  for (;;) {
    Transfer* busy[2];
    size_t count = 0;
    for (Transfer* transfer : {begun.sending.get(), begun.receiving.get()}) {
      if (!transfer) continue;
      if (transfer->failed()) return false;
      if (transfer == begun.receiving.get() && !transfer->busy() && !begun.loaded() && !load(out, *outputs, begun)) return false;
      if (transfer->busy()) busy[count++] = transfer;
    }
    if (!count) return true;
    post_.wait(busy, count, patience, false);
    if (std::all_of(busy, busy + count, std::mem_fn(&Transfer::busy))) return false;
  }
}

bool MessageCalls::load(nb::handle out, Tensors& outputs, Begun& begun) const {
  begun.receiving->qualify(outputs);
  const nb::object held = halves_.find(outputs.signature);
  if (!held || !(begun.result_ = nb::inst_ptr<Shortcut>(held)->prepare(outputs, out))) return false;
  begun.finish_ = nb::inst_ptr<Shortcut>(held)->finish;
  begun.receiving->load(cargo_of(held), std::move(outputs));
  return true;
}

}  // namespace distcomm
