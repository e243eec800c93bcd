// How a rank waits for others: it spins, then yields, then sleeps, since they may need this very core.
#pragma once

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <thread>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "wire/futex.h"
#include "wire/messages.h"

namespace distcomm {

class Waiter {
 public:
  static constexpr int kFlagSpins = 1000, kRequestSpins = 100;  // each some tens of microseconds
  static constexpr double kProgressEvery = 100e-6;              // seconds

  // `watch(wait number, seconds)` is called now and then during a long wait, and throws to end it.
  using Watch = std::function<void(uint64_t, double)>;
  Waiter(const Messages& messages, int rank, bool oversubscribed, Watch watch)
      : messages_(messages), rank_(rank), oversubscribed_(oversubscribed), watch_(std::move(watch)) {}

  template <class Ready>
  void until(Ready ready, int spins, Futex* futex = nullptr) {
    if (oversubscribed_ || background) spins = 1;
    for (int spin = 0; spin < spins; ++spin) {
      if (ready()) return;
      relax();
    }
    const uint64_t number = ++long_waits_;
    const double start = now();
    double progress_at = kProgressEvery, watch_at = kWatchEvery;
    for (int64_t turn = 0; !ready(); ++turn) {
      double elapsed = now() - start;
      if (elapsed > progress_at) {
        messages_.pending(rank_, 0);  // a peer may be stuck behind one of the caller's own sends
        progress_at = elapsed + kProgressEvery;
      }
      if (elapsed > watch_at) {
        watch_(number, elapsed);
        watch_at = elapsed + kWatchEvery;
      }
      if (futex && turn >= kYieldsBeforeFutex)
        futex->sleep_unless(ready, nap(elapsed));
      else
        pause(elapsed);
    }
    waited += now() - start;
  }

  void until_done(Requests& requests) {
    until([&] { return messages_.done(requests); }, kRequestSpins);
  }

  static double now() {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
  }

  static void relax() {
#ifdef __x86_64__
    _mm_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  static void pause(double elapsed) {
    if (elapsed < kSleepAfter)
      sched_yield();
    else
      std::this_thread::sleep_for(std::chrono::duration<double>(nap(elapsed)));
  }

  double waited = 0;        // seconds, in all
  bool background = false;  // the core is left to the thread that computes

 private:
  static constexpr double kLongestNap = 500e-6, kSleepAfter = 5e-3, kWatchEvery = 10e-3;
  // A yield is the cheapest way to hand over a core, but Linux may keep picking ranks that wait over the one with work.
  static constexpr int kYieldsBeforeFutex = 32;

  static double nap(double elapsed) {
    return std::clamp(elapsed / 32, kProgressEvery, kLongestNap);
  }  // at most 3% late

  const Messages& messages_;
  int rank_;
  bool oversubscribed_;
  Watch watch_;
  uint64_t long_waits_ = 0;
};

}  // namespace distcomm
