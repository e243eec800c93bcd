// Walks the parts of a sum, and the copies in each, as copy/sum_table.h orders them.
#pragma once

#include <algorithm>

#include "copy/sum_table.h"

namespace distcomm::sums {

inline int64_t count_of(const std::vector<Dim>& dims) {
  int64_t count = 1;
  for (Dim dim : dims) count *= dim.extent;
  return count;
}

struct Range {
  int64_t begin, end;
};

// Calls visit(first, copies) for each stretch of the last axis within that range of the axes' row-major order.
template <class Visit>
void each_stretch(const std::vector<Dim>& dims, const char* src, Range range, Visit visit) {
  const Dim last = dims.empty() ? Dim{1, 0, 0} : dims.back();
  if (dims.size() <= 1) return visit(src + range.begin * last.src, Dim{range.end - range.begin, last.src, 0});
  for (int64_t at = range.begin; at < range.end;) {
    int64_t offset = 0, index = at;
    for (auto dim = dims.rbegin(); dim != dims.rend(); index /= dim++->extent) offset += index % dim->extent * dim->src;
    const int64_t count = std::min(range.end - at, last.extent - at % last.extent);
    visit(src + offset, Dim{count, last.src, 0});
    at += count;
  }
}

template <class Visit>
void each_index(const std::vector<Dim>& dims, const char* src, Range range, Visit visit) {
  each_stretch(dims, src, range, [&](const char* first, Dim some) {
    for (int64_t at = 0; at < some.extent; ++at) visit(first + at * some.src);
  });
}

struct Part {
  Range lines, copies;  // the latter within each of those lines
};

template <class Visit>
void each_part(const SumTable& table, Visit visit) {
  const int64_t lines = count_of(table.lines), length = count_of(table.line);
  if (table.parts == 1) return visit(Part{{0, lines}, {0, length}});
  const int64_t across = std::min(table.parts, lines), along = table.parts / across, turns = length / table.subtotals;
  auto start = [&](int64_t cut) { return cut == along ? length : cut * turns / along * table.subtotals; };
  for (int64_t band = 0; band < across; ++band)
    for (int64_t cut = 0; cut < along; ++cut)
      visit(Part{{band * lines / across, (band + 1) * lines / across}, {start(cut), start(cut + 1)}});
}

}  // namespace distcomm::sums
