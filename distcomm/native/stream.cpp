#include "stream.h"

#include <algorithm>

namespace distcomm {
namespace {

constexpr int64_t kLongRow = 2048;  // bytes; shorter rows are quicker packed than listed

bool packs(const Run& run) { return on_wire(run.dst); }
int64_t wire_offset(const Run& run) { return packs(run) ? run.dst_offset : run.src_offset; }
int64_t wire_stride(const Run& run, Dim dim) { return packs(run) ? dim.dst : dim.src; }

// Wire bytes from the first to the end of the last element, over the axes from `axis` inwards.
int64_t wire_span(const Run& run, size_t axis) {
  int64_t span = (packs(run) ? run.to : run.from).size();
  for (; axis < run.dims.size(); ++axis) span += (run.dims[axis].extent - 1) * wire_stride(run, run.dims[axis]);
  return span;
}

// The bytes of the innermost axis if it is a plain dense copy, else 0.
int64_t dense_row(const Run& run) {
  const int size = run.to.size();
  const Dim row = run.dims.empty() ? Dim{1, size, size} : run.dims.back();
  return run.from == run.to && row.src == size && row.dst == size ? row.extent * size : 0;
}

// Visits the boxes of elements whose wire offsets lie in [0, bytes): a partial first row, whole rows, and a partial last row.
template <class Visit>
void clip(const Run& run, size_t axis, int64_t src, int64_t dst, int64_t bytes, Visit& visit) {
  const int64_t start = packs(run) ? dst : src, end = start + wire_span(run, axis);
  if (start >= bytes || end <= 0) return;
  const int ndim = run.dims.size() - axis;
  if (start >= 0 && end <= bytes) return visit(run, src, dst, run.dims.data() + axis, ndim);
  const Dim dim = run.dims[axis];
  const int64_t stride = wire_stride(run, dim), row = wire_span(run, axis + 1);
  const int64_t first = start >= 0 ? 0 : (stride - 1 - start) / stride;
  const int64_t last = bytes - start < row ? 0 : std::min(dim.extent, (bytes - start - row) / stride + 1);
  auto partial = [&](int64_t index) { clip(run, axis + 1, src + index * dim.src, dst + index * dim.dst, bytes, visit); };
  if (first > 0) partial(first - 1);
  if (first < last) {
    Dim whole[kMaxDims];
    std::copy_n(run.dims.data() + axis, ndim, whole);
    whole[0].extent = last - first;
    visit(run, src + first * dim.src, dst + first * dim.dst, whole, ndim);
  }
  if (last >= first && last < dim.extent) partial(last);
}

}  // namespace

Part::Part(std::vector<Run> runs) : runs_(std::move(runs)) {
  std::stable_sort(runs_.begin(), runs_.end(), [](auto& a, auto& b) { return wire_offset(a) < wire_offset(b); });
  int64_t reach = 0;
  for (const Run& run : runs_) {
    dense_ = dense_ && run.dims.size() <= 1 && dense_row(run) && wire_offset(run) == reach;
    long_rows_ = long_rows_ && dense_row(run) >= kLongRow;
    reach_.push_back(reach = std::max(reach, wire_offset(run) + wire_span(run, 0)));
  }
}

size_t Part::first_reaching(int64_t begin) const {
  return std::upper_bound(reach_.begin(), reach_.end(), begin) - reach_.begin();
}

template <class Visit>
void Part::each_box(int64_t begin, int64_t end, Visit visit) const {
  for (size_t at = first_reaching(begin); at < runs_.size() && wire_offset(runs_[at]) < end; ++at) {
    const Run& run = runs_[at];
    clip(run, 0, run.src_offset - (packs(run) ? 0 : begin), run.dst_offset - (packs(run) ? begin : 0), end - begin, visit);
  }
}

void Part::window(int64_t begin, int64_t end, CopyTable& table) const {
  each_box(begin, end, [&](const auto&... box) { table.add(box...); });
}

// Adds nothing unless the rows use each byte of the wire once, which those of a tiled output do not.
bool Part::add_rows(const Segment& whole, Segments& rows) const {
  const size_t first = rows.size();
  each_box(whole.offset, whole.offset + whole.bytes, [&](const Run& run, int64_t src, int64_t dst, const Dim* dims, int ndim) {
    const int64_t bytes = dims[ndim - 1].extent * run.to.size();
    for_each_index(dims, ndim - 1, [&](int64_t s, int64_t d) {
      rows.push_back(packs(run) ? Segment{whole.position + dst + d, bytes, src + s, run.src, false, nullptr}
                                : Segment{whole.position + src + s, bytes, dst + d, run.dst, false, nullptr});
    });
  });
  if (runs_.size() > 1) std::sort(rows.begin() + first, rows.end(), [](auto& a, auto& b) { return a.position < b.position; });
  int64_t reached = whole.position;
  size_t at = first;
  for (; at < rows.size() && rows[at].position == reached; ++at) reached += rows[at].bytes;
  if (at == rows.size() && reached == whole.position + whole.bytes) return true;
  rows.resize(first);
  return false;
}

Segments Stream::segments_of(const Parts& parts, const Window* windows, size_t count) {
  Segments segments;
  int64_t position = 0;
  for (const Window* window = windows; window < windows + count; position += window->end - window->begin, ++window) {
    if (window->begin == window->end) continue;
    const Part& part = parts.at(window->part);
    if (!part.dense_) {
      segments.push_back({position, window->end - window->begin, window->begin, 0, false, &part});
      continue;
    }
    size_t at = part.first_reaching(window->begin);
    for (int64_t begin = window->begin; begin < window->end; begin = part.reach_[at++]) {
      const Run& run = part.runs_.at(at);
      int64_t offset = (packs(run) ? run.src_offset : run.dst_offset) + begin - wire_offset(run);
      segments.push_back({position + begin - window->begin, std::min(window->end, part.reach_[at]) - begin, offset,
                          packs(run) ? run.src : run.dst, begin > window->begin, nullptr});
    }
  }
  return segments;
}

Stream::Stream(std::shared_ptr<const Parts> parts, Segments segments) : parts_(std::move(parts)), segments_(std::move(segments)) {
  if (segments_.empty()) return;
  for (const Segment& segment : segments_) has_long_rows_ |= segment.part && segment.part->long_rows_;
  const Segment last = segments_.back();
  segments_.push_back({last.position + last.bytes, 0, 0, last.slot, false, nullptr});  // a cursor may rest on it, at the end
}

Stream::Cursor::Cursor(const Stream& stream, int64_t position, Addresses addresses)
    : position_(position), addresses_(addresses) {
  auto starts_later = [](int64_t position, const Segment& segment) { return position < segment.position; };
  segment_ = &std::upper_bound(stream.segments_.begin(), stream.segments_.end(), position, starts_later)[-1];
}

Stream::Cursor Stream::Cursor::by_rows(int64_t bytes, Segments& room) const {
  room.clear();
  Cursor at = *this;
  for (int64_t taken; bytes; bytes -= taken, at.advance(taken)) {
    const Segment& in = *at.segment_;
    taken = std::min(bytes, at.available());
    const Segment some{at.position_, taken, in.offset + at.position_ - in.position, in.slot, false, in.part};
    if (!in.part || !in.part->long_rows_ || !in.part->add_rows(some, room)) room.push_back(some);
  }
  room.push_back({at.position_, 0, 0, room.back().slot, false, nullptr});
  at.segment_ = room.data(), at.position_ = position_;
  return at;
}

void Stream::Cursor::transfer(char* buffer, int64_t bytes, bool streaming) const {
  if (!segment_->part) return;  // a skipped output
  thread_local CopyTable table;
  table.clear();
  int64_t begin = segment_->offset + position_ - segment_->position;
  segment_->part->window(begin, begin + bytes, table);
  table.copy(addresses_, buffer, streaming);
}

}  // namespace distcomm
