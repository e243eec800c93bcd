// A description is all that the other ranks need to know of one rank's part in a call: its arguments, and the
// structure, dtypes and lengths of its tree. It is a list of integers, with no pickles.
#pragma once

#include "plan/recipe.h"
#include "plan/view.h"

namespace distcomm {

// The first word of a description. A failure has only its text after that.
enum DescriptionFlags : int64_t { kFailed = 1, kHasGpuTensors = 2, kHasLayouts = 4 };
int64_t flags_of(std::string_view description);

// Boxes depend on the shapes of `out` too, so for them it is described as well.
std::string describe(Arena& arena, const steps::Collective& step, const Node& tree, const Node& out);
std::string describe_failure(std::string_view text);
std::string_view failure_text(std::string_view description);

// What one rank brings to a collective. Ranks that bring the same share one.
struct Contribution {
  int rank;  // the first of them
  std::string_view agreed;
  steps::AxisArgument cut_axis, join_axis;
  std::optional<steps::Numbers> sizes;
  const Node* tree;
  std::string_view layouts = {};
  const Node* out = nullptr;  // only for boxes

  static Contribution own(int rank, const steps::Collective& step, const Node& tree, const Node& out);
  // Tensors that the other rank has on a GPU are put on `device`. The result points into the description.
  static Contribution read(Arena& arena, int rank, std::string_view description, int device);
};

// Every rank's description.
struct Descriptions {
  struct Distinct {
    int rank;
    std::string_view text;
  };
  std::vector<Distinct> distinct;  // by rank
  std::vector<int> index_of;       // into those, by rank
  uint64_t digest;
};

// The digest of a call is made from the hashes of all ranks' descriptions, in rank order.
class Digest {
 public:
  static Hash hash_of(std::string_view description) {
    Hash hash;
    hash.add(description.data(), description.size());
    return hash;
  }
  void add(Hash description) { hash_.add(description); }
  uint64_t value() const { return hash_.a | 1; }  // It is never 0, which is a refusal.

 private:
  Hash hash_;
};

}  // namespace distcomm
