#include "outline.h"

namespace distcomm {
namespace {

enum Mark : uint64_t { kNone, kTensor, kList, kTuple, kDict, kInt, kText };

}  // namespace

class OutlineReader {
 public:
  bool node(nb::handle object, int depth) {
    PyObject* at = object.ptr();
    if (slot < tensors.arrays.size() && object.is(tensors.arrays[slot])) return ++slot, leaf(object);
    outline.flat &= !depth;
    if (object.is_none()) return outline.structure.add(kNone), true;
    if (PyDict_Check(at)) return entries(object, depth);
    if (!is_sequence(object)) return false;
    outline.structure.add((PyList_CheckExact(at) ? kList : kTuple) + (Py_SIZE(at) << 8));
    for (Py_ssize_t index = 0; index < Py_SIZE(at); ++index)
      if (!node(nb::borrow(PySequence_Fast_GET_ITEM(at, index)), depth + 1)) return false;
    return true;
  }

  Outline& outline;
  const Tensors& tensors;
  size_t slot;
  Handlings& handlings;

 private:
  bool entries(nb::handle dict, int depth) {
    outline.structure.add(kDict + (PyDict_GET_SIZE(dict.ptr()) << 8));
    for (auto [name, child] : in_its_order(dict))
      if (!key(name.ptr()) || !node(nb::borrow(child), depth + 1)) return false;
    return true;
  }

  bool key(PyObject* name) {
    Hash& hash = outline.structure;
    int overflow = 1;
    if (PyLong_CheckExact(name)) return hash.add(kInt), hash.add(PyLong_AsLongLongAndOverflow(name, &overflow)), !overflow;
    if (!PyUnicode_CheckExact(name)) return false;
    hash.add(kText + PyUnicode_KIND(name) * 256), hash.add(PyUnicode_DATA(name), PyUnicode_GET_LENGTH(name) * PyUnicode_KIND(name));
    return true;
  }

  bool leaf(nb::handle array) {
    const std::optional<Layout> layout = layout_of(array);
    if (!layout || !layout->size || layout->ndim > kMostAxes) return false;
    Leaf leaf{nullptr, outline.axes_.size(), layout->ndim, 1, true, layout->writable};
    for (int axis = 0; axis < leaf.ndim; ++axis) outline.axes_.push_back({layout->shape[axis], layout->strides[axis] * layout->unit});
    int64_t bytes = layout->size;
    for (int axis = leaf.ndim; axis--;) {
      const auto [extent, stride] = outline.axes(leaf)[axis];
      leaf.dense &= extent == 1 || stride == bytes;
      if (__builtin_mul_overflow(bytes, std::max<int64_t>(extent, 1), &bytes) || bytes > kMostBytes) return false;
      leaf.numel *= extent;
    }
    leaf.dense |= !leaf.numel;
    leaf.handling = &handlings.of(array, layout->type);
    outline.structure.add(kTensor), outline.leaves.push_back(leaf);
    return true;
  }
};

bool Outline::read(nb::handle tree, const Tensors& tensors, size_t first_slot, Handlings& handlings) {
  return OutlineReader{*this, tensors, first_slot, handlings}.node(tree, 0);
}

}  // namespace distcomm
