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

  explicit CuPyArray(nanobind::handle array);

  char* data;
  PyObject* dtype;
  int device, ndim;
  int64_t shape[kMaxDims], strides[kMaxDims];
};

}  // namespace distcomm
