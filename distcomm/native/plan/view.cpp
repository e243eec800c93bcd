#include "plan/view.h"

#include "read/numpy.h"

namespace distcomm {
namespace {

// Enough for some 2,000 tensors. The last planning's block is used again, so that its pages stay mapped.
constexpr size_t kFirstBlock = 1 << 20;
std::unique_ptr<char[]> spare_block;  // The GIL guards it.

constexpr int64_t kMostBytes = 1ll << 60;  // It leaves room to add a few such sizes.

nb::object decoded(const Key& key) {
  if (key.object) return nb::borrow(key.object);
  return helpers.decode_key(nb::bytes(&key.tag, 1) + nb::bytes(key.text.data(), key.text.size()));
}

class RecordReader {
 public:
  RecordReader(Arena& arena, const Tensors& tensors, View* views)
      : arena_(arena), word_(tensors.record.data()), object_(tensors.objects.data()), views_(views) {}

  void read(Node& node) {
    const int64_t word = *word_++;
    const auto entry = same_bits<ContainerEntry>(word);
    if (entry.kind == Kind::none) return;
    if (entry.kind == Kind::tensor) return read_tensor(same_bits<TensorEntry>(word), node);
    Container* container = entry.subclass || entry.kind == Kind::dict ? arena_.copy(Container{}) : nullptr;
    if (entry.opened) container->rebuild = object_++ - first_object_;
    if (entry.subclass) container->type = *object_++, container->factory = *object_++;
    if (entry.kind == Kind::dict) container->keys = arena_.make<Key>(entry.count);
    Node* children = node.branch(arena_, entry.kind, entry.count, container);
    for (size_t at = 0; at < entry.count; ++at) {
      if (entry.kind == Kind::dict) container->keys[at] = {*object_++, 0, {}};
      read(children[at]);
    }
  }

 private:
  void read_tensor(TensorEntry entry, Node& node) {
    View& view = views_[slot_] = {};
    view.axes = (Axis*)word_;  // Nothing writes to the axes of a tensor that was read.
    view.ndim = entry.ndim;
    view.slot = slot_++;
    view.origin = &node;
    view.device = entry.device;
    view.library = entry.library;
    view.number = entry.number;
    view.swapped = entry.swapped;
    word_ += 2 * entry.ndim;
    view.dtype = entry.dtype == kOtherDType ? (const DType*)*word_++ : &helpers.dtypes[entry.dtype];
    if (entry.ragged) {
      view.offsets = arena_.copy(Offsets::in(object_[1]));
      view.ragged = object_ - first_object_;
      object_ += 2;
    }
    count_elements(view);
    node.set(&view);
  }

  Arena& arena_;
  const int64_t* word_;
  const nb::object *object_, *first_object_ = object_;
  View* views_;
  int slot_ = 0;
};

}  // namespace

Arena::Arena()
    : first_block_(spare_block ? std::move(spare_block) : std::unique_ptr<char[]>(new char[kFirstBlock])),
      memory_(first_block_.get(), kFirstBlock) {}

Arena::~Arena() { spare_block = std::move(first_block_); }

Offsets Offsets::in(nb::handle array) {
  return {(const int64_t*)PyArray_DATA(as_array(array)), PyArray_DIM(as_array(array), 0) - 1, array};
}

void View::make_dense() {
  int64_t stride = size();
  for (int axis = ndim; axis--; stride *= axes[axis].extent) axes[axis].stride = stride;
}

bool View::has_shape_of(const View& other, int except_axis) const {
  if (ndim != other.ndim) return false;
  for (int axis = 0; axis < ndim; ++axis)
    if (axis != except_axis && axes[axis].extent != other.axes[axis].extent) return false;
  return true;
}

Node* Node::branch(Arena& arena, Kind as, size_t size, Container* details) {
  kind = as, count = size, container = details;
  children = arena.make<Node>(size);
  for (Node& child : *this) child = {Kind::none, false, 0, {}, nullptr, this};
  return children;
}

nb::handle Node::key(size_t at, Arena& arena) const {
  Key& key = container->keys[at];
  return key.object ? key.object : key.object = arena.keep(decoded(key));
}

nb::object Node::fields() const {
  return kind == Kind::tuple && container ? nb::getattr(container->type, "_fields", nb::none()) : nb::none();
}

Trees::Trees(Arena& arena, const Tensors& tensors)
    : inputs(arena.copy(Node{})), outputs(arena.copy(Node{})), views(arena.make<View>(tensors.spans.size())) {
  if (tensors.failure) throw std::logic_error("a call that could not be read is being planned");
  outputs->is_out = true;
  RecordReader reader(arena, tensors, views);
  reader.read(*inputs);
  reader.read(*outputs);
}

void count_elements(View& view) {
  int64_t bytes = view.size();
  uint64_t numel = 1;
  for (int axis = 0; axis < view.ndim; ++axis) {
    bytes = product(bytes, std::max<int64_t>(view.axes[axis].extent, 1));  // An empty tensor has strides too.
    numel *= view.axes[axis].extent;
  }
  if (bytes > kMostBytes) broken("too_large", "view", export_view(view));
  view.numel = numel;
}

View* new_view(Arena& arena, View& like, const Axis* axes, int ndim, const DType* dtype) {
  if (ndim > helpers.max_dims)
    broken("result_dimensions", "view", export_view(like), "ndim", ndim, "limit", helpers.max_dims);
  View& view = *arena.copy(View{});
  view.axes = arena.make<Axis>(ndim);
  std::copy_n(axes, ndim, view.axes);
  view.ndim = ndim;
  view.dtype = dtype ? dtype : like.dtype;
  view.origin = like.origin;
  view.device = like.device;
  view.library = like.library == Library::number && ndim ? Library::numpy : like.library;
  if (like.number != NumberKind::none && !ndim && !dtype) view.number = like.number, view.copy_of = &like;
  count_elements(view);
  view.make_dense();
  return &view;
}

nb::object export_offsets(const Offsets& offsets) {
  if (offsets.array) return nb::borrow(offsets.array);
  const nb::object array = helpers.new_offsets(offsets.sequences + 1);
  std::copy_n(offsets.at, offsets.sequences + 1, (int64_t*)PyArray_DATA(as_array(array)));
  return array;
}

nb::tuple export_shape(const View& view) {
  nb::list shape;
  for (int axis = 0; axis < view.ndim; ++axis) shape.append(view.axes[axis].extent);
  return nb::tuple(shape);
}

nb::object export_view(const View& view) {
  nb::list strides;
  for (int axis = 0; axis < view.ndim; ++axis) strides.append(view.axes[axis].stride);
  const nb::object offsets = view.offsets ? export_offsets(*view.offsets) : nb::none();
  return helpers.view(view.dtype->object, export_shape(view), nb::tuple(strides), (int)view.library, view.device,
                      export_path(view.origin), offsets, view.slot, view.swapped);
}

nb::object export_node(const Node& node) {
  if (node.kind == Kind::none) return nb::none();
  if (node.kind == Kind::tensor) return export_view(*node.view);
  const char* kind = node.kind == Kind::dict ? "dict" : node.kind == Kind::list ? "list" : "tuple";
  return helpers.container(kind, node.count, node.fields());
}

nb::tuple export_path(const Node* node) {
  nb::list path;
  for (; node->parent; node = node->parent) {
    const size_t at = node - node->parent->children;
    path.append(node->parent->kind == Kind::dict ? decoded(node->parent->container->keys[at]) : nb::int_(at));
  }
  path.append(node->is_out ? "out" : "x");
  path.reverse();
  return nb::tuple(path);
}

}  // namespace distcomm
