// The bindings. distcomm/_native.pyi describes them.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "entry.h"
#include "gpu_launch.h"
#include "instruction_set.h"
#include "kernel_calls.h"
#include "message_calls.h"
#include "processor.h"
#include "records.h"
#include "replay.h"

using namespace distcomm;
using namespace nb::literals;

namespace {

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
  m.attr("FEW_ADDRESSES") = kFewAddresses;
  m.attr("RIDING_WORDS") = kRidingWords;
  m.attr("HANDING_OVER") = kHandingOver;
  m.attr("GPU_THREADS") = kGpuThreads;
  m.attr("IS_AMD") = is_amd();
  m.attr("IS_ZEN1") = is_zen1();
  m.attr("IS_ZEN4_OR_LATER") = is_zen4_or_later();
  m.attr("BANKS") = kBanks;
  m.attr("NEW_PAGES_FROM") = kNewPagesFrom;
  m.attr("PIPES_BYTES") = Pipe::kPerRank * Pipe::kBytes;
  m.attr("WIRE_TAGS") = kDataTag + 1;

  m.def("instruction_set", [] { return loops.name; });
  m.def("use_instruction_set", use_instruction_set);
  m.def("skip_exit_functions", skip_exit_functions);
  m.def("make_entry", make_entry);
  m.def("make_local_entry", make_local_entry);
  m.def("may_overlap", may_overlap);
  m.def("know_basics", know_basics);
  m.def("know_cupy", know_cupy);
  m.def("know_torch", know_torch);
  m.def("torch_stream", torch_stream);

  nb::class_<Tensors>(m, "Tensors")
      .def(nb::init<nb::handle, nb::handle, nb::handle>(), "arguments"_a.none(), "inputs"_a.none(), "outputs"_a.none())
      .def("append", &Tensors::append)
      .def("map_pages", &Tensors::map_pages)
      .def("copy", [](const Tensors& self) { return self; })
      .def("arrays", [](const Tensors& self) { return self.arrays; })
      .def("array", [](const Tensors& self, size_t slot) { return self.arrays.at(slot); })
      .def("address", [](const Tensors& self, size_t slot) { return (uintptr_t)self.addresses.at(slot); })
      .def("addresses", &Tensors::packed_addresses)
      .def("move", [](Tensors& self, size_t slot, uintptr_t address) { self.addresses.at(slot) = (char*)address; })
      .def_prop_ro("signature", [](const Tensors& self) { return self.signature.bytes(); })
      .def_prop_ro("placement", [](const Tensors& self) { return self.placement().bytes(); })
      .def_ro("identified", &Tensors::identified)
      .def_ro("complete", &Tensors::complete)
      .def_ro("failure", &Tensors::failure)
      .def_ro("movable", &Tensors::movable)
      .def_ro("cupy_device", &Tensors::cupy_device)
      .def_ro("torch_device", &Tensors::torch_device)
      .def_ro("compared", &Tensors::compared)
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
      .def("__init__", [](SumTable* self, nb::handle run, nb::handle lines, nb::handle line, int64_t partial, int64_t subtotals,
                          int64_t parts) {
        new (self) SumTable{read_run(run), each(lines, read_dim), each(line, read_dim), {partial}, subtotals, parts};
      })
      .def("run", sum);

