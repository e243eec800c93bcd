// The round that follows every failed header round: each rank tells all others what it was asked to do, or why it
// cannot.
#pragma once

#include "plan/plan.h"

namespace distcomm {

struct Heard {
  Descriptions descriptions;   // If any rank has failed, only the first such rank's text is here.
  std::vector<int> failed;     // ranks
  std::vector<int64_t> notes;  // by rank
  bool has_gpu_tensors = false;
  std::vector<int64_t> summaries, texts;  // which the descriptions point into
};

class DescriptionRound {
 public:
  DescriptionRound(Wire& wire, int rank, int size, std::shared_ptr<Schedules> all_gather);

  // `notes` are for all ranks to see, but are no part of the digest.
  Heard run(std::string description, int64_t notes);

 private:
  bool attempt(std::string& description, int64_t notes, Heard& heard);
  Exchange all_gather(const std::vector<int64_t>& lengths) const;
  void read_summaries(Heard& heard, std::vector<int64_t>& lengths) const;

  Wire& wire_;
  const int rank_, size_;
  const std::shared_ptr<Schedules> schedules_;
  const Exchange summaries_;
};

}  // namespace distcomm
