// A ring in shared memory that carries one message at a time, from the rank that owns it to any of its local peers.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "wire/cache_distance.h"

namespace distcomm {

class Pipe {
 public:
  static constexpr int kPerRank = 4;
  static constexpr int64_t kPage = 4096, kRing = 1 << 20, kBytes = kRing + 2 * kPage;

  static Pipe& at(uintptr_t first, int number) { return *(Pipe*)(first + number * kBytes); }

  // Whether the next `bytes` are now this thread's to write, from `start` on. They are not while a message is unread.
  bool claim(int64_t bytes, uint64_t& start) {
    uint64_t end = claimed_.load(std::memory_order_relaxed);
    start = (end + kPage - 1) / kPage * kPage;
    if (read_.load(std::memory_order_acquire) != end || !claimed_.compare_exchange_strong(end, start + bytes))
      return false;
    read_.store(start, std::memory_order_relaxed);  // no reader has it until the envelope tells of it
    return true;
  }

  // Half a page off, as banks are.
  char* data(uint64_t position) { return (char*)this + kPage + kPage / 2 + position % kRing; }
  static int64_t until_wrap(uint64_t position) { return kRing - position % kRing; }

  // The writer's.
  int64_t room(uint64_t position) const { return read_.load(std::memory_order_acquire) + kRing - position; }
  bool reader_is_far() const { return votes_.load(std::memory_order_relaxed) > 0; }
  void publish(uint64_t end) {
    probe_.store(end, std::memory_order_relaxed), written_.store(end, std::memory_order_release);
  }

  // The reader's. `seen` is how far it knows the pipe to be written.
  int64_t unread(uint64_t position, uint64_t& seen) {
    if (const uint64_t written = written_.load(std::memory_order_acquire); written > std::max(seen, position)) {
      votes_.store(vote_on_distance(votes_.load(std::memory_order_relaxed), probe_), std::memory_order_relaxed);
      seen = written;
    }
    return std::max(seen, position) - position;
  }
  void release(uint64_t end) { read_.store(end, std::memory_order_release); }

 private:
  // Positions count all bytes that ever passed.
  alignas(128) std::atomic<uint64_t> written_;
  alignas(128) std::atomic<uint64_t> read_;
  std::atomic<int> votes_;
  alignas(128) std::atomic<uint64_t> claimed_;
  alignas(1024) std::atomic<uint64_t> probe_;  // never polled, so that a read has to fetch it
};

}  // namespace distcomm
