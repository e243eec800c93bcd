// A copy table's bands: boxes that interleave in one tensor, and so are best walked together.
#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "copy/copy_table.h"
#include "copy/fetch.h"
#include "copy/strided_copy.h"
#include "loops/instruction_set.h"
#include "loops/move_list.h"
#include "loops/tuning.h"

namespace distcomm {
namespace {

constexpr int64_t kBandBlock = 16 << 10;  // bytes of the shared tensor that a band fills before it moves on
constexpr int64_t kBlockRows = 64;        // fewer are not worth a loop
constexpr int64_t kLongRow = 2048;        // rows this long waste little of their cache lines, and can bypass the cache
constexpr int64_t kWidePitch = 256;
// Bytes of strands that wait to be woven. A processor that follows them by itself needs long runs of each.
constexpr int64_t kPacked = 32 << 10, kPackedUnaided = 192 << 10, kMostPacked = 256 << 10;

}  // namespace

// A box joins the band before it if it starts within the first step of that band's outermost axis. Long rows gain only
// from being written in order.
void CopyTable::join_band(Box& box) {
  if (!boxes_.empty() && box.ndim && boxes_[band_start_].ndim) {
    Box& first = boxes_[band_start_];
    Dim mine = dims_[box.first_dim], theirs = dims_[first.first_dim];
    bool in_dst = box.dst == first.dst && mine.dst == theirs.dst &&
                  std::abs(box.dst_offset - first.dst_offset) < std::abs(mine.dst);
    bool in_src = box.src == first.src && mine.src == theirs.src &&
                  std::abs(box.src_offset - first.src_offset) < std::abs(mine.src);
    if (box.row >= kLongRow) {
      in_dst &= box.is_rows_of(kLongRow) && first.is_rows_of(kLongRow) && boxes_.back().is_rows_of(kLongRow);
      in_src = false;
    }
    if (mine.extent == theirs.extent && (first.band == 1 ? in_dst || in_src : first.shares_dst ? in_dst : in_src)) {
      if (first.band++ == 1) first.shares_dst = in_dst;
      return;
    }
  }
  band_start_ = boxes_.size();
}

// Handles a band, or a single box, whose rows are all long enough.
bool CopyTable::copy_band_by_memcpy(const Box* band, Addresses addresses) const {
  const auto suits = [&](const Box& box) {
    return suits_memcpy(box.row, dims_.data() + box.first_dim, box.ndim, bytes_);
  };
  if (!std::all_of(band, band + band->band, suits)) return false;
  for (const Box* box = band; box < band + band->band; ++box)
    if (char* dst = locate(addresses, nullptr, box->dst, box->dst_offset))
      copy_by_memcpy(dst, locate(addresses, nullptr, box->src, box->src_offset), box->row,
                     dims_.data() + box->first_dim, box->ndim);
  return true;
}

// Takes the boxes in turn over one block of the shared tensor, which so crosses main memory once.
void CopyTable::copy_band(const Box* band, Addresses addresses, char* wire) const {
  Dim outer = dims_[band->first_dim], dims[kMaxDims];
  const int64_t pitch = band->shares_dst ? outer.dst : outer.src;
  int64_t rows = 1;  // of one box, in each step of the outer axis
  for (int axis = 1; axis < band->ndim; ++axis) rows *= dims_[band->first_dim + axis].extent;
  const bool transposed =
      std::min(std::abs(outer.src), std::abs(outer.dst)) < 64;  // a block should use its lines whole
  const int64_t least = !tuning.software_prefetch ? 2 * kBlockRows
                        : transposed              ? kBlockRows
                                                  : (kBlockRows + rows - 1) / rows;
  const int64_t step = std::max(least, kBandBlock / std::abs(pitch)), used = rows * band->row;
  // The hardware does not follow rows this far apart, so each box fetches its share of the next block.
  const bool fetches = pitch > kWidePitch && used < kWidePitch && 2 * band->band * used >= pitch &&
                       (tuning.software_prefetch || (band->shares_dst && rows == 1));
  const int64_t share = fetches ? step * pitch / band->band : 0;
  const int shared = band->shares_dst ? band->dst : band->src;
  const char* start = locate(addresses, wire, shared, band->shares_dst ? band->dst_offset : band->src_offset);
  for (int64_t at = 0; at < outer.extent; at += step)
    for (const Box* box = band; box < band + band->band; ++box) {
      char* dst = locate(addresses, wire, box->dst, box->dst_offset);
      if (!dst) continue;
      if (fetches && at + step < outer.extent) fetch(start, (at + step) * pitch + (box - band) * share, share);
      std::copy_n(dims_.data() + box->first_dim, box->ndim, dims);
      dims[0].extent = std::min(step, outer.extent - at);
      copy_simple(dst + at * dims[0].dst, locate(addresses, wire, box->src, box->src_offset) + at * dims[0].src,
                  box->from, box->to, box->row, dims, box->ndim, false);
    }
}

// Handles a band in which every box gives at least a cache line to each row of the tensor that they fill.
bool CopyTable::copy_band_by_rows(const Box* band, Addresses addresses, char* wire, bool non_temporal) const {
  auto all_have_rows = [&](int64_t bytes) {
    return std::all_of(band, band + band->band, [&](const Box& box) { return box.is_rows_of(bytes); });
  };
  if (!band->shares_dst || !all_have_rows(64)) return false;
  thread_local std::vector<Columns> columns;
  columns.clear();
  for (const Box* box = band; box < band + band->band; ++box)
    if (char* dst = locate(addresses, wire, box->dst, box->dst_offset))
      columns.push_back({dst, locate(addresses, wire, box->src, box->src_offset), box->row, dims_[box->first_dim].src});
  const Dim rows = dims_[band->first_dim];
  if (!all_have_rows(kLongRow)) return loops.move_columns(columns.data(), columns.size(), rows.extent, rows.dst), true;
  MoveList list(loops.move, non_temporal);
  for (int64_t row = 0; row < rows.extent; ++row)
    for (const Columns& some : columns)
      list.add(some.dst + row * rows.dst, some.src + row * some.src_pitch, some.bytes);
  list.flush(!wire);
  return true;
}

// Handles a band in which every box is a dense strand that gives one word to each row of the shared tensor.
bool CopyTable::weave_band(const Box* band, Addresses addresses, char* wire, bool non_temporal) const {
  const bool weaving = band->shares_dst;
  const int64_t size = band->row, start = weaving ? band->dst_offset : band->src_offset;
  for (int j = 0; j < band->band; ++j) {
    const Box& box = band[j];
    Dim dim = dims_[box.first_dim];
    if (box.ndim != 1 || box.row != size || !is_word(size) || !(box.from == box.to) ||
        (weaving ? dim.src : dim.dst) != size || (weaving ? box.dst_offset : box.src_offset) != start + j * size)
      return false;
  }
  Dim dim = dims_[band->first_dim];
  char *woven = locate(addresses, wire, weaving ? band->dst : band->src, start), *strands[kMaxStrands];
  for (int first = 0; woven && first < band->band; first += kMaxStrands) {
    int some = std::min(kMaxStrands, band->band - first);
    for (int j = 0; j < some; ++j) {
      const Box& box = band[first + j];
      strands[j] = locate(addresses, wire, weaving ? box.src : box.dst, weaving ? box.src_offset : box.dst_offset);
    }
    (weaving ? loops.weave : loops.unweave)(woven + first * size, weaving ? dim.dst : dim.src, strands, some,
                                            dim.extent, size, non_temporal);
  }
  return true;
}

// Handles a band that would be woven if its strands were dense: a block of each is packed first.
bool CopyTable::pack_and_weave_band(const Box* band, Addresses addresses, char* wire, bool non_temporal) const {
  const int64_t size = band->row, pitch = dims_[band->first_dim + band->ndim - 1].dst;
  if (!band->shares_dst || !is_word(size) || pitch < size * band->band) return false;
  if (size >= 8 && (band->band > kFewStrands || !tuning.tiles_wide_words)) return false;
  for (int j = 0; j < band->band; ++j) {
    const Box& box = band[j];
    if (box.row != size || !(box.from == box.to) || box.dst_offset != band->dst_offset + j * size) return false;
    int64_t stride = pitch;
    for (int axis = box.ndim; axis--; stride *= dims_[box.first_dim + axis].extent)
      if (dims_[box.first_dim + axis].dst != stride) return false;
  }
  const Dim outer = dims_[band->first_dim];
  const int64_t words = outer.dst / pitch, most = std::min(kMaxStrands, band->band), slice = words * size * most;
  const int64_t least = std::abs(outer.src) < 64 ? 128 / size : 1;  // whole lines of a transposed source
  const int64_t block = tuning.software_prefetch ? kPacked : kPackedUnaided;
  const int64_t step = std::min(outer.extent, std::max(least, block / slice)), room = step * words * size + 64;
  if (step * slice > kMostPacked) return false;
  thread_local std::vector<char> packed;
  packed.resize(std::max<size_t>(packed.size(), most * room));
  char *woven = locate(addresses, wire, band->dst, band->dst_offset), *strands[kMaxStrands];
  Dim dims[kMaxDims];
  for (int64_t at = 0; woven && at < outer.extent; at += step)
    for (int first = 0; first < band->band; first += kMaxStrands) {
      const int64_t some = std::min(kMaxStrands, band->band - first), count = std::min(step, outer.extent - at);
      for (int j = 0; j < some; ++j) {
        const Box& box = band[first + j];
        const Dim* own = dims_.data() + box.first_dim;
        std::transform(own, own + box.ndim, dims,
                       [&](Dim dim) { return Dim{dim.extent, dim.src, dim.dst / pitch * size}; });
        dims[0].extent = count;
        const char* src = locate(addresses, wire, box.src, box.src_offset) + at * dims[0].src;
        dims[box.ndim] = {size / box.to.size(), box.to.size(), box.to.size()};
        copy_strided(strands[j] = packed.data() + j * room, src, box.from, box.to, dims, box.ndim + 1, false);
      }
      loops.weave(woven + at * outer.dst + first * size, pitch, strands, some, count * words, size, non_temporal);
    }
  return true;
}

}  // namespace distcomm
