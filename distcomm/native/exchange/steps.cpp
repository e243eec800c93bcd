#include "exchange/steps.h"

#include <algorithm>
#include <functional>

namespace distcomm {
namespace {

void find_sent_and_kept(std::vector<Step>& steps) {
  for (Step& keeper : steps)
    if (keeper.passes_input_on() && !keeper.sends())
      for (Step& sender : steps)
        if (sender.passes_input_on() && !sender.keep && sender.lane == keeper.lane)
          sender.sent_and_kept = keeper.sent_and_kept = true;
}

void find_packed(std::vector<Step>& steps) {
  for (const Step& sender : steps)
    if (sender.passes_input_on() && !sender.remote.empty())
      for (Step& reader : steps)
        if (reader.lane == sender.lane && reader.stage == sender.stage + 1 && reader.reads == sender.reads)
          reader.packed = sender.slot;
}

void find_rereading(std::vector<Step>& steps) {
  for (Step& sender : steps)
    if (sender.passes_input_on() && sender.shared && !sender.sent_and_kept)
      for (Step& folder : steps)
        if (folder.lane == sender.lane && folder.stage == sender.stage + 1 && folder.reads == sender.reads &&
            folder.keep)
          sender.rereads = folder.rereads = true;
}

// Only one term of a fold can wait in the place of its result.
void find_folded(const std::vector<Step>& steps, std::vector<Receive>& receives) {
  for (const Step& step : steps) {
    const auto term = std::find_if(step.sources.begin(), step.sources.end(),
                                   [](Source each) { return each.local_rank == kFromInbox; });
    if (step.keep && step.writes == kResultForm && step.sources.size() > 1 && term != step.sources.end())
      receives[term->slot].folded_into_output = true;
  }
}

// A far local peer's slot comes from main memory, and so is best fetched while this rank writes its own past the cache.
void assign_fetches(std::vector<Step>& steps) {
  auto packer = steps.begin();
  for (const Step& reader : steps)
    for (Source source : reader.sources) {
      if (reader.sends() || source.local_rank < 0) continue;
      packer =
          std::find_if(packer, steps.end(), [](const Step& step) { return step.shared && step.passes_input_on(); });
      if (packer == steps.end()) return;
      packer++->fetches = source;
    }
}

void assign_refill(std::vector<Step>& steps) {
  const auto sends = std::mem_fn(&Step::sends);
  const auto sender = std::find_if(steps.begin(), steps.end(), sends);
  if (std::count_if(steps.begin(), steps.end(), sends) != 1 || !sender->passes_input_on() || sender->keep) return;
  for (Step& reader : steps)
    for (Source source : reader.sources)
      if (source.local_rank >= 0 && source.slot == sender->slot && reader.reads == sender->writes)
        reader.refiller = sender - steps.begin();
}

// What arrives can replace an input only in that input's lane or, in an all_to_all, where inputs have several.
bool keeps_only_own_inputs(const std::vector<Step>& steps) {
  const auto reads = [](const Step& step) {
    return std::any_of(step.sources.begin(), step.sources.end(),
                       [](Source each) { return each.local_rank == kFromInput; });
  };
  int lane = -1;
  bool several = false;
  for (const Step& step : steps) {
    if (!reads(step)) continue;
    if (!step.passes_input_on()) return false;
    several |= lane >= 0 && lane != step.lane;
    lane = step.lane;
  }
  return std::none_of(steps.begin(), steps.end(),
                      [&](const Step& step) { return step.keep && !reads(step) && (several || step.lane == lane); });
}

}  // namespace

Route::Route(std::vector<Step> given_steps, std::vector<Receive> given_receives, int stages)
    : steps(std::move(given_steps)),
      receives(std::move(given_receives)),
      stages(stages),
      preserves_inputs(keeps_only_own_inputs(steps)) {
  find_sent_and_kept(steps);
  find_packed(steps);
  find_rereading(steps);
  find_folded(steps, receives);
  assign_fetches(steps);
  assign_refill(steps);
}

}  // namespace distcomm
