// How memory is best moved on this machine. distcomm/host/tuning.py chooses the values, and gives the reason for each.
#pragma once

#include <cstdint>

namespace distcomm {

struct Tuning {
  static constexpr int64_t kNever = int64_t{1} << 62;
  int64_t non_temporal_from, non_temporal_from_nearby, far_cache_ns;
  bool software_prefetch, memcpy_in_cache, memcpy_long_runs, tiles_wide_words;
  bool batches_loads, two_non_temporal_streams, shared_lines_are_slow;
};

// Set when the package is imported. No result depends on it, so tests may change it between calls.
extern Tuning tuning;

}  // namespace distcomm
