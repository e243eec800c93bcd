#include "sum_table.h"

#include <algorithm>
#include <cstring>

#include "copy_table.h"
#include "instruction_set.h"

namespace distcomm {
namespace {

constexpr int64_t kBlock = 1024;          // elements of the result that are summed at a time
constexpr int64_t kGathered = 32 << 10;   // bytes of copies that are made dense at a time
constexpr int kMaxSources = 256;          // copies to one fold
constexpr int64_t kWorthReadingInPlace = 64;

// Sums one box of at most kBlock elements: copies are gathered densely in the partial type, then folded in order.
void sum_block(char* dst, const char* src, const SumTable& table, const Dim* dims, int ndim) {
  const Element from = table.run.from, partial = table.partial;
  alignas(64) char total[kBlock * 16], gathered[kGathered];
  Dim gather[kMaxDims], scatter[kMaxDims];
  int64_t bytes = partial.size();
  bool dense = from == partial;
  for (int axis = ndim - 1; axis >= 0; bytes *= dims[axis--].extent) {
    gather[axis + 1] = {dims[axis].extent, dims[axis].src, bytes};
    scatter[axis] = {dims[axis].extent, bytes, dims[axis].dst};
    dense = dense && (dims[axis].extent == 1 || dims[axis].src == bytes);
  }
  const int64_t count = bytes / partial.size();
  const bool in_place = dense && count >= kWorthReadingInPlace;
  const int64_t step = in_place ? 8 : std::min<int64_t>(kMaxSources, kGathered / bytes);
  const Dim inner = table.copies.back();
  Fold* fold = loops.find_fold(Op::sum, partial.number(), partial.number());
  const char* sources[kMaxSources + 1] = {total};
  int started = 0;
  for_each_index(table.copies.data(), table.copies.size() - 1, [&](int64_t outer, int64_t) {
    for (int64_t at = 0; at < inner.extent; at += step, started = 1) {
      const char* first = src + outer + at * inner.src;
      int some = std::min(step, inner.extent - at);
      gather[0] = {some, inner.src, bytes};
      if (!in_place) copy_strided(gathered, first, from, partial, gather, ndim + 1, false);
      for (int j = 0; j < some; ++j) sources[1 + j] = in_place ? first + j * inner.src : gathered + j * bytes;
      fold(total, sources + 1 - started, some + started, count, 1, false);
    }
  });
  if (!started) memset(total, 0, bytes);
  copy_strided(dst, total, partial, table.run.to, scatter, ndim, false);
}

}  // namespace

void SumTable::sum(Addresses addresses) const {
  if (!addresses[run.dst]) return;
  char* dst = addresses[run.dst] + run.dst_offset;
  const char* src = addresses[run.src] + run.src_offset;
  std::vector<Dim> dims = run.dims;
  dims.insert(dims.begin(), {1, 0, 0});
  // A block is a stretch of axis `cut` with all of the axes inside it.
  int cut = dims.size() - 1;
  int64_t inside = 1;
  for (; cut > 0 && inside * dims[cut].extent <= kBlock; --cut) inside *= dims[cut].extent;
  const Dim whole = dims[cut];
  const int64_t step = kBlock / inside;
  for_each_index(dims.data(), cut, [&](int64_t s, int64_t d) {
    for (int64_t at = 0; at < whole.extent; at += step) {
      dims[cut].extent = std::min(step, whole.extent - at);
      sum_block(dst + d + at * whole.dst, src + s + at * whole.src, *this, &dims[cut], dims.size() - cut);
    }
  });
}

}  // namespace distcomm
