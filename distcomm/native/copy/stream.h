// A stream is the bytes of one lane in wire order, wherever they lie in memory. It is packed and unpacked by windows.
#pragma once

#include <deque>
#include <functional>
#include <memory>

#include "copy/copy_table.h"

namespace distcomm {

class Part;

// Bytes of a stream that lie densely in one tensor, or need their part's runs.
struct Segment {
  int64_t position, bytes, offset;  // the offset is into the part if there is one, else into the tensor
  int slot;
  bool continues;  // the slice that the one before it is of
  const Part* part;
};
using Segments = std::vector<Segment>;

// The runs that link one dense wire tensor with memory.
class Part {
 public:
  explicit Part(std::vector<Run> runs);

  // Adds to `table` the copies for bytes [begin, end) of the wire tensor, with the wire's address standing for `begin`.
  void window(int64_t begin, int64_t end, CopyTable& table) const;
  // Appends those bytes to a stream.
  void add_segments(int64_t begin, int64_t end, Segments& stream) const;

 private:
  friend class Stream;
  size_t first_reaching(int64_t begin) const;
  template <class Visit>
  void each_box(int64_t begin, int64_t end, Visit visit) const;
  bool add_rows(const Segment& whole, Segments& rows) const;

  std::vector<Run> runs_;       // by wire offset, their axes by falling wire stride
  std::vector<int64_t> reach_;  // the furthest wire byte of any run up to this one
  bool dense_ = true;           // each run is a plain dense copy
  bool long_rows_ = true;       // each run is a plain copy of long dense rows
};

using Parts = std::deque<Part>;  // segments point into it while it grows

// It is given a run without its axes, and then those.
using RunVisitor = std::function<void(Run&, const Dim*, int)>;

class Stream {
 public:
  Stream(std::shared_ptr<const Parts> parts, Segments segments);

  // Walks a stream one segment at a time.
  class Cursor {
   public:
    Cursor() = default;
    Cursor(const Stream& stream, int64_t position, Addresses addresses);
    // For the next `bytes` only. Long rows become dense segments, held in `room`, so that loops use them where they
    // lie.
    Cursor by_rows(int64_t bytes, Segments& room) const;
    explicit operator bool() const { return segment_; }
    int64_t available() const { return segment_->position + segment_->bytes - position_; }
    // Null unless the next available() bytes lie densely in memory.
    char* dense() const {
      char* base = segment_->part ? nullptr : addresses_[segment_->slot];
      return base ? base + segment_->offset + (position_ - segment_->position) : nullptr;
    }
    char* dense(int64_t bytes) const { return available() >= bytes ? dense() : nullptr; }  // the same for so many
    void transfer(char* buffer, int64_t bytes, bool non_temporal) const;  // packs or unpacks when dense() is null
    void advance(int64_t bytes) {
      position_ += bytes;
      segment_ += !available();
      __builtin_prefetch((const char*)((uintptr_t)segment_ + 8 * sizeof(Segment)));  // the data evicts the table
    }

   private:
    friend class Stream;
    const Segment* segment_ = nullptr;
    int64_t position_ = 0;
    Addresses addresses_ = nullptr;
  };

  bool has_long_rows() const { return has_long_rows_; }
  bool empty() const { return segments_.empty(); }

  // Visits the copies for so many bytes. The wire is their `side`, and its offsets count from `begin`.
  void for_each_run(int64_t begin, int64_t bytes, Side side, const RunVisitor& visit) const;

  // Visits the first byte and the end of each tensor's slice.
  template <class Visit>
  void each_slice(Visit visit) const {
    for (size_t first = 0, next = 1; next < segments_.size(); ++next)
      if (!segments_[next].continues) visit(segments_[first].position, segments_[next].position), first = next;
  }

 private:
  std::shared_ptr<const Parts> parts_;
  Segments segments_;
  bool has_long_rows_ = false;
};

}  // namespace distcomm
