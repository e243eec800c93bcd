// Copies one strided box with the loop that suits it, casting or byte-swapping if the elements differ.
#pragma once

#include "copy/run.h"

namespace distcomm {

void copy_strided(char* dst, const char* src, Element from, Element to, const Dim* dims, int ndim, bool non_temporal);

// The two halves of that, for a box that is copied again and again.
// Sorts axes by the stride of the writes and merges neighbours. A plain copy's dense innermost axis becomes its row.
int simplify(const Dim* dims, int ndim, Element from, Element to, Dim* simple, int64_t& row);
void copy_simple(char* dst, const char* src, Element from, Element to, int64_t row, const Dim* dims, int ndim,
                 bool non_temporal);

constexpr int64_t kCachedCopy = 6 << 20;  // the most that a copy may touch for memcpy to beat the loops
// Whether a simplified box's rows are best left to memcpy, in a copy that touches so many bytes in all.
bool suits_memcpy(int64_t row, const Dim* dims, int ndim, int64_t touched);
void copy_by_memcpy(char* dst, const char* src, int64_t row, const Dim* dims, int ndim);

}  // namespace distcomm
