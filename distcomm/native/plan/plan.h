// A plan is a recipe applied to one call's shapes: what to allocate, and which bytes go where. It has no addresses.
#pragma once

#include "plan/description.h"
#include "plan/lanes.h"
#include "plan/pass.h"
#include "plan/results.h"
#include "read/overlap.h"

namespace distcomm {

// The bytes of a message, wherever they lie in its tensors.
struct Payload {
  Stream stream;
  int64_t bytes;
};

// A call's slots are its inputs, its outputs, and then scratch memory on the host and on the GPU if it needs any.
struct Plan {
  std::vector<Pass> before, after;  // the exchange. Those before it write only scratch memory.
  Results results;
  OverlapCheck overlap{{}};
  std::vector<bool> on_gpu;  // by slot
  int device = kHost;        // the one GPU that the call uses
  bool gpu_has_cupy = false, gpu_has_torch = false;

  std::optional<Exchange> exchange;  // of a collective's host tensors
  std::shared_ptr<Payload> payload;  // of a message that has no GPU tensors
  std::vector<Lanes> gpu_lanes;
  std::shared_ptr<Parts> parts;
  std::string description;  // of a message
  uint64_t digest = 0;
  int64_t moved_bytes = 0;

  // Python must attend to each of these, in distcomm/runtime/binding.py.
  std::array<int64_t, 2> scratch = {};           // bytes on the host and on the GPU
  std::vector<std::pair<int, int>> conversions;  // the slot of a Python number, and the dtype that it is folded in
  std::vector<int> may_overflow;                 // slots of Python ints
  std::vector<int> tangled_outputs;              // slots whose own elements may share memory
  std::vector<int> zeroed;                       // slots of new memory that the call does not fill
  bool needs_python() const {
    return scratch[0] || scratch[1] || !conversions.empty() || !may_overflow.empty() || !tangled_outputs.empty() ||
           !zeroed.empty();
  }

  nb::object views = nb::none();  // Python keeps those of the call's tensors here, once it has needed them.
  // What Python has compiled for the GPU, and the two functions that route/first_attempt.h runs that with.
  nb::object gpu_program = nb::none(), gpu_ready = nb::none(), gpu_launch = nb::none();

  std::vector<nb::object> identified;  // as in Tensors
  size_t weight = 0;                   // in the cache; about the number of slices

  // The copies between `count` elements of a chunk, from `start` on, and the memory at `offset` from a slot's address.
  Pass chunk_pass(const Batch& batch, int64_t round, int lane, int64_t start, int64_t count, bool packs, int slot,
                  int64_t offset) const;
};

// What is known of the other ranks. Without descriptions, all are taken to be like this one.
struct Peers {
  int rank = 0, size = 1;
  const Descriptions* descriptions = nullptr;
  int device = kHost;  // for the tensors that they have on a GPU
  TreeBoxes boxes = {};
};

// These throw BrokenRule.
std::string describe_call(const Recipe& recipe, const Tensors& tensors, int size);
nb::tuple survey_call(const Recipe& recipe, const Tensors& tensors, const Peers& peers);
std::shared_ptr<Plan> make_plan(const Recipe& recipe, const Tensors& tensors, const Peers& peers);

}  // namespace distcomm
