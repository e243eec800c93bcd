// Readings, recipes and plans.
#include "bindings/module.h"
#include "bindings/records.h"
#include "route/first_attempt.h"

namespace distcomm {
namespace {

using namespace nb::literals;

nb::bytes bytes_of(Hash hash) { return nb::bytes(&hash, sizeof hash); }

nb::list views_of(const Tensors& tensors) {
  Arena arena;
  const Trees trees(arena, tensors);
  nb::list views;
  for (size_t slot = 0; slot < tensors.spans.size(); ++slot) views.append(export_view(trees.views[slot]));
  return views;
}

nb::list slices_of(const Tensors& tensors, const Recipe& recipe) {
  const auto& step = std::get<steps::Split>(recipe.after.at(0));
  Arena arena;
  nb::list found;
  for_each_leaf(*Trees(arena, tensors).inputs, [&](View& view) {
    const Slices slices = cut(arena, view, step.cut, step.cut.sizes);
    const int64_t* bounds = (slices.sequences ? slices.sequences : slices.bounds) + step.only.value();
    const std::optional<int> axis = slices.axis == kByNumel ? std::nullopt : std::optional(slices.axis);
    found.append(nb::make_tuple(axis, bounds[0], bounds[1], !view.numel || flat_stride(view)));
  });
  return found;
}

std::array<int64_t, 3> codes_of(const std::array<Element, 3>& elements) {
  return {elements[0].code, elements[1].code, elements[2].code};
}

std::vector<Batch> gpu_batches(const Plan& plan, int lanes, bool recut, const std::vector<int>& forms,
                               int64_t slot_bytes) {
  std::vector<Batch> batches;
  for (const Lanes& each : plan.gpu_lanes)
    batches.emplace_back(make_batch(each, plan.parts, {lanes, recut, forms, slot_bytes}, Op::sum, 1)).cut(false, 0);
  return batches;
}

}  // namespace

void bind_plans(nb::module_& m) {
  nb::class_<Tensors>(m, "Tensors", collects_failure<Tensors>())
      .def(nb::init<nb::handle, nb::handle, nb::handle>(), "arguments"_a.none(), "inputs"_a.none(), "outputs"_a.none())
      .def("read_arguments", &Tensors::read_arguments)
      .def("append", &Tensors::append)
      .def("copy", [](const Tensors& self) { return self; })
      .def("views", views_of)
      .def("slices", slices_of)
      .def("gpu_memory", &Tensors::gpu_memory, "record_on"_a.none() = nb::none())
      .def("may_overlap", may_overlap)
      .def("arrays", [](const Tensors& self) { return self.arrays; })
      .def("array", [](const Tensors& self, size_t slot) { return self.arrays.at(slot); })
      .def("address",
           [](const Tensors& self, int64_t slot) {
             return (uintptr_t)self.addresses.at(slot < 0 ? slot + self.addresses.size() : slot);
           })
      .def("addresses", &Tensors::packed_addresses)
      .def("move", [](Tensors& self, size_t slot, uintptr_t address) { self.addresses.at(slot) = (char*)address; })
      .def_prop_ro("signature", [](const Tensors& self) { return bytes_of(self.signature()); })
      .def_prop_ro("placement", [](const Tensors& self) { return bytes_of(self.placement()); })
      .def_prop_ro("failure", [](const Tensors& self) { return self.failure ? self.failure : nb::none(); })
      .def_prop_ro("failure_path",
                   [](const Tensors& self) { return self.failure_path ? self.failure_path : nb::tuple(); })
      .def_prop_ro("device", &Tensors::device)
      .def_ro("inputs", &Tensors::inputs)
      .def_ro("movable", &Tensors::movable)
      .def_ro("cupy_device", &Tensors::cupy_device)
      .def_ro("torch_device", &Tensors::torch_device);

  nb::class_<Schedules>(m, "Schedules").def(nb::new_([](nb::handle record) {
    return std::make_shared<Schedules>(read_schedules(record));
  }));

  nb::class_<Recipe>(m, "Recipe")
      .def(nb::new_([](nb::handle written, std::shared_ptr<Schedules> schedules) {
             return std::make_shared<Recipe>(read_recipe(written, std::move(schedules)));
           }),
           "written"_a, "schedules"_a.none())
      .def_ro("written", &Recipe::written);

  nb::class_<Pass>(m, "Pass")
      .def("run_on_host", &Pass::run_on_host)
      .def_prop_ro("uses_host", &Pass::uses_host)
      .def("gpu_sum",
           [](const Pass& self) { return self.sums_on_gpu ? nb::object(export_sum(*self.sum)) : nb::none(); });

  nb::class_<Batch>(m, "Batch")
      .def_prop_ro("elements", [](const Batch& self) { return codes_of(self.elements); })
      .def_ro("rounds", &Batch::rounds)
      .def("count", [](const Batch& self, int64_t round, int lane) { return self.chunk(round, lane).count; });

  nb::class_<Payload>(m, "Payload").def(nb::new_([](int64_t bytes) {
    Segments segments;
    if (bytes) segments.push_back({0, bytes, 0, 0, false, nullptr});
    return std::make_shared<Payload>(Payload{{nullptr, std::move(segments)}, bytes});
  }));

  nb::class_<Plan>(m, "Plan")
      .def("allocate", [](const Plan& self, Tensors& tensors) { self.results.allocate(tensors); })
      .def("suspects", [](Plan& self, Tensors& tensors) { return self.overlap.suspects(tensors); })
      .def("is_in_place", [](const Plan& self, const Tensors& tensors) { return self.overlap.all_in_place(tensors); })
      .def("run_on_host", run_on_host, "wire"_a.none(), "tensors"_a, "agreed"_a = false)
      .def(
          "finish",
          [](const Plan& self, const Tensors& tensors, nb::handle out) { return self.results.finish(tensors, out); },
          "tensors"_a, "out"_a.none())
      .def_prop_ro("allocates", [](const Plan& self) { return self.results.allocates(); })
      .def_prop_ro("needs_finish", [](const Plan& self) { return self.results.needs_finish(); })
      .def_prop_ro("needs_python", &Plan::needs_python)
      .def_prop_ro("exchanges_on_host", [](const Plan& self) { return self.exchange && !self.exchange->is_empty(); })
      .def_prop_ro("description", [](const Plan& self) { return distcomm::bytes_of(self.description); })
      .def_prop_ro("all_on_gpu",
                   [](const Plan& self) { return std::count(self.on_gpu.begin(), self.on_gpu.end() - 2, false) == 0; })
      .def_prop_ro("slots", [](const Plan& self) { return self.on_gpu.size() - 2; })
      .def("gpu_loads",
           [](const Plan& self) {
             nb::list loads;
             for (const Lanes& lanes : self.gpu_lanes)
               loads.append(nb::make_tuple(codes_of(lanes.key.elements), lanes.longest));
             return loads;
           })
      .def("gpu_batches", gpu_batches)
      .def("chunk_pass", &Plan::chunk_pass)
      .def_ro("before", &Plan::before)
      .def_ro("after", &Plan::after)
      .def_ro("payload", &Plan::payload)
      .def_ro("device", &Plan::device)
      .def_ro("gpu_has_cupy", &Plan::gpu_has_cupy)
      .def_ro("gpu_has_torch", &Plan::gpu_has_torch)
      .def_ro("digest", &Plan::digest)
      .def_ro("moved_bytes", &Plan::moved_bytes)
      .def_ro("scratch", &Plan::scratch)
      .def_ro("conversions", &Plan::conversions)
      .def_ro("may_overflow", &Plan::may_overflow)
      .def_ro("tangled_outputs", &Plan::tangled_outputs)
      .def_ro("zeroed", &Plan::zeroed)
      .def_rw("views", &Plan::views)
      .def_rw("gpu_program", &Plan::gpu_program)
      .def_rw("gpu_ready", &Plan::gpu_ready)
      .def_rw("gpu_launch", &Plan::gpu_launch, nb::arg().none());
}

}  // namespace distcomm
