// Converts the records that Python hands over, which are named tuples, and those that the GPU's tables are made from.
#pragma once

#include "p2p/post.h"
#include "plan/plan.h"

namespace distcomm {

template <class T>
T field(nb::handle record, const char* name) {
  return nb::cast<T>(record.attr(name));
}

Recipe read_recipe(nb::handle written, std::shared_ptr<Schedules> schedules);
TreeBoxes read_boxes(nb::handle records);
Schedules read_schedules(nb::handle record);
WireLayout read_wire_layout(nb::handle record);
MpiApi read_mpi_api(nb::handle record);
PostLayout read_post_layout(nb::handle record);
Tuning read_tuning(nb::handle record);

// Gives the fields of the record in distcomm/gpu/sums.py.
nb::tuple export_sum(const SumTable& sum);

}  // namespace distcomm
