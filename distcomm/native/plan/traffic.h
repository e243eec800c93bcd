// Applies the collective step of a recipe to all ranks' trees: it gives this rank's result, and what it sends and
// keeps.
//
// A lane is the data that takes one way through the group, such as rank 2's shard of every tensor. Tensors that can
// share a chunk, because they have the same kind of element and of memory, are a batch. Each batch has its own lanes.
#pragma once

#include "plan/boxes.h"
#include "plan/cuts.h"
#include "plan/matching.h"

namespace distcomm {

struct BatchKey {
  bool on_gpu;
  std::array<Element, 3> elements;  // as input, as partial result and as result

  bool operator==(const BatchKey& other) const { return on_gpu == other.on_gpu && elements == other.elements; }
};

struct Traffic {
  struct Batch {
    BatchKey key;
    // At least as many elements as any rank has in one lane. All ranks reach the same figure, so they choose the same
    // schedule and count the same rounds.
    int64_t longest;
  };
  // Slice `k` travels in `lanes[k]`, as `dtype`.
  struct Move {
    Slices slices;
    const int* lanes;
    const DType* dtype;
    size_t batch;
  };
  // A slice of an input and a slice of a result that may be the same memory, since each element is read before it is
  // written.
  struct InPlace {
    Slices source, target;
    int source_slice, target_slice;
  };

  // A box that this rank has already. If it `stays`, it need not be copied in place.
  struct OwnBox {
    const View *source, *target;
    bool stays;
  };

  explicit Traffic(Arena& arena)
      : result(arena.copy(Node{})),
        batches(arena.memory()),
        sent(arena.memory()),
        kept(arena.memory()),
        in_place(arena.memory()),
        may_overflow(arena.memory()) {}

  Node* result;
  std::pmr::vector<Batch> batches;
  std::pmr::vector<Move> sent, kept;
  std::pmr::vector<InPlace> in_place;
  std::pmr::vector<const View*> may_overflow;  // Python ints among the inputs, in the same order on all ranks

  std::vector<BoxView> boxes;
  std::vector<OwnBox> own_boxes;
  std::vector<const View*> with_gaps;  // results that their boxes do not cover
};

// Finds what is wrong with this rank's own tree, before any other rank hears of it.
void check_contribution(Arena& arena, const steps::Collective& step, const Node& tree, int size);

// It gives the Python numbers among the inputs the dtypes that they are folded in.
Traffic plan_traffic(Arena& arena, const steps::Collective& step, const Ranks& ranks, bool has_out,
                     const TreeBoxes& boxes);

// What Python works out boxes from: the fields of Survey in distcomm/plan/resharding.py.
nb::tuple survey_pieces(Arena& arena, const Ranks& ranks);

}  // namespace distcomm
