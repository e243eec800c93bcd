#include "plan/links.h"

#include "copy/clip.h"

namespace distcomm {
namespace {

// A tensor's axes merged, with its strides on both sides.
Dims merged(const Axis* axes, int ndim) {
  Dims dims;
  for (int axis = 0; axis < ndim; ++axis) dims.add({axes[axis].extent, axes[axis].stride, axes[axis].stride});
  return dims;
}

// From a tensor to elements that are `step` apart, or the other way round.
Dims with_flat(const Axis* axes, int ndim, int64_t step, Side flat_side) {
  int64_t strides[kMaxDims];
  for (int axis = ndim; axis--; step *= axes[axis].extent) strides[axis] = step;
  Dims dims;
  for (int axis = 0; axis < ndim; ++axis) {
    const auto [extent, stride] = axes[axis];
    dims.add(flat_side == kTarget ? Dim{extent, stride, strides[axis]} : Dim{extent, strides[axis], stride});
  }
  return dims;
}

// Walks two shapes with the same number of elements together, if each axis of one divides the other's, or the reverse.
bool reshape(Dims source, Dims target, Dims& both) {
  Dim inner_first[kMaxDims];
  int count = 0;
  while (source.count) {
    Dim &from = source.at[source.count - 1], &to = target.at[target.count - 1];
    const int64_t extent = std::min(from.extent, to.extent);
    if (from.extent % extent || to.extent % extent) return false;
    inner_first[count++] = {extent, from.src, to.dst};
    from.extent /= extent, from.src *= extent, source.count -= from.extent == 1;
    to.extent /= extent, to.dst *= extent, target.count -= to.extent == 1;
  }
  while (count) both.add(inner_first[--count]);
  return true;
}

// Works out a link's runs from the part to the whole, and turns them round if the link goes the other way.
class LinkWriter {
 public:
  LinkWriter(const Link& link, const RunVisitor& visit)
      : link_(link),
        part_(*link.part),
        whole_(*link.whole),
        axes_(link.walk ? link.walk : part_.axes),
        ndim_(link.walk ? link.walk_ndim : part_.ndim),
        visit_(visit) {}

  void write() {
    if (!part_.numel || !whole_.numel) return;
    link_.sequence_starts ? by_sequences() : link_.axis == kByNumel ? by_numel() : along_axis();
  }

 private:
  void along_axis() {
    const bool stacked = ndim_ < whole_.ndim;
    Dims dims;
    for (int axis = 0; axis < ndim_; ++axis)
      dims.add({axes_[axis].extent, axes_[axis].stride, whole_.axes[axis + (stacked && axis >= link_.axis)].stride});
    emit(0, link_.start * whole_.axes[link_.axis].stride, dims);
  }

  void by_numel() {
    if (const auto step = flat_stride(whole_)) {
      Dims dims = with_flat(axes_, ndim_, *step, kTarget);
      return emit(0, link_.start * *step, dims);
    }
    const int64_t numel = link_.walk ? whole_.numel : part_.numel;
    if (Dims dims; numel == whole_.numel && reshape(merged(axes_, ndim_), merged(whole_.axes, whole_.ndim), dims))
      return emit(0, 0, dims);
    const auto step = flat_stride(axes_, ndim_, part_.size());
    if (!step) throw NeedsDenseCopy{};
    // The source counts the whole's elements for the clip, and is then scaled to the part's step.
    const Dims counted = with_flat(whole_.axes, whole_.ndim, 1, kSource);
    clip(counted.at, counted.count, kSource, 1, -link_.start, 0, numel,
         [&](int64_t element, int64_t offset, const Dim* box, int ndim) {
           Dims dims;
           for (int axis = 0; axis < ndim; ++axis) dims.add({box[axis].extent, box[axis].src * *step, box[axis].dst});
           emit(element * *step, offset, dims);
         });
  }

  void by_sequences() {
    const Dim rows{axes_[0].extent, axes_[0].stride, whole_.axes[0].stride};
    Dims within, dims;
    for (int axis = 1; axis < ndim_; ++axis)
      within.add({axes_[axis].extent, axes_[axis].stride, whole_.axes[axis].stride});
    add_words(within);
    dims.at[0] = rows;  // It stays an axis of its own, since the pieces cut it.
    dims.count = std::copy_n(within.at, within.count, dims.at + 1) - dims.at;
    const Offsets& offsets = *part_.offsets;
    std::vector<Piece> pieces(offsets.sequences);
    for (int64_t at = 0; at < offsets.sequences; ++at)
      pieces[at] = {offsets.at[at + 1] - offsets.at[at], offsets.at[at] * rows.src,
                    link_.sequence_starts[at] * rows.dst};
    emit(0, 0, dims, std::move(pieces));
  }

  // An element that the engines have no loops for is copied as an innermost axis of words.
  void add_words(Dims& dims) const {
    const int word = part_.element().size();
    if (part_.size() > word) dims.add({part_.dtype->words(), word, word});
  }

