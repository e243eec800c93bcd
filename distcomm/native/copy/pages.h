// Large results are new pages, which the kernel fills with zeros when they are mapped.
#pragma once

#include <cstdint>

namespace distcomm {

constexpr int64_t kNewPagesFrom = 16 << 20;  // less memory than this is mostly recycled, and mapped already
constexpr int64_t kHugePage = 2 << 20;

bool is_mapped(const void* address);
void map_page(const void* address);

// Mapping small pages at once is quicker than a fault for each, in which the other ranks would wait too. A huge page
// that is left to its fault is in the cache just when it is written, which spares an exchange one pass to memory.
void map_pages(uintptr_t begin, uintptr_t end, bool leave_huge);

}  // namespace distcomm
