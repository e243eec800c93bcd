#include "exchange/batch.h"

#include <algorithm>

namespace distcomm {
namespace {

constexpr int64_t kPage = 4096;

}  // namespace

void Batch::cut(bool evenly, int64_t lone_bytes) {
  rounds = divide_up(longest, room);
  if (rounds <= 1) return;
  const int64_t page = kPage / elements[kInputForm].size();  // whole ones keep a slot's distance from its tensors
  if (evenly) room = std::min(room, divide_up(longest, rounds * page) * page);
  for (size_t lane = 0; lone_bytes && lane < lengths.size(); ++lane)
    rounds = std::max(rounds, seams.emplace_back(find_seams(lane, lone_bytes)).back().round);
}

// Both ends of a lane have the same slices, whatever their layouts.
std::vector<Batch::Seam> Batch::find_seams(int lane, int64_t lone_bytes) const {
  std::vector<Seam> found{{0, 0}};
  const auto add = [&](int64_t element) {
    const Seam last = found.back();
    if (element > last.element) found.push_back({last.round + divide_up(element - last.element, room), element});
  };
  const bool sent = !inputs[lane].empty();
  const int size = elements[sent ? kInputForm : kResultForm].size();
  const int64_t lone = divide_up(lone_bytes, elements[kInputForm].size());
  (sent ? inputs : outputs)[lane].each_slice([&](int64_t begin, int64_t end) {
    const int64_t length = (end - begin) / size, rest = length % room;
    if (length >= lone) add(begin / size), add(end / size - (rest < lone ? rest : 0));
  });
  add(lengths[lane]);
  return found;
}

Chunk Batch::chunk(int64_t round, int lane) const {
  int64_t begin = round * room, end = lengths[lane];
  if (!seams.empty()) {
    const auto later = [](int64_t round, Seam seam) { return round < seam.round; };
    const auto next = std::upper_bound(seams[lane].begin(), seams[lane].end(), round, later);
    begin = next[-1].element + (round - next[-1].round) * room;
    if (next != seams[lane].end()) end = next->element;
  }
  return {this, begin, std::clamp<int64_t>(end - begin, 0, room)};
}

}  // namespace distcomm
