#include "cache_distance.h"

#include <algorithm>
#include <iterator>

#ifdef __x86_64__
#include <x86intrin.h>
#endif

namespace distcomm {

#ifdef __x86_64__

static int64_t time_to_read(const std::atomic<uint64_t>& line) {
  _mm_lfence();
  const int64_t start = __rdtsc();
  _mm_lfence();
  line.load(std::memory_order_relaxed);
  _mm_lfence();
  return __rdtsc() - start;
}

CacheDistance::CacheDistance() {
  if (!__builtin_cpu_is("amd")) return;
  alignas(64) static std::atomic<uint64_t> line{1};
  int64_t times[15];
  for (int64_t& time : times) {
    _mm_clflush(&line);
    _mm_mfence();
    time = time_to_read(line);
  }
  std::sort(std::begin(times), std::end(times));
  limit_ = times[4] * 2 / 3;  // a shared cache takes a third of memory's time; another chiplet's, all of it
}

void CacheDistance::sample(const std::atomic<uint64_t>& line) {
  if (limit_) votes_ = std::clamp(votes_ + (time_to_read(line) > limit_ ? 1 : -1), -3, 4);
}

#else

CacheDistance::CacheDistance() {}
void CacheDistance::sample(const std::atomic<uint64_t>&) {}

#endif

}  // namespace distcomm
