// The wire, the planner, and the rounds of a call.
#include "bindings/module.h"
#include "bindings/records.h"
#include "exchange/gil.h"
#include "exchange/rounds.h"
#include "route/description_round.h"
#include "route/first_attempt.h"

namespace distcomm {
namespace {

using namespace nb::literals;

// Waits until no other thread is inside a call, and runs the job as the only one that is.
nb::object take_turn(Wire& wire, nb::handle job) {
  while (wire.holder) {
    if (PyErr_CheckSignals()) throw nb::python_error();
    const WithoutGil released;
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
  const Turn turn(&wire);
  return PythonFunction(job)();
}

}  // namespace

void bind_calls(nb::module_& m) {
  nb::class_<Wire>(m, "Wire")
      .def("__init__",
           [](Wire* self, nb::handle layout, nb::handle api, nb::object watch) {
             new (self) Wire(read_wire_layout(layout), read_mpi_api(api), [watch](uint64_t number, double seconds) {
               const WithGil held;
               const PythonFunction function(watch);
               function(number, seconds);
             });
           })
      .def("agree", agree)
      .def("take_turn", take_turn)
      .def("wait_in_background", [](Wire& self, bool background) { self.waiter().background = background; })
      .def_prop_ro("waited", [](Wire& self) { return self.waiter().waited; })
      .def_rw("holder", &Wire::holder)
      .def_ro("refused", &Wire::refused)
      .def_ro("out_of_step", &Wire::out_of_step)
      .def_rw("finished", &Wire::finished)
      .def_rw("claims", &Wire::claims);

  m.def("describe_failure", [](nb::bytes text) { return bytes_of(describe_failure(view_of(text))); });
  m.def("failure_in", [](nb::bytes description) {
    return flags_of(view_of(description)) & kFailed ? nb::object(bytes_of(failure_text(view_of(description))))
                                                    : nb::none();
  });

  nb::class_<Heard>(m, "Heard")
      .def_ro("failed", &Heard::failed)
      .def_ro("notes", &Heard::notes)
      .def_ro("has_gpu_tensors", &Heard::has_gpu_tensors)
      .def_prop_ro("failure",
                   [](const Heard& self) { return bytes_of(failure_text(self.descriptions.distinct.at(0).text)); });

  nb::class_<DescriptionRound>(m, "DescriptionRound")
      .def(nb::init<Wire&, int, int, std::shared_ptr<Schedules>>(), nb::keep_alive<1, 2>())
      .def("run", [](DescriptionRound& self, nb::bytes description, int64_t notes) {
        return self.run(std::string(view_of(description)), notes);
      });

  nb::class_<Planner>(m, "Planner")
      .def(nb::init<int, int>())
      .def("recipe", &Planner::recipe)
      .def("learn", &Planner::learn)
      .def("expected", &Planner::expected)
      .def("describe", [](const Planner& self, const Recipe& recipe,
                          const Tensors& tensors) { return bytes_of(self.describe(recipe, tensors)); })
      .def("confirmed",
           [](Planner& self, const Recipe& recipe, const Tensors& tensors, const Heard& heard, int device,
              nb::handle boxes) {
             return self.confirmed(recipe, tensors, heard.descriptions, device, read_boxes(boxes));
           })
      .def("survey", [](const Planner& self, const Recipe& recipe, const Tensors& tensors, const Heard& heard,
                        int device) { return self.survey(recipe, tensors, heard.descriptions, device); })
      .def("for_sending", &Planner::for_sending)
      .def("for_receiving",
           [](Planner& self, const Recipe& recipe, const Tensors& tensors, nb::bytes description, int device) {
             return self.for_receiving(recipe, tensors, view_of(description), device);
           })
      .def("clear", &Planner::clear);

  nb::class_<FirstAttempt>(m, "FirstAttempt")
      .def(nb::init<Planner&, Wire*>(), "planner"_a, "wire"_a.none(), nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def("call", &FirstAttempt::call, "arguments"_a, "inputs"_a.none(), "outputs"_a.none(), "async_op"_a = false)
      .def("step", &FirstAttempt::step, "plan"_a, "tensors"_a, "gpu_launch"_a.none(), "async_op"_a)
      .def_ro("interrupted", &FirstAttempt::interrupted);
}

}  // namespace distcomm
