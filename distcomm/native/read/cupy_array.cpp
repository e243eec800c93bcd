#include "read/cupy_array.h"

#include <algorithm>
#include <cstring>

namespace distcomm {
namespace {

namespace nb = nanobind;

// The start of a std::vector, in every standard library.
struct Numbers {
  const int64_t *begin, *end;
};

// Byte offsets: the first four into an array, the others into its MemoryPointer.
struct {
  size_t dtype, pointer, shape, strides, data, device;
  bool known;
} layout;

template <class T>
T field(nb::handle object, size_t offset) {
  T value;
  memcpy(&value, (const char*)object.ptr() + offset, sizeof value);
  return value;
}

// The offset of the only field that matches; otherwise 0.
template <class T, class Matches>
size_t find(nb::handle object, Matches matches) {
  size_t found = 0, count = 0;
  for (size_t at = sizeof(PyObject); at + sizeof(T) <= (size_t)Py_TYPE(object.ptr())->tp_basicsize; at += alignof(T))
    if (matches(field<T>(object, at))) found = at, ++count;
  return count == 1 ? found : 0;
}

template <class T>
size_t find_value(nb::handle object, T value) {
  return find<T>(object, [&](T held) { return held == value; });
}

size_t find_numbers(nb::handle object, const int64_t* values, int count) {
  return find<Numbers>(object, [&](Numbers held) {
    bool spans_them = (uintptr_t)held.end - (uintptr_t)held.begin == count * sizeof(int64_t);
    return spans_them && (uintptr_t)held.begin >> 16 && std::equal(values, values + count, held.begin);
  });
}

int read_numbers(nb::handle tuple, int64_t* values) {
  const int count = std::min<int64_t>(kMaxDims, nb::len(tuple));
  for (int at = 0; at < count; ++at) values[at] = nb::cast<int64_t>(tuple[at]);
  return count;
}

}  // namespace

bool CuPyArray::learn_layout(nb::handle sample) {
  layout.known = false;
  type = (PyTypeObject*)sample.type().inc_ref().ptr();
  const CuPyArray expected(sample);
  nb::object pointer = sample.attr("data");
  layout.dtype = find_value(sample, dtype_of(sample));
  layout.pointer = find_value(sample, pointer.ptr());
  layout.shape = find_numbers(sample, expected.shape, expected.ndim);
  layout.strides = find_numbers(sample, expected.strides, expected.ndim);
  layout.data = find_value(pointer, expected.data);
  layout.device = find_value(pointer, expected.device);
  return layout.known =
             layout.dtype && layout.pointer && layout.shape && layout.strides && layout.data && layout.device;
}

PyObject* CuPyArray::dtype_of(nb::handle array) {
  PyObject* dtype = layout.known ? field<PyObject*>(array, layout.dtype) : Py_None;
  return dtype != Py_None ? dtype : array.attr("dtype").ptr();
}

nb::handle CuPyArray::pointer_of(nb::handle array) {
  PyObject* pointer = layout.known ? field<PyObject*>(array, layout.pointer) : Py_None;
  return pointer != Py_None ? pointer : array.attr("data").ptr();
}

CuPyArray::CuPyArray(nb::handle array) {
  if (nb::handle pointer = layout.known ? field<PyObject*>(array, layout.pointer) : Py_None; !pointer.is_none()) {
    data = field<char*>(pointer, layout.data);
    device = field<int>(pointer, layout.device);
    const auto extents = field<Numbers>(array, layout.shape);
    ndim = extents.end - extents.begin;
    shape = extents.begin;
    strides = field<Numbers>(array, layout.strides).begin;
  } else {
    data = (char*)nb::cast<uintptr_t>(array.attr("data").attr("ptr"));
    device = nb::cast<int>(array.attr("data").attr("device_id"));
    ndim = read_numbers(array.attr("shape"), copied_shape_);
    read_numbers(array.attr("strides"), copied_strides_);
    shape = copied_shape_;
    strides = copied_strides_;
  }
}

}  // namespace distcomm
