#include "plan/results.h"

#include <map>

#include "copy/pages.h"
#include "exchange/gil.h"

namespace distcomm {

const Results::Allocator* Results::allocator_for(const View& view) {
  static std::map<std::tuple<Library, int, int>, Allocator> known;  // Its references are never dropped.
  const std::tuple key(view.library, view.device, view.dtype->number);
  if (const auto found = known.find(key); found != known.end()) return &found->second;
  const nb::handle pair = helpers.allocator((int)view.library, view.device, view.dtype->object).release();
  return &known.try_emplace(key, Allocator{nb::handle(pair[0]), pair[1]}).first->second;
}

void Results::place_in_new_arrays(Arena& arena, const Node& result, int first_slot, bool exchanged) {
  first_slot_ = first_slot, exchanged_ = exchanged;
  new_.reserve(result.count), outline_.reserve(result.count + 1);
  add_new(arena, result);
  if (host_bytes_ >= kNewPagesFrom) helpers.check_size(bytes_, host_bytes_);
}

void Results::add_new(Arena& arena, const Node& node) {
  Entry& entry = outline_.emplace_back(Entry{node.kind, node.count, {}, {}, {}, {}});
  if (node.container) {
    entry.type = nb::borrow(node.container->type), entry.factory = nb::borrow(node.container->factory);
    entry.rebuild = node.container->rebuild;
  }
  if (node.kind == Kind::dict) {
    nb::list keys;
    for (size_t at = 0; at < node.count; ++at) keys.append(node.key(at, arena));
    entry.keys = std::move(keys);
  }
  for (const Node& child : node) add_new(arena, child);
  if (node.kind != Kind::tensor) return;

  View& view = *node.view;
  view.slot = first_slot_ + new_.size();
  nb::object shape = checked(PyTuple_New(view.ndim));
  for (int axis = 0; axis < view.ndim; ++axis)
    PyTuple_SET_ITEM(shape.ptr(), axis, checked(PyLong_FromLongLong(view.axes[axis].extent)).release().ptr());
  const int64_t bytes = view.numel * view.size(), host_bytes = view.on_gpu() ? 0 : bytes;
  const bool is_number = view.library == Library::number && !view.ndim;
  new_.push_back({allocator_for(view), std::move(shape), view.offsets ? export_offsets(*view.offsets) : nb::object(),
                  host_bytes, is_number});
  bytes_ = sum(bytes_, bytes), host_bytes_ = sum(host_bytes_, host_bytes);
  if (view.offsets) offsets_weight_ += view.offsets->sequences / 16;
  has_torch_ |= view.library == Library::torch;
  rewraps_ |= is_number || view.offsets;
}

void Results::place_in_out(Arena& arena, const Node& result, const Node& out) {
  if (result.kind == Kind::tensor && out.kind == Kind::tensor) return fit_tensor(*result.view, *out.view);
  if (result.kind == Kind::dict && out.kind == Kind::dict) return fit_dict(arena, result, out);
  const bool sequences = result.is_sequence() && out.is_sequence() && result.count == out.count;
  if (!sequences && (result.kind != Kind::none || out.kind != Kind::none))
    broken("out_structure", "path", export_path(&out), "out", export_node(out), "result", export_node(result));
  for (size_t at = 0; at < result.count; ++at) place_in_out(arena, result.children[at], out.children[at]);
}

void Results::fit_dict(Arena& arena, const Node& result, const Node& out) {
  bool same_order = result.count == out.count;
  for (size_t at = 0; same_order && at < out.count; ++at) same_order = result.key(at, arena).is(out.key(at, arena));
  if (same_order) {
    for (size_t at = 0; at < out.count; ++at) place_in_out(arena, result.children[at], out.children[at]);
    return;
  }
  nb::dict unmatched;
  for (size_t at = 0; at < out.count; ++at) unmatched[out.key(at, arena)] = at;
  for (size_t at = 0; at < result.count; ++at) {
    const nb::handle key = result.key(at, arena);
    if (!unmatched.contains(key)) broken("out_lacks_key", "path", export_path(&out), "key", key);
    place_in_out(arena, result.children[at], out.children[nb::cast<size_t>(unmatched[key])]);
    nb::del(unmatched[key]);
  }
  for (const auto [key, at] : unmatched) broken("out_has_key", "path", export_path(&out), "key", key);
}

void Results::fit_tensor(View& result, const View& out) {
  const auto sequences = [](const View& view) { return view.offsets ? view.offsets->sequences : -1; };
  const char* rule = nullptr;
  if (out.dtype != result.dtype)
    rule = "out_dtype";
  else if (out.device != result.device)
    rule = "out_device";
  else if (sequences(out) != sequences(result) ||
           !(result.any_shape ? out.numel == result.numel : out.has_shape_of(result)))
    rule = result.any_shape ? "out_numel" : "out_shape";
  if (rule) broken(rule, "out", export_view(out), "result", export_view(result));

  result.axes = out.axes, result.ndim = out.ndim, result.slot = out.slot, result.swapped = out.swapped;
  if (out.library == Library::torch) torch_slots_.push_back(out.slot);
  if (!out.offsets) return;
  if (!new_offsets_) new_offsets_ = nb::list();
  nb::borrow<nb::list>(new_offsets_).append(nb::make_tuple(export_path(out.origin), export_offsets(*result.offsets)));
  raggeds_.push_back(out.ragged);
  offsets_weight_ += out.offsets->sequences / 16;
}

void Results::allocate(Tensors& tensors) const {
  if (has_torch_ && tensors.storages.empty()) helpers.check_not_traced();  // Reading a tensor would have checked that.
  try {
    for (const NewArray& array : new_) tensors.append(array.allocator->empty(array.shape, array.allocator->dtype));
  } catch (const nb::python_error& error) {
    helpers.too_large(bytes_, error.value());
    throw;
  }
  if (host_bytes_ < kNewPagesFrom || size_is_a_guess) return;
  const WithoutGil released;
  for (size_t at = 0; at < new_.size(); ++at) {
    const auto begin = (uintptr_t)tensors.addresses[first_slot_ + at];
    map_pages(begin, begin + new_[at].host_bytes, exchanged_);
  }
}

nb::object Results::build(const Tensors& tensors, const Entry*& next, size_t& index) const {
  const Entry& entry = *next++;
  if (entry.kind == Kind::none) return nb::none();
  if (entry.kind == Kind::tensor) {
    const NewArray& made = new_[index];
    const nb::object& array = tensors.arrays[first_slot_ + index++];
    return made.offsets ? helpers.new_ragged(array, made.offsets) : made.is_number ? array.attr("item")() : array;
  }
  nb::object plain = checked(entry.kind == Kind::dict ? PyDict_New() : PyList_New(0));
  for (size_t at = 0; at < entry.count; ++at) {
    const nb::object child = build(tensors, next, index);
    const int failed = entry.keys ? PyDict_SetItem(plain.ptr(), PyList_GET_ITEM(entry.keys.ptr(), at), child.ptr())
                                  : PyList_Append(plain.ptr(), child.ptr());
    if (failed) throw nb::python_error();
  }
  if (entry.kind == Kind::tuple) plain = checked(PyList_AsTuple(plain.ptr()));
  if (entry.rebuild) return PythonFunction(tensors.objects[*entry.rebuild])(plain);
  return entry.type ? helpers.rebuild(entry.type, entry.factory, plain) : plain;
}

nb::object Results::finish(const Tensors& tensors, nb::handle out) const {
  size_is_a_guess = false;
  if (allocates()) {
    const Entry* first = outline_.data();
    size_t index = 0;
    return build(tensors, first, index);
  }
  const auto listed = [](const std::vector<nb::object>& objects, const std::vector<int>& places) {
    nb::list chosen;
    for (int place : places) chosen.append(objects[place]);
    return chosen;
  };
  if (!torch_slots_.empty()) helpers.mark_written(listed(tensors.arrays, torch_slots_));
  if (!raggeds_.empty()) helpers.hold_offsets(listed(tensors.objects, raggeds_), new_offsets_);
  return nb::borrow(out);
}

}  // namespace distcomm
