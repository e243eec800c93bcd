#include "copy_table.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "instruction_set.h"
#include "loops/move_list.h"
#include "processor.h"
#include "strided_copy.h"

namespace distcomm {
namespace {

constexpr int64_t kBandBlock = 32 << 10;  // bytes of the shared tensor that a band fills before it moves on
constexpr int64_t kLongRow = 2048;        // rows this long waste little of their cache lines, and can be streamed
constexpr int64_t kWidePitch = 256;
// What a table may touch for memcpy to beat the loops: with long rows, and with shorter ones that are read again.
constexpr int64_t kCachedTable = 6 << 20, kMemcpyRow = 8 << 10;
constexpr int64_t kNearTable = 1 << 20, kMemcpyRepeatedRow = 512;

// Into the second-level cache. Prefetching never faults, so the bytes may lie past the tensor's end.
void fetch(const char* base, int64_t offset, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch((const char*)((uintptr_t)base + offset + at), 0, 2);
}

// Null for an output that is skipped.
char* locate(Addresses addresses, char* wire, int slot, int64_t offset) {
  char* base = on_wire(slot) ? wire : addresses[slot];
  return base ? base + offset : nullptr;
}

}  // namespace

CopyTable::CopyTable(std::vector<Run> runs) {
  for (Run& run : runs) {
    if (run.pieces.empty()) {
      add(run, run.src_offset, run.dst_offset, run.dims.data(), run.dims.size());
      continue;
    }
    int64_t row = run.to.size();
    for (size_t axis = 1; axis < run.dims.size(); ++axis) row *= run.dims[axis].extent;
    int64_t longest = 0;
    for (const Piece& piece : run.pieces) bytes_ += 2 * piece.extent * row, longest = std::max(longest, piece.extent);
    pieced_.push_back({std::move(run), longest});
  }
}

void CopyTable::add(const Run& run, int64_t src_offset, int64_t dst_offset, const Dim* dims, int ndim) {
  Dim simple[kMaxDims];
  Box box{run.src, run.dst, src_offset, dst_offset, 0, run.from, run.to, (int)dims_.size(), 0};
  box.ndim = simplify(dims, ndim, run.from, run.to, simple, box.row);
  dims_.insert(dims_.end(), simple, simple + box.ndim);
  int64_t written = box.row, read = box.row;
  for (int axis = 0; axis < box.ndim; ++axis) written *= simple[axis].extent, read *= simple[axis].src ? simple[axis].extent : 1;
  bytes_ += read + written;
  join_band(box);
  boxes_.push_back(box);
}

void CopyTable::clear() {
  boxes_.clear();
  dims_.clear();
  bytes_ = 0;
}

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

void CopyTable::copy(Addresses addresses, char* wire, bool streaming) const {
  MoveList dense(loops.move, streaming);
  // A table for the wire is one chunk of more, and so says nothing of where the data is.
  const bool by_memcpy = !wire && !streaming && bytes_ <= kCachedTable && memcpy_is_best_in_cache();
  for (size_t at = 0; at < boxes_.size(); at += boxes_[at].band) {
    const Box& box = boxes_[at];
    if (by_memcpy && copy_band_by_memcpy(&box, addresses)) continue;
    if (box.band > 1) {
      if (!weave_band(&box, addresses, wire, streaming) && !copy_band_by_rows(&box, addresses, wire, streaming))
        copy_band(&box, addresses, wire);
    } else if (char* dst = locate(addresses, wire, box.dst, box.dst_offset)) {
      const char* src = locate(addresses, wire, box.src, box.src_offset);
      if (!box.ndim && box.from == box.to)
        dense.add(dst, src, box.row);
      else
        copy_simple(dst, src, box.from, box.to, box.row, dims_.data() + box.first_dim, box.ndim, streaming);
    }
  }
  dense.flush();
  if (!pieced_.empty()) copy_pieces(addresses, streaming);
}

// Strided runs go last, since the dense ones may write past their own pieces.
void CopyTable::copy_pieces(Addresses addresses, bool streaming) const {
  std::vector<DensePieces> dense;
  std::vector<const Run*> strided;
  Dim dims[kMaxDims];
  for (const auto& [run, longest] : pieced_) {
    if (!addresses[run.dst]) continue;
    int64_t row;
    if (run.from == run.to && !simplify(run.dims.data() + 1, run.dims.size() - 1, run.from, run.to, dims, row) &&
        run.dims[0].src == row && run.dims[0].dst == row) {
      dense.push_back({addresses[run.dst] + run.dst_offset, addresses[run.src] + run.src_offset, run.pieces.data(),
                       (int64_t)run.pieces.size(), row, longest});
      streaming = streaming && row >= 64 && row % 4 == 0;  // no line may be part streamed and part cached
    } else {
      strided.push_back(&run);
    }
  }
  loops.move_pieces(dense.data(), dense.size(), streaming && strided.empty());
  for (const Run* run : strided) {
    std::copy(run->dims.begin(), run->dims.end(), dims);
    for (const Piece& piece : run->pieces) {
      dims[0].extent = piece.extent;
      if (piece.extent)
        copy_strided(addresses[run->dst] + run->dst_offset + piece.dst, addresses[run->src] + run->src_offset + piece.src,
                     run->from, run->to, dims, run->dims.size(), false);
    }
  }
}

// Handles a band, or a single box, whose rows are all long enough.
bool CopyTable::copy_band_by_memcpy(const Box* band, Addresses addresses) const {
  const auto suits = [&](const Box& box) {
    if (box.row < kMemcpyRepeatedRow) return false;
    const Dim* dims = dims_.data() + box.first_dim;
    return box.row >= kMemcpyRow || (bytes_ <= kNearTable && std::any_of(dims, dims + box.ndim, [](Dim dim) { return !dim.src; }));
  };
  if (!std::all_of(band, band + band->band, suits)) return false;
  for (const Box* box = band; box < band + band->band; ++box)
    if (char* dst = locate(addresses, nullptr, box->dst, box->dst_offset)) {
      const char* src = locate(addresses, nullptr, box->src, box->src_offset);
      for_each_index(dims_.data() + box->first_dim, box->ndim, [&](int64_t from, int64_t to) {
        if (dst + to != src + from) memcpy(dst + to, src + from, box->row);
      });
    }
  return true;
}

// Takes the boxes in turn over one block of the shared tensor, which so crosses main memory once.
void CopyTable::copy_band(const Box* band, Addresses addresses, char* wire) const {
  Dim outer = dims_[band->first_dim], dims[kMaxDims];
  int64_t step = std::max<int64_t>(64, kBandBlock / std::abs(band->shares_dst ? outer.dst : outer.src));
  // The hardware does not follow stores this far apart, so each box fetches its share of the next block.
  const bool fetches = band->shares_dst && outer.dst > kWidePitch && 2 * band->band * band->row > outer.dst;
  const int64_t share = fetches ? step * outer.dst / band->band : 0;
  for (int64_t at = 0; at < outer.extent; at += step)
    for (const Box* box = band; box < band + band->band; ++box) {
      char* dst = locate(addresses, wire, box->dst, box->dst_offset);
      if (!dst) continue;
      if (fetches && at + step < outer.extent)
        fetch(dst, band->dst_offset - box->dst_offset + (at + step) * outer.dst + (box - band) * share, share);
      std::copy_n(dims_.data() + box->first_dim, box->ndim, dims);
      dims[0].extent = std::min(step, outer.extent - at);
      copy_simple(dst + at * dims[0].dst, locate(addresses, wire, box->src, box->src_offset) + at * dims[0].src,
                  box->from, box->to, box->row, dims, box->ndim, false);
    }
}

// Handles a band in which every box gives at least a cache line to each row of the tensor that they fill.
bool CopyTable::copy_band_by_rows(const Box* band, Addresses addresses, char* wire, bool streaming) const {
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
  MoveList list(loops.move, streaming);
  for (int64_t row = 0; row < rows.extent; ++row)
    for (const Columns& some : columns) list.add(some.dst + row * rows.dst, some.src + row * some.src_pitch, some.bytes);
  list.flush();
  return true;
}

// Handles a band in which every box is a dense strand that gives one word to each row of the shared tensor.
bool CopyTable::weave_band(const Box* band, Addresses addresses, char* wire, bool streaming) const {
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
    (weaving ? loops.weave : loops.unweave)(woven + first * size, weaving ? dim.dst : dim.src, strands, some, dim.extent,
                                            size, streaming);
  }
  return true;
}

}  // namespace distcomm
