// Copies a box whose source is dense along another axis than its destination.
#pragma once

#include "copy/run.h"

namespace distcomm {

// For a simplified box of plain rows. False if it is not of that kind, or too narrow to gain; nothing is copied then.
bool copy_transposing(char* dst, const char* src, int64_t row, const Dim* dims, int ndim, bool non_temporal);

}  // namespace distcomm
