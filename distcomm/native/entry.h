// A method of Group that takes a repeated collective from its caller to the shortcut without a Python frame.
// Between hosts, the kernel's work evicts the interpreter from the caches, and its frames take a tenth of a short call.
#pragma once

#include <nanobind/nanobind.h>

namespace distcomm {

// `signature` is a Signature of distcomm/group/entries.py. Calls that are async or do not fit it go to `method`.
nanobind::object make_entry(nanobind::object method, nanobind::handle signature);

}  // namespace distcomm
