#include "sum_table.h"

#include <algorithm>
#include <cstring>

#include "copy_table.h"
#include "instruction_set.h"

namespace distcomm {
namespace {

constexpr int64_t kBlockBytes = 16 << 10;  // of the result, summed at a time
constexpr int64_t kGathered = 64 << 10;    // bytes of copies that are made dense at a time
constexpr int kMaxSources = 256;           // copies to one fold
constexpr int64_t kWorthReadingInPlace = 64;
constexpr int64_t kPassBytes = 4 << 10, kPassCopies = 4;  // a pass adds the copies within the first, or at least the second

// One box of the result. Its totals are dense, and in the partial type.
class Block {
 public:
  Block(const SumTable& table, const Dim* dims, int ndim) : table_(table), dims_(dims), ndim_(ndim) {
    bytes_ = table.partial.size();
    bool dense = true;
    for (int axis = ndim - 1; axis >= 0; bytes_ *= dims[axis--].extent) {
      gather_[axis + 1] = {dims[axis].extent, dims[axis].src, bytes_};
      scatter_[axis] = {dims[axis].extent, bytes_, dims[axis].dst};
      dense = dense && (dims[axis].extent == 1 || dims[axis].src * table.partial.size() == bytes_ * table.run.from.size());
    }
    count_ = bytes_ / table.partial.size();
    long_and_dense_ = dense && count_ >= kWorthReadingInPlace;
  }

  void sum(char* dst, const char* src) {
    const Element from = table_.run.from;
    AddCopies* add = from.swapped() ? nullptr : loops.find_add_copies(from.number());
    if (!table_.copies.back().extent)
      memset(total_, 0, bytes_);
    else if (add)
      add_by_lanes(src, add);
    else
      add_by_folds(src);
    copy_strided(dst, total_, table_.partial, table_.run.to, scatter_, ndim_, false);
  }

 private:
  template <class Visit>
  void each_line_of_copies(Visit visit) const {
    for_each_index(table_.copies.data(), table_.copies.size() - 1, [&](int64_t outer, int64_t) { visit(outer); });
  }

  void add_by_lanes(const char* src, AddCopies* add) {
    int64_t offsets[kBlockBytes / sizeof(float) + kMostLanes], *next = offsets;
    const Dim row = dims_[ndim_ - 1];
    const int64_t length = row.src == table_.run.from.size() && row.extent >= kMostLanes ? row.extent : 1;
    for_each_index(dims_, ndim_ - (length > 1), [&](int64_t offset, int64_t) { *next++ = offset; });
    std::fill_n(next, kMostLanes, 0);
    // Adding to -0 changes nothing, whereas +0 would turn a sum of -0 into +0.
    table_.partial.size() == 4 ? void(std::fill_n((float*)total_, count_ + kMostLanes, -0.f))
                               : void(std::fill_n((double*)total_, count_ + kMostLanes, -0.));
    const Dim inner = table_.copies.back();
    const int64_t step = std::max(kPassCopies, kPassBytes / std::max<int64_t>(1, std::abs(inner.src)));
    each_line_of_copies([&](int64_t outer) {
      for (int64_t at = 0; at < inner.extent; at += step)
        add(total_, src + outer + at * inner.src, offsets, count_ / length, length, {std::min(step, inner.extent - at), inner.src, 0});
    });
  }

  // Copies are first made dense in the partial type, unless they are so already.
  void add_by_folds(const char* src) {
    const Element from = table_.run.from, partial = table_.partial;
    const bool in_place = long_and_dense_ && from == partial;
    const int64_t step = in_place ? 1 : std::min<int64_t>(kMaxSources, kGathered / bytes_);
    const Dim inner = table_.copies.back();
    Fold* fold = loops.find_fold(Op::sum, partial.number(), partial.number());
    alignas(64) char gathered[kGathered];
    const char* sources[kMaxSources + 1] = {total_};
    int started = 0;
    each_line_of_copies([&](int64_t outer) {
      for (int64_t at = 0; at < inner.extent; at += step, started = 1) {
        const char* first = src + outer + at * inner.src;
        int some = std::min(step, inner.extent - at);
        gather_[0] = {some, inner.src, bytes_};
        if (!in_place) copy_strided(gathered, first, from, partial, gather_, ndim_ + 1, false);
        for (int j = 0; j < some; ++j) sources[1 + j] = in_place ? first + j * inner.src : gathered + j * bytes_;
        fold(total_, sources + 1 - started, some + started, count_, 1, false);
      }
    });
  }

  const SumTable& table_;
  const Dim* dims_;
  int ndim_;
  int64_t bytes_, count_;
  bool long_and_dense_;
  Dim gather_[kMaxDims], scatter_[kMaxDims];
  alignas(64) char total_[kBlockBytes + 64];
};

}  // namespace

void SumTable::sum(Addresses addresses) const {
  if (!addresses[run.dst]) return;
  char* dst = addresses[run.dst] + run.dst_offset;
  const char* src = addresses[run.src] + run.src_offset;
  std::vector<Dim> dims = run.dims;
  dims.insert(dims.begin(), {1, 0, 0});
  // A block is a stretch of axis `cut` with all of the axes inside it.
  int cut = dims.size() - 1;
  const int64_t most = kBlockBytes / partial.size();
  int64_t inside = 1;
  const bool long_rows = dims.back().src == run.from.size() && dims.back().extent >= kWorthReadingInPlace &&
                         !loops.find_add_copies(run.from.number());
  for (; cut > 0 && !long_rows && inside * dims[cut].extent <= most; --cut) inside *= dims[cut].extent;
  const Dim whole = dims[cut];
  const int64_t step = most / inside;
  for_each_index(dims.data(), cut, [&](int64_t s, int64_t d) {
    for (int64_t at = 0; at < whole.extent; at += step) {
      dims[cut].extent = std::min(step, whole.extent - at);
      Block(*this, &dims[cut], dims.size() - cut).sum(dst + d + at * whole.dst, src + s + at * whole.src);
    }
  });
}

}  // namespace distcomm
