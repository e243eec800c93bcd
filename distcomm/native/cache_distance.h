// Whether the other ranks' caches are nearer than main memory.
//
// Between AMD's chiplets they are not, and a slot then travels twice as fast if it is written past the cache; within a
// chiplet that is three times slower. Processes move between cores, so the distance is measured as the data flows.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

namespace distcomm {

// Times one read of a line that another rank has just written, and gives the new tally: positive if that rank is far.
// On other processors, caches are taken to be near.
int vote_on_distance(int votes, const std::atomic<uint64_t>& line);

class CacheDistance {
 public:
  explicit CacheDistance(int mates) : votes_(mates, -1) {}

  void sample(int mate, const std::atomic<uint64_t>& line) {
    far_mates_ -= votes_[mate] > 0;
    votes_[mate] = vote_on_distance(votes_[mate], line);
    far_mates_ += votes_[mate] > 0;
  }
  // One far mate is enough, since all wait for the slowest.
  bool far() const { return far_mates_ > 0; }

 private:
  std::vector<int> votes_;  // by mate
  int far_mates_ = 0;
};

}  // namespace distcomm
