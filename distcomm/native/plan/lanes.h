// Turns the slices of a collective into streams of bytes, and cuts those into the lanes and chunks of a schedule.
#pragma once

#include "plan/links.h"
#include "plan/traffic.h"

namespace distcomm {

// The runs of a stage that is fused into a pack or an unpack. Its tensor `n` exists only on the wire, in slot -1 - n.
using FusedRuns = std::vector<std::vector<Run>>;

// One batch's streams, by lane. They do not depend on the schedule.
struct Lanes {
  BatchKey key;
  int64_t longest;
  std::vector<Segments> sent, kept;
};

struct AllLanes {
  std::shared_ptr<Parts> parts;  // that the segments point to
  std::vector<Lanes> host, gpu;  // in the same order on all ranks, and without empty batches
  int64_t sent_bytes = 0, kept_bytes = 0;
  size_t segments = 0;
};

AllLanes make_lanes(const Traffic& traffic, const FusedRuns& packs, const FusedRuns& unpacks);

// How a schedule takes a batch.
struct Chunking {
  int lanes;
  bool recut;                     // The lanes are equal cuts of the batch's one stream, whatever its tensors are.
  const std::vector<int>& forms;  // that its elements travel in
  int64_t slot_bytes;
};
Batch make_batch(Lanes lanes, const std::shared_ptr<Parts>& parts, const Chunking& chunking, Op op, int divisor);

// The exchange of the host's batches.
Exchange make_exchange(AllLanes& all, const Schedules& schedules, Op op, int divisor, uint64_t digest);

}  // namespace distcomm
