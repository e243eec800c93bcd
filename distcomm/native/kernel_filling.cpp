#include "kernel_filling.h"

#include <algorithm>
#include <string_view>

namespace distcomm {
namespace {

constexpr int64_t kMostParts = 1 << 20;

using Shape = std::vector<Axis>;

// Each method plans the kernel of its name, and gives whether it could.
class KernelFilling {
 public:
  explicit KernelFilling(const NewCalls::Call& call) : call_(call), stage_(call.stages[0]) {}

  std::shared_ptr<FilledKernel> fill(Handlings& handlings) {
    using Method = bool (KernelFilling::*)();
    static constexpr std::pair<std::string_view, Method> kKernels[] = {
        {"concat", &KernelFilling::concat}, {"concat_by_numel", &KernelFilling::concat_by_numel},
        {"split", &KernelFilling::split},   {"split_by_numel", &KernelFilling::split_by_numel},
        {"stack", &KernelFilling::stack},   {"unstack", &KernelFilling::unstack},
        {"tile", &KernelFilling::tile},     {"repeat", &KernelFilling::repeat}};
    const std::string_view name = nb::borrow<nb::str>(stage_[0]).c_str();
    const auto kernel = std::find_if(std::begin(kKernels), std::end(kKernels), [&](auto each) { return each.first == name; });
    const Tensors& tensors = call_.tensors;
    if (kernel == std::end(kKernels) || !inputs_.read(call_.inputs, tensors, 0, handlings) || inputs_.leaves.empty()) return {};
    if (!outputs_.read(call_.outputs, tensors, tensors.inputs, handlings) || !(this->*kernel->second)()) return {};
    if (has_out() && results_ != outputs_.leaves.size()) return {};
    plan_.identified = tensors.identified;
    return std::make_shared<FilledKernel>(std::move(plan_));
  }

 private:
  bool concat() {
    if (!is_list(call_.inputs, inputs_) || !alike()) return false;
    if (stage_[1].is_none()) return concat_by_numel();
    const std::optional<int> axis = read_axis(stage_[1], first().ndim);
    if (!axis) return false;
    Shape whole = shape_of(first());
    whole[*axis].extent = 0;
    for (const Leaf& piece : inputs_.leaves) {
      if (!like_first(piece, *axis)) return false;
      whole[*axis].extent += inputs_.axes(piece)[*axis].extent;
    }
    if (!only_result(whole)) return false;
    for (int64_t at = 0, start = 0; at < count(); start += inputs_.axes(inputs_.leaves[at++])[*axis].extent)
      from_piece(at, whole.data(), start * whole[*axis].stride);
    return true;
  }

  bool concat_by_numel() {
    if (is_tensor(call_.inputs) || !alike()) return false;
    Shape shape{{0, 0}};
    for (const Leaf& piece : inputs_.leaves) shape[0].extent += piece.numel;
    if (!only_result(shape, true)) return false;
    for (int64_t at = 0, start = 0; at < count(); ++at) {
      shape.assign(inputs_.axes(inputs_.leaves[at]), inputs_.axes(inputs_.leaves[at]) + inputs_.leaves[at].ndim);
      const int64_t numel = *FilledResults::make_dense(shape, size());
      from_piece(at, shape.data(), start * size());
      start += numel;
    }
    return true;
  }

  bool stack() {
    const std::optional<int> axis = read_axis(stage_[1], first().ndim + 1);
    const auto same_shape = [&](const Leaf& piece) { return like_first(piece, -1); };
    if (!axis || !is_list(call_.inputs, inputs_) || !alike() || !std::all_of(inputs_.leaves.begin(), inputs_.leaves.end(), same_shape))
      return false;
    Shape whole = shape_of(first());
    whole.insert(whole.begin() + *axis, {count(), 0});
    if (!only_result(whole)) return false;
    const int64_t step = whole[*axis].stride;
    whole.erase(whole.begin() + *axis);
    for (int64_t at = 0; at < count(); ++at) from_piece(at, whole.data(), at * step);
    return true;
  }

