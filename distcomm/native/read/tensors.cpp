#include "read/tensors.h"

#include "read/arguments.h"
#include "read/cupy_array.h"
#include "read/numpy.h"
#include "read/torch_tensor.h"

namespace distcomm {
namespace {

// The last call's vectors, which spare a short call its allocations. The GIL guards them.
constexpr size_t kMostSpare = 4096;
struct {
  std::vector<int64_t> record;
  std::vector<nb::object> objects, arrays;
  std::vector<char*> addresses;
  std::vector<Span> spans;

  void swap(Tensors& tensors) {
    record.swap(tensors.record);
    objects.swap(tensors.objects);
    arrays.swap(tensors.arrays);
    addresses.swap(tensors.addresses);
    spans.swap(tensors.spans);
  }
} spare;

// The dtype that a library's code stands for. Python raises if it is not supported. For one in the table it is asked
// only once.
const DType& dtype_for(uint64_t code, nb::handle object, PythonFunction find) {
  static std::vector<std::pair<uint64_t, const DType*>> known;
  for (const auto& [each, dtype] : known)
    if (each == code) return *dtype;
  const DType& dtype = DType::of(find(object));
  if (dtype.is_in_table) known.emplace_back(code, &dtype);
  return dtype;
}

const DType& dtype_for(PyArray_Descr* dtype, PythonFunction find) {
  return dtype_for((uint32_t)dtype->type_num, (PyObject*)dtype, find);
}

class Reader {
 public:
  explicit Reader(Tensors& tensors) : tensors_(tensors), hash_(tensors.trees) {}
  bool writing = false;
  std::vector<nb::object> failed_keys;  // from the node at which reading failed, outwards

  void read(PyObject* object, int depth) {
    if (read_tensor(object, {})) return;
    if (object == Py_None) return add_word(0);
    if (PyList_Check(object) || PyTuple_Check(object)) return read_sequence(object, depth);
    if (PyDict_Check(object)) return read_dict(object, depth);
    tensors_.movable = true;
    if (Py_TYPE(object) == helpers.ragged) return read_ragged(object);
    const nb::object stand_in = helpers.adapt(nb::handle(object), writing);
    if (!PyTuple_Check(stand_in.ptr())) return read_adapted(object, stand_in, {});
    read_dict(PyTuple_GET_ITEM(stand_in.ptr(), 0), depth, PyTuple_GET_ITEM(stand_in.ptr(), 1));
  }

 private:
  // What is known of a leaf before its array is read. It goes by reference, since loading its three bytes as one word
  // would stall on their stores.
  struct Leaf {
    bool vetted = false;  // by Python, without which subclasses and special tensors are not taken
    bool ragged = false;
    NumberKind number = NumberKind::none;
  };

  void add_word(int64_t word) {
    tensors_.record.push_back(word);
    hash_.add(word);
  }

  void open(Kind kind, PyObject* container, bool plain, Py_ssize_t count, int depth, PyObject* rebuild = nullptr) {
    if (depth >= helpers.max_depth) broken("depth", "limit", helpers.max_depth);
    add_word(same_bits<int64_t>(ContainerEntry{kind, !plain, rebuild != nullptr, 0, (uint32_t)count}));
    if (rebuild) tensors_.objects.push_back(nb::borrow(rebuild));  // It is not hashed, since each call uses its own.
    if (plain) return;
    const nb::object factory = kind == Kind::dict ? nb::getattr(container, "default_factory", nb::none()) : nb::none();
    for (PyObject* object : {(PyObject*)Py_TYPE(container), factory.ptr()}) {
      hash_identity(object, hash_, tensors_.identified);
      tensors_.objects.push_back(nb::borrow(object));
    }
  }

