// The work of one step on one chunk: from slots and the input, through a fold if need be, to a slot and the output.
#pragma once

#include "copy/stream.h"
#include "loops/loops.h"

namespace distcomm {

// A cursor that is not set stands for a side that the task does not have.
struct Task {
  int64_t count;  // elements
  bool last;      // no chunk follows
  Element reads, writes;
  const char** sources;  // slots, which the task advances
  int source_count;
  int own;  // the source that `input` stands for, or -1
  Stream::Cursor input, output;
  char* slot;   // the one to write, or null
  Folds folds;  // null if the one source is only moved
  int divisor;

  bool non_temporal_output, non_temporal_slot;
  bool writes_both;    // one loop may write the slot and the output
  bool claims;         // as in Moving
  const char* wanted;  // likewise

  // Up to `refillable` elements from `fresh` may overwrite the slot that is read, and go to `own_shard` as well.
  int64_t refillable = 0;
  Stream::Cursor fresh = {}, own_shard = {};
};

// Returns the number of elements that it refilled, which are the first.
int64_t perform(const Task& task);

}  // namespace distcomm
