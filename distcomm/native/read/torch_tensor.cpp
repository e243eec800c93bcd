#include "read/torch_tensor.h"

namespace distcomm {
namespace {

// The start of DLPack's DLPackExchangeAPI. nanobind declares the rest of DLPack, but not this.
struct DLPackExchange {
  uint32_t major, minor;
  void *previous, *allocate, *export_managed, *import_managed;
  int (*view)(void* object, DLTensor* out);
  int (*current_stream)(int device_type, int32_t device, void** out);
};

// An attribute or method of a type, looked up once.
struct Member {
  PyObject* descriptor = nullptr;

  Member() = default;
  Member(nb::handle type, const char* name) : descriptor(nb::getattr(type, name).release().ptr()) {}
  nb::object get(PyObject* object) const {
    return checked(Py_TYPE(descriptor)->tp_descr_get(descriptor, object, nullptr));
  }
  nb::object call(PyObject* object) const { return checked(PyObject_CallOneArg(descriptor, object)); }
};

// These references are never dropped, since they must outlive every call.
struct {
  const DLPackExchange* exchange;
  nb::handle is_grad_enabled, may_be_recording;
  Member requires_grad, is_neg, is_conj, storage, storage_offset, dtype, is_cuda, record_stream, resizable;
} known;

bool lies_within(nb::handle storage, PyObject* tensor, const DLTensor& view) {
  int64_t last = nb::cast<int64_t>(known.storage_offset.call(tensor));
  for (int axis = 0; axis < view.ndim; ++axis) {
    if (!view.shape[axis]) return true;
    last += (view.shape[axis] - 1) * view.strides[axis];  // PyTorch's strides are never negative.
  }
  return view.data && (last + 1) * (view.dtype.bits / 8) <= (int64_t)nb::len(storage);
}

bool ask_once(PythonFunction question, std::optional<bool>& answer) {
  if (!answer) answer = question().is(Py_True);
  return *answer;
}

}  // namespace

void Torch::know(nb::handle module, nb::handle may_be_recording) {
  const nb::object tensor = module.attr("Tensor"), capsule = tensor.attr("__dlpack_c_exchange_api__");
  const auto* exchange = (const DLPackExchange*)PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api");
  if (!exchange) throw nb::python_error();
  if (exchange->major != 1) throw nb::type_error("this PyTorch does not speak version 1 of DLPack");
  known = {exchange,
           nb::getattr(module, "is_grad_enabled").release(),
           may_be_recording.inc_ref(),
           {tensor, "requires_grad"},
           {tensor, "is_neg"},
           {tensor, "is_conj"},
           {tensor, "untyped_storage"},
           {tensor, "storage_offset"},
           {tensor, "dtype"},
           {tensor, "is_cuda"},
           {tensor, "record_stream"},
           {module.attr("UntypedStorage"), "resizable"}};
  dtype_type = (PyTypeObject*)nb::getattr(module, "dtype").release().ptr();
  parameter_type = (PyTypeObject*)nb::getattr(module.attr("nn"), "Parameter").release().ptr();
  tensor_type = (PyTypeObject*)tensor.inc_ref().ptr();
}

uintptr_t Torch::current_stream(int device) {
  void* stream = nullptr;
  if (known.exchange->current_stream(nb::device::cuda::value, device, &stream)) throw nb::python_error();
  return (uintptr_t)stream;
}

bool Torch::view(PyObject* tensor, DLTensor& view) { return !known.exchange->view(tensor, &view); }
nb::object Torch::storage(PyObject* tensor) { return known.storage.call(tensor); }
nb::object Torch::dtype(PyObject* tensor) { return known.dtype.get(tensor); }
bool Torch::is_cuda(PyObject* tensor) { return known.is_cuda.get(tensor).is(Py_True); }

bool Torch::record_stream(PyObject* tensor, nb::handle storage, nb::handle stream) {
  if (!known.resizable.call(storage.ptr()).is(Py_True)) return false;
  nb::handle(known.record_stream.descriptor)(nb::handle(tensor), stream);
  return true;
}

bool Torch::needs_vetting(PyObject* tensor, const DLTensor& view, nb::handle storage) {
  if (view.device.device_type > nb::device::cuda_host::value) return true;
  if (ask_once(known.may_be_recording, may_be_recording_) || !lies_within(storage, tensor, view)) return true;
  if (known.requires_grad.get(tensor).is(Py_True) && ask_once(known.is_grad_enabled, grad_enabled_)) return true;
  const bool is_complex = view.dtype.code == (uint8_t)nb::dlpack::dtype_code::Complex;
  return known.is_neg.call(tensor).is(Py_True) || (is_complex && known.is_conj.call(tensor).is(Py_True));
}

}  // namespace distcomm
