// Whether the other ranks' caches are nearer than main memory.
//
// Between AMD's chiplets they are not, and a slot then travels twice as fast if it is written past the cache; within a
// chiplet that is three times slower. Processes move between cores, so the distance is measured as the data flows.
#pragma once

#include <atomic>
#include <cstdint>

namespace distcomm {

class CacheDistance {
 public:
  // Times one read of a line that another rank has just written. On other processors, caches are taken to be near.
  void sample(const std::atomic<uint64_t>& line);
  bool far() const { return votes_ > 0; }

 private:
  int votes_ = 0;
};

}  // namespace distcomm
