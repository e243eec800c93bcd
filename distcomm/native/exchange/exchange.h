// Runs a schedule on host memory.
//
// Round r moves chunk r of every lane. A step of stage s handles round t - s during tick t, so the stages overlap,
// and what a step sends in one tick is read in the next.
#pragma once

#include "exchange/batch.h"
#include "wire/wire.h"

namespace distcomm {

// As in distcomm/host/transport.py.
struct Slots {
  int64_t bytes;
  bool swapped;
  int64_t lone_bytes;
};

class Exchange {
 public:
  Exchange(std::shared_ptr<const Route> route, Slots slots, std::vector<Batch> batches, uint64_t digest,
           int64_t touched_bytes);

  // False if the header round failed; no output has been touched then.
  // `in_place` says that outputs share memory with inputs, so that MPI may be lent neither, if those change.
  bool run(Wire& wire, Addresses addresses, bool in_place) const;
  // Whether it takes about as long as a change of thread, or less. Other ranks may have more to move, which shows in
  // the rounds.
  bool is_short() const { return touched_bytes_ <= 4 << 20 && rounds_ <= 8; }
  bool is_empty() const { return !rounds_; }

 private:
  class Execution;
  Chunk chunk(int64_t round, int lane) const;
  const char* output_at(int64_t round, int lane, Addresses addresses) const;  // null unless it is dense there
  bool outputs_are_unmapped(Addresses addresses) const;
  void map_outputs(int64_t round, Addresses addresses) const;  // the pages in which that round's chunks start

  std::shared_ptr<const Route> route_;
  Slots slots_;
  int64_t rounds_ = 0;
  std::vector<Batch> batches_;
  uint64_t digest_;
  int64_t touched_bytes_;
  bool long_chunks_ = false;
};

}  // namespace distcomm
