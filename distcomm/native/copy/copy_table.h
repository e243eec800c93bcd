// The CPU's copy engine: takes a table of runs in order, and walks interleaved ones together.
#pragma once

#include "copy/run.h"

namespace distcomm {

class CopyTable {
 public:
  // Adds the part of `run` that has these offsets and axes.
  void add(const Run& run, int64_t src_offset, int64_t dst_offset, const Dim* dims, int ndim);
  void add_pieces(Run run);
  void reserve(size_t runs) { boxes_.reserve(runs); }
  void clear();

  // `wire` is the address of the slots that are on the wire.
  void copy(Addresses addresses, char* wire, bool non_temporal) const;
  int64_t bytes() const { return bytes_; }  // that it touches, on both sides

 private:
  // A run in the order of its writes, with its dense innermost axis taken as one row.
  struct Box {
    int src, dst;
    int64_t src_offset, dst_offset, row;
    Element from, to;
    int first_dim, ndim;
    int band = 1;  // this box and the next band - 1 interleave in one tensor
    bool shares_dst = false;

    bool is_rows_of(int64_t least_bytes) const { return ndim == 1 && row >= least_bytes && from == to; }
  };

  struct Pieced {
    Run run;
    int64_t longest;  // the largest extent of a piece
  };

  void join_band(Box& box);
  void copy_pieces(Addresses addresses, bool non_temporal) const;
  bool copy_band_by_memcpy(const Box* band, Addresses addresses) const;
  void copy_band(const Box* band, Addresses addresses, char* wire) const;
  bool copy_band_by_rows(const Box* band, Addresses addresses, char* wire, bool non_temporal) const;
  bool weave_band(const Box* band, Addresses addresses, char* wire, bool non_temporal) const;
  bool pack_and_weave_band(const Box* band, Addresses addresses, char* wire, bool non_temporal) const;

  std::vector<Box> boxes_;
  std::vector<Dim> dims_;
  std::vector<Pieced> pieced_;
  size_t band_start_ = 0;
  int64_t bytes_ = 0;
};

}  // namespace distcomm