  bool split() {
    const std::optional<int> axis = read_axis(stage_[2], first().ndim);
    Lengths sizes;
    if (!axis || !cuts_into_list() || !read_sections(inputs_.axes(first())[*axis].extent, sizes)) return false;
    const Axis* whole = inputs_.axes(first());
    Shape piece = shape_of(first());
    int64_t start = 0;
    for (int64_t length : sizes) {
      piece[*axis].extent = length;
      if (!add_piece(piece, whole, start * whole[*axis].stride)) return false;
      start += length;
    }
    return true;
  }

  bool split_by_numel() {
    if (!is_tensor(call_.inputs) || !first().dense) return false;
    int64_t start = 0;
    Shape piece;
    const auto add = [&] {
      const int64_t offset = start * size();
      start += FilledResults::make_dense(piece, size()).value_or(kMostBytes + 1);
      return start <= first().numel && add_piece(piece, piece.data(), offset);
    };
    if (stage_[1].is_none()) {
      for (const Leaf& leaf : outputs_.leaves) {
        piece.assign(outputs_.axes(leaf), outputs_.axes(leaf) + leaf.ndim);
        if (!add()) return false;
      }
    } else {
      const nb::object shapes = plain(stage_[1]);
      if (!is_sequence(shapes) || !cuts_into_list()) return false;
      for (nb::handle shape : shapes)
        if (!read_shape(shape, piece) || !add()) return false;
    }
    return results_ && start == first().numel;
  }

  bool unstack() {
    const std::optional<int> axis = read_axis(stage_[1], first().ndim);
    if (!axis || !cuts_into_list()) return false;
    Shape whole = shape_of(first());
    const Axis along = whole[*axis];
    whole.erase(whole.begin() + *axis);
    Shape piece = whole;
    if (!along.extent || along.extent > kMostParts) return false;
    for (int64_t at = 0; at < along.extent; ++at)
      if (!add_piece(piece, whole.data(), at * along.stride)) return false;
    return true;
  }

  bool tile() {
    Shape source = shape_of(first()), counts;
    if (!read_shape(stage_[1], counts)) return false;
    const size_t ndim = std::max(source.size(), counts.size());
    for (Shape* shorter : {&source, &counts}) shorter->insert(shorter->begin(), ndim - shorter->size(), {1, 0});
    return duplicate(source, counts, true);
  }

  bool repeat() {
    const std::optional<int64_t> times = read_integer(stage_[1], 0);
    const std::optional<int> axis = read_axis(stage_[2], first().ndim);
    if (!times || !axis) return false;
    Shape counts(first().ndim, {1, 0});
    counts[*axis].extent = *times;
    return duplicate(shape_of(first()), counts, false);
  }

  // Along each axis, the copies of a tile follow each other as wholes, and those of a repeat element by element.
  bool duplicate(const Shape& source, const Shape& counts, bool tiles) {
    Shape result = source;
    for (size_t axis = 0; axis < result.size(); ++axis)
      if (__builtin_mul_overflow(source[axis].extent, counts[axis].extent, &result[axis].extent)) return false;
    if (!is_tensor(call_.inputs) || !only_result(result)) return false;
    Dim dims[kMaxDims];
    for (size_t axis = 0; axis < result.size(); ++axis) {
      const auto [extent, stride] = source[axis];
      const int64_t times = counts[axis].extent, step = result[axis].stride;
      dims[2 * axis] = {times, 0, tiles ? extent * step : step};
      dims[2 * axis + 1] = {extent, stride, tiles ? step : times * step};
    }
    link(0, 0, 0, dims, 2 * result.size());
    return true;
  }

  bool read_sections(int64_t length, Lengths& sizes) const {
    if (const std::optional<int64_t> parts = read_integer(stage_[1], 1)) {
      if (*parts > kMostParts || length % *parts) return false;
      return sizes.assign(*parts, length / *parts), true;
    }
    if (!read_integers(stage_[1], -1, sizes) || sizes.empty() || sizes.size() > kMostParts) return false;
    for (int64_t size : sizes) length -= std::max<int64_t>(size, 0);
    if (const auto rest = std::find(sizes.begin(), sizes.end(), -1); rest != sizes.end() && length >= 0) *rest = std::exchange(length, 0);
    return !length && !std::count(sizes.begin(), sizes.end(), -1);
  }

