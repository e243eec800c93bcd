// Running sums of a cache-sized box of elements, for sum_table.cpp.
#pragma once

#include <algorithm>
#include <cstring>

#include "copy/strided_copy.h"
#include "loops/instruction_set.h"
#include "loops/scratch.h"

namespace distcomm::sums {

constexpr int64_t kBlockBytes = 16 << 10;            // of totals, summed at a time
constexpr int kSpare = kMostLanes * sizeof(double);  // the loops may run past the totals
constexpr int64_t kGathered = 64 << 10;              // bytes of copies that are made dense at a time
constexpr int kMaxSources = 256;                     // copies to one fold
constexpr int64_t kWorthReadingInPlace = 64;
constexpr int64_t kPassBytes = 4 << 10,
                  kPassCopies = 4;  // a pass adds the copies within the first, or at least the second

inline Sums loops_for(Element element) { return element.swapped() ? Sums{} : loops.find_sums(element.number()); }

// Adding to -0 changes nothing, whereas +0 would turn a sum of -0 into +0.
inline void clear_sums(char* sums, Element partial, int64_t bytes) {
  if (partial.number() < Number::f32)
    memset(sums, 0, bytes + kSpare);
  else if (partial.number() == Number::f32 || partial.number() == Number::c64)
    std::fill_n((float*)sums, (bytes + kSpare) / sizeof(float), -0.f);
  else
    std::fill_n((double*)sums, (bytes + kSpare) / sizeof(double), -0.);
}

// A box of elements. The source strides of `dims` lead through it.
struct Box {
  Element element;
  const Dim* dims;
  int ndim;
};

// Adds copies of a box to its running sums, which are dense and in the partial type.
class Adder {
 public:
  Adder(Box box, Element partial, bool in_lanes = false)
      : box_(box), partial_(partial), loops_(loops_for(box.element)) {
    for (int axis = 0; axis < box.ndim; ++axis) count_ *= box.dims[axis].extent;
    if (!loops_.copies) return;
    const Dim row = box.dims[box.ndim - 1];
    if (row.src == box.element.size() && row.extent >= kMostLanes && !in_lanes) length_ = row.extent;
    int64_t* next = offsets_;
    const int64_t apiece = row.extent / length_;  // offsets for each row of the box
    for_each_index(box.dims, box.ndim - 1, [&](int64_t offset, int64_t) {
      for (int64_t at = 0; at < apiece; ++at) next[at] = offset + at * row.src;
      next += apiece;
    });
    std::fill_n(next, kMostLanes, 0);
  }

  void start(char* totals) const { clear_sums(totals, partial_, count_ * partial_.size()); }

  void add(char* totals, const char* src, Dim copies) const {
    if (!loops_.copies) return add_by_folds(totals, src, copies);
    const int64_t step = std::max(kPassCopies, kPassBytes / std::max<int64_t>(1, std::abs(copies.src)));
    for (int64_t at = 0; at < copies.extent; at += step)
      loops_.copies(totals, src + at * copies.src, offsets_, count_ / length_, length_,
                    {std::min(step, copies.extent - at), copies.src, 0});
  }

  void add_in_lanes(char* totals, const char* src, Dim lines, int64_t copies, int subtotals) const {
    loops_.lines(totals, src, offsets_, count_, lines, copies, subtotals);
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
    const Scratch scratch(kGathered);
    char* const gathered = scratch.data;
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
  Sums loops_;
  int64_t count_ = 1, length_ = 1;
  const Scratch scratch_{(kBlockBytes / sizeof(float) + kMostLanes) * sizeof(int64_t)};
  int64_t* const offsets_ = (int64_t*)scratch_.data;
};

}  // namespace distcomm::sums
