#include "bindings/records.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

namespace distcomm {
namespace {

template <class Read>
auto each(nb::handle records, Read read) {
  std::vector<decltype(read(records))> all;
  for (nb::handle record : records) all.push_back(read(record));
  return all;
}

template <class Read>
auto unless_none(nb::handle record, Read read) {
  return record.is_none() ? std::nullopt : std::optional(read(record));
}

// Reads a step's fields in their order. A call with new arguments reads its recipe, and names would take longer.
class Fields {
 public:
  explicit Fields(nb::handle step) : step_(step) {}
  bool is(std::string_view name) const { return Py_TYPE(step_.ptr())->tp_name == name; }

  nb::handle next() {
    PyObject* item = PyTuple_GetItem(step_.ptr(), at_++);
    if (!item) throw nb::python_error();
    return item;
  }
  template <class T>
  T next() {
    return nb::cast<T>(next());
  }
  int64_t integer() { return next<int64_t>(); }
  bool flag() { return next<bool>(); }
  std::string text() { return next<std::string>(); }
  steps::AxisArgument axis() { return next<steps::AxisArgument>(); }
  const DType* dtype() { return unless_none(next(), read_dtype).value_or(nullptr); }

  static const DType* read_dtype(nb::handle dtype) { return &DType::of(dtype); }

