#include "plan/description.h"

#include <charconv>

namespace distcomm {
namespace {

constexpr size_t kWord = sizeof(int64_t);

size_t words_for(size_t bytes) { return (bytes + kWord - 1) / kWord; }

// Strings and ints need no call into Python. Their forms are those of `encode_key` in distcomm/tensors/keys.py.
void encode(Arena& arena, Key& key, const Node& dict) {
  PyObject* object = key.object.ptr();
  int overflow = 1;
  const int64_t number = PyLong_CheckExact(object) ? PyLong_AsLongLongAndOverflow(object, &overflow) : 0;
  if (!overflow) {
    constexpr size_t kDigits = 24;
    char* text = arena.make<char>(kDigits);
    key.tag = 'r', key.text = {text, size_t(std::to_chars(text, text + kDigits, number).ptr - text)};
  } else if (PyUnicode_CheckExact(object) && PyUnicode_IS_ASCII(object)) {
    key.tag = 's', key.text = {(const char*)PyUnicode_DATA(object), (size_t)PyUnicode_GET_LENGTH(object)};
  } else {
    const nb::handle bytes = arena.keep(helpers.encode_key(key.object));
    if (bytes.is_none()) broken("key", "path", export_path(&dict), "key", key.object);
    const char* text = PyBytes_AS_STRING(bytes.ptr());
    key.tag = text[0], key.text = {text + 1, size_t(PyBytes_GET_SIZE(bytes.ptr()) - 1)};
  }
}

class Writer {
 public:
  explicit Writer(size_t expected_words) : bytes_(expected_words * kWord, 0) {}
  int64_t flags = 0;

  std::string finish() {
    memcpy(bytes_.data(), &flags, kWord);
    bytes_.resize(used_);
    return std::move(bytes_);
  }

  void word(int64_t value) { memcpy(room(1), &value, kWord); }
  void words(const int64_t* values, size_t count) {
    word(count);
    std::copy_n((const char*)values, count * kWord, room(count));
  }
  void text(std::string_view text, char tag = 0) {
    word(text.size() << 8 | tag);
    text.copy(room(words_for(text.size())), text.size());
  }
  void axis(steps::AxisArgument axis) { word(axis.has_value()), word(axis.value_or(0)); }

  void tree(Arena& arena, const Node& node) {
    if (node.kind == Kind::tensor) return tensor(*node.view);
    const nb::object fields = node.fields();
    word(same_bits<int64_t>(ContainerEntry{node.kind, !fields.is_none(), false, 0, node.count}));
    if (!fields.is_none()) text(nb::str(nb::str(" ").attr("join")(fields)).c_str());
    for (size_t at = 0; at < node.count; ++at) {
      if (node.kind == Kind::dict) {
        Key& key = node.container->keys[at];
        if (!key.tag) encode(arena, key, node);
        text(key.text, key.tag);
      }
      tree(arena, node.children[at]);
    }
  }

 private:
  void tensor(const View& view) {
    if (view.on_gpu()) flags |= kHasGpuTensors;
    word(same_bits<int64_t>(TensorEntry{Kind::tensor, entry_number(*view.dtype), (uint8_t)view.ndim, view.library,
                                        view.number, int8_t(view.on_gpu() ? 0 : kHost), false,
                                        view.offsets != nullptr}));
    for (int axis = 0; axis < view.ndim; ++axis) word(view.axes[axis].extent);
    if (!view.dtype->is_in_table) text(nb::str(view.dtype->object.attr("text")).c_str());
    if (view.offsets) words(view.offsets->at, view.offsets->sequences + 1);
  }

  char* room(size_t words) {
    used_ += words * kWord;
    if (used_ > bytes_.size()) bytes_.resize(2 * used_);
    return bytes_.data() + used_ - words * kWord;
  }

  std::string bytes_;
  size_t used_ = kWord;
};

class Reader {
 public:
  explicit Reader(std::string_view description)
      : next_((const int64_t*)description.data()), end_(next_ + description.size() / kWord) {
    word();  // the flags
  }

  int64_t word() { return *take(1); }
  Key text() {
    const uint64_t head = word();
    return {{}, char(head & 0xff), {(const char*)take(words_for(head >> 8)), head >> 8}};
  }
  steps::AxisArgument axis() {
    const int64_t* both = take(2);
    return both[0] ? steps::AxisArgument(both[1]) : std::nullopt;
  }
  steps::Numbers numbers() {
    const int64_t count = word(), *first = take(count);
    return {first, first + count};
  }

