// What collectives and local kernels share when they are planned in compiled code: above all, their results.
#pragma once

#include "outline.h"
#include "overlap.h"

namespace distcomm {

class NewCalls {
 public:
  struct Call {
    nb::handle stages, inputs, outputs;
    Tensors& tensors;
  };
  virtual ~NewCalls() = default;
  virtual nb::object shortcut(const Call& call) = 0;  // gives the result, or null
  virtual nb::object shortcut_if_due(const Call&) { return {}; }  // the same for an async call; see rounds.h

 protected:
  static bool is_one_stage_on_host(const Call& call);
};

// Whatever is wrong with a call is left to Python's planning, which reports it.
template <class Body>
auto unless_it_raises(Body body) -> decltype(body()) {
  try {
    return body();
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return {};
  }
}

// From distcomm/tensors/.
struct ResultSource {
  nb::object mark_written;
  int64_t host_memory;
};

class FilledResults {
 public:
  // Gives `shape` dense strides, and then its number of elements; or nothing if that is too many.
  static std::optional<int64_t> make_dense(std::vector<Axis>& shape, int64_t size);

  // The next result is one or the other. `add_given` is false if that leaf of `out` does not fit it.
  void add_new(const Handling& handling, const std::vector<Axis>& shape, int64_t numel);
  bool add_given(const Handling& handling, const std::vector<Axis>& shape, int64_t numel, bool any_shape, const Outline& out,
                 Alias alias);

  bool allocates() const { return !new_.empty(); }
  // The list of new results, which take the next slots; else None. Null if they are too large, or `out` may overlap.
  nb::object prepare(Tensors& tensors, const ResultSource& source, bool exchanged);
  void mark_written(const Tensors& tensors, const ResultSource& source) const;

 private:
  struct New {
    const Handling* handling;
    nb::object shape;
  };
  std::vector<New> new_;
  int64_t new_bytes_ = 0;
  OverlapCheck check_{{}};
  std::vector<size_t> torch_outputs_;
};

}  // namespace distcomm
