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
int vote_on_distance(int votes, const std::atomic<uint64_t>& line);

class CacheDistance {
 public:
  explicit CacheDistance(int local_size) : votes_(local_size, -1) {}

  void sample(int local_rank, const std::atomic<uint64_t>& line) {
    far_local_peers_ -= votes_[local_rank] > 0;
    votes_[local_rank] = vote_on_distance(votes_[local_rank], line);
    far_local_peers_ += votes_[local_rank] > 0;
  }
  // One far local peer is enough, since all wait for the slowest.
  bool far() const { return far_local_peers_ > 0; }

 private:
  std::vector<int> votes_;  // by local peer
  int far_local_peers_ = 0;
};

}  // namespace distcomm
