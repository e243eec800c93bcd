#include "read/helpers.h"

#include <map>

namespace distcomm {
namespace {

DType converted(nb::handle dtype, bool is_in_table) {
  const auto element = [](nb::handle each) { return Element{nb::cast<int64_t>(each.attr("element"))}; };
  return {nb::cast<int>(dtype.attr("number")),
          nb::cast<int>(dtype.attr("size")),
          element(dtype),
          element(dtype.attr("partial")),
          dtype.attr("kind").equal(nb::str("float")),
          is_in_table,
          dtype};
}

}  // namespace

const DType& DType::of(nb::handle object) {
  static std::map<size_t, DType> others;  // Python keeps their objects.
  const auto number = nb::cast<size_t>(object.attr("number"));
  if (number < helpers.dtypes.size()) return helpers.dtypes[number];
  const auto found = others.find(number);
  return (found == others.end() ? others.emplace(number, converted(object, false)).first : found)->second;
}

Helpers helpers;

void use_helpers(nb::handle record) {
  const auto kept = [&](const char* name) { return nb::getattr(record, name).release(); };
  const auto type = [&](const char* name) { return (PyTypeObject*)kept(name).ptr(); };
  std::vector<DType> dtypes;
  for (nb::handle dtype : kept("dtypes")) dtypes.push_back(converted(dtype, true));
  helpers = {.ndarray = type("ndarray"),
             .numpy_scalar = type("numpy_scalar"),
             .numpy_dtype = type("numpy_dtype"),
             .ragged = type("ragged"),
             .max_depth = nb::cast<int>(kept("max_depth")),
             .max_dims = nb::cast<int>(kept("max_dims")),
             .dtypes = std::move(dtypes),
             .adapt = kept("adapt"),
             .frozen = kept("frozen"),
             .find_dtype = kept("find_dtype"),
             .host_dtype = kept("host_dtype"),
             .read_dtype = kept("read_dtype"),
             .number_kind = kept("number_kind"),
             .encode_key = kept("encode_key"),
             .decode_key = kept("decode_key"),
             .named_tuple = kept("named_tuple"),
             .allocator = kept("allocator"),
             .check_size = kept("check_size"),
             .too_large = kept("too_large"),
             .new_offsets = kept("new_offsets"),
             .check_not_traced = kept("check_not_traced"),
             .rebuild = kept("rebuild"),
             .new_ragged = kept("new_ragged"),
             .hold_offsets = kept("hold_offsets"),
             .mark_written = kept("mark_written"),
             .view = kept("view"),
             .container = kept("container"),
             .explain = kept("explain")};
}

}  // namespace distcomm
