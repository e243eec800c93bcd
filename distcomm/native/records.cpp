#include "records.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

namespace distcomm {
namespace {

using Triples = nb::ndarray<const int64_t, nb::shape<-1, 3>, nb::c_contig>;
using Numbers = nb::ndarray<const int64_t, nb::ndim<1>, nb::c_contig>;

std::vector<Piece> read_pieces(nb::handle record, Dim rows) {
  const auto offsets = field<Numbers>(record, "offsets"), shifts = field<Numbers>(record, "shifts");
  const bool of_source = field<int>(record, "side") == 1;
  std::vector<Piece> pieces(shifts.size());
  for (size_t at = 0; at < pieces.size(); ++at) {
    const int64_t row = offsets.data()[at], shifted = row + shifts.data()[at];
    pieces[at] = {offsets.data()[at + 1] - row, (of_source ? shifted : row) * rows.src, (of_source ? row : shifted) * rows.dst};
  }
  return pieces;
}

std::array<Element, 3> read_elements(nb::handle record) {
  const auto codes = field<std::array<int64_t, 3>>(record, "elements");
  return {{{codes[0]}, {codes[1]}, {codes[2]}}};
}

Slots read_slots(nb::handle slots) {
  return {field<int64_t>(slots, "nbytes"), field<int64_t>(slots, "shift"), field<bool>(slots, "swapped"),
          field<int64_t>(slots, "lone")};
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
  return {read_elements(batch), (Op)field<int>(batch, "op"), field<int>(batch, "divisor"),
          field<int64_t>(batch, "chunk"), field<int64_t>(batch, "longest"), field<std::vector<int64_t>>(batch, "lengths"),
          each(batch.attr("inputs"), read_stream), each(batch.attr("outputs"), read_stream)};
}

Way read_way(nb::handle way) {
  const nb::object route = way.attr("route"), schedule = way.attr("schedule");
  return {each(route.attr("steps"), read_step), each(route.attr("receives"), read_receive), field<int>(route, "stages"),
          read_slots(way.attr("slots")), field<int>(schedule, "lanes"), field<bool>(schedule, "recut"),
          field<std::vector<int>>(schedule, "forms")};
}

Ways read_ways(nb::handle ways) {
  return {read_way(ways.attr("small")), read_way(ways.attr("large")), field<int64_t>(ways, "small_lane"), field<int>(ways, "cache_sharers")};
}

Handling read_handling(nb::handle handling) {
  const auto element = [&](const char* name) { return Element{field<int64_t>(handling, name)}; };
  return {field<int>(handling, "dtype"), field<int>(handling, "result_dtype"), element("stored"), element("sent"), element("result"),
          read_elements(handling), field<bool>(handling, "is_torch"), handling.attr("empty"), handling.attr("empty_dtype")};
}

template <class Read>
auto unless_none(const nb::object& record, Read read) {
  return record.is_none() ? std::nullopt : std::optional(read(record));
}

Blueprint read_blueprint(nb::handle plan) {
  return {field<uint64_t>(plan, "digest"), field<bool>(plan, "cuts"), field<bool>(plan, "joins"), field<bool>(plan, "stacks"),
          field<std::optional<int>>(plan, "axis"), field<std::vector<int>>(plan, "sent"), field<std::vector<int>>(plan, "kept"),
          (Op)field<int>(plan, "op"), field<int>(plan, "divisor"), read_ways(plan.attr("ways")),
          unless_none(plan.attr("comparison"), read_ways), read_handlings(plan.attr("handling"))};
}

}  // namespace

Dim read_dim(nb::handle record) {
  auto dim = nb::cast<std::array<int64_t, 3>>(record);
  return {dim[0], dim[1], dim[2]};
}

// There is a run for every tensor, so these are read by position, which is quicker.
Run read_run(nb::handle record) {
  auto number = [&](size_t at) { return nb::cast<int64_t>(record[at]); };
  Run run{(int)number(0), (int)number(1), number(2), number(3), {number(4)}, {number(5)}, each(record[6], read_dim), {}};
  if (!record[7].is_none()) run.pieces = read_pieces(record[7], run.dims[0]);
  return run;
}

Exchange read_exchange(nb::handle route, nb::handle slots, nb::handle parts, nb::handle batches, uint64_t digest, int64_t touched_bytes) {
  const auto shared = std::make_shared<Parts>();
  for (nb::handle runs : parts) shared->emplace_back(each(runs, read_run));
  return {each(route.attr("steps"), read_step), each(route.attr("receives"), read_receive), field<int>(route, "stages"),
          read_slots(slots), each(batches, [&](nb::handle batch) { return read_batch(batch, shared); }), digest, touched_bytes};
}

Handlings read_handlings(nb::object handling) {
  return Handlings([handling](nb::handle array) { return read_handling(handling(array)); });
}

Cargo read_cargo(nb::handle parts, nb::bytes description) {
  const auto shared = std::make_shared<Parts>();
  std::vector<Window> windows;
  int64_t bytes = 0;
  for (nb::handle part : parts) {
    windows.push_back({(int64_t)shared->size(), 0, field<int64_t>(part, "nbytes")});
    shared->emplace_back(each(part.attr("runs"), read_run));
    bytes += windows.back().end;
  }
  return {Stream(shared, windows.data(), windows.size()), bytes, {description.c_str(), description.size()}};
}

PostLayout read_post_layout(nb::handle layout) {
  return {field<int>(layout, "rank"), field<std::vector<int>>(layout, "mates"), field<uintptr_t>(layout, "pipes"),
          field<int>(layout, "chunk_bytes"), field<int>(layout, "note_tag"), field<int>(layout, "first_tag")};
}

BlueprintSource read_blueprint_source(nb::handle source) {
  const nb::object draw = source.attr("draw");
  return {field<int>(source, "rank"), field<int>(source, "size"), field<nb::dict>(source, "sizes_at"),
          [draw](nb::handle stage) { return unless_none(draw(stage), read_blueprint); }, source.attr("result_tree"),
          {source.attr("mark_written"), field<int64_t>(source, "host_memory")}};
}

}  // namespace distcomm
