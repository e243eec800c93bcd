#include "plan/lanes.h"

#include <tuple>

namespace distcomm {
namespace {

constexpr int64_t kLaneAlignment = 64;  // elements

int64_t bytes_of(const Segments& segments) {
  return segments.empty() ? 0 : segments.back().position + segments.back().bytes;
}

// Writes the streams on one side of the wire.
class StreamWriter {
 public:
  StreamWriter(AllLanes& all, Side wire_side, const FusedRuns& fused, size_t expected)
      : all_(all), wire_side_(wire_side), fused_(fused), expected_(expected) {}

  void add(const Traffic::Move& move, std::vector<Segments>& lanes) {
    const Slices& slices = move.slices;
    const View& view = *slices.view;
    if (!view.numel) return;
    // On the wire the tensor is dense: `blocks` times the axis that is cut, each index of which has `row` bytes.
    int64_t blocks = 1, row = move.dtype->size();
    for (int axis = 0; slices.axis != kByNumel && axis < view.ndim; ++axis)
      if (axis != slices.axis) (axis < slices.axis ? blocks : row) *= view.axes[axis].extent;
    const bool lies_densely =
        blocks == 1 && !on_wire(view.slot) && view.element() == move.dtype->element && flat_stride(view) == view.size();
    std::vector<Run> runs = lies_densely ? std::vector<Run>() : runs_to_wire(view, *move.dtype);
    const Part* whole = lies_densely || blocks > 1 ? nullptr : &add_part(std::move(runs));

    for (int64_t at = 0; at < slices.count; ++at) {
      const int64_t begin = slices.bounds[at], end = slices.bounds[at + 1], bytes = (end - begin) * row;
      if (!bytes) continue;
      Segments& lane = lane_of(lanes, move.lanes[at], slices.count);
      if (lies_densely) {
        lane.push_back({bytes_of(lane), bytes, view.offset + begin * row, view.slot, false, nullptr});
      } else if (whole) {
        whole->add_segments(begin * row, end * row, lane);
      } else {
        std::vector<Run> narrowed;
        for (const Run& run : runs) narrow(run, wire_side_, row, slices.bounds[slices.count], begin, end, narrowed);
        add_part(std::move(narrowed)).add_segments(0, blocks * bytes, lane);
      }
    }
  }

 private:
  Segments& lane_of(std::vector<Segments>& lanes, size_t lane, int64_t slices) const {
    if (lane >= lanes.size()) lanes.resize(std::max<size_t>(lane + 1, slices));
    if (lanes[lane].empty()) lanes[lane].reserve(expected_);
    return lanes[lane];
  }

  std::vector<Run> runs_to_wire(const View& view, const DType& dtype) const {
    if (on_wire(view.slot)) return fused_[-1 - view.slot];
    Axis flat{view.numel, dtype.size()};
    View wire{};
    wire.axes = &flat, wire.ndim = 1, wire.slot = -1, wire.numel = view.numel, wire.dtype = &dtype;
    std::vector<Run> runs;
    for_each_run({&view, &wire, wire_side_ == kTarget ? kSource : kTarget, kByNumel, 0},
                 [&](Run& run, const Dim* dims, int ndim) { runs.emplace_back(run).dims.assign(dims, dims + ndim); });
    return runs;
  }

  const Part& add_part(std::vector<Run> runs) {
    if (!all_.parts) all_.parts = std::make_shared<Parts>();
    return all_.parts->emplace_back(std::move(runs));
  }

