#include "bindings/module.h"

#include "bindings/records.h"
#include "exchange/rounds.h"
#include "loops/instruction_set.h"
#include "read/cupy_array.h"
#include "read/torch_tensor.h"

using namespace distcomm;

namespace {

// The process will end with `code` once the interpreter has, ahead of what other modules gave to Py_AtExit.
void skip_exit_functions(int code) {
  static int chosen;
  chosen = code;
  Py_AtExit([] { std::fflush(nullptr), std::_Exit(chosen); });
}

// Python code that ran at every collection would often meet a pending signal, and lose what its handler raises.
void before_full_collections(nb::object job) {
  constexpr int kOldest = 2;
  nb::module_::import_("gc").attr("callbacks").attr("append")(nb::cpp_function([job](nb::str phase, nb::dict info) {
    if (nb::cast<int>(info["generation"]) == kOldest && std::string_view(phase.c_str()) == "start")
      PythonFunction{job}();
  }));
}

void translate_broken_rule(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const BrokenRule& rule) {
    try {
      const nb::object error = rule.explained();
      PyErr_SetObject(error.type().ptr(), error.ptr());
    } catch (nb::python_error& interruption) {
      interruption.restore();
    }
  }
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // Plans are cached until the process ends.
  nb::exception<MpiFailure>(m, "MpiFailure");
  nb::register_exception_translator(translate_broken_rule);
  m.attr("BESIDE_BANKS") = kBesideBanks;
  m.attr("HANDING_OVER") = kHandingOver;
  m.attr("BANKS") = kBanks;
  m.attr("PIPES_BYTES") = Pipe::kPerRank * Pipe::kBytes;
  m.attr("WIRE_TAGS") = kDataTag + 1;

  m.def("instruction_set", [] { return loops.name; });
  m.def("use_instruction_set", use_instruction_set);
  m.def("skip_exit_functions", skip_exit_functions);
  m.def("before_full_collections", before_full_collections);
  m.def("set_tuning", [](nb::handle record) { tuning = read_tuning(record); });
  m.def("use_helpers", use_helpers);
  m.def("know_cupy", CuPyArray::learn_layout);
  m.def("know_torch", Torch::know);
  m.def("torch_stream", Torch::current_stream);

  bind_plans(m);
  bind_calls(m);
  bind_messages(m);
  bind_gpu(m);
}
