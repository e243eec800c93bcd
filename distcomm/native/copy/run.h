// A run is one strided copy. Every kernel, pack and unpack is a table of them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "loops/element.h"

namespace distcomm {

// Base addresses of a call's tensors, by slot. A null output is tied to another one and is skipped.
using Addresses = char* const*;

// A negative slot is not in memory: it stands for whichever chunk is being packed or unpacked.
inline bool on_wire(int slot) { return slot < 0; }

// Null for an output that is skipped.
inline char* locate(Addresses addresses, char* wire, int slot, int64_t offset) {
  char* base = on_wire(slot) ? wire : addresses[slot];
  return base ? base + offset : nullptr;
}

// No tensor has more axes than this once axes of extent 1 are dropped, since its size fits 63 bits.
constexpr int kMaxDims = 64;

// The two sides of a copy.
enum Side { kSource = 1, kTarget = 2 };
inline int64_t stride_on(const Dim& dim, Side side) { return side == kSource ? dim.src : dim.dst; }
inline int64_t& stride_on(Dim& dim, Side side) { return side == kSource ? dim.src : dim.dst; }

struct Run {
  int src, dst;  // slots
  int64_t src_offset, dst_offset;
  Element from, to;
  std::vector<Dim> dims;  // outermost first
  std::vector<Piece> pieces;
  Side pieces_moved_on = kTarget;  // On the other side they lie end to end.

  int64_t offset(Side side) const { return side == kSource ? src_offset : dst_offset; }
  int64_t& offset(Side side) { return side == kSource ? src_offset : dst_offset; }
  Element element(Side side) const { return side == kSource ? from : to; }
};

inline bool is_word(int64_t bytes) { return bytes == 1 || bytes == 2 || bytes == 4 || bytes == 8 || bytes == 16; }

// `others` may be `dims`.
inline void drop_axis(const Dim* dims, int ndim, int axis, Dim* others) {
  for (int at = 0; at < ndim - 1; ++at) others[at] = dims[at + (at >= axis)];
}

// Calls visit(src offset, dst offset) at every index of the given axes, in row-major order.
template <class Visit>
void for_each_index(const Dim* dims, int ndim, Visit visit) {
  int64_t index[kMaxDims], src = 0, dst = 0;
  for (int axis = 0; axis < ndim; ++axis) index[axis] = 0;
  for (;;) {
    visit(src, dst);
    int axis = ndim - 1;
    for (; axis >= 0 && ++index[axis] == dims[axis].extent; --axis) {
      src -= (dims[axis].extent - 1) * dims[axis].src;
      dst -= (dims[axis].extent - 1) * dims[axis].dst;
      index[axis] = 0;
    }
    if (axis < 0) return;
    src += dims[axis].src;
    dst += dims[axis].dst;
  }
}

}  // namespace distcomm
