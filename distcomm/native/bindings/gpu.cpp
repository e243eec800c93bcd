// The GPU's tables, their launches, and the driver's other functions.
#include "bindings/module.h"
#include "exchange/gil.h"
#include "gpu/backstop.h"
#include "gpu/launch.h"
#include "gpu/rows.h"
#include "plan/pass.h"

namespace distcomm {
namespace {

using Triples = std::vector<std::array<int64_t, 3>>;

gpu::Axes axes_of(const Triples& dims) {
  gpu::Axes axes;
  for (const auto& [extent, src, dst] : dims) axes.push_back({extent, src, dst});
  return axes;
}

// Each of `moves` is a source address, a target address and a number of bytes.
nb::object copy_table(const std::vector<const Pass*>& passes, const Triples& moves) {
  constexpr int kAbsolute = -1;
  std::vector<Run> moved;
  for (const auto& [source, target, bytes] : moves)
    moved.push_back({kAbsolute, kAbsolute, source, target, {1}, {1}, {{bytes, 1, 1}}, {}});
  std::vector<const Run*> runs;
  for (const Pass* pass : passes)
    for (const Run& run : pass->gpu) runs.push_back(&run);
  for (const Run& run : moved) runs.push_back(&run);
  if (runs.empty()) return nb::none();
  const auto [variant, blocks, entries, rows] = gpu::copy_table(std::move(runs));
  const nb::bytes words((const void*)nullptr, (entries.size() + rows.size()) * sizeof(int64_t));
  std::copy(rows.begin(), rows.end(), std::copy(entries.begin(), entries.end(), (int64_t*)words.c_str()));
  return nb::make_tuple(variant, words, blocks);
}

uintptr_t as_word(nb::handle object) {
  if (PyLong_Check(object.ptr())) return nb::cast<uintptr_t>(object);
  Py_buffer view;
  if (PyObject_GetBuffer(object.ptr(), &view, PyBUF_SIMPLE)) throw nb::python_error();
  const auto address = (uintptr_t)view.buf;  // It lasts for as long as the object.
  PyBuffer_Release(&view);
  return address;
}

// A ctypes call takes about as long as the driver does for most of these.
int call_driver(uintptr_t function, nb::tuple objects) {
  gpu::Arguments arguments{};
  for (size_t at = 0; at < objects.size(); ++at) arguments.at(at) = as_word(objects[at]);
  const WithoutGil released;
  return gpu::call_driver(function, arguments);
}

// Each of `given` has a word of memory, the seconds for which it may keep one stamp, and what to print after those.
void renew_backstop(nb::list given) {
  static nb::handle kept;  // The words must stay mapped while Python ends, too.
  std::vector<gpu::Backstop::Watch> watches;
  for (nb::handle each : given)
    watches.push_back({(uint32_t*)as_word(each[0]), nb::cast<double>(each[1]), nb::cast<std::string>(each[2])});
  gpu::Backstop::started().renew(std::move(watches));
  std::exchange(kept, given.release()).dec_ref();
}

}  // namespace

void bind_gpu(nb::module_& m) {
  m.attr("GPU_THREADS") = gpu::kThreads;
  m.attr("FEW_ADDRESSES") = gpu::kFewAddresses;
  m.attr("RIDING") = gpu::kRiding;

  m.def("call_driver", call_driver);
  m.def("renew_backstop", renew_backstop);
  m.def("gpu_can_ride", gpu::can_ride);
  m.def("gpu_copy_table", copy_table);
  m.def("gpu_walk", [](const Triples& dims) { return gpu::walk(axes_of(dims)); });
  m.def("gpu_is_walk", [](const Triples& dims) { return gpu::is_walk(axes_of(dims)); });
  m.def("gpu_grain", [](const Triples& dims) { return gpu::grain_of(axes_of(dims)); });
  m.def("gpu_listed", [](const Triples& dims) { return gpu::listed(axes_of(dims)); });

  nb::class_<gpu::Kernel>(m, "GpuKernel")
      .def("__init__",
           [](gpu::Kernel* self, uintptr_t launcher, uintptr_t function, unsigned blocks, nb::bytes riders) {
             new (self) gpu::Kernel{launcher, function, blocks, std::string(view_of(riders))};
           })
      .def("launch", [](const gpu::Kernel& self, uintptr_t stream, uintptr_t table, uintptr_t many, nb::bytes packed) {
        const std::string_view addresses = view_of(packed);
        const WithoutGil released;  // A launch waits while the driver's queue is full.
        return self.launch(stream, table, many, addresses.data(), addresses.size());
      });
}

}  // namespace distcomm