  void emit(int64_t in_part, int64_t in_whole, Dims& dims, std::vector<Piece> pieces = {}) {
    if (!link_.sequence_starts) add_words(dims);
    Run run{part_.slot,       whole_.slot, part_.offset + in_part, whole_.offset + in_whole, part_.element(),
            whole_.element(), {},          std::move(pieces)};
    if (link_.part_side == kTarget) {
      std::swap(run.src, run.dst), std::swap(run.src_offset, run.dst_offset), std::swap(run.from, run.to);
      for (int axis = 0; axis < dims.count; ++axis) std::swap(dims.at[axis].src, dims.at[axis].dst);
      for (Piece& piece : run.pieces) std::swap(piece.src, piece.dst);
      run.pieces_moved_on = kSource;
    }
    visit_(run, dims.at, dims.count);
  }

  const Link& link_;
  const View &part_, &whole_;
  const Axis* axes_;
  const int ndim_;
  const RunVisitor& visit_;
};

// Factors an axis that steps across `boundary` bytes into one above it and one below.
int split_at(const Dim* dims, int ndim, Side side, int64_t boundary, Dim* split) {
  int count = 0;
  for (int axis = 0; axis < ndim; ++axis) {
    Dim dim = dims[axis];
    const int64_t stride = stride_on(dim, side);
    const int64_t below = stride > 0 && stride < boundary && boundary < stride * dim.extent ? boundary / stride : 0;
    if (below > 1 && dim.extent % below == 0) {
      split[count++] = {dim.extent / below, dim.src * below, dim.dst * below};
      dim.extent = below;
    }
    split[count++] = dim;
  }
  return count;
}

}  // namespace

std::optional<int64_t> flat_stride(const Axis* axes, int ndim, int size) {
  std::optional<int64_t> step;
  int64_t expected = 0;
  for (int axis = ndim; axis--;) {
    const auto [extent, stride] = axes[axis];
    if (extent == 1) continue;
    if (step && stride != expected) return {};
    if (!step) step = stride;
    expected = stride * extent;
  }
  return step.value_or(size);
}

void for_each_run(const Link& link, const RunVisitor& visit) { LinkWriter(link, visit).write(); }

Run in_order(Run run, const Dim* dims, int ndim, Side side) {
  Dim sorted[kMaxDims];
  const auto wider = [&](Dim a, Dim b) { return std::abs(stride_on(a, side)) > std::abs(stride_on(b, side)); };
  for (int axis = 0; axis < ndim;
       ++axis) {  // It keeps equal strides in order, and unlike stable_sort allocates nothing.
    Dim dim = dims[axis];
    if (stride_on(dim, side) < 0) {
      run.src_offset += (dim.extent - 1) * dim.src, run.dst_offset += (dim.extent - 1) * dim.dst;
      dim = {dim.extent, -dim.src, -dim.dst};
    }
    sorted[axis] = dim;
    std::rotate(std::upper_bound(sorted, sorted + axis, dim, wider), sorted + axis, sorted + axis + 1);
  }
  run.dims = Dims(sorted, ndim).list();
  return run;
}

void narrow(const Run& run, Side side, int64_t row, int64_t extent, int64_t begin, int64_t end,
            std::vector<Run>& runs) {
  const int64_t block = row * extent, kept = (end - begin) * row;
  const int size = run.element(side).size();
  Dim halfway[kMaxDims], dims[kMaxDims];
  const int ndim = split_at(halfway, split_at(run.dims.data(), run.dims.size(), side, block, halfway), side, row, dims);
  // The axes before `along` step from block to block, and those from `inner` on stay within a row.
  int along = 0;
  while (along < ndim && stride_on(dims[along], side) >= block) ++along;
  int inner = along;
  while (inner < ndim && stride_on(dims[inner], side) >= row) ++inner;
  const int64_t blocks = run.offset(side) / block, within = run.offset(side) % block;
  bool nests = within % row + span_of(dims + inner, ndim - inner, side, size) <= row &&
               within + span_of(dims + along, ndim - along, side, size) <= block;
  for (int axis = 0; axis < inner; ++axis) nests &= stride_on(dims[axis], side) % (axis < along ? block : row) == 0;
  if (!nests) throw NeedsDenseCopy{};

  for (int axis = 0; axis < along; ++axis) stride_on(dims[axis], side) = stride_on(dims[axis], side) / block * kept;
  Run box{run.src, run.dst, run.src_offset, run.dst_offset, run.from, run.to, {}, {}};
  box.offset(side) = within - begin * row;
  clip(dims + along, ndim - along, side, size, box.src_offset, box.dst_offset, kept,
       [&](int64_t src, int64_t dst, const Dim* clipped, int count) {
         Dims all(dims, along);
         all.add(clipped, count);
         Run& added = runs.emplace_back(box);
         added.src_offset = src, added.dst_offset = dst, added.dims = all.list();
         added.offset(side) += blocks * kept;
       });
}

}  // namespace distcomm
