#include "wire/cache_distance.h"

#include <algorithm>
#include <chrono>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "loops/tuning.h"

namespace distcomm {

int vote_on_distance(int votes, [[maybe_unused]] const std::atomic<uint64_t>& line) {
#ifdef __x86_64__
  if (tuning.far_cache_ns >= Tuning::kNever) return votes;
  auto now = std::chrono::steady_clock::now;
  now();  // the first reading after a chunk's work may take longer than the fetch
  const auto start = now();
  _mm_lfence();
  line.load(std::memory_order_relaxed);
  const auto end = now();
  const auto taken = end - start - (now() - end);  // less the clock's own time
  votes = std::clamp(votes + (taken > std::chrono::nanoseconds(tuning.far_cache_ns) ? 1 : -1), -3, 4);
#endif
  return votes;
}

}  // namespace distcomm
