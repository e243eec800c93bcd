// Hashes a call's arguments and a dict's keys by value, so that a list or a counter that has changed is a new one.
#pragma once

#include "read/hash.h"
#include "read/helpers.h"

namespace distcomm {

// What has no value of its own, such as a dtype, goes by its address, and is added to `identified`.
void hash_identity(PyObject* object, Hash& hash, std::vector<nb::object>& identified);
void hash_argument(PyObject* object, Hash& hash, std::vector<nb::object>& identified, int depth = 0);
void hash_key(PyObject* object, Hash& hash, std::vector<nb::object>& identified, int depth = 0);
void hash_offsets(PyObject* ragged, Hash& hash);

}  // namespace distcomm
