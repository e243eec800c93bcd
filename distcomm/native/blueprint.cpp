#include "blueprint.h"

namespace distcomm {
namespace {

constexpr size_t kMostBlueprints = 256;

nb::object plain(nb::handle value) {
  const bool is_plain = PyLong_CheckExact(value.ptr()) || PyList_CheckExact(value.ptr()) || !nb::hasattr(value, "tolist");
  return is_plain ? nb::borrow(value) : value.attr("tolist")();
}

bool read_sizes(nb::handle argument, size_t count, Lengths& sizes) {
  const nb::object all = plain(argument);
  if (!PyList_CheckExact(all.ptr()) && !PyTuple_CheckExact(all.ptr())) return false;
  for (nb::handle each : all) {
    const nb::object size = plain(each);
    int overflow;
    sizes.push_back(PyLong_CheckExact(size.ptr()) ? PyLong_AsLongLongAndOverflow(size.ptr(), &overflow) : -1);
    if (sizes.back() < 0 || sizes.back() > kMostBytes) return false;
  }
  return sizes.size() == count;
}

}  // namespace

std::shared_ptr<Blueprint> Blueprints::find(nb::object stage, Lengths& sizes) {
  const nb::handle position = PyDict_GetItem(sizes_at_.ptr(), nb::object(stage[0]).ptr());
  if (!position) return nullptr;
  if (const size_t at = nb::cast<size_t>(position); at && !stage[at].is_none()) {
    if (!read_sizes(stage[at], ranks_, sizes)) return nullptr;
    stage = nb::list(stage);
    stage[at] = nb::tuple();
  }
  const Tensors key(stage, nb::none(), nb::none());
  if (!key.complete) return nullptr;
  if (const auto found = known_.find(key.signature); found != known_.end()) return found->second.blueprint;
  std::optional<Blueprint> drawn = draw_(stage);
  const Known known{drawn ? std::make_shared<Blueprint>(std::move(*drawn)) : nullptr, key.identified};
  HashMap<Known> dropped;  // freeing them may run any Python code, so that comes last
  if (known_.size() == kMostBlueprints) dropped.swap(known_);
  known_.emplace(key.signature, known);
  return known.blueprint;
}

}  // namespace distcomm
