// Prefetching for code that is compiled once, outside the loops.
#pragma once

#include <cstdint>

namespace distcomm {

// Into the second-level cache. Prefetching never faults, so the bytes may lie past the tensor's end.
inline void fetch(const char* base, int64_t offset, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch((const char*)((uintptr_t)base + offset + at), 0, 2);
}

}  // namespace distcomm
