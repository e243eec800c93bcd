// Runs a schedule on host memory: the compiled form of what distcomm/schedules/routes.py and distcomm/plan/lanes.py say.
//
// Round r moves chunk r of every lane. A step of stage s handles round t - s during tick t, so the stages overlap,
// and what a step sends in one tick is read in the next.
#pragma once

#include <array>
#include <optional>

#include "steps.h"
#include "stream.h"
#include "wire.h"

namespace distcomm {

inline int64_t divide_up(int64_t count, int64_t each) { return (count + each - 1) / each; }

// The tensors of one dtype.
struct Batch {
  std::array<Element, 3> elements;
  Op op;
  int divisor;
  int64_t chunk, longest;        // elements: of a lane in one round, and the most in any rank's lane
  std::vector<int64_t> lengths;  // elements, by lane
  std::vector<std::optional<Stream>> inputs, outputs;
  int64_t rounds = 0;  // set by Exchange
};

// As in distcomm/transports/host.py.
struct Slots {
  int64_t bytes, shift;
  bool evenly;
};

class Exchange {
 public:
  Exchange(std::vector<Step> steps, std::vector<Receive> receives, int stages, Slots slots,
           std::vector<Batch> batches, uint64_t digest, int64_t touched_bytes);

  // False if the header round failed; no output has been touched then.
  // `in_place` says that outputs share memory with inputs, so that MPI must not be lent either.
  bool run(Wire& wire, Addresses addresses, bool in_place) const;

 private:
  struct Chunk {
    const Batch* batch;
    int64_t begin, count;  // elements
  };
  class Pass;
  Chunk chunk(int64_t round, int lane) const;
  const char* output_at(int64_t round, int lane, Addresses addresses) const;  // null unless it is dense there
  bool outputs_are_unmapped(Addresses addresses) const;

  std::vector<Step> steps_;
  std::vector<Receive> receives_;
  int stages_;
  Slots slots_;
  int64_t rounds_ = 0;
  std::vector<Batch> batches_;
  uint64_t digest_;
  int64_t touched_bytes_;
  bool long_chunks_ = false;
};

}  // namespace distcomm
