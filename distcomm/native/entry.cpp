#include "entry.h"

#include <nanobind/stl/vector.h>
#include <structmember.h>

#include <algorithm>
#include <array>
#include <cstddef>

namespace distcomm {
namespace {

enum Slot { kInputs, kOutputs, kAsync, kFirstOfStage, kSlots = 8 };
using Values = std::array<PyObject*, kSlots>;

nb::object checked(PyObject* made) { return made ? nb::steal(made) : throw nb::python_error(); }

// What Python would see of the exception being handled. nanobind translates only what leaves one of its functions.
nb::object python_exception() {
  try {
    return nb::cpp_function([] { throw; })();
  } catch (const nb::python_error& error) {
    return nb::borrow(error.value());
  }
}

struct Method {
  nb::object general, name;
  std::vector<nb::object> parameters, defaults;  // by slot
  std::vector<int> positional;
  nb::object shortcuts_name = nb::steal(PyUnicode_InternFromString("_shortcuts"));
  nb::handle tensors_type = nb::type<Tensors>();

  // Keywords are compared by identity, so one that was put together at run time may not be found.
  bool bind(PyObject* const* arguments, size_t count, PyObject* keywords, Values& values) const {
    if (count > positional.size()) return false;
    for (size_t at = 0; at < count; ++at) values[positional[at]] = arguments[at];
    for (Py_ssize_t at = 0; keywords && at < PyTuple_GET_SIZE(keywords); ++at) {
      const auto named = [&](nb::handle parameter) { return parameter.is(PyTuple_GET_ITEM(keywords, at)); };
      const size_t slot = std::find_if(parameters.begin(), parameters.end(), named) - parameters.begin();
      if (slot == parameters.size() || values[slot]) return false;
      values[slot] = arguments[count + at];
    }
    for (size_t slot = kOutputs; slot < parameters.size(); ++slot)
      if (!values[slot]) values[slot] = defaults[slot].ptr();
    return values[kInputs];
  }

  nb::object stages(const Values& values) const {
    const nb::object stage = checked(PyTuple_New(1 + parameters.size() - kFirstOfStage));
    PyTuple_SET_ITEM(stage.ptr(), 0, Py_NewRef(name.ptr()));
    for (size_t slot = kFirstOfStage; slot < parameters.size(); ++slot)
      PyTuple_SET_ITEM(stage.ptr(), 1 + slot - kFirstOfStage, Py_NewRef(values[slot]));
    return checked(PyTuple_Pack(1, stage.ptr()));
  }

  // As Calls.collective does.
  nb::object run(nb::handle group, const Values& values) const {
    const nb::object call = stages(values), shortcuts = nb::getattr(group, shortcuts_name);
    const nb::handle inputs = values[kInputs], outputs = values[kOutputs];
    nb::object found;
    try {
      found = nb::cast<const Shortcuts&>(shortcuts).replay(call, inputs, outputs);
      if (!found.type().is(tensors_type)) return found;
    } catch (const std::exception&) {
      found = python_exception();
    }
    return group.attr("_calls").attr("resume")(call, inputs, outputs, found);
  }
};

struct Entry {
  PyObject_HEAD
  vectorcallfunc call;
  PyObject* attributes;
  const Method* method;  // lasts as long as the process, as Group does
};

PyObject* call(PyObject* entry, PyObject* const* arguments, size_t count_and_flag, PyObject* keywords) {
  const Method& method = *((Entry*)entry)->method;
  const size_t count = PyVectorcall_NARGS(count_and_flag);
  Values values{};
  if (!count || !method.bind(arguments + 1, count - 1, keywords, values) || values[kAsync] != Py_False)
    return PyObject_Vectorcall(method.general.ptr(), arguments, count_and_flag, keywords);
  try {
    return method.run(arguments[0], values).release().ptr();
  } catch (nb::python_error& error) {
    return error.restore(), nullptr;
  }
}

PyObject* as_attribute(PyObject* entry, PyObject* group, PyObject*) {
  return group && group != Py_None ? PyMethod_New(entry, group) : Py_NewRef(entry);
}

PyTypeObject* make_type() {
  static PyMemberDef members[] = {{"__vectorcalloffset__", T_PYSSIZET, offsetof(Entry, call), READONLY, nullptr},
                                  {"__dictoffset__", T_PYSSIZET, offsetof(Entry, attributes), READONLY, nullptr},
                                  {}};
  static PyGetSetDef properties[] = {{"__dict__", PyObject_GenericGetDict, nullptr, nullptr, nullptr}, {}};
  PyType_Slot slots[] = {{Py_tp_call, (void*)PyVectorcall_Call}, {Py_tp_descr_get, (void*)as_attribute},
                         {Py_tp_members, members}, {Py_tp_getset, properties}, {}};
  PyType_Spec spec{"distcomm._native.Entry", sizeof(Entry), 0,
                   Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR |
                       Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                   slots};
  return (PyTypeObject*)checked(PyType_FromSpec(&spec)).release().ptr();
}

PyObject* call_locally(PyObject* held, PyObject* const* arguments, Py_ssize_t count) {
  try {
    if (count != 3 && count != 4) throw nb::type_error("takes stages, inputs, outputs and at most a workspace");
    const nb::handle stages = arguments[0], inputs = arguments[1], outputs = arguments[2];
    nb::object found = nb::inst_ptr<Shortcuts>(PyTuple_GET_ITEM(held, 0))->replay(stages, inputs, outputs);
    if (!found.type().is(PyTuple_GET_ITEM(held, 1))) return found.release().ptr();
    return nb::handle(PyTuple_GET_ITEM(held, 2))(stages, inputs, outputs, found, nb::handle(count == 4 ? arguments[3] : Py_None)).release().ptr();
  } catch (nb::python_error& error) {
    return error.restore(), nullptr;
  } catch (const std::exception&) {
    const nb::object error = python_exception();
    return PyErr_SetObject(error.type().ptr(), error.ptr()), nullptr;
  }
}

}  // namespace

nb::object make_local_entry(const Shortcuts& shortcuts, nb::object otherwise) {
  static PyMethodDef definition{"run_local", (PyCFunction)(void*)call_locally, METH_FASTCALL, nullptr};
  return checked(PyCFunction_New(&definition, nb::make_tuple(nb::find(shortcuts), nb::type<Tensors>(), otherwise).ptr()));
}

nb::object make_entry(nb::object method, nb::handle signature) {
  static PyTypeObject* const type = make_type();
  using Objects = std::vector<nb::object>;
  Method described{method, signature.attr("name"), nb::cast<Objects>(signature.attr("parameters")),
                   nb::cast<Objects>(signature.attr("defaults")), nb::cast<std::vector<int>>(signature.attr("positional"))};
  if (described.parameters.size() > kSlots) throw nb::value_error("too many parameters");
  const nb::object made = checked(PyType_GenericAlloc(type, 0));
  Entry& entry = *(Entry*)made.ptr();
  entry.call = call, entry.method = new Method(std::move(described));
  return made;
}

}  // namespace distcomm
