#include "replay.h"

#include <cstring>

#include "instruction_set.h"

namespace distcomm {
namespace {

constexpr int64_t kWorthReleasingGil = 256 << 10;

Hash hash_from(const nb::bytes& signature) {
  Hash hash;
  memcpy(&hash, signature.c_str(), std::min(signature.size(), sizeof hash));
  return hash;
}

}  // namespace

void copy(const CopyTable& table, const Tensors& tensors) {
  std::optional<nb::gil_scoped_release> released;
  if (table.bytes() >= kWorthReleasingGil) released.emplace();
  const bool streaming = worth_streaming(table.bytes());
  LoopScope scope(streaming);
  table.copy(tensors.addresses.data(), nullptr, streaming);
}

void sum(const SumTable& table, const Tensors& tensors) {
  nb::gil_scoped_release released;
  const bool streaming = worth_streaming(table.bytes());
  LoopScope scope(streaming);
  table.sum(tensors.addresses.data(), streaming);
}

bool Shortcut::run(Wire* wire, Tensors& tensors) const {
  if (auto* table = std::get_if<0>(&job)) return copy(**table, tensors), true;
  if (auto* table = std::get_if<1>(&job)) return sum(**table, tensors), true;
  const auto* on_gpu = std::get_if<3>(&job);
  if (!wire) return (*on_gpu)(tensors.packed_addresses()).is(Py_True);
  if (wire->claims || wire->running) return false;
  if (on_gpu) {
    const Running running(*wire);
    const nb::object agreed = (*on_gpu)(tensors.packed_addresses());
    if (agreed.is_none()) return false;
    tensors.refused = agreed.is(Py_False);
  } else {
    tensors.refused = !exchange(*std::get<2>(job), *wire, tensors.addresses.data(), tensors.in_place);
  }
  wire->finished += !tensors.refused;
  return !tensors.refused;
}

bool Shortcut::is_due(Wire* wire) const {
  const auto* exchange = std::get_if<std::shared_ptr<Exchange>>(&job);
  return exchange && wire && distcomm::is_due(**exchange, *wire);
}

nb::object Shortcut::prepare(Tensors& tensors, nb::handle out) const {
  const bool allocates = !allocate.is_none();
  nb::object result = allocates ? nb::steal(PyObject_CallNoArgs(allocate.ptr())) : nb::borrow(out);
  if (!result) {
    if (!PyErr_ExceptionMatches(PyExc_MemoryError)) throw nb::python_error();
    return PyErr_Clear(), result;
  }
  if (allocates && result.is_none()) return {};
  if (allocates) tensors.append(result);
  return allocates || check->suspects(tensors).empty() ? result : nb::object();
}

nb::object Shortcut::call(Wire* wire, Tensors& tensors, nb::handle out) const {
  const nb::object result = prepare(tensors, out);
  if (result && run(wire, tensors)) return finish.is_none() ? result : finish(std::move(tensors), result);
  if (!allocate.is_none()) tensors.drop_outputs();
  return {};
}

void Shortcuts::put(nb::bytes signature, nb::object shortcut) {
  std::swap(by_signature_[hash_from(signature)], shortcut);  // freeing the old may run any Python code, so that comes last
}

void Shortcuts::drop(nb::bytes signature) { by_signature_.extract(hash_from(signature)); }

nb::object Shortcuts::find(Hash signature) const {
  const auto found = by_signature_.find(signature);
  return found == by_signature_.end() || found->second.is_none() ? nb::object() : found->second;
}

nb::object Shortcuts::attempt(const NewCalls::Call& call, bool async) const {
  const auto found = by_signature_.find(call.tensors.signature);
  if (found == by_signature_.end()) return !new_calls_ ? nb::object() : async ? new_calls_->shortcut_if_due(call) : new_calls_->shortcut(call);
  const nb::object held = found->second;
  if (held.is_none()) return {};
  const Shortcut& shortcut = *nb::inst_ptr<Shortcut>(held);
  return async && !shortcut.is_due(wire_) ? nb::object() : shortcut.call(wire_, call.tensors, call.outputs);
}

nb::object Shortcuts::replay(nb::handle arguments, nb::handle inputs, nb::handle outputs, bool async) const {
  Tensors tensors(arguments, inputs, outputs);
  try {
    if (nb::object result = attempt({arguments, inputs, outputs, tensors}, async)) return result;
  } catch (...) {
    if (wire_) interrupted = nb::cast(std::move(tensors));
    throw;
  }
  return nb::cast(std::move(tensors));
}

}  // namespace distcomm
