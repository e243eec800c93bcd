// Launches a table's kernel through the driver's function, which Python looks up. So the extension links no CUDA.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string>

namespace distcomm {

// As in distcomm/gpu/kernels/places.cuh.
constexpr int kGpuThreads = 256;
constexpr size_t kFewAddresses = 64, kRidingWords = 32;
struct GpuAddresses {
  uintptr_t many;  // in GPU memory, or null
  uintptr_t few[kFewAddresses];
};

struct GpuKernel {
  uintptr_t launcher, function;  // cuLaunchKernel, and what it launches
  unsigned blocks;
  std::string riders;  // a table that takes the place of the last addresses, or nothing

  // Gives the driver's status.
  int launch(uintptr_t stream, uintptr_t table, uintptr_t many, const char* packed, size_t bytes) const {
    using Launcher =
        int (*)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**, void**);
    GpuAddresses addresses{many, {}};
    memcpy(addresses.few, packed, std::min(bytes, sizeof addresses.few));
    riders.copy((char*)(std::end(addresses.few) - kRidingWords), kRidingWords * sizeof(uintptr_t));
    void* arguments[] = {&table, &addresses};
    return ((Launcher)launcher)((void*)function, blocks, 1, 1, kGpuThreads, 1, 1, 0, (void*)stream, arguments, nullptr);
  }
};

}  // namespace distcomm