  nb::class_<GpuKernel>(m, "GpuKernel")
      .def("__init__", [](GpuKernel* self, uintptr_t launcher, uintptr_t function, unsigned blocks, nb::bytes riders) {
        new (self) GpuKernel{launcher, function, blocks, {riders.c_str(), riders.size()}};
      })
      .def("launch", [](const GpuKernel& self, uintptr_t stream, uintptr_t table, uintptr_t many, nb::bytes packed) {
        const auto [data, bytes] = std::pair(packed.c_str(), packed.size());
        nb::gil_scoped_release released;  // a launch waits while the driver's queue is full
        return self.launch(stream, table, many, data, bytes);
      });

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
        new (self) Exchange(read_exchange(route, slots, parts, batches, digest, touched_bytes));
      })
      .def("run", [](const Exchange& self, Wire& wire, const Tensors& tensors) {
        return exchange(self, wire, tensors.addresses.data(), tensors.in_place);
      });

  nb::class_<NewCalls>(m, "NewCalls");

  nb::class_<KernelCalls, NewCalls>(m, "KernelCalls")
      .def("__init__", [](KernelCalls* self, nb::object handling, nb::object mark_written, int64_t host_memory) {
        new (self) KernelCalls(read_handlings(handling), {mark_written, host_memory});
      });

  nb::class_<BlueprintCalls, NewCalls>(m, "BlueprintCalls")
      .def("__init__", [](BlueprintCalls* self, Wire& wire, nb::handle source) {
        new (self) BlueprintCalls(wire, read_blueprint_source(source));
      }, nb::keep_alive<1, 2>())
      .def("negotiate", [](BlueprintCalls& self, nb::handle stages, nb::handle inputs, nb::handle outputs, Tensors& tensors, bool refused) {
        const auto [result, bytes] = self.negotiate({stages, inputs, outputs, tensors}, refused);
        return result ? nb::object(nb::make_tuple(result, bytes)) : nb::none();
      }, "stages"_a.none(), "inputs"_a.none(), "outputs"_a.none(), "tensors"_a, "refused"_a)
      .def("clear", &BlueprintCalls::clear);

  nb::class_<Shortcut>(m, "Shortcut")
      .def(nb::init<std::shared_ptr<OverlapCheck>, Shortcut::Job, nb::object, nb::object>(), "check"_a, "job"_a,
           "allocate"_a.none(), "finish"_a.none())
      .def("run", &Shortcut::run, "wire"_a.none(), "tensors"_a)
      .def("is_due", &Shortcut::is_due, "wire"_a.none());

  nb::class_<Shortcuts>(m, "Shortcuts")
      .def(nb::init<Wire*, NewCalls*>(), "wire"_a.none(), "new_calls"_a.none(), nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def("put", &Shortcuts::put, "signature"_a, "shortcut"_a.none())
      .def("drop", &Shortcuts::drop)
      .def("replay", &Shortcuts::replay, "arguments"_a, "inputs"_a.none(), "outputs"_a.none(), "async_op"_a = false)
      .def_ro("interrupted", &Shortcuts::interrupted);

  nb::class_<Cargo>(m, "Cargo").def("__init__", [](Cargo* self, nb::handle parts, nb::bytes description) {
    new (self) Cargo(read_cargo(parts, description));
  });

  nb::class_<Transfer>(m, "Transfer")
      .def("load", [](Transfer& self, std::shared_ptr<Cargo> cargo, const Tensors& tensors) { self.load(cargo, tensors); })
      .def("raise_failure", &Transfer::raise_failure)
      .def("qualify", &Transfer::qualify)
      .def_prop_ro("busy", &Transfer::busy)
      .def_prop_ro("under_way", &Transfer::under_way)
      .def_prop_ro("unmoved", &Transfer::unmoved)
      .def_prop_ro("nbytes", &Transfer::bytes)
      .def_prop_ro("piped", &Transfer::piped)
      .def_prop_ro("description", [](const Transfer& self) { return nb::bytes(self.description().data(), self.description().size()); });

  nb::class_<Post>(m, "Post")
      .def("__init__", [](Post* self, nb::handle layout, const Wire& wire) { new (self) Post(read_post_layout(layout), wire); },
           nb::keep_alive<1, 3>())
      .def("send", [](Post& self, int to, int tag, bool duplex, nb::bytes description, int64_t bytes) {
        return self.send(to, tag, duplex, {description.c_str(), description.size()}, bytes);
      })
      .def("receive", &Post::receive)
      .def("end", &Post::end)
      .def("stranded", &Post::stranded)
      .def("waited", &Post::waited)
      .def("wait", [](Post& self, std::vector<Transfer*> transfers, double seconds, bool background) {
        self.wait(transfers.data(), transfers.size(), seconds, background);
        const auto content = [&](const Transfer* transfer) { return !self.wants_attention(*transfer); };
        transfers.erase(std::remove_if(transfers.begin(), transfers.end(), content), transfers.end());
        return transfers;
      }, nb::rv_policy::none)
      .def("wake", &Post::wake)
      .def("close", &Post::close)
      .def_prop_ro("idle", &Post::idle);

  nb::class_<Begun>(m, "Begun")
      .def("finish", &Begun::finish)
      .def_prop_ro("loaded", &Begun::loaded)
      .def_ro("sending", &Begun::sending)
      .def_ro("receiving", &Begun::receiving);

  nb::class_<MessageCalls>(m, "MessageCalls")
      .def(nb::init<Post&, const Shortcuts&, int, int>(), nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def("replay", &MessageCalls::replay, "sent"_a.none(), "received"_a.none(), "tag"_a.none(), "patience"_a);
}
