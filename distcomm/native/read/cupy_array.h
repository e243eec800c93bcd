// Reads a CuPy array without calling into CuPy, whose attributes cost more than the GPU takes to copy a small tensor.
#pragma once

#include <nanobind/nanobind.h>

#include "copy/run.h"

namespace distcomm {

struct CuPyArray {
  // Finds where arrays keep their fields by looking for the values of `sample`, which must all differ.
  // If a release of CuPy keeps them some other way, its attributes are used, and the answer is false.
  static bool learn_layout(nanobind::handle sample);

  static inline PyTypeObject* type;  // null until then

  static PyObject* dtype_of(nanobind::handle array);
  static nanobind::handle pointer_of(nanobind::handle array);  // CuPy's object, which owns the memory

  explicit CuPyArray(nanobind::handle array);

  char* data;
  int device, ndim;
  const int64_t *shape, *strides;  // They last as long as both this and the array, if no Python code runs.

 private:
  int64_t copied_shape_[kMaxDims], copied_strides_[kMaxDims];
};

}  // namespace distcomm
