// Takes a repeated call from its caller to the shortcut without a Python frame. Frames take a tenth of a short local call,
// and of a short call between hosts, where the kernel's work evicts the interpreter from the caches.
#pragma once

#include "replay.h"

namespace distcomm {

// A method of Group. `signature` is a Signature of distcomm/group/entries.py. Calls that are async or do not fit it go to `method`.
nb::object make_entry(nb::object method, nb::handle signature);

// A function of (stages, inputs, outputs, workspace=None). What has no shortcut goes to `otherwise`, with its Tensors as fourth argument.
nb::object make_local_entry(const Shortcuts& shortcuts, nb::object otherwise);

}  // namespace distcomm
