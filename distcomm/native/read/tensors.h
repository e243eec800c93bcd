// One reading of a call: where each tensor lies, the shapes of its trees, and a hash of all that a plan depends on.
// Plans are made from this record alone, so a tensor or a list that changes later cannot spoil the cache.
#pragma once

#include <vector>

#include "copy/run.h"
#include "read/hash.h"
#include "read/helpers.h"

namespace distcomm {

constexpr int kHost = -1;  // in the place of a GPU's number

enum class Kind : uint8_t { none, tensor, list, tuple, dict };
// These two are numbered as in distcomm/tensors/view.py.
enum class Library : uint8_t { numpy, cupy, torch, number };
enum class NumberKind : uint8_t { none, boolean, integer, large_integer, floating, complex };

// In the place of the number of a dtype that is not in the table. The dtype itself then follows the tensor's axes.
constexpr uint8_t kOtherDType = 255;
inline uint8_t entry_number(const DType& dtype) { return dtype.is_in_table ? dtype.number : kOtherDType; }

// The first word of a tensor's entry in the record. Its axes follow.
struct TensorEntry {
  Kind kind;
  uint8_t dtype, ndim;
  Library library;
  NumberKind number;
  int8_t device;
  bool swapped;
  bool ragged;  // The next two objects are the Ragged and its offsets.
};

// A container's entry. Its children's follow, and in a dict each takes the next object as its key.
struct ContainerEntry {
  Kind kind;
  bool subclass;  // The next two objects are its type and its default factory.
  bool opened;    // It stands for another container, and the next object makes one like that from a dict.
  uint8_t unused;
  uint32_t count;
};

template <class To, class From>
To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

struct Span {
  uintptr_t begin, end;
};

class Tensors {
 public:
  // Bad input never throws, since the other ranks must hear of it. Reading stops there, and sets `failure`.
  Tensors(nb::handle arguments, nb::handle inputs, nb::handle outputs);
  Tensors(const Tensors&) = default;
  Tensors(Tensors&&) = default;
  ~Tensors();

  void read_arguments(nb::handle arguments);  // in place of those that were read
  Hash signature() const {
    Hash both = trees;
    both.add(arguments);
    return both;
  }
  Hash placement() const;  // of the caller's tensors
  int device() const { return std::max(cupy_device, torch_device); }

  void append(nb::object array);  // Gives the next slot to an array that distcomm has allocated.
  void drop_appended() { arrays.resize(spans.size()), addresses.resize(spans.size()); }
  nb::bytes packed_addresses() const { return nb::bytes(addresses.data(), addresses.size() * sizeof(char*)); }
  // Whoever holds these objects keeps the caller's GPU tensors from being freed. If `record_on` is a PyTorch stream,
  // the memory of PyTorch's own allocator is not listed, but recorded as in use on that stream.
  nb::list gpu_memory(nb::handle record_on) const;

  Hash arguments, trees;
  std::vector<int64_t> record;         // the inputs' tree and then the outputs', each node before its children
  std::vector<nb::object> objects;     // that the record refers to, in its order
  std::vector<nb::object> identified;  // Their addresses are in a hash, so whatever is kept under it must keep them.

  // By slot: the inputs, then the outputs. Appended arrays have no spans.
  std::vector<nb::object> arrays;  // For a leaf that Python adapted, this is its stand-in.
  std::vector<char*> addresses;
  std::vector<Span> spans;
  size_t inputs = 0;

  std::vector<nb::object> storages;  // A PyTorch tensor can be given another, so keeping the tensor is not enough.
  nb::object failure, failure_path;  // null if all went well
  bool movable = false;              // Reading the same trees again may find other addresses or offsets.
  int cupy_device = kHost, torch_device = kHost;  // the GPU of the last tensor of each library that is on one
  bool in_place = false;                          // The overlap check sets this.
};

}  // namespace distcomm
