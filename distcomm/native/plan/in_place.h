// What the strides of an `out` say about the memory that it shares, with an input or with itself.
#pragma once

#include "plan/traffic.h"

namespace distcomm {

// The bytes from the input's address to the output's at which the two slices are exactly the same memory, if any.
std::optional<int64_t> in_place_distance(const Traffic::InPlace& pair);

// Whether each axis steps over all of the narrower ones. If not, only an exact test can tell.
bool elements_are_apart(const View& view);

}  // namespace distcomm
