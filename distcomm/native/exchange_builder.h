// Puts an exchange together from slices of tensors. distcomm/plan/lanes.py does so for calls that have no blueprint.
#pragma once

#include "exchange.h"

namespace distcomm {

// These two are as in distcomm/group/blueprints.py.
struct Way {
  std::vector<Step> steps;
  std::vector<Receive> receives;
  int stages;
  Slots slots;
  int lanes;
  bool recut;
  std::vector<int> forms;
};

struct Ways {
  Way small, large;
  int64_t small_lane;
  int cache_sharers;
};

constexpr int kByNumel = -1;

struct Slice {
  int slot;
  Element stored, on_wire;
  const Axis* axes;
  int ndim, axis;
  int64_t begin, end;
};

// A batch, and at least as many elements as any rank has in one of its lanes.
struct Load {
  std::array<Element, 3> elements;
  int64_t longest;
};

class ExchangeBuilder {
 public:
  ExchangeBuilder(const Ways& ways, const std::vector<Load>& loads);

  void send(size_t batch, int lane, const Slice& slice) { add(batch, kSent, lane, slice); }
  void keep(size_t batch, int lane, const Slice& slice) { add(batch, kKept, lane, slice); }
  int64_t bytes() const { return std::max(bytes_[kSent], bytes_[kKept]); }
  size_t slices() const { return slices_; }
  Exchange finish(Op op, int divisor, uint64_t digest);

 private:
  enum Side { kSent, kKept };
  struct Lane {
    Segments segments;
    int64_t bytes = 0;
  };
  struct Draft {
    Load load;
    std::vector<std::array<Lane, 2>> lanes;  // each by side
    int64_t recut[2] = {};                   // elements so far
  };

  void add(size_t batch, Side side, int lane, Slice slice);
  void append(Lane& lane, Side side, const Slice& slice);

  const Way* way_;
  int cache_sharers_;
  std::vector<Draft> drafts_;
  std::shared_ptr<Parts> parts_;  // made for the first slice that is not a plain dense copy
  int64_t bytes_[2] = {};
  size_t slices_ = 0;
};

}  // namespace distcomm
