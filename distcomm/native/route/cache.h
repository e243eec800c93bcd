// Keeps recipes or plans by their hashes. It drops the oldest when it has too many, or too large ones.
// The GIL guards it. Freeing an entry may run any Python code, so that always comes last.
#pragma once

#include <deque>
#include <memory>
#include <unordered_map>
#include <utility>
#include <vector>

#include "read/hash.h"

namespace distcomm {

template <class Entry>
class Cache {
 public:
  std::shared_ptr<Entry> find(Hash key) const {
    const auto found = entries_.find(key);
    return found == entries_.end() ? nullptr : found->second;
  }

  void put(Hash key, std::shared_ptr<Entry> entry) {
    std::vector<std::shared_ptr<Entry>> dropped;
    while (entries_.size() >= kMostEntries || (weight_ > kMostWeight && entries_.size() > kFewEntries)) {
      const auto oldest = entries_.find(by_age_.front());
      weight_ -= dropped.emplace_back(oldest->second)->weight;
      entries_.erase(oldest);
      by_age_.pop_front();
    }
    const auto [place, is_new] = entries_.try_emplace(key, entry);
    if (is_new) {
      try {
        by_age_.push_back(key);
      } catch (const std::bad_alloc&) {
        entries_.erase(place);
        throw;
      }
    }
    weight_ += entry->weight - (is_new ? 0 : place->second->weight);
    place->second.swap(entry);
  }

  void clear() {
    by_age_.clear();
    weight_ = 0;
    std::exchange(entries_, {});
  }

 private:
  static constexpr size_t kMostEntries = 256, kMostWeight = 100'000;
  static constexpr size_t kFewEntries = 8;  // These always fit, or the calls of a training step could evict each other.

  std::unordered_map<Hash, std::shared_ptr<Entry>, Hash::ForMaps> entries_;
  std::deque<Hash> by_age_;
  size_t weight_ = 0;
};

}  // namespace distcomm
