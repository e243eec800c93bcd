// Working memory for the loops. It is not on the stack, because a thread may have as little as 128 KiB of that.
#pragma once

#include <cstddef>

namespace distcomm {

// Bytes that start on a cache line, taken from an arena of the calling thread. Like local variables, they must be
// released in the reverse order of their construction.
class Scratch {
 public:
  explicit Scratch(size_t bytes);
  Scratch(const Scratch&) = delete;
  ~Scratch();

  char* const data;
};

}  // namespace distcomm
