// The bindings. distcomm/_native.pyi describes them.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "entry.h"
#include "instruction_set.h"
#include "processor.h"
#include "replay.h"

using namespace distcomm;
using namespace nb::literals;

namespace {

using Triples = nb::ndarray<const int64_t, nb::shape<-1, 3>, nb::c_contig>;

// Plans arrive as named tuples, and are read by the names of their fields.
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

Dim read_dim(nb::handle record) {
  auto dim = nb::cast<std::array<int64_t, 3>>(record);
  return {dim[0], dim[1], dim[2]};
}

// There is a run for every tensor, so these are read by position, which is quicker.
Run read_run(nb::handle record) {
  auto number = [&](size_t at) { return nb::cast<int64_t>(record[at]); };
  Run run{(int)number(0), (int)number(1), number(2), number(3), {number(4)}, {number(5)}, each(record[6], read_dim), {}};
  if (!record[7].is_none()) {
    auto pieces = nb::cast<Triples>(record[7]);
    run.pieces.assign((const Piece*)pieces.data(), (const Piece*)pieces.data() + pieces.shape(0));
  }
  return run;
}

Step read_step(nb::handle step) {
  auto read_source = [](nb::handle source) { return Source{nb::cast<int>(source[0]), nb::cast<int>(source[1])}; };
  return {field<int>(step, "stage"), field<int>(step, "lane"), each(step.attr("sources"), read_source),
          field<int>(step, "reads"), field<int>(step, "writes"), field<bool>(step, "keep"), field<int>(step, "slot"),
          field<bool>(step, "shared"), field<std::vector<int>>(step, "remote")};
}

Receive read_receive(nb::handle receive) {
  return {field<int>(receive, "stage"), field<int>(receive, "lane"), field<int>(receive, "peer"),
          field<int>(receive, "form"), field<bool>(receive, "only_kept")};
}

Batch read_batch(nb::handle batch, const std::shared_ptr<const Parts>& parts) {
  auto read_stream = [&](nb::handle record) -> std::optional<Stream> {
    if (record.is_none()) return {};
    auto windows = nb::cast<Triples>(record);
    return Stream(parts, (const Window*)windows.data(), windows.shape(0));
  };
  auto elements = field<std::array<int64_t, 3>>(batch, "elements");
  return {{{{elements[0]}, {elements[1]}, {elements[2]}}}, (Op)field<int>(batch, "op"), field<int>(batch, "divisor"),
          field<int64_t>(batch, "chunk"), field<int64_t>(batch, "rounds"), field<std::vector<int64_t>>(batch, "lengths"),
          each(batch.attr("inputs"), read_stream), each(batch.attr("outputs"), read_stream)};
}

// The process will end with `code` once the interpreter has, ahead of what other modules gave to Py_AtExit.
void skip_exit_functions(int code) {
  static int chosen;
  chosen = code;
  Py_AtExit([] { std::fflush(nullptr), std::_Exit(chosen); });
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // plans are cached until the process ends
  nb::exception<MpiFailure>(m, "MpiFailure");
  m.attr("BESIDE_BANKS") = kBesideBanks;
  m.attr("IS_AMD") = is_amd();
  m.attr("IS_ZEN1") = is_zen1();
  m.attr("BANKS") = kBanks;
  m.attr("WIRE_TAGS") = kDataTag + 1;

  m.def("instruction_set", [] { return loops.name; });
  m.def("use_instruction_set", use_instruction_set);
  m.def("skip_exit_functions", skip_exit_functions);
  m.def("make_entry", make_entry);
  m.def("know_basics", know_basics);
  m.def("know_cupy", know_cupy);
  m.def("know_torch", know_torch);

  nb::class_<Tensors>(m, "Tensors")
      .def(nb::init<nb::handle, nb::handle, nb::handle>(), "arguments"_a.none(), "inputs"_a.none(), "outputs"_a.none())
      .def("append", &Tensors::append)
      .def("map_pages", &Tensors::map_pages)
      .def("copy", [](const Tensors& self) { return self; })
      .def("arrays", [](const Tensors& self) { return self.arrays; })
      .def("array", [](const Tensors& self, size_t slot) { return self.arrays.at(slot); })
      .def("address", [](const Tensors& self, size_t slot) { return (uintptr_t)self.addresses.at(slot); })
      .def("addresses", [](const Tensors& self) { return nb::bytes(self.addresses.data(), self.addresses.size() * sizeof(char*)); })
      .def("move", [](Tensors& self, size_t slot, uintptr_t address) { self.addresses.at(slot) = (char*)address; })
      .def_prop_ro("signature", [](const Tensors& self) { return self.signature.bytes(); })
      .def_prop_ro("placement", [](const Tensors& self) { return self.placement().bytes(); })
      .def_ro("identified", &Tensors::identified)
      .def_ro("complete", &Tensors::complete)
      .def_ro("failure", &Tensors::failure)
      .def_ro("movable", &Tensors::movable)
      .def_ro("cupy_device", &Tensors::cupy_device)
      .def_ro("torch_device", &Tensors::torch_device)
      .def_rw("refused", &Tensors::refused);

  nb::class_<OverlapCheck>(m, "OverlapCheck")
      .def("__init__", [](OverlapCheck* self, nb::handle aliases) {
        new (self) OverlapCheck(each(aliases, [](nb::handle alias) {
          return alias.is_none() ? Alias{} : Alias{nb::cast<int>(alias[0]), nb::cast<int64_t>(alias[1])};
        }));
      })
      .def("suspects", &OverlapCheck::suspects);

  nb::class_<CopyTable>(m, "CopyTable")
      .def("__init__", [](CopyTable* self, nb::handle runs) { new (self) CopyTable(each(runs, read_run)); })
      .def("run", copy);

  nb::class_<SumTable>(m, "SumTable")
      .def("__init__", [](SumTable* self, nb::handle run, nb::handle lines, nb::handle line, int64_t partial, int64_t subtotals) {
        new (self) SumTable{read_run(run), each(lines, read_dim), each(line, read_dim), {partial}, subtotals};
      })
      .def("run", sum);

  nb::class_<Wire>(m, "Wire")
      .def("__init__", [](Wire* self, nb::handle layout, nb::handle api, nb::object watch) {
        auto address = [&](const char* name) { return field<uintptr_t>(api, name); };
        new (self) Wire(
            {field<int>(layout, "rank"), field<int>(layout, "mate"), field<int>(layout, "mates"),
             field<std::vector<int>>(layout, "leaders"), field<int>(layout, "island"), field<uintptr_t>(layout, "shared"),
             field<uintptr_t>(layout, "inbox"), field<int64_t>(layout, "bank_bytes"), field<int>(layout, "whole_bytes"),
             field<int>(layout, "rider_bytes"), field<bool>(layout, "flat"), field<bool>(layout, "crowded"),
             field<bool>(layout, "swaps_banks")},
            {address("isend"), address("issend"), address("irecv"), address("test"), address("iprobe"),
             address("cancel"), address("request_free"), address("comm"), address("byte"),
             field<int>(api, "any_tag"), field<bool>(api, "pointer_handles")},
            [watch](uint64_t number, double seconds) {
              nb::gil_scoped_acquire held;
              watch(number, seconds);
            });
      })
      .def("agree", agree)
      .def_rw("finished", &Wire::finished)
      .def_prop_ro("waited", [](Wire& self) { return self.waiter().waited; })
      .def_ro("running", &Wire::running)
      .def("wait_in_background", [](Wire& self, bool background) { self.waiter().background = background; })
      .def_rw("claims", &Wire::claims);

  nb::class_<Exchange>(m, "Exchange")
      .def("__init__", [](Exchange* self, nb::handle route, nb::handle slots, nb::handle parts, nb::handle batches,
                          uint64_t digest, int64_t touched_bytes) {
        auto shared = std::make_shared<const Parts>(each(parts, [](nb::handle runs) { return Part(each(runs, read_run)); }));
        new (self) Exchange(each(route.attr("steps"), read_step), each(route.attr("receives"), read_receive),
                            field<int>(route, "stages"), {field<int64_t>(slots, "nbytes"), field<int64_t>(slots, "shift")},
                            each(batches, [&](nb::handle batch) { return read_batch(batch, shared); }), digest, touched_bytes);
      })
      .def("run", exchange);

  nb::class_<Shortcut>(m, "Shortcut")
      .def(nb::init<std::shared_ptr<OverlapCheck>, Shortcut::Job, nb::object, nb::object>(), "check"_a, "job"_a,
           "allocate"_a.none(), "finish"_a.none())
      .def("run", &Shortcut::run, "wire"_a.none(), "tensors"_a);

  nb::class_<Shortcuts>(m, "Shortcuts")
      .def(nb::init<Wire*>(), "wire"_a.none(), nb::keep_alive<1, 2>())
      .def("put", &Shortcuts::put, "signature"_a, "shortcut"_a.none())
      .def("replay", &Shortcuts::replay, "arguments"_a, "inputs"_a.none(), "outputs"_a.none())
      .def_ro("interrupted", &Shortcuts::interrupted);
}
