#include "copy/sum_table.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "copy/adder.h"
#include "copy/sum_parts.h"
#include "loops/tuning.h"

namespace distcomm {
namespace {

using namespace sums;

constexpr int kMostSubtotals = 32;
constexpr int kFewCopies = 4;
constexpr int64_t kShortestRow = 32, kLongRow = 16 << 10;  // bytes, for sums of few copies
constexpr int64_t kLikelyCached = 8 << 20;

// The same axes, with the source strides of a dense array.
void make_dense(const Dim* dims, int ndim, int64_t size, Dim* dense) {
  for (int axis = ndim - 1; axis >= 0; size *= dims[axis--].extent)
    dense[axis] = {dims[axis].extent, size, dims[axis].dst};
}

// Calls add(sums, part) for each part, and adds those sums to `totals`.
template <class Add>
void add_parts(const SumTable& table, char* totals, Box dense, Add add) {
  if (table.parts == 1) return each_part(table, [&](Part part) { add(totals, part); });
  const Adder collecting(dense, table.partial);
  const Scratch scratch(kBlockBytes + kSpare);
  char* const sums = scratch.data;
  each_part(table, [&](Part part) {
    collecting.start(sums);
    add(sums, part);
    collecting.add(totals, sums, {1, 0, 0});
  });
}

// Subtotals that take neighbouring copies, as one more axis of the box. Copies that lie end to end make a longer row.
class Subtotals {
 public:
  Subtotals(Box box, Element partial, Dim neighbours)
      : neighbours_(neighbours),
        dealing_(widened(box, partial.size()), partial),
        collecting_({partial, held_, box.ndim}, partial) {
    dealing_.start(sums_);
  }

  void deal(const char* first, Dim lines, int64_t turns) {
    if (turns == 1) return dealing_.add(sums_, first, lines);
    for (int64_t line = 0; line < lines.extent; ++line)
      dealing_.add(sums_, first + line * lines.src, {turns, neighbours_.extent * neighbours_.src, 0});
  }
  // Leaves them empty.
  void collect(char* totals) { collecting_.add(totals, sums_, {neighbours_.extent, apart_, 0}), dealing_.start(sums_); }

 private:
  Box widened(Box box, int64_t size) {
    const Dim row = box.dims[box.ndim - 1];
    const bool end_to_end = row.src * row.extent == neighbours_.src;
    const int ndim = box.ndim + !end_to_end;
    std::copy_n(box.dims, box.ndim, wide_);
    wide_[ndim - 1] = end_to_end ? Dim{row.extent * neighbours_.extent, row.src, 0} : neighbours_;
    make_dense(wide_, ndim, size, held_);
    held_[box.ndim - 1].extent = row.extent;
    apart_ = end_to_end ? row.extent * size : size;
    return {box.element, wide_, ndim};
  }

