// A word of shared memory on which processes sleep until one of them wakes them.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <cstdint>
#include <ctime>

namespace distcomm {

class Futex {
 public:
  void wake() {
    ++wakes_;
    syscall(SYS_futex, &wakes_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }

  // Whoever makes `ready` true must call `wake` afterwards. The sleep may end early, and lasts under a second.
  template <class Ready>
  void sleep_unless(Ready ready, double seconds) {
    const uint32_t seen = wakes_;
    const timespec limit{0, long(seconds * 1e9)};
    if (!ready()) syscall(SYS_futex, &wakes_, FUTEX_WAIT, seen, &limit, nullptr, 0);
  }

 private:
  std::atomic<uint32_t> wakes_;
};

}  // namespace distcomm
