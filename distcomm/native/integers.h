// Reads a call's integer arguments. Whatever is not read here is left to Python, which accepts or reports it.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <vector>

namespace distcomm {

// Of a tensor, with extents of 0 taken as 1. So no sum over ranks or tensors overflows.
constexpr int64_t kMostBytes = 1ll << 40;

using Lengths = std::vector<int64_t>;

// An array or a NumPy scalar as Python's own lists and numbers.
inline nanobind::object plain(nanobind::handle value) {
  PyObject* at = value.ptr();
  const bool is_plain = PyLong_CheckExact(at) || PyList_CheckExact(at) || PyTuple_CheckExact(at) || !nanobind::hasattr(value, "tolist");
  return is_plain ? nanobind::borrow(value) : value.attr("tolist")();
}

inline bool is_sequence(nanobind::handle value) { return PyList_CheckExact(value.ptr()) || PyTuple_CheckExact(value.ptr()); }

inline std::optional<int64_t> read_integer(nanobind::handle argument, int64_t least) {
  const nanobind::object number = plain(argument);
  if (!number.is(argument) && PyLong_CheckExact(number.ptr()) && !nanobind::steal(PyNumber_Index(argument.ptr())))
    return PyErr_Clear(), std::nullopt;  // a time span, say
  int overflow = 1;
  const int64_t value = PyLong_CheckExact(number.ptr()) ? PyLong_AsLongLongAndOverflow(number.ptr(), &overflow) : 0;
  return overflow || value < least || value > kMostBytes ? std::nullopt : std::optional(value);
}

inline bool read_integers(nanobind::handle argument, int64_t least, Lengths& values) {
  const nanobind::object all = plain(argument);
  if (!is_sequence(all)) return false;
  for (nanobind::handle each : all) {
    const std::optional<int64_t> value = read_integer(each, least);
    if (!value) return false;
    values.push_back(*value);
  }
  return true;
}

}  // namespace distcomm
