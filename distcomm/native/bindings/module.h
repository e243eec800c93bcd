// The parts of the module. distcomm/_native.pyi describes what they define.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <string_view>

namespace distcomm {

void bind_plans(nanobind::module_& m);
void bind_calls(nanobind::module_& m);
void bind_messages(nanobind::module_& m);
void bind_gpu(nanobind::module_& m);

// An exception's traceback leads to the frames that hold the object which keeps it. These let Python collect that
// cycle.
template <class Keeper>
nanobind::type_slots collects_failure() {
  traverseproc traverse = [](PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (nanobind::inst_ready(self)) Py_VISIT(nanobind::inst_ptr<Keeper>(self)->failure.ptr());
    return 0;
  };
  inquiry clear = [](PyObject* self) {
    if (nanobind::inst_ready(self)) nanobind::inst_ptr<Keeper>(self)->failure = nanobind::none();
    return 0;
  };
  static const PyType_Slot slots[] = {{Py_tp_traverse, (void*)traverse}, {Py_tp_clear, (void*)clear}, {0, nullptr}};
  return nanobind::type_slots(slots);
}

inline std::string_view view_of(const nanobind::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
inline nanobind::bytes bytes_of(std::string_view text) { return nanobind::bytes(text.data(), text.size()); }

}  // namespace distcomm
