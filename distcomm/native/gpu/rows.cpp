#include "gpu/rows.h"

#include <deque>

#include "exchange/batch.h"
#include "gpu/launch.h"
#include "plan/links.h"

namespace distcomm::gpu {
namespace {

// These are as in copy.cu.
enum Way { kDense, kStrided, kPieces, kCast, kWeave, kUnweave };
constexpr int64_t kBlockBytes = 16 << 10, kCastBlock = 4096, kMaxStrands = 64, kMarkedRows = 1024, kFetchedWords = 32;

constexpr int64_t kEnoughBlocks = 640;  // A large GPU runs so many at once. A smaller table gets shorter blocks.
constexpr int64_t kFannedBlockBytes = 4 << 10;  // A block that writes its bytes many times reads only so many.
constexpr int64_t kMaxFan = 128, kMinFannedStride = 512;
constexpr int64_t kLeastFannedWalk = 8 << 20;  // Fewer bytes make too few blocks to spread evenly over a large GPU.
constexpr int64_t kLeastTile = 1024;           // A transposition of fewer elements would leave its tile mostly empty.

bool is_tile_word(int64_t bytes) { return bytes <= 8 && is_word(bytes); }
int slot_on(const Run& run, Side side) { return side == kSource ? run.src : run.dst; }

bool are_alike(const Run& a, const Run& b) {
  const auto same = [](Dim x, Dim y) { return x.extent == y.extent && x.src == y.src && x.dst == y.dst; };
  return a.from == b.from && a.to == b.to &&
         std::equal(a.dims.begin(), a.dims.end(), b.dims.begin(), b.dims.end(), same);
}

// A run as so many bytes that lie densely on both sides, and the axes outside those.
struct Dense {
  int64_t bytes;
  Axes outer;

  explicit Dense(const Run& run) : bytes(run.from.size()) {
    const bool may_take_last = run.dims.size() > !run.pieces.empty();
    const bool takes_last = may_take_last && run.dims.back().src == bytes && run.dims.back().dst == bytes;
    if (takes_last) bytes *= run.dims.back().extent;
    outer.assign(run.dims.begin(), run.dims.end() - takes_last);
  }
  Axes by_bytes() const {
    Axes axes = outer;
    axes.push_back({bytes, 1, 1});
    return axes;
  }
};

// Takes out the axes that repeat the source, which is then read once for all of their distances in the destination.
Words fan_out(Dense& dense) {
  Words fan{0};
  int64_t total = dense.bytes * count_of(dense.outer);
  Axes outer, again, inner;
  for (auto axis = dense.outer.rbegin(); axis != dense.outer.rend(); ++axis) {
    if (axis->src || std::abs(axis->dst) < kMinFannedStride) {
      outer.insert(outer.begin(), *axis);
    } else if ((int64_t)fan.size() * axis->extent <= kMaxFan && total / axis->extent >= kLeastFannedWalk) {
      const size_t known = fan.size();
      for (size_t at = known; at < known * axis->extent; ++at) fan.push_back(fan[at - known] + axis->dst);
      total /= axis->extent;
    } else {
      again.insert(again.begin(), *axis);
    }
  }
  if (fan.size() == 1) return fan;
  // Blocks that read the same source follow each other, or the writes between them would evict it from the cache.
  while (!outer.empty() && dense.bytes * count_of(inner) < kFannedBlockBytes) {
    inner.insert(inner.begin(), outer.back());
    outer.pop_back();
  }
  outer.insert(outer.end(), again.begin(), again.end());
  outer.insert(outer.end(), inner.begin(), inner.end());
  dense.outer = std::move(outer);
  return fan;
}

// Cuts across the axis that reaches furthest, at an index that keeps vectors aligned.
std::array<Run, 2> halves(const Run& run) {
  const auto reach = [](Dim axis) { return axis.extent * std::max(std::abs(axis.src), std::abs(axis.dst)); };
  const auto shorter = [&](Dim a, Dim b) { return reach(a) < reach(b); };
  const size_t at = std::max_element(run.dims.begin(), run.dims.end(), shorter) - run.dims.begin();
  const Dim axis = run.dims[at];
  const int64_t cut = axis.extent >= 2 * kVector ? axis.extent / (2 * kVector) * kVector : axis.extent / 2;
  std::array<Run, 2> both{run, run};
  both[0].dims[at].extent = cut;
  both[1].dims[at].extent = axis.extent - cut;
  both[1].src_offset += cut * axis.src;
  both[1].dst_offset += cut * axis.dst;
  for (Run& half : both) half.dims = Dims(half.dims.data(), half.dims.size()).list();
  return both;
}

// `count` dense strands of `length` words, each with one word in every row of a tensor whose rows are `pitch` apart.
struct Strands {
  int64_t word, count, length, pitch;
  int64_t step = 0;   // from one strand to the next, unless they are listed
  Words listed = {};  // a slot and an offset for each
  Axes outer = {};
};

class Rows {
 public:
  explicit Rows(const std::vector<const Run*>& runs) {
    size_t pieces = 0;
    for (const Run* run : runs) {
      share_ += run->to.size() * count_of(run->dims);
      pieces += run->pieces.size();
    }
    words_.reserve(3 * pieces + 16 * runs.size() + kFetchedWords);  // It is a guess, which spares most of the growing.
    share_ /= kEnoughBlocks;
    for (size_t at = 0; at < runs.size();) {
      const size_t interleaved = add_interleaved(runs, at);
      if (!interleaved) add_run(*runs[at]);
      at += interleaved ? interleaved : 1;
    }
  }

