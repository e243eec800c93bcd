// Reads PyTorch's tensors through DLPack's C exchange interface, so the extension does not link PyTorch.
#pragma once

#include <nanobind/ndarray.h>

#include <optional>

#include "read/helpers.h"

namespace distcomm {

using DLTensor = nb::dlpack::dltensor;

class Torch {
 public:
  // Python calls this when the first tensor shows up.
  static void know(nb::handle module, nb::handle may_be_recording);
  static inline PyTypeObject *tensor_type, *parameter_type, *dtype_type;

  static uintptr_t current_stream(int device);
  static bool view(PyObject* tensor, DLTensor& view);  // If it fails, Python's error is set.
  static nb::object storage(PyObject* tensor);
  static nb::object dtype(PyObject* tensor);
  static bool is_cuda(PyObject* tensor);
  // False if the memory is not that of PyTorch's allocator, which would then do nothing.
  static bool record_stream(PyObject* tensor, nb::handle storage, nb::handle stream);

  // Whether a tensor may be more than the plain memory that DLPack describes, or less, so that Python must check it.
  // One object serves one call, and asks about the thread's modes only once.
  bool needs_vetting(PyObject* tensor, const DLTensor& view, nb::handle storage);

 private:
  std::optional<bool> grad_enabled_, may_be_recording_;
};

}  // namespace distcomm
