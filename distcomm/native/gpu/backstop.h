// Ends the job in the watchdog's place, if a thread waits for a stuck GPU and holds the GIL meanwhile.
#pragma once

#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace distcomm::gpu {

class Backstop {
 public:
  struct Watch {
    const volatile uint32_t* inside;  // the stamp of the call that the GPU is in, or 0
    double seconds;
    std::string last_words;
    uint32_t stamp = 0;
    int64_t looks = 0;  // They are counted, since a clock would also run while the whole job is suspended.
  };

  // It is never destroyed, since its thread runs until the process ends.
  static Backstop& started() {
    static Backstop* const only = new Backstop;
    return *only;
  }

  // The waits start again from 0, so none gets long while the watchdog runs and calls this.
  void renew(std::vector<Watch> watches) {
    const std::lock_guard held(lock_);
    watches_ = std::move(watches);
  }

 private:
  static constexpr double kPeriod = 0.1;  // seconds

  Backstop() {
    std::thread([this] {
      for (;; look()) std::this_thread::sleep_for(std::chrono::duration<double>(kPeriod));
    }).detach();
  }

  void look() {
    const std::lock_guard held(lock_);
    for (Watch& watch : watches_) {
      const uint32_t stamp = *watch.inside;
      watch.looks = stamp && stamp == watch.stamp ? watch.looks + 1 : 0;
      watch.stamp = stamp;
      if (watch.looks * kPeriod <= watch.seconds) continue;
      dprintf(STDERR_FILENO, "%s\n", watch.last_words.c_str());
      std::this_thread::sleep_for(std::chrono::duration<double>(kPeriod));  // The launcher must pass that on first.
      _exit(1);
    }
  }

  std::mutex lock_;
  std::vector<Watch> watches_;
};

}  // namespace distcomm::gpu
