#include "copy/copy_table.h"

#include <algorithm>

#include "copy/strided_copy.h"
#include "loops/instruction_set.h"
#include "loops/move_list.h"

namespace distcomm {

void CopyTable::add_pieces(Run run) {
  int64_t row = run.to.size();
  for (size_t axis = 1; axis < run.dims.size(); ++axis) row *= run.dims[axis].extent;
  int64_t longest = 0;
  for (const Piece& piece : run.pieces) bytes_ += 2 * piece.extent * row, longest = std::max(longest, piece.extent);
  pieced_.push_back({std::move(run), longest});
}

void CopyTable::add(const Run& run, int64_t src_offset, int64_t dst_offset, const Dim* dims, int ndim) {
  Dim simple[kMaxDims];
  Box box{run.src, run.dst, src_offset, dst_offset, 0, run.from, run.to, (int)dims_.size(), 0};
  box.ndim = simplify(dims, ndim, run.from, run.to, simple, box.row);
  dims_.insert(dims_.end(), simple, simple + box.ndim);
  int64_t written = box.row, read = box.row;
  for (int axis = 0; axis < box.ndim; ++axis)
    written *= simple[axis].extent, read *= simple[axis].src ? simple[axis].extent : 1;
  bytes_ += read + written;
  join_band(box);
  boxes_.push_back(box);
}

void CopyTable::clear() {
  boxes_.clear();
  dims_.clear();
  bytes_ = 0;
}

void CopyTable::copy(Addresses addresses, char* wire, bool non_temporal) const {
  MoveList dense(loops.move, non_temporal);
  // A table for the wire is one chunk of more, and so says nothing of where the data is.
  const bool by_memcpy = !wire && !non_temporal && bytes_ <= kCachedCopy;
  for (size_t at = 0; at < boxes_.size(); at += boxes_[at].band) {
    const Box& box = boxes_[at];
    if (by_memcpy && copy_band_by_memcpy(&box, addresses)) continue;
    if (box.band > 1) {
      if (!weave_band(&box, addresses, wire, non_temporal) &&
          !pack_and_weave_band(&box, addresses, wire, non_temporal) &&
          !copy_band_by_rows(&box, addresses, wire, non_temporal))
        copy_band(&box, addresses, wire);
    } else if (char* dst = locate(addresses, wire, box.dst, box.dst_offset)) {
      const char* src = locate(addresses, wire, box.src, box.src_offset);
      if (!box.ndim && box.from == box.to)
        dense.add(dst, src, box.row);
      else
        copy_simple(dst, src, box.from, box.to, box.row, dims_.data() + box.first_dim, box.ndim, non_temporal);
    }
  }
  dense.flush(!wire);
  if (!pieced_.empty()) copy_pieces(addresses, non_temporal);
}

// Strided runs go last, since the dense ones may write past their own pieces.
void CopyTable::copy_pieces(Addresses addresses, bool non_temporal) const {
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
      non_temporal = non_temporal && row >= 64 && row % 4 == 0;  // no line may be written both ways
    } else {
      strided.push_back(&run);
    }
  }
  loops.move_pieces(dense.data(), dense.size(), non_temporal && strided.empty());
  for (const Run* run : strided) {
    std::copy(run->dims.begin(), run->dims.end(), dims);
    for (const Piece& piece : run->pieces) {
      dims[0].extent = piece.extent;
      if (piece.extent)
        copy_strided(addresses[run->dst] + run->dst_offset + piece.dst,
                     addresses[run->src] + run->src_offset + piece.src, run->from, run->to, dims, run->dims.size(),
                     false);
    }
  }
}

}  // namespace distcomm