  AllLanes& all_;
  const Side wire_side_;
  const FusedRuns& fused_;
  const size_t expected_;  // segments in a lane
};

// Cuts one stream into `count` of `lane_bytes` each.
void recut(std::vector<Segments>& lanes, int count, int64_t lane_bytes) {
  if (lanes.empty()) return;
  const Segments stream = std::move(lanes[0]);
  lanes.assign(count, {});
  for (Segment rest : stream)
    while (rest.bytes) {
      Segment& taken = lanes[rest.position / lane_bytes].emplace_back(rest);
      taken.position %= lane_bytes;
      taken.bytes = std::min(rest.bytes, lane_bytes - taken.position);
      rest.position += taken.bytes, rest.offset += taken.bytes, rest.bytes -= taken.bytes;
    }
}

}  // namespace

AllLanes make_lanes(const Traffic& traffic, const FusedRuns& packs, const FusedRuns& unpacks) {
  AllLanes all;
  std::vector<Lanes> batches;
  batches.reserve(traffic.batches.size());
  for (const auto& [key, longest] : traffic.batches) batches.push_back({key, longest, {}, {}});
  // With one batch, a lane has at most one slice of each tensor. Much room is not set aside on a guess, though.
  const auto expected = [&](const auto& moves) {
    return batches.size() == 1 ? std::min<size_t>(moves.size(), 1024) + 1 : 0;
  };
  StreamWriter sending(all, kTarget, packs, expected(traffic.sent)),
      keeping(all, kSource, unpacks, expected(traffic.kept));
  for (const Traffic::Move& move : traffic.sent) sending.add(move, batches[move.batch].sent);
  for (const Traffic::Move& move : traffic.kept) keeping.add(move, batches[move.batch].kept);

  const auto order = [](const Lanes& lanes) {
    return std::tuple(lanes.key.elements[0].code, lanes.key.elements[1].code, lanes.key.elements[2].code);
  };
  std::sort(batches.begin(), batches.end(), [&](const Lanes& a, const Lanes& b) { return order(a) < order(b); });
  for (Lanes& lanes : batches) {
    for (const Segments& lane : lanes.sent)
      all.sent_bytes = sum(all.sent_bytes, bytes_of(lane)), all.segments += lane.size();
    for (const Segments& lane : lanes.kept)
      all.kept_bytes = sum(all.kept_bytes, bytes_of(lane)), all.segments += lane.size();
    if (lanes.longest) (lanes.key.on_gpu ? all.gpu : all.host).push_back(std::move(lanes));
  }
  return all;
}

Batch make_batch(Lanes lanes, const std::shared_ptr<Parts>& parts, const Chunking& chunking, Op op, int divisor) {
  const auto& elements = lanes.key.elements;
  const int input_size = elements[kInputForm].size(), result_size = elements[kResultForm].size();
  if (chunking.recut) {
    lanes.longest = divide_up(lanes.longest, chunking.lanes * kLaneAlignment) * kLaneAlignment;
    recut(lanes.sent, chunking.lanes, lanes.longest * input_size);
    recut(lanes.kept, chunking.lanes, lanes.longest * result_size);
  }
  int widest = 0;
  for (int form : chunking.forms) widest = std::max(widest, elements[form].size());
  Batch batch{elements, op, divisor, chunking.slot_bytes / widest, lanes.longest, {}, {}, {}};
  batch.lengths.reserve(chunking.lanes), batch.inputs.reserve(chunking.lanes), batch.outputs.reserve(chunking.lanes);
  for (size_t lane = 0; lane < (size_t)chunking.lanes; ++lane) {
    Segments sent = lane < lanes.sent.size() ? std::move(lanes.sent[lane]) : Segments();
    Segments kept = lane < lanes.kept.size() ? std::move(lanes.kept[lane]) : Segments();
    batch.lengths.push_back(sent.empty() ? bytes_of(kept) / result_size : bytes_of(sent) / input_size);
    batch.inputs.emplace_back(parts, std::move(sent));
    batch.outputs.emplace_back(parts, std::move(kept));
  }
  return batch;
}

Exchange make_exchange(AllLanes& all, const Schedules& schedules, Op op, int divisor, uint64_t digest) {
  int64_t longest_bytes = 0;
  for (const Lanes& lanes : all.host)
    longest_bytes = sum(longest_bytes, lanes.longest * lanes.key.elements[kInputForm].size());
  const Schedule& schedule = longest_bytes > schedules.small_lane ? schedules.large : schedules.small;
  const Chunking chunking{schedule.lanes, schedule.recut, schedule.forms, schedule.slots.bytes};
  std::vector<Batch> batches;
  for (Lanes& lanes : all.host) batches.push_back(make_batch(std::move(lanes), all.parts, chunking, op, divisor));
  const int64_t touched = product(sum(all.sent_bytes, all.kept_bytes), schedules.cache_sharers);
  return {schedule.route, schedule.slots, std::move(batches), digest, touched};
}

}  // namespace distcomm
