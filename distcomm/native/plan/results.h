// Where a call's results go: into the caller's `out`, or into new arrays.
#pragma once

#include "plan/view.h"

namespace distcomm {

class Results {
 public:
  // Gives the tensors of `result` the slots from `first_slot` on. `exchanged` says that an exchange writes them.
  void place_in_new_arrays(Arena& arena, const Node& result, int first_slot, bool exchanged);
  // Places them in the tensors of `out`, if they fit those.
  void place_in_out(Arena& arena, const Node& result, const Node& out);

  // Until a call has finished with them, the results may be far too large, and their pages are not mapped ahead.
  mutable bool size_is_a_guess = false;

  bool allocates() const { return !outline_.empty(); }
  bool needs_finish() const { return rewraps_ || !torch_slots_.empty() || !raggeds_.empty(); }
  size_t weight() const { return new_.size() + offsets_weight_; }

  // Appends the new arrays to `tensors`. On a GPU they belong to the current stream.
  void allocate(Tensors& tensors) const;
  // What the call returns, once the arrays have been written.
  nb::object finish(const Tensors& tensors, nb::handle out) const;

 private:
  struct Allocator {
    PythonFunction empty;
    nb::handle dtype;
  };
  struct NewArray {
    const Allocator* allocator;
    nb::object shape, offsets;
    int64_t host_bytes;
    bool is_number;
  };
  // A node of the result's tree. Its children follow it.
  struct Entry {
    Kind kind;
    uint32_t count;
    nb::object keys, type, factory;
    std::optional<int> rebuild;  // as in Container
  };

  static const Allocator* allocator_for(const View& view);
  void add_new(Arena& arena, const Node& node);
  void fit_dict(Arena& arena, const Node& result, const Node& out);
  void fit_tensor(View& result, const View& out);
  nb::object build(const Tensors& tensors, const Entry*& entry, size_t& index) const;

  int first_slot_ = 0;
  std::vector<NewArray> new_;
  std::vector<Entry> outline_;
  int64_t bytes_ = 0, host_bytes_ = 0;
  size_t offsets_weight_ = 0;
  bool exchanged_ = false, has_torch_ = false, rewraps_ = false;

  std::vector<int> torch_slots_;
  std::vector<int> raggeds_;  // as View::ragged
  nb::object new_offsets_;    // a list with the path and the offsets for each of those
};

}  // namespace distcomm
