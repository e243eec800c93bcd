// What Python tells the extension about types, and the few functions that it lends for irregular objects.
// distcomm/runtime/helpers.py says what each one does.
#pragma once

#include <nanobind/nanobind.h>

#include <vector>

#include "exchange/gil.h"
#include "loops/element.h"

namespace distcomm {

namespace nb = nanobind;

// It is the same as in distcomm/dtypes.py.
struct DType {
  int number, bytes;
  Element element, partial;
  bool is_float, is_in_table;
  nb::handle object;

  int size() const { return bytes; }
  int words() const { return is_in_table ? 1 : bytes / element.size(); }  // how many elements of the engines it is
  static const DType& of(nb::handle object);
};

// These references are never dropped, since they must outlive every call, at exit too.
struct Helpers {
  PyTypeObject *ndarray, *numpy_scalar, *numpy_dtype, *ragged;
  int max_depth, max_dims;
  std::vector<DType> dtypes;
  PythonFunction adapt, frozen, find_dtype, host_dtype, read_dtype, number_kind, encode_key, decode_key, named_tuple;
  PythonFunction allocator, check_size, too_large, new_offsets, check_not_traced;
  PythonFunction rebuild, new_ragged, hold_offsets, mark_written;
  PythonFunction view, container, explain;
};
extern Helpers helpers;
void use_helpers(nb::handle record);

// A call has broken one of the rules in distcomm/plan/reports.py, which puts the facts into words.
struct BrokenRule {
  const char* rule;
  nb::dict facts;

  nb::object explained() const { return helpers.explain(rule, facts); }
};

// The facts are a name and a value in turn.
inline void add_facts(nb::dict&) {}
template <class Value, class... Rest>
void add_facts(nb::dict& facts, const char* name, Value&& value, Rest&&... rest) {
  facts[name] = std::forward<Value>(value);
  add_facts(facts, std::forward<Rest>(rest)...);
}
template <class... Facts>
[[noreturn, gnu::cold, gnu::noinline]] void broken(const char* rule, Facts&&... given) {
  nb::dict facts;
  add_facts(facts, std::forward<Facts>(given)...);
  throw BrokenRule{rule, std::move(facts)};
}

// Takes over the result of a function of Python's C API.
inline nb::object checked(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

}  // namespace distcomm
