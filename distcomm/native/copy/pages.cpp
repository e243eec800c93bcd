#include "copy/pages.h"

#include <sys/mman.h>
#include <unistd.h>

namespace distcomm {
namespace {

constexpr uintptr_t kWorthASystemCall = 32 << 10;
const uintptr_t kPage = sysconf(_SC_PAGESIZE);

void populate(uintptr_t begin, uintptr_t end) {
  constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE. Linux before 5.14 refuses it, and maps on first touch.
  begin &= -kPage;
  madvise((void*)begin, end - begin, kPopulateWrite);
}

// Whether it does depends on the allocator and on the system's settings, so one is tried.
bool gets_huge_page(uintptr_t start) { return map_page((void*)start), is_mapped((void*)(start + kHugePage - 1)); }

}  // namespace

bool is_mapped(const void* address) {
  unsigned char state = 0;
  mincore((void*)((uintptr_t)address & -kPage), 1, &state);
  return state & 1;
}

void map_page(const void* address) { populate((uintptr_t)address, (uintptr_t)address + 1); }

void map_pages(uintptr_t begin, uintptr_t end, bool leave_huge) {
  // The allocator itself touches only the ends.
  if (end - begin < kWorthASystemCall || is_mapped((void*)(begin + (end - begin) / 2))) return;
  const uintptr_t first_huge = (begin + kHugePage - 1) & -kHugePage, past_huge = end & -kHugePage;
  if (!leave_huge || first_huge >= past_huge || !gets_huge_page(first_huge)) return populate(begin, end);
  populate(begin, first_huge), populate(past_huge, end);
}

}  // namespace distcomm
