// The hash behind the keys of the cache, and behind the digests that ranks compare.
#pragma once

#include <cstdint>
#include <cstring>

namespace distcomm {

// It has 128 bits, so that two different calls never meet by chance.
struct Hash {
  uint64_t a = 0x243f6a8885a308d3, b = 0x13198a2e03707344;

  void add(uint64_t word) {
    a = spread(a ^ word, 0x9e3779b97f4a7c15);
    b = spread(b + word, 0xd1b54a32d192ed03);
  }
  void add(Hash other) { add(other.a), add(other.b); }
  void add(const void* data, size_t bytes) {
    add(bytes);
    size_t at = 0;
    for (uint64_t word; at + sizeof word <= bytes; at += sizeof word) {
      memcpy(&word, (const char*)data + at, sizeof word);
      add(word);
    }
    uint64_t rest = 0;
    for (; at < bytes; ++at) rest = rest << 8 | ((const uint8_t*)data)[at];
    add(rest);
  }
  bool operator==(Hash other) const { return a == other.a && b == other.b; }

  struct ForMaps {
    size_t operator()(Hash hash) const { return hash.a; }
  };

 private:
  static uint64_t spread(uint64_t word, uint64_t odd) {
    const unsigned __int128 product = (unsigned __int128)word * odd;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
  }
};

}  // namespace distcomm
