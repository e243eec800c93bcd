// Calls the driver's functions by their addresses, which Python looks up. So the extension links no CUDA.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <string>

namespace distcomm::gpu {

// These are as in distcomm/gpu/kernels/places.cuh.
constexpr int kThreads = 256;
constexpr size_t kFewAddresses = 64, kRidingWords = 32;
constexpr uint64_t kRiding = uint64_t{1} << 48;  // a bit of every kernel's variant
struct LaunchAddresses {
  uintptr_t many;  // in GPU memory, or null
  uintptr_t few[kFewAddresses];
};

// A short table can ride in the place of a launch's last addresses. That spares an upload, and each block some loads.
inline bool can_ride(size_t words, int last_slot) {
  return words <= kRidingWords && last_slot < int(kFewAddresses - kRidingWords);
}

// The driver's functions take only integers and pointers, and one that takes fewer ignores the other registers.
using Arguments = std::array<uintptr_t, 6>;
inline int call_driver(uintptr_t function, const Arguments& a) {
  return ((int (*)(uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t))function)(a[0], a[1], a[2], a[3],
                                                                                               a[4], a[5]);
}

struct Kernel {
  uintptr_t launcher, function;  // cuLaunchKernel, and what it launches
  unsigned blocks;
  std::string riders;  // a table that rides, or nothing

  // Gives the driver's status.
  int launch(uintptr_t stream, uintptr_t table, uintptr_t many, const char* packed, size_t bytes) const {
    using Launcher =
        int (*)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**, void**);
    LaunchAddresses addresses{many, {}};
    memcpy(addresses.few, packed, std::min(bytes, sizeof addresses.few));
    riders.copy((char*)(std::end(addresses.few) - kRidingWords), kRidingWords * sizeof(uintptr_t));
    void* arguments[] = {&table, &addresses};
    return ((Launcher)launcher)((void*)function, blocks, 1, 1, kThreads, 1, 1, 0, (void*)stream, arguments, nullptr);
  }
};

}  // namespace distcomm::gpu
