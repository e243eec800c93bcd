#include "cache_distance.h"

#include <algorithm>
#include <chrono>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "processor.h"

namespace distcomm {

int vote_on_distance(int votes, [[maybe_unused]] const std::atomic<uint64_t>& line) {
#ifdef __x86_64__
  if (!is_amd()) return votes;
  constexpr std::chrono::nanoseconds kFar(65);  // a shared cache takes about 20; another chiplet's, or memory, over 100
  auto now = std::chrono::steady_clock::now;
  now();  // the first reading after a chunk's work may take longer than the fetch
  const auto start = now();
  _mm_lfence();
  line.load(std::memory_order_relaxed);
  const auto end = now();
  const auto taken = end - start - (now() - end);  // less the clock's own time
  votes = std::clamp(votes + (taken > kFar ? 1 : -1), -3, 4);
#ifdef __SANITIZE_ADDRESS__
  votes = line % 5 == 0;  // so that both ways are checked, wherever the ranks run
#endif
#endif
  return votes;
}

}  // namespace distcomm