  void tree(Arena& arena, Node& node, int device) {
    const int64_t head = word();
    const auto entry = same_bits<ContainerEntry>(head);
    if (entry.kind == Kind::none) return;
    if (entry.kind == Kind::tensor) return tensor(arena, same_bits<TensorEntry>(head), node, device);
    Container* container = entry.subclass || entry.kind == Kind::dict ? arena.copy(Container{}) : nullptr;
    if (entry.subclass) {
      const std::string_view fields = text().text;
      *container = {arena.keep(helpers.named_tuple(nb::str(fields.data(), fields.size()))), Py_None, nullptr, {}};
    }
    if (entry.kind == Kind::dict) container->keys = arena.make<Key>(entry.count);
    Node* children = node.branch(arena, entry.kind, entry.count, container);
    for (size_t at = 0; at < entry.count; ++at) {
      if (entry.kind == Kind::dict) container->keys[at] = text();
      tree(arena, children[at], device);
    }
  }

 private:
  void tensor(Arena& arena, TensorEntry entry, Node& node, int device) {
    View& view = *arena.copy(View{});
    view.axes = arena.make<Axis>(view.ndim = entry.ndim);
    for (int axis = 0; axis < view.ndim; ++axis) view.axes[axis] = {word(), 0};
    view.dtype = entry.dtype == kOtherDType ? other_dtype() : &helpers.dtypes.at(entry.dtype);
    view.origin = &node;
    view.device = entry.device == kHost ? kHost : device;
    view.library = entry.library;
    view.number = entry.number;
    if (entry.ragged) {
      const int64_t count = word();
      view.offsets = arena.copy(Offsets{take(count), count - 1, {}});
    }
    count_elements(view);
    node.set(&view);
  }

  const DType* other_dtype() {
    const std::string_view written = text().text;
    return &DType::of(helpers.read_dtype(nb::str(written.data(), written.size())));
  }

  const int64_t* take(size_t count) {
    if (count > size_t(end_ - next_)) throw std::runtime_error("another rank's description of the call is cut short");
    return std::exchange(next_, next_ + count);
  }

  const int64_t *next_, *end_;
};

}  // namespace

int64_t flags_of(std::string_view description) {
  int64_t flags = 0;
  description.copy((char*)&flags, kWord);
  return flags;
}

std::string describe(Arena& arena, const steps::Collective& step, const Node& tree, const Node& out) {
  Writer writer(24 + 3 * tree.count);
  writer.text(step.agreed);
  writer.axis(step.cut ? step.cut->axis : std::nullopt);
  writer.axis(step.join ? step.join->axis : std::nullopt);
  const bool has_sizes = step.cut && step.cut->sizes;
  writer.word(has_sizes);
  if (has_sizes) writer.words(step.cut->sizes->data(), step.cut->sizes->size());
  writer.tree(arena, tree);
  if (step.unit == steps::Unit::box) {
    writer.flags |= kHasLayouts;
    writer.text(step.layouts);
    writer.tree(arena, out);
  }
  return writer.finish();
}

std::string describe_failure(std::string_view text) {
  Writer writer(0);
  writer.flags = kFailed;
  writer.text(text);
  return writer.finish();
}

std::string_view failure_text(std::string_view description) { return Reader(description).text().text; }

Contribution Contribution::own(int rank, const steps::Collective& step, const Node& tree, const Node& out) {
  Contribution own{rank, step.agreed, {}, {}, {}, &tree, step.layouts, &out};
  if (step.cut) own.cut_axis = step.cut->axis, own.sizes = step.cut->sizes;
  if (step.join) own.join_axis = step.join->axis;
  return own;
}

Contribution Contribution::read(Arena& arena, int rank, std::string_view description, int device) {
  Reader reader(description);
  Node* tree = arena.copy(Node{});
  Contribution other{rank, reader.text().text, reader.axis(), reader.axis(), {}, tree};
  if (reader.word()) other.sizes = reader.numbers();
  reader.tree(arena, *tree, device);
  if (flags_of(description) & kHasLayouts) {
    other.layouts = reader.text().text;
    Node* out = arena.copy(Node{});
    reader.tree(arena, *out, device);
    other.out = out;
  }
  return other;
}

}  // namespace distcomm
