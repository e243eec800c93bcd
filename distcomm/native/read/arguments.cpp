#include "read/arguments.h"

#include "read/numpy.h"
#include "read/torch_tensor.h"

namespace distcomm {
namespace {

enum Mark : uint64_t { kInt = 1ull << 60, kFloat, kText, kBytes, kSequence, kObject, kRagged, kUnknown };

// Gives false if the object is none of Python's plain values.
bool hash_plain(PyObject* object, Hash& hash) {
  if (PyUnicode_CheckExact(object)) {
    hash.add(kText + (PyUnicode_KIND(object) << 8));
    hash.add(PyUnicode_DATA(object), PyUnicode_GET_LENGTH(object) * PyUnicode_KIND(object));
  } else if (object == Py_None || PyBool_Check(object)) {
    hash.add(kObject), hash.add((uintptr_t)object);
  } else if (PyLong_CheckExact(object)) {
    int overflow;
    const int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
    if (overflow) return false;
    hash.add(kInt), hash.add(value);
  } else if (PyFloat_CheckExact(object)) {
    hash.add(kFloat), hash.add(&((PyFloatObject*)object)->ob_fval, sizeof(double));
  } else if (PyBytes_CheckExact(object)) {
    hash.add(kBytes), hash.add(PyBytes_AS_STRING(object), PyBytes_GET_SIZE(object));
  } else {
    return false;
  }
  return true;
}

template <class HashItem>
void hash_items(PyObject* sequence, Hash& hash, HashItem hash_item) {
  hash.add(kSequence + (Py_SIZE(sequence) << 8));
  for (Py_ssize_t at = 0; at < Py_SIZE(sequence); ++at)
    hash_item(nb::borrow(PySequence_Fast_GET_ITEM(sequence, at)).ptr());
}

bool is_dtype(PyObject* object) {
  return PyType_Check(object) || PyObject_TypeCheck(object, helpers.numpy_dtype) ||
         Py_TYPE(object) == Torch::dtype_type;
}

}  // namespace

void hash_identity(PyObject* object, Hash& hash, std::vector<nb::object>& identified) {
  hash.add(kObject), hash.add((uintptr_t)object);
  const bool immortal = PyType_Check(object) && !PyType_HasFeature((PyTypeObject*)object, Py_TPFLAGS_HEAPTYPE);
  if (!immortal) identified.push_back(nb::borrow(object));
}

void hash_argument(PyObject* object, Hash& hash, std::vector<nb::object>& identified, int depth) {
  if (hash_plain(object, hash)) return;
  const auto deeper = [&](PyObject* item) { hash_argument(item, hash, identified, depth + 1); };
  if (depth < helpers.max_depth) {
    if (PyTuple_Check(object) || PyList_Check(object)) return hash_items(object, hash, deeper);
    if (Py_TYPE(object) == helpers.ragged) return hash_offsets(object, hash);
    if (is_dtype(object)) return hash_identity(object, hash, identified);
    if (const nb::object value = helpers.frozen(nb::handle(object)); !value.is(object)) return deeper(value.ptr());
  }
  // Nothing says that it stays the same, so no other call may share its hash.
  static uint64_t unknowns = 0;
  hash.add(kUnknown), hash.add(++unknowns);
}

void hash_key(PyObject* object, Hash& hash, std::vector<nb::object>& identified, int depth) {
  if (hash_plain(object, hash)) return;
  const auto deeper = [&](PyObject* item) { hash_key(item, hash, identified, depth + 1); };
  const bool is_tuple = PyTuple_Check(object);
  if (depth >= helpers.max_depth || !(is_tuple || PyObject_TypeCheck(object, helpers.numpy_scalar)))
    return hash_identity(object, hash, identified);
  hash_identity((PyObject*)Py_TYPE(object), hash, identified);  // A result has the plan's keys, so their types count.
  is_tuple ? hash_items(object, hash, deeper) : deeper(nb::repr(object).ptr());
}

// The offsets never change, so a Ragged keeps their hash.
void hash_offsets(PyObject* ragged, Hash& hash) {
  static const nb::handle name = PyUnicode_InternFromString("_digest");
  nb::object digest = nb::getattr(ragged, name);
  if (digest.is_none()) {
    const nb::object offsets = nb::getattr(ragged, "_offsets");
    Hash own;
    own.add(PyArray_DATA(as_array(offsets)), PyArray_DIM(as_array(offsets), 0) * sizeof(int64_t));
    nb::setattr(ragged, name, digest = nb::bytes(&own, sizeof own));
  }
  hash.add(kRagged);
  hash_plain(digest.ptr(), hash);
}

}  // namespace distcomm