  void read_sequence(PyObject* sequence, int depth) {
    const Py_ssize_t count = Py_SIZE(sequence);
    const bool plain = PyList_CheckExact(sequence) || PyTuple_CheckExact(sequence);
    open(PyList_Check(sequence) ? Kind::list : Kind::tuple, sequence, plain, count, depth);
    Py_ssize_t at = 0;
    try {
      for (; at < count; ++at) {
        if (Py_SIZE(sequence) != count) broken("changed_while_read");
        if (at + 16 < count)
          prefetch(PySequence_Fast_GET_ITEM(sequence, at + 16), PySequence_Fast_GET_ITEM(sequence, at + 8));
        read(nb::borrow(PySequence_Fast_GET_ITEM(sequence, at)).ptr(), depth + 1);
      }
    } catch (...) {
      failed_keys.push_back(nb::int_(at));
      throw;
    }
  }

  // The objects of a long list have left the cache, and so have their shapes, which only the object leads to.
  static void prefetch(PyObject* far, PyObject* near) {
    __builtin_prefetch(far), __builtin_prefetch((char*)far + 64);
    if (Py_TYPE(near) == helpers.ndarray) __builtin_prefetch(PyArray_DIMS(as_array(near)));
  }

  void read_dict(PyObject* given, int depth, PyObject* rebuild = nullptr) {
    // An OrderedDict keeps its order apart from the dict that it derives from.
    const bool plain = PyDict_CheckExact(given);
    const nb::object dict =
        plain ? nb::borrow(given) : nb::handle((PyObject*)&PyDict_Type)(nb::handle(given).attr("items")());
    Py_ssize_t left = PyDict_GET_SIZE(dict.ptr());
    open(Kind::dict, given, plain, left, depth, rebuild);
    PyObject *key, *item;
    for (Py_ssize_t at = 0; left; --left) {
      if (!PyDict_Next(dict.ptr(), &at, &key, &item)) broken("changed_while_read");
      const nb::object held = nb::borrow(item);
      tensors_.objects.push_back(nb::borrow(key));
      try {
        hash_key(key, hash_, tensors_.identified);
        read(item, depth + 1);
      } catch (...) {
        failed_keys.push_back(nb::borrow(key));
        throw;
      }
    }
  }

  void read_ragged(PyObject* ragged) {
    static const nb::handle values_name = PyUnicode_InternFromString("_values");
    static const nb::handle offsets_name = PyUnicode_InternFromString("_offsets");
    const nb::object values = nb::getattr(ragged, values_name), offsets = nb::getattr(ragged, offsets_name);
    hash_offsets(ragged, hash_);
    tensors_.objects.push_back(nb::borrow(ragged));
    tensors_.objects.push_back(offsets);
    const size_t entry = tensors_.record.size();
    if (!read_tensor(values.ptr(), {.ragged = true}))
      read_adapted(values.ptr(), helpers.adapt(values, writing), {.ragged = true});
    const int64_t rows = ((int64_t*)PyArray_DATA(as_array(offsets)))[PyArray_DIM(as_array(offsets), 0) - 1];
    if (tensors_.record.size() == entry + 1 || tensors_.record[entry + 1] != rows)
      broken("ragged_rows", "rows", rows, "shape", nb::tuple(values.attr("shape")));
  }

  void read_adapted(PyObject* object, nb::handle stand_in, Leaf leaf) {
    leaf.vetted = true;
    if (!stand_in.is(object)) leaf.number = (NumberKind)nb::cast<int>(helpers.number_kind(nb::handle(object)));
    if (!read_tensor(stand_in.ptr(), leaf)) broken("unreadable");
  }

  // Gives false, and has read nothing, unless the object is an array that can be used as it is.
  bool read_tensor(PyObject* object, const Leaf& leaf) {
    PyTypeObject* type = Py_TYPE(object);
    const auto is = [&](PyTypeObject* base) {
      return type == base || (leaf.vetted && base && PyType_IsSubtype(type, base));
    };
    if (is(helpers.ndarray)) return read_numpy(object, leaf);
    if (is(CuPyArray::type)) return read_cupy(object, leaf);
    return (is(Torch::tensor_type) || type == Torch::parameter_type) && read_torch(object, leaf);
  }

