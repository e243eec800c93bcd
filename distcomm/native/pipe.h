// A ring in shared memory that carries one message at a time, from the rank that owns it to any of its mates.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

namespace distcomm {

class Pipe {
 public:
  static constexpr int kPerRank = 4;
  static constexpr int64_t kPage = 4096, kRing = 1 << 20, kBytes = kRing + 2 * kPage;

  // Positions count all bytes that ever passed. Each has its own lines, and one writer.
  alignas(128) std::atomic<uint64_t> written;
  alignas(128) std::atomic<uint64_t> read;
  alignas(1024) std::atomic<uint64_t> probe;  // the reader's, as in Wire

  static Pipe& at(uintptr_t first, int number) { return *(Pipe*)(first + number * kBytes); }

  // Whether the next `bytes` are now this thread's to write, from `start` on. They are not while a message is unread.
  bool claim(int64_t bytes, uint64_t& start) {
    uint64_t end = claimed_.load(std::memory_order_relaxed);
    start = (end + kPage - 1) / kPage * kPage;
    if (read.load(std::memory_order_acquire) != end || !claimed_.compare_exchange_strong(end, start + bytes)) return false;
    read.store(start, std::memory_order_relaxed);  // no reader has it until the letter tells of it
    return true;
  }

  // Half a page off, as banks are.
  char* data(uint64_t position) { return (char*)this + kPage + kPage / 2 + position % kRing; }
  static int64_t until_wrap(uint64_t position) { return kRing - position % kRing; }
  int64_t room(uint64_t position) const { return read.load(std::memory_order_acquire) + kRing - position; }
  int64_t unread(uint64_t position) const { return std::max<int64_t>(0, written.load(std::memory_order_acquire) - position); }

 private:
  alignas(128) std::atomic<uint64_t> claimed_;
};

}  // namespace distcomm