  Table riding() && { return {variant_ | kRiding, blocks_, {}, std::move(words_)}; }
  bool rides(int last_slot) const {
    return rows_.size() == 1 && words_[0] != kPieces && can_ride(words_.size(), last_slot);
  }

  // The rows of a band take turns, so that the pieces of a cache line are written at about the same time.
  Table with_entries() && {
    Table table{variant_, blocks_, {}, std::move(words_)};
    table.rows.resize(table.rows.size() + kFetchedWords);
    table.entries.reserve(blocks_);
    std::vector<std::pair<double, int64_t>> turns;
    for (size_t at = 0; at < rows_.size(); ++at) {
      const Row& row = rows_[at];
      const bool ends_band = at + 1 == rows_.size() || !rows_[at + 1].joins_band;
      for (int64_t number = 0; number < row.blocks; ++number) {
        const int64_t entry = row.start + blocks_ + (number << 32);
        if (ends_band && !row.joins_band)
          table.entries.push_back(entry);
        else
          turns.emplace_back((double)number / row.blocks, entry);
      }
      if (!ends_band) continue;
      std::stable_sort(turns.begin(), turns.end(), [](auto& a, auto& b) { return a.first < b.first; });
      for (const auto& turn : turns) table.entries.push_back(turn.second);
      turns.clear();
    }
    return table;
  }

 private:
  // A band's rows are strided, and interleave in one tensor.
  struct Row {
    int64_t start, blocks;
    bool is_strided, joins_band;
    int src, dst;
  };

  // What a block reads: as many of `unit` for each of its threads.
  int64_t block_bytes(int64_t unit, int64_t fan = 1) const {
    const int64_t turn = kThreads * unit;
    return std::min((share_ / fan / turn + 1) * turn, fan == 1 ? kBlockBytes : kFannedBlockBytes);
  }

  void add(Way way, const Run& run, int64_t blocks, std::initializer_list<int64_t> fields) {
    const bool is_strided = way == kStrided || way == kPieces;
    const Row* last = rows_.empty() ? nullptr : &rows_.back();
    const bool joins = is_strided && last && last->is_strided && (last->src == run.src || last->dst == run.dst);
    rows_.push_back({(int64_t)words_.size(), blocks, is_strided, joins, run.src, run.dst});
    words_.insert(words_.end(), {way, run.src, run.src_offset, run.dst, run.dst_offset});
    words_.insert(words_.end(), fields);
    blocks_ += blocks;
    variant_ |= uint64_t(way == kWeave || way == kUnweave ? *fields.begin() : 1) << 8 * way;
  }

  void extend(const Words& more) { words_.insert(words_.end(), more.begin(), more.end()); }

  void add_run(const Run& run) {
    const Dense dense(run);
    if (!(run.from == run.to)) {
      const int64_t count = count_of(run.dims);
      add(kCast, run, divide_up(count, kCastBlock), {count, run.from.code, run.to.code});
      extend(listed(run.dims));
    } else if (dense.outer.empty()) {
      const int64_t block = block_bytes(kVector);
      add(kDense, run, divide_up(dense.bytes, block), {dense.bytes, block});
    } else if (!run.pieces.empty()) {
      add_pieces(run, dense);
    } else if (add_transposition(run, dense)) {
    } else if (is_walk(dense.by_bytes())) {
      add_strided(run, dense);
    } else {
      for (const Run& half : halves(run)) add_run(half);
    }
  }

  void add_strided(const Run& run, Dense dense) {
    const Words fan = fan_out(dense);
    int64_t fan_grain = kVector;
    for (int64_t distance : fan) fan_grain = std::gcd(fan_grain, distance);
    const int64_t total = dense.bytes * count_of(dense.outer);
    const int64_t grain = std::gcd(std::gcd(grain_of(dense.outer), dense.bytes), fan_grain);
    // Whether each 16 bytes of the walk are one aligned vector of the destination.
    int64_t stretch = dense.bytes;
    auto axis = dense.outer.rbegin();
    for (; axis != dense.outer.rend() && axis->dst == stretch; ++axis) stretch *= axis->extent;
    int64_t alignment = std::gcd(fan_grain, stretch);
    for (; axis != dense.outer.rend(); ++axis) alignment = std::gcd(alignment, axis->dst);
    const bool vectors = alignment == kVector;
    const int64_t block = block_bytes(vectors ? kVector : grain, fan.size());
    add(kStrided, run, divide_up(total, block), {total, block, grain, vectors, (int64_t)fan.size() - 1});
    extend(walk(dense.by_bytes()));
    words_.insert(words_.end(), fan.begin() + 1, fan.end());
  }

