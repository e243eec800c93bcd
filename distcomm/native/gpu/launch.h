// Launches a table's kernel through the driver's function, which Python looks up. So the extension links no CUDA.
#pragma once

#include <algorithm>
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
inline bool leaves_room_to_ride(int last_slot) { return last_slot < int(kFewAddresses - kRidingWords); }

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