  // A lone integer is a shape of one axis.
  static bool read_shape(nb::handle argument, Shape& shape) {
    Lengths extents;
    if (const std::optional<int64_t> lone = read_integer(argument, 0))
      extents = {*lone};
    else if (!read_integers(argument, 0, extents) || extents.size() > kMostAxes)
      return false;
    shape.clear();
    for (int64_t extent : extents) shape.push_back({extent, 0});
    return true;
  }

  static std::optional<int> read_axis(nb::handle argument, int ndim) {
    const std::optional<int64_t> axis = read_integer(argument, -ndim);
    return axis && *axis < ndim ? std::optional<int>((*axis + ndim) % ndim) : std::nullopt;
  }

  const Leaf& first() const { return inputs_.leaves[0]; }
  int64_t count() const { return inputs_.leaves.size(); }
  int64_t size() const { return first().handling->result.size(); }
  Shape shape_of(const Leaf& input) const { return {inputs_.axes(input), inputs_.axes(input) + input.ndim}; }
  bool has_out() const { return !call_.outputs.is_none(); }
  static bool is_tensor(nb::handle tree) { return !is_sequence(tree) && !PyDict_Check(tree.ptr()); }  // of one that was read
  static bool is_list(nb::handle tree, const Outline& outline) { return is_sequence(tree) && outline.flat; }

  bool alike() const {
    const auto same_dtype = [&](const Leaf& leaf) { return leaf.handling->dtype == first().handling->dtype; };
    return count() <= kMostParts && std::all_of(inputs_.leaves.begin(), inputs_.leaves.end(), same_dtype);
  }

  bool like_first(const Leaf& piece, int free_axis) const {
    for (int axis = 0; piece.ndim == first().ndim && axis < piece.ndim; ++axis)
      if (axis != free_axis && inputs_.axes(piece)[axis].extent != inputs_.axes(first())[axis].extent) return false;
    return piece.ndim == first().ndim;
  }

  bool cuts_into_list() { return plan_.gives_list = is_tensor(call_.inputs) && (!has_out() || is_list(call_.outputs, outputs_)); }

  // These two give the shape dense strides.
  bool only_result(Shape& shape, bool any_shape = false) { return is_tensor(call_.outputs) && add_result(shape, any_shape); }
  bool add_result(Shape& shape, bool any_shape) {
    const Handling& handling = *first().handling;
    const std::optional<int64_t> numel = FilledResults::make_dense(shape, size());
    if (!numel || (has_out() && results_ == outputs_.leaves.size())) return false;
    ++results_;
    if (has_out()) return plan_.results.add_given(handling, shape, *numel, any_shape, outputs_, {});
    return plan_.results.add_new(handling, shape, *numel), true;
  }

  // `whole` has the strides at which the piece's axes lie in the other tensor.
  void from_piece(int slot, const Axis* whole, int64_t offset) {
    const Leaf& piece = inputs_.leaves[slot];
    Dim dims[kMaxDims];
    for (int axis = 0; axis < piece.ndim; ++axis) dims[axis] = {inputs_.axes(piece)[axis].extent, inputs_.axes(piece)[axis].stride, whole[axis].stride};
    link(slot, 0, offset, dims, piece.ndim);
  }
  bool add_piece(Shape& piece, const Axis* whole, int64_t offset) {
    if (!add_result(piece, false)) return false;
    Dim dims[kMaxDims];
    for (size_t axis = 0; axis < piece.size(); ++axis) dims[axis] = {piece[axis].extent, whole[axis].stride, piece[axis].stride};
    return link(0, offset, 0, dims, piece.size()), true;
  }

  // Into the latest result.
  void link(int input, int64_t src_offset, int64_t dst_offset, const Dim* dims, int ndim) {
    ++plan_.slices;
    if (std::any_of(dims, dims + ndim, [](Dim dim) { return !dim.extent; })) return;
    const Run run{input, int(count() + results_ - 1), 0, 0, inputs_.leaves[input].handling->stored, first().handling->result, {}, {}};
    plan_.table.add(run, src_offset, dst_offset, dims, ndim);
  }

  const NewCalls::Call& call_;
  const nb::object stage_;
  Outline inputs_, outputs_;
  FilledKernel plan_;
  size_t results_ = 0;
};

}  // namespace

std::shared_ptr<FilledKernel> fill_kernel(const NewCalls::Call& call, Handlings& handlings) { return KernelFilling(call).fill(handlings); }

}  // namespace distcomm
