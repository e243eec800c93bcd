#include "copy/stream.h"

#include <algorithm>

#include "copy/clip.h"

namespace distcomm {
namespace {

constexpr int64_t kLongRow = 2048;  // bytes; shorter rows are quicker packed than listed

bool packs(const Run& run) { return on_wire(run.dst); }
Side wire_side(const Run& run) { return packs(run) ? kTarget : kSource; }
int64_t wire_offset(const Run& run) { return run.offset(wire_side(run)); }
int wire_size(const Run& run) { return run.element(wire_side(run)).size(); }

// The bytes of the innermost axis if it is a plain dense copy, else 0.
int64_t dense_row(const Run& run) {
  const int size = run.to.size();
  const Dim row = run.dims.empty() ? Dim{1, size, size} : run.dims.back();
  return run.from == run.to && row.src == size && row.dst == size ? row.extent * size : 0;
}

}  // namespace

Part::Part(std::vector<Run> runs) : runs_(std::move(runs)) {
  const auto earlier = [](const Run& a, const Run& b) { return wire_offset(a) < wire_offset(b); };
  if (!std::is_sorted(runs_.begin(), runs_.end(), earlier)) std::stable_sort(runs_.begin(), runs_.end(), earlier);
  int64_t reach = 0;
  for (const Run& run : runs_) {
    dense_ = dense_ && run.dims.size() <= 1 && dense_row(run) && wire_offset(run) == reach;
    long_rows_ = long_rows_ && dense_row(run) >= kLongRow;
    const int64_t span = span_of(run.dims.data(), run.dims.size(), wire_side(run), wire_size(run));
    reach_.push_back(reach = std::max(reach, wire_offset(run) + span));
  }
}

size_t Part::first_reaching(int64_t begin) const {
  return std::upper_bound(reach_.begin(), reach_.end(), begin) - reach_.begin();
}

template <class Visit>
void Part::each_box(int64_t begin, int64_t end, Visit visit) const {
  for (size_t at = first_reaching(begin); at < runs_.size() && wire_offset(runs_[at]) < end; ++at) {
    const Run& run = runs_[at];
    clip(run.dims.data(), run.dims.size(), wire_side(run), wire_size(run), run.src_offset - (packs(run) ? 0 : begin),
         run.dst_offset - (packs(run) ? begin : 0), end - begin, [&](const auto&... box) { visit(run, box...); });
  }
}

void Part::window(int64_t begin, int64_t end, CopyTable& table) const {
  each_box(begin, end, [&](const auto&... box) { table.add(box...); });
}

// Adds nothing unless the rows use each byte of the wire once, which those of a tiled output do not.
bool Part::add_rows(const Segment& whole, Segments& rows) const {
  const size_t first = rows.size();
  each_box(whole.offset, whole.offset + whole.bytes,
           [&](const Run& run, int64_t src, int64_t dst, const Dim* dims, int ndim) {
             const int64_t bytes = dims[ndim - 1].extent * run.to.size();
             for_each_index(dims, ndim - 1, [&](int64_t s, int64_t d) {
               rows.push_back(packs(run) ? Segment{whole.position + dst + d, bytes, src + s, run.src, false, nullptr}
                                         : Segment{whole.position + src + s, bytes, dst + d, run.dst, false, nullptr});
             });
           });
  if (runs_.size() > 1)
    std::sort(rows.begin() + first, rows.end(), [](auto& a, auto& b) { return a.position < b.position; });
  int64_t reached = whole.position;
  size_t at = first;
  for (; at < rows.size() && rows[at].position == reached; ++at) reached += rows[at].bytes;
  if (at == rows.size() && reached == whole.position + whole.bytes) return true;
  rows.resize(first);
  return false;
}

void Part::add_segments(int64_t begin, int64_t end, Segments& stream) const {
  const int64_t position = stream.empty() ? 0 : stream.back().position + stream.back().bytes;
  if (!dense_) return stream.push_back({position, end - begin, begin, 0, false, this});
  size_t at = first_reaching(begin);
  for (int64_t next = begin; next < end; next = reach_[at++]) {
    const Run& run = runs_.at(at);
    const int64_t offset = (packs(run) ? run.src_offset : run.dst_offset) + next - wire_offset(run);
    stream.push_back({position + next - begin, std::min(end, reach_[at]) - next, offset, packs(run) ? run.src : run.dst,
                      next > begin, nullptr});
  }
}

void Stream::for_each_run(int64_t begin, int64_t bytes, Side side, const RunVisitor& visit) const {
  if (!bytes) return;
  for (Cursor at(*this, begin, nullptr); at.position_ < begin + bytes;) {
    const Segment& segment = *at.segment_;
    const int64_t taken = std::min(begin + bytes - at.position_, at.available());
    const int64_t offset = segment.offset + at.position_ - segment.position, position = at.position_ - begin;
    if (segment.part) {
      segment.part->each_box(offset, offset + taken,
                             [&](const Run& whole, int64_t src, int64_t dst, const Dim* dims, int ndim) {
                               Run run{whole.src, whole.dst, src, dst, whole.from, whole.to, {}, {}};
                               run.offset(side) += position;
                               visit(run, dims, ndim);
                             });
    } else {
      Run run = side == kTarget ? Run{segment.slot, -1, offset, position, {1}, {1}, {}, {}}
                                : Run{-1, segment.slot, position, offset, {1}, {1}, {}, {}};
      const Dim dense{taken, 1, 1};
      visit(run, &dense, 1);
    }
    at.advance(taken);
  }
}

Stream::Stream(std::shared_ptr<const Parts> parts, Segments segments)
    : parts_(std::move(parts)), segments_(std::move(segments)) {
  if (segments_.empty()) return;
  for (const Segment& segment : segments_) has_long_rows_ |= segment.part && segment.part->long_rows_;
  const Segment last = segments_.back();
  segments_.push_back(
      {last.position + last.bytes, 0, 0, last.slot, false, nullptr});  // a cursor may rest on it, at the end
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

void Stream::Cursor::transfer(char* buffer, int64_t bytes, bool non_temporal) const {
  if (!segment_->part) return;  // a skipped output
  thread_local CopyTable table;
  table.clear();
  int64_t begin = segment_->offset + position_ - segment_->position;
  segment_->part->window(begin, begin + bytes, table);
  table.copy(addresses_, buffer, non_temporal);
}

}  // namespace distcomm