 private:
  nb::handle step_;
  Py_ssize_t at_ = 0;
};

std::variant<steps::Pad, steps::Flatten, steps::Repeat> read_change(nb::handle record) {
  Fields step(record);
  if (step.is("Pad")) return steps::Pad{step.integer()};
  if (step.is("Flatten")) return steps::Flatten{};
  if (step.is("Repeat")) return steps::Repeat{step.integer(), step.integer(), step.flag()};
  throw std::logic_error("a Copy has a change that the planner does not know");
}

steps::Cut read_cut(nb::handle record) {
  Fields step(record);
  return {step.axis(), step.integer(), step.next<std::optional<steps::Numbers>>(), step.flag(), step.text()};
}

steps::Join read_join(nb::handle record) {
  Fields step(record);
  return {step.axis(), step.flag(), step.flag(), step.text()};
}

steps::Fold read_fold(nb::handle record) {
  Fields step(record);
  return {step.text(),
          (Op)step.integer(),
          step.next<int>(),
          step.next<uint64_t>(),
          each(step.next(), Fields::read_dtype),
          step.next<int>(),
          step.next<uint64_t>()};
}

steps::Local read_local(nb::handle record) {
  Fields step(record);
  if (step.is("Copy")) return steps::Copy{each(step.next(), read_change)};
  if (step.is("Join")) return read_join(record);
  if (step.is("Split")) return steps::Split{read_cut(step.next()), step.next<std::optional<int64_t>>(), step.dtype()};
  if (step.is("Unstack")) return steps::Unstack{step.integer(), step.integer()};
  if (step.is("Unflatten")) return steps::Unflatten{step.next<std::optional<std::vector<steps::Numbers>>>()};
  if (step.is("SumCopies"))
    return steps::SumCopies{step.next<steps::Numbers>(),
                            step.next<steps::Numbers>(),
                            step.next<int>(),
                            step.next<int>(),
                            step.integer(),
                            step.integer(),
                            step.next<uint64_t>()};
  if (step.is("Interleave")) return steps::Interleave{};
  if (step.is("Deinterleave"))
    return steps::Deinterleave{step.next<std::vector<nb::object>>(), nb::borrow(step.next())};
  throw std::logic_error("a recipe has a step that the planner does not know");
}

steps::Collective read_collective(nb::handle record) {
  Fields step(record);
  return {step.text(),
          (steps::Unit)step.integer(),
          step.next<std::vector<int>>(),
          step.next<std::vector<int>>(),
          unless_none(step.next(), read_fold),
          unless_none(step.next(), read_cut),
          unless_none(step.next(), read_join),
          step.next<std::optional<int>>(),
          step.dtype(),
          step.flag(),
          step.text()};
}

Box read_box(nb::handle box) { return {nb::cast<steps::Numbers>(box[0]), nb::cast<steps::Numbers>(box[1])}; }

Boxes read_tensors_boxes(nb::handle record) {
  const auto frame = [](nb::handle pair) {
    return Frame{nb::cast<steps::Numbers>(pair[0]), nb::cast<int64_t>(pair[1])};
  };
  const auto in_lane = [](nb::handle pair) { return std::pair(nb::cast<int>(pair[0]), read_box(pair[1])); };
  const auto copy = [](nb::handle pair) { return std::pair(read_box(pair[0]), read_box(pair[1])); };
  Fields boxes(record);
  return {boxes.next<std::optional<steps::Numbers>>(),
          unless_none(boxes.next(), frame),
          unless_none(boxes.next(), frame),
          each(boxes.next(), in_lane),
          each(boxes.next(), in_lane),
          each(boxes.next(), copy),
          boxes.integer(),
          boxes.flag(),
          boxes.flag()};
}

size_t weight_of(const steps::Local& step) {
  if (const auto* unflatten = std::get_if<steps::Unflatten>(&step))
    return unflatten->shapes ? unflatten->shapes->size() : 0;
  if (const auto* split = std::get_if<steps::Split>(&step)) return split->cut.sizes ? split->cut.parts / 16 : 0;
  const auto* batches = std::get_if<steps::Deinterleave>(&step);
  return batches ? (batches->offsets.size() + 1) * nb::len(batches->total) / 16 : 0;
}

Step read_step(nb::handle step) {
  const auto read_source = [](nb::handle source) { return Source{nb::cast<int>(source[0]), nb::cast<int>(source[1])}; };
  return {field<int>(step, "stage"), field<int>(step, "lane"),    each(step.attr("sources"), read_source),
          field<int>(step, "reads"), field<int>(step, "writes"),  field<bool>(step, "keep"),
          field<int>(step, "slot"),  field<bool>(step, "shared"), field<std::vector<int>>(step, "remote")};
}

Receive read_receive(nb::handle receive) {
  return {field<int>(receive, "stage"), field<int>(receive, "lane"), field<int>(receive, "peer"),
          field<int>(receive, "form"), field<bool>(receive, "only_kept")};
}

Schedule read_schedule(nb::handle record) {
  const nb::object route = record.attr("route"), schedule = record.attr("schedule"), slots = record.attr("slots");
  return {std::make_shared<Route>(each(route.attr("steps"), read_step), each(route.attr("receives"), read_receive),
                                  field<int>(route, "stages")),
          {field<int64_t>(slots, "nbytes"), field<bool>(slots, "swapped"), field<int64_t>(slots, "lone")},
          field<int>(schedule, "lanes"),
          field<bool>(schedule, "recut"),
          field<std::vector<int>>(schedule, "forms")};
}

nb::tuple export_dims(const std::vector<Dim>& dims) {
  nb::list all;
  for (const Dim& dim : dims) all.append(nb::make_tuple(dim.extent, dim.src, dim.dst));
  return nb::tuple(all);
}

}  // namespace

Recipe read_recipe(nb::handle written, std::shared_ptr<Schedules> schedules) {
  Recipe recipe;
  recipe.schedules = std::move(schedules);
  recipe.written = nb::borrow(written);
  for (nb::handle step : written.attr("steps")) {
    if (Fields(step).is("Collective")) {
      recipe.collective = read_collective(step);
      recipe.before.swap(recipe.after);
    } else {
      recipe.weight += weight_of(recipe.after.emplace_back(read_local(step)));
    }
  }
  return recipe;
}

TreeBoxes read_boxes(nb::handle records) {
  std::map<PyObject*, std::shared_ptr<const Boxes>> known;  // Tensors that are alike share a record.
  return each(records, [&](nb::handle record) {
    std::shared_ptr<const Boxes>& boxes = known[record.ptr()];
    return boxes ? boxes : boxes = std::make_shared<Boxes>(read_tensors_boxes(record));
  });
}

Schedules read_schedules(nb::handle record) {
  return {read_schedule(record.attr("small")), read_schedule(record.attr("large")),
          field<int64_t>(record, "small_lane"), field<int>(record, "cache_sharers")};
}

WireLayout read_wire_layout(nb::handle layout) {
  return {field<int>(layout, "rank"),        field<int>(layout, "local_rank"),
          field<int>(layout, "local_size"),  field<std::vector<int>>(layout, "leaders"),
          field<int>(layout, "island"),      field<uintptr_t>(layout, "shared"),
          field<uintptr_t>(layout, "inbox"), field<int64_t>(layout, "bank_bytes"),
          field<int>(layout, "whole_bytes"), field<int>(layout, "piggyback_bytes"),
          field<bool>(layout, "flat"),       field<bool>(layout, "oversubscribed"),
          field<bool>(layout, "swaps_banks")};
}

MpiApi read_mpi_api(nb::handle api) {
  const auto address = [&](const char* name) { return field<uintptr_t>(api, name); };
  return {address("isend"),        address("issend"),
          address("irecv"),        address("test"),
          address("iprobe"),       address("cancel"),
          address("request_free"), address("comm"),
          address("byte"),         field<bool>(api, "pointer_handles")};
}

PostLayout read_post_layout(nb::handle layout) {
  return {field<int>(layout, "rank"),        field<std::vector<int>>(layout, "local_peers"),
          field<uintptr_t>(layout, "pipes"), field<int>(layout, "chunk_bytes"),
          field<int>(layout, "note_tag"),    field<int>(layout, "first_tag")};
}

Tuning read_tuning(nb::handle record) {
  return {.non_temporal_from = field<int64_t>(record, "non_temporal_from"),
          .non_temporal_from_nearby = field<int64_t>(record, "non_temporal_from_nearby"),
          .far_cache_ns = field<int64_t>(record, "far_cache_ns"),
          .software_prefetch = field<bool>(record, "software_prefetch"),
          .memcpy_in_cache = field<bool>(record, "memcpy_in_cache"),
          .memcpy_long_runs = field<bool>(record, "memcpy_long_runs"),
          .tiles_wide_words = field<bool>(record, "tiles_wide_words"),
          .batches_loads = field<bool>(record, "batches_loads"),
          .two_non_temporal_streams = field<bool>(record, "two_non_temporal_streams"),
          .shared_lines_are_slow = field<bool>(record, "shared_lines_are_slow")};
}

nb::tuple export_sum(const SumTable& sum) {
  const Run& run = sum.run;
  return nb::make_tuple(run.src, run.src_offset, run.dst, run.dst_offset, run.from.code, export_dims(run.dims),
                        export_dims(sum.lines), export_dims(sum.line), sum.partial.code, sum.subtotals, sum.parts);
}

}  // namespace distcomm
