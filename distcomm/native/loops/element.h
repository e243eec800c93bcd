// What the engines know of a dtype: copies need its size, folds and casts its arithmetic.
#pragma once

#include <cstdint>

namespace distcomm {

// Numbered as distcomm/dtypes.py does.
enum class Number : uint8_t { none, boolean, i8, i16, i32, i64, u8, u16, u32, u64, f16, bf16, f32, f64, c64, c128 };
enum class Op : uint8_t { sum, prod, min, max };

struct Element {
  int64_t code;  // size | number << 8 | byte-swapped << 16

  int size() const { return code & 0xff; }
  Number number() const { return static_cast<Number>(code >> 8 & 0xff); }
  bool swapped() const { return code >> 16; }
  bool complex() const { return number() >= Number::c64; }
  Element unswapped() const { return {code & 0xffff}; }
  bool operator==(Element other) const { return code == other.code; }
};

// One axis of a tensor.
struct Axis {
  int64_t extent, stride;  // the stride is in bytes
};

// One axis of a copy; strides are in bytes.
struct Dim {
  int64_t extent, src, dst;
};

// A stretch of a run's outermost axis with offsets of its own: one sequence of a ragged batch.
// The pieces of a table's runs, taken in turn, cover each destination in rising order.
struct Piece {
  int64_t extent, src, dst;
};

}  // namespace distcomm
