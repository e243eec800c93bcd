#include "sum_table.h"

#include <algorithm>
#include <cstring>

#include "instruction_set.h"
#include "processor.h"
#include "strided_copy.h"

namespace distcomm {
namespace {

constexpr int64_t kBlockBytes = 16 << 10;  // of totals, summed at a time
constexpr int kSpare = kMostLanes * sizeof(double);  // the loops may run past the totals
constexpr int64_t kGathered = 64 << 10;    // bytes of copies that are made dense at a time
constexpr int kMostSubtotals = 32;
constexpr int kMaxSources = 256;           // copies to one fold
constexpr int64_t kWorthReadingInPlace = 64;
constexpr int64_t kPassBytes = 4 << 10, kPassCopies = 4;  // a pass adds the copies within the first, or at least the second
constexpr int kFewCopies = 4;
constexpr int64_t kShortestRow = 32, kLongRow = 16 << 10;  // bytes, for sums of few copies
constexpr int64_t kLikelyCached = 8 << 20;

AddCopies* loop_for(Element element) { return element.swapped() ? nullptr : loops.find_add_copies(element.number()); }

// A box of elements. The source strides of `dims` lead through it.
struct Box {
  Element element;
  const Dim* dims;
  int ndim;
};

// Adds copies of a box to its running sums, which are dense and in the partial type.
class Adder {
 public:
  Adder(Box box, Element partial, int subtotals = 1)
      : box_(box), partial_(partial), subtotals_(subtotals), loop_(loop_for(box.element)) {
    for (int axis = 0; axis < box.ndim; ++axis) count_ *= box.dims[axis].extent;
    if (!loop_) return;
    const Dim row = box.dims[box.ndim - 1];
    if (row.src == box.element.size() && row.extent >= kMostLanes && subtotals == 1) length_ = row.extent;
    int64_t* next = offsets_;
    const int64_t apiece = row.extent / length_;  // offsets for each row of the box
    for_each_index(box.dims, box.ndim - 1, [&](int64_t offset, int64_t) {
      for (int64_t at = 0; at < apiece; ++at) next[at] = offset + at * row.src;
      next += apiece;
    });
    std::fill_n(next, kMostLanes, 0);
  }

  // Adding to -0 changes nothing, whereas +0 would turn a sum of -0 into +0.
  void start(char* totals) const {
    const int64_t bytes = count_ * partial_.size() + kSpare;
    if (partial_.number() < Number::f32)
      memset(totals, 0, bytes);
    else if (partial_.number() == Number::f32 || partial_.number() == Number::c64)
      std::fill_n((float*)totals, bytes / sizeof(float), -0.f);
    else
      std::fill_n((double*)totals, bytes / sizeof(double), -0.);
  }

  void add(char* totals, const char* src, Dim copies) const {
    if (!loop_) return add_by_folds(totals, src, copies);
    const int64_t step = subtotals_ > 1 ? copies.extent : std::max(kPassCopies, kPassBytes / std::max<int64_t>(1, std::abs(copies.src)));
    for (int64_t at = 0; at < copies.extent; at += step)
      loop_(totals, src + at * copies.src, offsets_, count_ / length_, length_, {std::min(step, copies.extent - at), copies.src, 0},
            subtotals_);
  }

 private:
  // Copies are first made dense in the partial type, unless they are so already.
  void add_by_folds(char* totals, const char* src, Dim copies) const {
    Dim gather[kMaxDims];
    int64_t bytes = partial_.size();
    bool in_place = box_.element == partial_ && count_ >= kWorthReadingInPlace;
    for (int axis = box_.ndim - 1; axis >= 0; bytes *= box_.dims[axis--].extent) {
      gather[axis + 1] = {box_.dims[axis].extent, box_.dims[axis].src, bytes};
      in_place = in_place && (box_.dims[axis].extent == 1 || box_.dims[axis].src == bytes);
    }
    const int64_t step = in_place ? kPassCopies : std::min<int64_t>(kMaxSources, kGathered / bytes);
    Fold* fold = loops.find_fold(Op::sum, partial_.number(), partial_.number()).plain;
    alignas(64) char gathered[kGathered];
    const char* sources[kMaxSources + 1];
    sources[0] = totals;
    for (int64_t at = 0; at < copies.extent; at += step, src += step * copies.src) {
      const int some = std::min(step, copies.extent - at);
      gather[0] = {some, copies.src, bytes};
      if (!in_place) copy_strided(gathered, src, box_.element, partial_, gather, box_.ndim + 1, false);
      for (int j = 0; j < some; ++j) sources[1 + j] = in_place ? src + j * copies.src : gathered + j * bytes;
      fold({&count_, 1}, {{totals}, sources, (int)some + 1});
    }
  }