  bool read_numpy(PyObject* object, const Leaf& leaf) {
    PyArrayObject* array = as_array(object);
    const DType& dtype = dtype_for(PyArray_DESCR(array), helpers.host_dtype);
    if (writing && !(PyArray_FLAGS(array) & NPY_ARRAY_WRITEABLE)) broken("read_only");
    const Library library = leaf.number == NumberKind::none ? Library::numpy : Library::number;
    add(object, leaf, dtype, {library, kHost, dtype.is_in_table && !PyArray_ISNBO(PyArray_DESCR(array)->byteorder)},
        {PyArray_BYTES(array), PyArray_NDIM(array), PyArray_DIMS(array), PyArray_STRIDES(array), 1});
    return true;
  }

  [[gnu::noinline]] bool read_cupy(PyObject* object,
                                   const Leaf& leaf) {  // Inlined, it would enlarge every level's frame.
    auto* descriptor = (PyArray_Descr*)CuPyArray::dtype_of(object);
    if (!PyArray_ISNBO(descriptor->byteorder)) broken("swapped_on_gpu", "dtype", nb::handle((PyObject*)descriptor));
    const DType& dtype = dtype_for(descriptor, helpers.find_dtype);  // This may run Python, so it comes first.
    const CuPyArray array(object);
    tensors_.cupy_device = array.device;
    add(object, leaf, dtype, {Library::cupy, array.device, false},
        {array.data, array.ndim, array.shape, array.strides, 1});
    return true;
  }

  bool read_torch(PyObject* object, const Leaf& leaf) {
    // The dtype's object is the code, since DLPack takes some dtypes for others. PyTorch never frees these objects.
    const nb::object code = Torch::dtype(object);
    DLTensor view;
    if (!Torch::view(object, view)) {
      if (leaf.vetted) throw nb::python_error();
      PyErr_Clear();
      return false;
    }
    nb::object storage = Torch::storage(object);
    if (!leaf.vetted && torch_.needs_vetting(object, view, storage)) return false;
    const DType& dtype = dtype_for((uintptr_t)code.ptr() | 1ull << 63, code, helpers.find_dtype);
    Torch::view(object, view);  // Python may have run, and the view points into the tensor.
    tensors_.storages.push_back(std::move(storage));
    tensors_.movable = true;  // A tensor's storage can be resized or replaced.
    const int device = view.device.device_type == nb::device::cuda::value ? view.device.device_id : kHost;
    if (device != kHost) tensors_.torch_device = device;
    add(object, leaf, dtype, {Library::torch, device, false},
        {(char*)view.data + view.byte_offset, view.ndim, view.shape, view.strides, dtype.size()});
    return true;
  }

  struct Memory {
    Library library;
    int device;
    bool swapped;
  };
  struct Layout {
    char* data;
    int ndim;
    const int64_t *shape, *strides;
    int64_t unit;  // the bytes that a stride of 1 steps over
  };

  [[gnu::always_inline]] void add(PyObject* array, const Leaf& leaf, const DType& dtype, Memory memory, Layout layout) {
    if (layout.ndim > helpers.max_dims) broken("input_dimensions", "ndim", layout.ndim, "limit", helpers.max_dims);
    const auto entry =
        same_bits<int64_t>(TensorEntry{Kind::tensor, entry_number(dtype), (uint8_t)layout.ndim, memory.library,
                                       leaf.number, (int8_t)memory.device, memory.swapped, leaf.ragged});
    Hash hash = hash_;  // The copy stays in registers.
    hash.add(entry);
    tensors_.record.push_back(entry);
    uintptr_t begin = (uintptr_t)layout.data, end = begin + dtype.size();
    bool empty = false;
    for (int axis = 0; axis < layout.ndim; ++axis) {
      const int64_t extent = layout.shape[axis], stride = (uint64_t)layout.strides[axis] * layout.unit;
      hash.add(extent), hash.add(stride);
      tensors_.record.push_back(extent), tensors_.record.push_back(stride);
      (stride < 0 ? begin : end) += (uint64_t)(extent - 1) * stride;
      empty |= !extent;
    }
    hash_ = hash;
    if (!dtype.is_in_table) add_word((intptr_t)&dtype);
    tensors_.arrays.emplace_back(nb::borrow(array));
    tensors_.addresses.push_back(layout.data);
    Span& span = tensors_.spans.emplace_back();  // Copying a span that was just written would stall on its two stores.
    if (!empty) span.begin = begin, span.end = end;
  }