  // The first axis is cut at `offsets`. On one side, each piece is moved along that axis by its shift.
  void add_pieces(const Run& run, const Dense& dense) {
    const Side side = run.pieces_moved_on;
    const int64_t stride = stride_on(run.dims[0], side) ? stride_on(run.dims[0], side) : 1;
    const int64_t count = run.pieces.size();
    const int64_t row_bytes = dense.bytes * count_of({dense.outer.begin() + 1, dense.outer.end()});
    const int64_t total = dense.outer[0].extent * row_bytes, grain = std::gcd(grain_of(dense.outer), dense.bytes);
    const int64_t block = std::min(block_bytes(grain), kMarkedRows * grain), blocks = divide_up(total, block);
    add(kPieces, run, blocks, {total, block, grain, row_bytes, dense.bytes, count, side == kSource});
    extend(listed(dense.outer));
    const size_t offsets = words_.size(), shifts = offsets + count + 1, firsts = shifts + count;
    words_.resize(firsts + blocks + 1);
    for (int64_t at = 0, offset = 0; at < count; ++at) {
      const Piece piece = run.pieces[at];
      // The quotient is whole, so it is exact in doubles, which divide several times as fast.
      words_[shifts + at] = int64_t(double(side == kSource ? piece.src : piece.dst) / stride) - offset;
      words_[offsets + at + 1] = offset += piece.extent;
    }
    const int64_t* cuts = &words_[offsets + 1];
    for (int64_t number = 0; number <= blocks; ++number)  // These are the pieces in which the blocks start.
      words_[firsts + number] = std::upper_bound(cuts, cuts + count - 1, number * block / row_bytes) - cuts;
  }

  bool add_transposition(const Run& run, const Dense& dense) {
    const int64_t word = dense.bytes;
    const Dim across = dense.outer.back();
    Axes outer(dense.outer.begin(), dense.outer.end() - 1);
    const auto found = std::find_if(outer.begin(), outer.end(), [&](Dim axis) { return axis.src == word; });
    if (!is_tile_word(word) || found == outer.end() || across.dst != word || !across.src) return false;
    const Dim along = *found;
    if (along.extent * across.extent < kLeastTile) return false;
    outer.erase(found);
    if (across.extent <= along.extent)
      add_weave(kWeave, run, {word, across.extent, along.extent, along.dst, across.src, {}, outer});
    else
      add_weave(kUnweave, run, {word, along.extent, across.extent, across.src, along.dst, {}, outer});
    return true;
  }

  // Takes consecutive runs that are the strands of one tensor, and gives how many.
  size_t add_interleaved(const std::vector<const Run*>& runs, size_t start) {
    const Run& first = *runs[start];
    const Dense dense(first);
    const int64_t word = dense.bytes;
    if (dense.outer.size() != 1 || !is_tile_word(word) || !first.pieces.empty() || !(first.from == first.to)) return 0;
    for (const Way way : {kWeave, kUnweave}) {
      const Side shared = way == kWeave ? kTarget : kSource, own = way == kWeave ? kSource : kTarget;
      if (stride_on(dense.outer[0], own) != word) continue;
      Strands strands{word, 0, dense.outer[0].extent, stride_on(dense.outer[0], shared)};
      for (; start + strands.count < runs.size(); ++strands.count) {
        const Run& run = *runs[start + strands.count];
        if (!are_alike(run, first) || !run.pieces.empty() || slot_on(run, shared) != slot_on(first, shared)) break;
        if (run.offset(shared) != first.offset(shared) + strands.count * word) break;
        strands.listed.insert(strands.listed.end(), {slot_on(run, own), run.offset(own)});
      }
      if (strands.count < 2) continue;
      add_weave(way, first, strands);
      return strands.count;
    }
    return 0;
  }

  void add_weave(Way way, const Run& run, const Strands& strands) {
    const auto& [word, count, length, pitch, step, list, outer] = strands;
    const int64_t wide = std::min(count, kMaxStrands);
    const int64_t along = std::max<int64_t>(16, block_bytes(kVector) / (wide * word) / 16 * 16);
    const int64_t blocks = count_of(outer) * divide_up(count, wide) * divide_up(length, along);
    add(way, run, blocks, {word, count, length, wide, along, pitch, step, !list.empty()});
    extend(listed(outer));
    extend(list);
  }

  Words words_;
  std::vector<Row> rows_;
  int64_t blocks_ = 0;
  int64_t share_ = 0;  // The bytes of each block, if there were just enough blocks.
  uint64_t variant_ = 0;
};

}  // namespace

Table copy_table(std::vector<const Run*> runs) {
  int last_slot = 0;
  std::deque<Run> reordered;
  for (const Run*& run : runs) {
    if (run->pieces.empty() && run->dims.size() > 1)
      run = &reordered.emplace_back(in_order(*run, run->dims.data(), run->dims.size(), kTarget));
    last_slot = std::max({last_slot, run->src, run->dst});
  }
  Rows rows(runs);
  return rows.rides(last_slot) ? std::move(rows).riding() : std::move(rows).with_entries();
}

}  // namespace distcomm::gpu
