// Whether the other ranks' caches are nearer than main memory.
//
// Between AMD's chiplets they are not, and a slot then travels twice as fast if it is written past the cache; within a
// chiplet that is three times slower. Processes move between cores, so the distance is measured as the data flows.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

namespace distcomm {

class CacheDistance {
 public:
  explicit CacheDistance(int mates) : votes_(mates, -1) {}

  // Times one read of a line that the mate has just written. On other processors, caches are taken to be near.
  void sample(int mate, const std::atomic<uint64_t>& line);
  // One far mate is enough, since all wait for the slowest.
  bool far() const { return far_mates_ > 0; }

 private:
  std::vector<int> votes_;  // by mate; positive if it is far
  int far_mates_ = 0;
};

}  // namespace distcomm
