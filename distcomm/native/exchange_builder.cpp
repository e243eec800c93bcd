#include "exchange_builder.h"

#include <algorithm>
#include <utility>

namespace distcomm {
namespace {

constexpr int64_t kLaneAlignment = 64;  // elements

}  // namespace

ExchangeBuilder::ExchangeBuilder(const Ways& ways, const std::vector<Load>& loads) : cache_sharers_(ways.cache_sharers) {
  int64_t longest_bytes = 0;
  for (const Load& load : loads) longest_bytes += load.longest * load.elements[kInputForm].size();
  way_ = longest_bytes > ways.small_lane ? &ways.large : &ways.small;
  for (Load load : loads) {
    if (way_->recut) load.longest = divide_up(load.longest, way_->lanes * kLaneAlignment) * kLaneAlignment;
    drafts_.push_back({load, std::vector<std::array<Lane, 2>>(way_->lanes)});
  }
}

// What is recut is a stretch of a tensor by numel, and its lane is wherever the one fused stream has got to.
void ExchangeBuilder::add(size_t batch, Side side, int lane, Slice slice) {
  Draft& draft = drafts_[batch];
  if (!way_->recut) return append(draft.lanes[lane][side], side, slice);
  int64_t& position = draft.recut[side];
  for (const int64_t end = slice.end, longest = draft.load.longest; slice.begin < end; slice.begin = slice.end) {
    slice.end = std::min(end, slice.begin + longest - position % longest);
    append(draft.lanes[position / longest][side], side, slice);
    position += slice.end - slice.begin;
  }
}

void ExchangeBuilder::append(Lane& lane, Side side, const Slice& slice) {
  const int64_t size = slice.on_wire.size();
  Dim dims[kMaxDims];  // innermost first, from memory to the wire
  int ndim = 0;
  int64_t wire_stride = size;
  for (int axis = slice.ndim; axis--;) {
    const int64_t extent = axis == slice.axis ? slice.end - slice.begin : slice.axes[axis].extent;
    if (extent == 1) continue;
    if (ndim && slice.axes[axis].stride == dims[ndim - 1].extent * dims[ndim - 1].src)
      dims[ndim - 1].extent *= extent;
    else
      dims[ndim++] = {extent, slice.axes[axis].stride, wire_stride};
    wire_stride *= extent;
  }
  const bool by_numel = slice.axis == kByNumel;
  const int64_t bytes = by_numel ? (slice.end - slice.begin) * size : wire_stride;
  ++slices_;
  if (!bytes) return;
  const int64_t offset = by_numel ? 0 : slice.begin * slice.axes[slice.axis].stride, skipped = by_numel ? slice.begin * size : 0;
  if (slice.stored == slice.on_wire && (!ndim || (ndim == 1 && dims[0].src == size))) {
    lane.segments.push_back({lane.bytes, bytes, offset + skipped, slice.slot, false, nullptr});
  } else {
    Run run{slice.slot, -1, offset, 0, slice.stored, slice.on_wire, {dims, dims + ndim}, {}};
    std::reverse(run.dims.begin(), run.dims.end());
    if (side == kKept) {
      std::swap(run.src, run.dst), std::swap(run.src_offset, run.dst_offset), std::swap(run.from, run.to);
      for (Dim& dim : run.dims) std::swap(dim.src, dim.dst);
    }
    if (!parts_) parts_ = std::make_shared<Parts>();
    lane.segments.push_back({lane.bytes, bytes, skipped, 0, false, &parts_->emplace_back(std::vector<Run>{std::move(run)})});
  }
  lane.bytes += bytes, bytes_[side] += bytes;
}

Exchange ExchangeBuilder::finish(Op op, int divisor, uint64_t digest) {
  std::vector<Batch> batches;
  for (Draft& draft : drafts_) {
    const auto& [elements, longest] = draft.load;
    int widest = 0;
    for (int form : way_->forms) widest = std::max(widest, elements[form].size());
    const int64_t room = way_->slots.bytes / widest;
    Batch& batch = batches.emplace_back(Batch{elements, op, divisor, room, longest, {}, {}, {}});
    batch.lengths.reserve(way_->lanes), batch.inputs.reserve(way_->lanes), batch.outputs.reserve(way_->lanes);
    for (auto& [sent, kept] : draft.lanes) {
      batch.lengths.push_back(sent.bytes ? sent.bytes / elements[kInputForm].size() : kept.bytes / elements[kResultForm].size());
      batch.inputs.emplace_back(std::in_place, parts_, std::move(sent.segments));
      batch.outputs.emplace_back(std::in_place, parts_, std::move(kept.segments));
    }
  }
  const int64_t touched = (bytes_[kSent] + bytes_[kKept]) * cache_sharers_;
  return {way_->steps, way_->receives, way_->stages, way_->slots, std::move(batches), digest, touched};
}

}  // namespace distcomm
