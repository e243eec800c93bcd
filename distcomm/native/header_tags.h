// The MPI tags of headers. A digest that the group has agreed on before has a tag of its own, so a header with that tag
// needs no other content: it can be a chunk, sent from where it lies and received only by a rank that agrees.
#pragma once

#include <cstdint>
#include <optional>
#include <unordered_map>

namespace distcomm {

// All leaders see every round end alike, and so hold the same table.
class HeaderTags {
 public:
  static constexpr int kDigests = 256;  // as many as distcomm/plan_cache.py keeps collectives
  static constexpr int kCount = 2 * (1 + kDigests);

  // For any other digest, which must then be in the header.
  int plain() const { return tag(0); }
  int of(uint64_t digest) const {
    const auto found = numbers_.find(digest);
    return found == numbers_.end() ? plain() : tag(found->second);
  }

  // The first that a header of this round may have, and that passes the test.
  template <class Test>
  std::optional<int> find(Test test) const {
    for (int number = 0; number <= (int)numbers_.size(); ++number)
      if (test(tag(number))) return tag(number);
    return {};
  }

  // One whose tag was the plain one.
  void learn(uint64_t digest) {
    if (numbers_.size() == kDigests) numbers_.clear();
    numbers_.emplace(digest, numbers_.size() + 1);
  }
  void end_round() { odd_round_ = !odd_round_; }

 private:
  // A peer may be one round ahead, and its next header must not pass for this one.
  int tag(int number) const { return 2 * number + odd_round_; }

  std::unordered_map<uint64_t, int> numbers_;
  bool odd_round_ = false;
};

}  // namespace distcomm
