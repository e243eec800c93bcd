// NumPy's arrays. Only their layout is used, so the extension calls none of NumPy's functions.
#pragma once

#include <nanobind/nanobind.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define NO_IMPORT_ARRAY
#include <numpy/ndarraytypes.h>

namespace distcomm {

inline PyArrayObject* as_array(nanobind::handle array) { return (PyArrayObject*)array.ptr(); }

}  // namespace distcomm
