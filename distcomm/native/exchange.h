// Runs a schedule on host memory: the compiled form of what distcomm/schedules/routes.py and distcomm/plan/lanes.py say.
//
// Round r moves chunk r of every lane. A step of stage s handles round t - s during tick t, so the stages overlap,
// and what a step sends in one tick is read in the next.
#pragma once

#include <array>
#include <optional>

#include "loops/loops.h"
#include "stream.h"
#include "wire.h"

namespace distcomm {

// The form that elements travel in; it indexes Batch::elements.
enum Form { kInputForm, kPartialForm, kResultForm };

// A source is this rank's own input, a slot in a mate's bank, or a numbered MPI receive.
constexpr int kFromInput = -1, kFromInbox = -2;
struct Source {
  int mate, slot;
};

struct Step {
  int stage, lane;
  std::vector<Source> sources;
  int reads, writes;  // forms; a step folds if they differ or it has several sources
  bool keep;
  int slot;  // in this rank's bank, or -1 if the step sends nothing
  bool shared;  // a mate reads that slot
  std::vector<int> remote;
  bool twinned = false;  // one step sends this rank's input as it is, and another only keeps it
  std::optional<Source> fetches = {};  // a mate's slot that another step reads, later in the tick
};

struct Receive {
  int stage, lane, peer, form;  // the stage is the sender's
  bool only_kept;
};

// The tensors of one dtype.
struct Batch {
  std::array<Element, 3> elements;
  Op op;
  int divisor;
  int64_t chunk, rounds;
  std::vector<int64_t> lengths;  // elements, by lane
  std::vector<std::optional<Stream>> inputs, outputs;
};

class Exchange {
 public:
  Exchange(std::vector<Step> steps, std::vector<Receive> receives, int stages, int64_t slot_bytes,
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

  std::vector<Step> steps_;
  std::vector<Receive> receives_;
  int stages_;
  int64_t slot_bytes_, rounds_ = 0;
  std::vector<Batch> batches_;
  uint64_t digest_;
  bool streaming_, long_chunks_ = false;
};

}  // namespace distcomm
