// Lays runs out as the table that distcomm/gpu/kernels/copy.cu reads, choosing the way of copying for each.
#pragma once

#include "copy/run.h"
#include "gpu/walk.h"

namespace distcomm::gpu {

// The entries come first, one for each block: its row, and its number there. A row starts with its way and its two
// addresses. A table that rides with the launch has one row, and no entries.
struct Table {
  uint64_t variant = 0;  // of the kernel: a byte for each way, with a bit for each word size
  int64_t blocks = 0;
  Words entries, rows;
};

Table copy_table(std::vector<const Run*> runs);

}  // namespace distcomm::gpu
