#include "blueprint.h"

namespace distcomm {
namespace {

constexpr size_t kMostBlueprints = 256;

}  // namespace

std::shared_ptr<Blueprint> Blueprints::find(nb::object stage, Lengths& sizes) {
  const nb::handle position = PyDict_GetItem(sizes_at_.ptr(), nb::object(stage[0]).ptr());
  if (!position) return nullptr;
  if (const size_t at = nb::cast<size_t>(position); at && !stage[at].is_none()) {
    if (!read_integers(stage[at], 0, sizes) || (int)sizes.size() != ranks_) return nullptr;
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