  Tensors& tensors_;
  Hash& hash_;
  Torch torch_;
};

}  // namespace

Tensors::Tensors(nb::handle given_arguments, nb::handle input_tree, nb::handle output_tree) {
  spare.swap(*this);
  Reader reader(*this);
  bool in_trees = false;
  try {
    const size_t expected = 4 + (PyList_Check(input_tree.ptr()) ? 2 * Py_SIZE(input_tree.ptr()) : 0);
    record.reserve(5 * expected), arrays.reserve(expected), addresses.reserve(expected), spans.reserve(expected);
    read_arguments(given_arguments);
    in_trees = true;
    reader.read(input_tree.ptr(), 0);
    inputs = arrays.size();
    reader.writing = true;
    reader.read(output_tree.ptr(), 0);
    return;
  } catch (const BrokenRule& rule) {
    failure = rule.explained();
  } catch (const std::bad_alloc&) {
    failure = nb::handle(PyExc_MemoryError)();
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    failure = nb::borrow(error.value());
  }
  if (!in_trees) return;
  nb::list path;
  path.append(reader.writing ? "out" : "x");
  for (auto key = reader.failed_keys.rbegin(); key != reader.failed_keys.rend(); ++key) path.append(*key);
  failure_path = nb::tuple(path);
}

Tensors::~Tensors() {
  record.clear(), objects.clear(), arrays.clear(), addresses.clear(), spans.clear();
  if (arrays.capacity() > spare.arrays.capacity() && arrays.capacity() <= kMostSpare) spare.swap(*this);
}

void Tensors::read_arguments(nb::handle given) {
  Hash hash;
  hash_argument(given.ptr(), hash, identified);
  arguments = hash;
}

void Tensors::append(nb::object array) {
  DLTensor view;
  if (PyObject_TypeCheck(array.ptr(), helpers.ndarray))
    addresses.push_back(PyArray_BYTES(as_array(array)));
  else if (CuPyArray::type && PyObject_TypeCheck(array.ptr(), CuPyArray::type))
    addresses.push_back(CuPyArray(array).data);
  else if (Torch::view(array.ptr(), view))
    addresses.push_back((char*)view.data + view.byte_offset);
  else
    throw nb::python_error();
  arrays.push_back(std::move(array));
}

nb::list Tensors::gpu_memory(nb::handle record_on) const {
  nb::list all;
  auto next_storage = storages.begin();
  for (size_t slot = 0; slot < spans.size(); ++slot) {
    PyObject* array = arrays[slot].ptr();
    if (CuPyArray::type && PyObject_TypeCheck(array, CuPyArray::type)) {
      all.append(CuPyArray::pointer_of(array));
    } else if (!PyObject_TypeCheck(array, helpers.ndarray)) {
      const nb::handle storage = *next_storage++;
      const bool was_input = slot >= inputs && slot < 2 * inputs && arrays[slot - inputs].is(arrays[slot]);
      if (was_input || !Torch::is_cuda(array)) continue;
      if (record_on.is_none() || !Torch::record_stream(array, storage, record_on)) all.append(storage);
    }
  }
  return all;
}

Hash Tensors::placement() const {
  Hash hash;
  for (const Span& span : spans) hash.add(span.begin);
  return hash;
}

}  // namespace distcomm
