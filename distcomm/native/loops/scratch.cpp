#include "loops/scratch.h"

#include <memory>
#include <stdexcept>

namespace distcomm {
namespace {

// The deepest use, a sum through subtotals whose copies are transposed, needs about 450 KiB.
constexpr size_t kArenaBytes = 512 << 10, kCacheLine = 64;

struct alignas(kCacheLine) Arena {
  char bytes[kArenaBytes];
};

thread_local std::unique_ptr<Arena> arena;
thread_local char* first_free = nullptr;

char* take(size_t bytes) {
  if (!arena) {
    arena.reset(new Arena);  // make_unique would zero it, and so touch pages that most threads never use.
    first_free = arena->bytes;
  }
  char* start = first_free;
  if (bytes > size_t(arena->bytes + kArenaBytes - start)) throw std::logic_error("the scratch arena is too small");
  first_free += (bytes + kCacheLine - 1) / kCacheLine * kCacheLine;
  return start;
}

}  // namespace

Scratch::Scratch(size_t bytes) : data(take(bytes)) {}

Scratch::~Scratch() { first_free = data; }

}  // namespace distcomm
