// Reads the plans that Python hands over. They are named tuples, and are read by the names of their fields.
#pragma once

#include "blueprint_calls.h"
#include "post.h"

namespace distcomm {

template <class T>
T field(nb::handle record, const char* name) {
  return nb::cast<T>(record.attr(name));
}

template <class Read>
auto each(nb::handle records, Read read) {
  std::vector<decltype(read(records))> all;
  for (nb::handle record : records) all.push_back(read(record));
  return all;
}

Dim read_dim(nb::handle record);
Run read_run(nb::handle record);
Exchange read_exchange(nb::handle route, nb::handle slots, nb::handle parts, nb::handle batches, uint64_t digest, int64_t touched_bytes);
Handlings read_handlings(nb::object handling);
Cargo read_cargo(nb::handle parts, nb::bytes description);
PostLayout read_post_layout(nb::handle layout);
BlueprintSource read_blueprint_source(nb::handle source);

}  // namespace distcomm
