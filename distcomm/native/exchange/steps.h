// One rank's part in a schedule, as distcomm/schedules/routes.py writes it.
#pragma once

#include <optional>
#include <vector>

namespace distcomm {

// The form that elements travel in; it indexes Batch::elements.
enum Form { kInputForm, kPartialForm, kResultForm };

// A source is this rank's own input, a slot in a local peer's bank, or a numbered MPI receive.
constexpr int kFromInput = -1, kFromInbox = -2;
struct Source {
  int local_rank, slot;
};

struct Step {
  int stage, lane;
  std::vector<Source> sources;
  int reads, writes;  // forms
  bool keep;
  int slot;     // in this rank's bank, or -1 if the step sends nothing
  bool shared;  // a local peer reads that slot
  std::vector<int> remote;

  // The route sets these.
  bool sent_and_kept = false;          // one step sends this rank's input as it is, and another only keeps it
  bool rereads = false;                // one step shares a lane of the input, and the other folds that lane too
  std::optional<Source> fetches = {};  // a local peer's slot that another step reads, later in the tick
  int packed = -1;                     // the slot in which this step's input left for another island, a tick earlier
  int refiller = -1;  // where ranks swap banks: the step that next writes the slot which this one reads

  bool sends() const { return slot >= 0; }
  bool passes_input_on() const { return sources.size() == 1 && sources[0].local_rank == kFromInput && reads == writes; }
};

struct Receive {
  int stage, lane, peer, form;  // the stage is the sender's
  bool only_kept;
  bool folded_into_output = false;  // The route sets this if it is one term of a result that this rank keeps
};

struct Route {
  // It finds the steps that can do another's work, or fetch its data, in their own loop.
  Route(std::vector<Step> steps, std::vector<Receive> receives, int stages);

  std::vector<Step> steps;
  std::vector<Receive> receives;
  int stages;
  bool preserves_inputs;  // In place, all that this rank keeps in its inputs is what they held.
};

}  // namespace distcomm