  Box box_;
  Element partial_;
  int subtotals_;
  AddCopies* loop_;
  int64_t count_ = 1, length_ = 1;
  int64_t offsets_[kBlockBytes / sizeof(float) + kMostLanes];
};

// The same axes, with the source strides of a dense array.
void make_dense(const Dim* dims, int ndim, int64_t size, Dim* dense) {
  for (int axis = ndim - 1; axis >= 0; size *= dims[axis--].extent) dense[axis] = {dims[axis].extent, size, dims[axis].dst};
}

template <class Visit>
void each_line(const SumTable& table, const char* src, Visit visit) {
  for_each_index(table.lines.data(), table.lines.size(), [&](int64_t outer, int64_t) { visit(src + outer); });
}

// The subtotals are one more axis of the box. Copies that lie end to end make it part of a longer row.
void add_through_subtotals(const SumTable& table, char* totals, const char* src, Box box, const Adder& single) {
  const int64_t subtotals = table.subtotals, size = table.partial.size();
  const Dim line = table.line.back(), row = box.dims[box.ndim - 1];
  const bool end_to_end = row.src * row.extent == line.src;
  const int ndim = box.ndim + !end_to_end;
  Dim wide[kMaxDims], held[kMaxDims];
  std::copy_n(box.dims, box.ndim, wide);
  wide[ndim - 1] = end_to_end ? Dim{row.extent * subtotals, row.src, 0} : Dim{subtotals, line.src, 0};
  make_dense(wide, ndim, size, held);
  held[box.ndim - 1].extent = row.extent;
  const Adder dealing({box.element, wide, ndim}, table.partial), collecting({table.partial, held, box.ndim}, table.partial);
  const int64_t turns = line.extent / subtotals;
  alignas(64) char partials[kBlockBytes + kSpare];
  each_line(table, src, [&](const char* first) {
    dealing.start(partials);
    dealing.add(partials, first, {turns, subtotals * line.src, 0});
    collecting.add(totals, partials, {subtotals, end_to_end ? row.extent * size : size, 0});
    single.add(totals, first + turns * subtotals * line.src, {line.extent % subtotals, line.src, 0});
  });
}

// A line with several axes, which only a strided `grad` has, is dealt out copy by copy.
void add_uneven_lines(const SumTable& table, char* totals, const char* src, const Dim* dense, int ndim, const Adder& single) {
  const int64_t bytes = dense[0].extent * dense[0].src, subtotals = table.subtotals;
  int64_t length = 1;
  for (Dim dim : table.line) length *= dim.extent;
  const int64_t dealt = length - length % subtotals, pitch = bytes + kSpare;
  const Adder collecting({table.partial, dense, ndim}, table.partial);
  alignas(64) char partials[kBlockBytes + kMostSubtotals * kSpare];
  each_line(table, src, [&](const char* first) {
    for (int64_t at = 0; at < subtotals; ++at) single.start(partials + at * pitch);
    int64_t copy = 0;
    for_each_index(table.line.data(), table.line.size(), [&](int64_t offset, int64_t) {
      single.add(copy < dealt ? partials + copy % subtotals * pitch : totals, first + offset, {1, 0, 0});
      if (++copy == dealt) collecting.add(totals, partials, {subtotals, pitch, 0});
    });
  });
}

void sum_block(const SumTable& table, char* dst, const char* src, Box box, bool streaming) {
  const Dim line = table.line.back();
  const bool in_lanes = loop_for(box.element) && table.line.size() == 1 && line.src == box.element.size() &&
                        (table.subtotals == 8 || table.subtotals == kMostSubtotals);
  const Adder adder(box, table.partial, in_lanes ? table.subtotals : 1);
  Dim dense[kMaxDims];
  make_dense(box.dims, box.ndim, table.partial.size(), dense);
  alignas(64) char totals[kBlockBytes + kSpare];
  line.extent ? adder.start(totals) : void(memset(totals, 0, sizeof totals));
  if (table.subtotals == 1 || in_lanes)
    each_line(table, src, [&](const char* first) { adder.add(totals, first, line); });
  else if (table.line.size() == 1)
    add_through_subtotals(table, totals, src, box, adder);
  else
    add_uneven_lines(table, totals, src, dense, box.ndim, adder);
  copy_strided(dst, totals, table.partial, table.run.to, dense, box.ndim, streaming);
}

// A few copies of dense rows are read side by side and summed straight into the result. Returns false for other sums.
bool sum_few_copies(const SumTable& table, char* dst, const char* src, bool streaming) {
  const Run& run = table.run;
  if (table.subtotals != 1 || !(run.from == run.to) || run.from.swapped() || run.dims.empty()) return false;
  const int outer = run.dims.size() - 1;
  const Dim row = run.dims[outer], rows = outer ? run.dims[outer - 1] : Dim{1, 0, 0};
  const int64_t bytes = row.extent * run.from.size();
  int64_t copies = 1;
  for (const auto* dims : {&table.lines, &table.line})
    for (Dim dim : *dims) copies *= dim.extent;
  if (copies < 2 || copies > kFewCopies || row.src != run.from.size() || row.dst != row.src || bytes < kShortestRow) return false;

  const Folds folds = loops.find_fold(Op::sum, run.from.number(), run.to.number());
  if (!folds.rows) return false;
  const bool by_rows = bytes < kLongRow || (!streaming && !long_runs_need_prefetches());
  // The processor loses track of copies that take turns within a page.
  const bool prefetches = bytes < kLongRow && table.bytes() > kLikelyCached;
  for_each_index(run.dims.data(), by_rows ? std::max(outer - 1, 0) : outer, [&](int64_t s, int64_t d) {
    const char *sources[kFewCopies], **next = sources;
    each_line(table, src + s, [&](const char* first) {
      for_each_index(table.line.data(), table.line.size(), [&](int64_t offset, int64_t) { *next++ = first + offset; });
    });
    by_rows ? folds.rows(dst + d, sources, copies, bytes, rows, prefetches)
            : folds.plain({&row.extent, 1}, {{dst + d}, sources, (int)copies, 1, streaming});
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

void SumTable::sum(Addresses addresses, bool streaming) const {
  if (!addresses[run.dst]) return;
  char* dst = addresses[run.dst] + run.dst_offset;
  const char* src = addresses[run.src] + run.src_offset;
  if (sum_few_copies(*this, dst, src, streaming)) return;
  std::vector<Dim> dims = run.dims;
  dims.insert(dims.begin(), {1, 0, 0});
  // A block is a stretch of axis `cut` with all of the axes inside it.
  int cut = dims.size() - 1;
  const int64_t most = kBlockBytes / partial.size() / subtotals;
  int64_t inside = 1;
  const bool long_rows = dims.back().src == run.from.size() && dims.back().extent >= kWorthReadingInPlace &&
                         !loops.find_add_copies(run.from.number());
  for (; cut > 0 && !long_rows && inside * dims[cut].extent <= most; --cut) inside *= dims[cut].extent;
  const Dim whole = dims[cut];
  const int64_t step = most / inside;
  for_each_index(dims.data(), cut, [&](int64_t s, int64_t d) {
    for (int64_t at = 0; at < whole.extent; at += step) {
      dims[cut].extent = std::min(step, whole.extent - at);
      sum_block(*this, dst + d + at * whole.dst, src + s + at * whole.src, {run.from, &dims[cut], (int)dims.size() - cut},
                streaming);
    }
  });
}

}  // namespace distcomm
