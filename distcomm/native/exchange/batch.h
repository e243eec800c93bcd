// The tensors of one dtype in an exchange, and how their lanes are cut into chunks.
#pragma once

#include <array>
#include <optional>

#include "copy/stream.h"
#include "exchange/steps.h"

namespace distcomm {

inline int64_t divide_up(int64_t count, int64_t each) { return (count + each - 1) / each; }

struct Batch;

struct Chunk {
  const Batch* batch;
  int64_t begin, count;  // elements
};

struct Batch {
  std::array<Element, 3> elements;
  Op op;
  int divisor;
  int64_t room, longest;         // elements: the most of a lane in one round, and the most in any rank's lane
  std::vector<int64_t> lengths;  // elements, by lane
  std::vector<Stream> inputs, outputs;

  // Between two seams a lane is cut into full chunks, and a shorter last one.
  struct Seam {
    int64_t round, element;
  };
  int64_t rounds = 0;
  std::vector<std::vector<Seam>> seams = {};  // by lane, from its start to its end; none unless it is cut at tensors

  // Sets those two, alike on every rank. The arguments are as in Slots.
  void cut(bool evenly, int64_t lone_bytes);
  Chunk chunk(int64_t round, int lane) const;

 private:
  std::vector<Seam> find_seams(int lane, int64_t lone_bytes) const;
};

}  // namespace distcomm