  Dim neighbours_, wide_[kMaxDims], held_[kMaxDims];
  int64_t apart_;
  Adder dealing_, collecting_;
  const Scratch scratch_{kBlockBytes + kSpare};
  char* const sums_ = scratch_.data;
};

void add_through_subtotals(const SumTable& table, char* totals, const char* src, Box box, Box dense) {
  const Dim line = table.line.back();
  Subtotals dealt(box, table.partial, {table.subtotals, line.src, 0});
  std::optional<Subtotals> left_over;
  if (const int64_t left = line.extent % table.subtotals) left_over.emplace(box, table.partial, Dim{left, line.src, 0});
  add_parts(table, totals, dense, [&](char* sums, Part part) {
    const int64_t turns = (part.copies.end - part.copies.begin) / table.subtotals;
    const bool leaves_some = left_over && part.copies.end == line.extent;
    each_stretch(table.lines, src + part.copies.begin * line.src, part.lines, [&](const char* first, Dim lines) {
      dealt.deal(first, lines, turns);
      if (leaves_some) left_over->deal(first + turns * table.subtotals * line.src, lines, 1);
    });
    dealt.collect(sums);
    if (leaves_some) left_over->collect(sums);
  });
}

// A line with several axes, which only a strided `grad` has, is dealt out copy by copy.
void add_uneven_lines(const SumTable& table, char* totals, const char* src, Box box, Box dense) {
  const int64_t subtotals = table.subtotals, pitch = dense.dims[0].extent * dense.dims[0].src + kSpare;
  const Adder single(box, table.partial), collecting(dense, table.partial);
  const Scratch scratch(2 * (kBlockBytes + kMostSubtotals * kSpare));
  char* const partials = scratch.data;
  add_parts(table, totals, dense, [&](char* sums, Part part) {
    const int64_t length = part.copies.end - part.copies.begin, left = length % subtotals;
    for (int64_t at = 0; at < subtotals + left; ++at) single.start(partials + at * pitch);
    each_index(table.lines, src, part.lines, [&](const char* first) {
      int64_t copy = 0;
      each_index(table.line, first, part.copies, [&](const char* term) {
        single.add(partials + (copy % subtotals + (copy < length - left ? 0 : subtotals)) * pitch, term, {1, 0, 0});
        ++copy;
      });
    });
    collecting.add(sums, partials, {subtotals + left, pitch, 0});
  });
}

void sum_block(const SumTable& table, char* dst, const char* src, Box box, bool non_temporal) {
  const Dim line = table.line.back();
  const bool in_lanes = loops_for(box.element).lines && table.lines.size() <= 1 && table.line.size() == 1 &&
                        line.src == box.element.size() && (table.subtotals == 8 || table.subtotals == kMostSubtotals);
  Dim dims[kMaxDims];
  make_dense(box.dims, box.ndim, table.partial.size(), dims);
  const Box dense{table.partial, dims, box.ndim};
  const Scratch scratch(kBlockBytes + kSpare);
  char* const totals = scratch.data;
  line.extent ? clear_sums(totals, table.partial, dims[0].extent * dims[0].src)
              : void(memset(totals, 0, kBlockBytes + kSpare));
  if (table.subtotals == 1) {
    const Adder adder(box, table.partial);
    add_parts(table, totals, dense, [&](char* sums, Part part) {
      each_stretch(table.line, src, part.copies,
                   [&](const char* first, Dim copies) { adder.add(sums, first, copies); });
    });
  } else if (in_lanes) {
    const Adder adder(box, table.partial, true);
    each_part(table, [&](Part part) {
      each_stretch(table.lines, src + part.copies.begin * line.src, part.lines, [&](const char* first, Dim lines) {
        adder.add_in_lanes(totals, first, lines, part.copies.end - part.copies.begin, table.subtotals);
      });
    });
  } else {
    (table.line.size() == 1 ? add_through_subtotals : add_uneven_lines)(table, totals, src, box, dense);
  }
  copy_strided(dst, totals, table.partial, table.run.to, dims, box.ndim, non_temporal);
}

// A few copies of dense rows are read side by side and summed straight into the result. Returns false for other sums.
bool sum_few_copies(const SumTable& table, char* dst, const char* src, bool non_temporal) {
  const Run& run = table.run;
  if (table.subtotals != 1 || !(run.from == run.to) || run.from.swapped() || run.dims.empty()) return false;
  const int outer = run.dims.size() - 1;
  const Dim row = run.dims[outer], rows = outer ? run.dims[outer - 1] : Dim{1, 0, 0};
  const int64_t bytes = row.extent * run.from.size();
  const int64_t copies = count_of(table.line);
  if (copies < 2 || copies > kFewCopies || row.src != run.from.size() || row.dst != row.src || bytes < kShortestRow)
    return false;

  const Folds folds = loops.find_fold(Op::sum, run.from.number(), run.to.number());
  if (!folds.rows) return false;
  const bool by_rows = bytes < kLongRow || (!non_temporal && !tuning.software_prefetch);
  // The processor loses track of copies that take turns within a page.
  const bool prefetches = bytes < kLongRow && table.bytes() > kLikelyCached;
  for_each_index(run.dims.data(), by_rows ? std::max(outer - 1, 0) : outer, [&](int64_t s, int64_t d) {
    const char *sources[kFewCopies], **next = sources;
    for_each_index(table.line.data(), table.line.size(), [&](int64_t offset, int64_t) { *next++ = src + s + offset; });
    by_rows ? folds.rows(dst + d, sources, copies, bytes, rows, prefetches)
            : folds.plain({&row.extent, 1}, {{dst + d}, sources, (int)copies, 1, non_temporal});
  });
  return true;
}

}  // namespace

int64_t SumTable::bytes() const {
  auto elements = [](const std::vector<Dim>& dims) {
    int64_t count = 1;
    for (Dim dim : dims) count *= dim.src ? dim.extent : 1;
    return count;
  };
  return elements(run.dims) * (run.to.size() + elements(lines) * elements(line) * run.from.size());
}

void SumTable::sum(Addresses addresses, bool non_temporal) const {
  if (!addresses[run.dst]) return;
  char* dst = addresses[run.dst] + run.dst_offset;
  const char* src = addresses[run.src] + run.src_offset;
  if (sum_few_copies(*this, dst, src, non_temporal)) return;
  std::vector<Dim> dims = run.dims;
  dims.insert(dims.begin(), {1, 0, 0});
  // A block is a stretch of axis `cut` with all of the axes inside it.
  int cut = dims.size() - 1;
  const int64_t most = kBlockBytes / partial.size() / subtotals;
  int64_t inside = 1;
  const bool long_rows = dims.back().src == run.from.size() && dims.back().extent >= kWorthReadingInPlace &&
                         !loops.find_sums(run.from.number()).copies;
  for (; cut > 0 && !long_rows && inside * dims[cut].extent <= most; --cut) inside *= dims[cut].extent;
  const Dim whole = dims[cut];
  const int64_t step = most / inside;
  for_each_index(dims.data(), cut, [&](int64_t s, int64_t d) {
    for (int64_t at = 0; at < whole.extent; at += step) {
      dims[cut].extent = std::min(step, whole.extent - at);
      sum_block(*this, dst + d + at * whole.dst, src + s + at * whole.src,
                {run.from, &dims[cut], (int)dims.size() - cut}, non_temporal);
    }
  });
}

}  // namespace distcomm
