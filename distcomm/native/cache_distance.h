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
  CacheDistance();

  // Times one read of a line that another rank has just written.
  void sample(const std::atomic<uint64_t>& line);
  bool far() const { return votes_ > 0; }

 private:
  int64_t limit_ = 0;  // clock ticks; 0 on other processors, whose caches are taken to be near
  int votes_ = 0;
};

}  // namespace distcomm
