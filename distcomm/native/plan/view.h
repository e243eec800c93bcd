// What the planner knows of a call's tensors and trees. All of it lives in an arena, for as long as one planning.
#pragma once

#include <algorithm>
#include <memory>
#include <memory_resource>
#include <optional>
#include <string_view>

#include "read/tensors.h"

namespace distcomm {

// Planning makes several small objects for each tensor, and frees them all at once.
class Arena {
 public:
  Arena();
  ~Arena();

  template <class T>
  T* make(size_t count = 1) {  // They are not initialised.
    static_assert(std::is_trivially_destructible_v<T>);
    return (T*)memory_.allocate(count * sizeof(T) + !count, alignof(T));
  }
  template <class T>
  T* copy(const T& value) {
    return new (make<T>()) T(value);
  }
  nb::handle keep(nb::object object) { return objects_.emplace_back(std::move(object)); }
  std::pmr::memory_resource* memory() { return &memory_; }

 private:
  std::unique_ptr<char[]> first_block_;
  std::pmr::monotonic_buffer_resource memory_;
  std::vector<nb::object> objects_;
};

// These give a number that no tensor can reach, in the place of one that overflows.
constexpr int64_t kTooLarge = INT64_MAX;
inline int64_t product(int64_t a, int64_t b) { return __builtin_mul_overflow(a, b, &a) ? kTooLarge : a; }
inline int64_t sum(int64_t a, int64_t b) { return __builtin_add_overflow(a, b, &a) ? kTooLarge : a; }

// Sequence `i` of a Ragged is rows `at[i]` to `at[i + 1]`.
struct Offsets {
  const int64_t* at;
  int64_t sequences;
  nb::handle array;  // that holds them, if there is one yet

  static Offsets in(nb::handle array);
};

struct Node;

// A tensor's type and shape, and where its elements lie.
//
// Planning first works out the shapes of all results, as dense tensors. Then it places each: in the caller's `out`, in
// a new array, in scratch memory, or on the wire.
struct View {
  Axis* axes;
  int ndim;
  int slot;        // which of the call's addresses; negative on the wire
  int64_t offset;  // in bytes from that address
  int64_t numel;
  const DType* dtype;
  const Offsets* offsets;  // of a Ragged, whose values this is
  const Node* origin;      // the leaf of the caller's tree that errors name it by
  View* copy_of;           // the Python number that a stage has passed on as this one
  int ragged;              // For a Ragged that was read, its place among the objects of the reading.
  int device;
  Library library;
  NumberKind number;
  bool swapped;
  bool any_shape;  // It is a result by numel, so its `out` needs only the right number of elements.

  bool on_gpu() const { return device != kHost; }
  int size() const { return dtype->size(); }
  Element element() const { return {dtype->element.code + (swapped << 16)}; }
  void make_dense();  // Sets the strides.
  bool has_shape_of(const View& other, int except_axis = -1) const;
};

// A dict's key. Equal keys have the same tag and text on every rank.
struct Key {
  nb::handle object;  // null for another rank's key, until it is needed
  char tag;           // 0 for this rank's key, until the tree is described
  std::string_view text;
};

// What a container has besides its children.
struct Container {
  nb::handle type, factory;  // null for a plain list, tuple or dict
  Key* keys;
  std::optional<int>
      rebuild;  // For one that was opened, this is the place of its function among the reading's objects.
};

struct Node {
  Kind kind;
  bool is_out;  // It is the root of `out`.
  uint32_t count;
  union {
    View* view;
    Node* children;
  };
  Container* container;  // null for a plain list or tuple
  const Node* parent;

  Node* begin() const { return children; }
  Node* end() const { return children + count; }
  bool is_sequence() const { return kind == Kind::list || kind == Kind::tuple; }
  void set(View* tensor) { kind = Kind::tensor, view = tensor; }
  // Makes it a container whose children are None for now, and gives those.
  Node* branch(Arena& arena, Kind as, size_t size, Container* details = nullptr);
  Node* branch_like(Arena& arena, const Node& other) { return branch(arena, other.kind, other.count, other.container); }
  nb::handle key(size_t at, Arena& arena) const;
  nb::object fields() const;  // those of a named tuple, or None
};

template <class Visit>
void for_each_leaf(const Node& node, const Visit& visit) {
  if (node.kind == Kind::tensor) return visit(*node.view);
  for (const Node& child : node) for_each_leaf(child, visit);
}

// Gives `into` the containers of `tree`, and calls visit(view, node) to fill in the node for each tensor.
template <class Visit>
void map_leaves(Arena& arena, const Node& tree, Node& into, const Visit& visit) {
  if (tree.kind == Kind::tensor) return visit(*tree.view, into);
  if (tree.kind == Kind::none) return;
  Node* children = into.branch_like(arena, tree);
  for (size_t at = 0; at < tree.count; ++at) map_leaves(arena, tree.children[at], children[at], visit);
}

// The trees that a call was read as.
struct Trees {
  Trees(Arena& arena, const Tensors& tensors);
  Node *inputs, *outputs;
  View* views;  // by slot
};

// A new tensor like another, with the given extents. It is dense, and not yet placed. A null `dtype` keeps the other's.
View* new_view(Arena& arena, View& like, const Axis* axes, int ndim, const DType* dtype = nullptr);
// Sets `numel`, and refuses a tensor whose bytes cannot be counted.
void count_elements(View& view);

// These make the objects that Python words an error with.
nb::object export_view(const View& view);
nb::tuple export_shape(const View& view);
nb::object export_node(const Node& node);
nb::tuple export_path(const Node* node);
nb::object export_offsets(const Offsets& offsets);

}  // namespace distcomm
