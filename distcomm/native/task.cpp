#include "task.h"

#include "instruction_set.h"
#include "processor.h"
#include "walk.h"

namespace distcomm {
namespace {

// Strided data passes through buffers of this size on its way to or from a fold.
constexpr int64_t kBounceBytes = 64 << 10;
enum Bounce { kPacked, kFolded };

char* bounce(Bounce which) {
  thread_local std::vector<char> buffers(2 * kBounceBytes);
  return buffers.data() + which * kBounceBytes;
}

}  // namespace

int64_t perform(const Task& task) {
  const int in_shift = __builtin_ctz(task.reads.size()), out_shift = __builtin_ctz(task.writes.size());
  const bool folds = task.folds.plain;
  Walk from(task.input, in_shift), to(task.output, out_shift), fresh(task.fresh, in_shift), twin(task.twin, in_shift);
  char* slot = task.slot;
  int64_t refilled = 0;

  for (int64_t done = 0; done < task.count;) {
    const bool packs = from.strided(), unpacks = to.strided();
    // A refill is read from dense memory: the input, or the twin's output once a strided input is packed there.
    const bool packs_twin = fresh.strided() && twin && !task.streams_output;
    const bool refill_is_dense = (!fresh.strided() || packs_twin) && !twin.strided();
    if (fresh && (refilled == task.refillable || !refill_is_dense || (unpacks && !folds))) fresh.end(), twin.end();

    // The result goes first to the slot, to the output, or to both at once. What is streamed is not read back.
    const bool streams = task.streams_slot || task.streams_output;
    const bool into_both = task.writes_both && slot && to && !folds && !packs && !unpacks && !streams;
    const bool into_slot = slot && !into_both && !(to && task.streams_slot);
    const bool into_output = to && !unpacks && (!slot || into_both);
    const bool into_neither = !into_slot && !into_output;
    // Short rows cannot be streamed, so a slot that must be gets them from a buffer.
    const bool bounces_in = packs && (folds || into_neither || task.streams_slot);
    const bool bounces_out = folds && into_neither;
    const bool streaming = into_slot ? task.streams_slot : into_output && task.streams_output;

    int64_t most = fresh ? std::min(task.count, task.refillable) - done : task.count - done;
    if (bounces_in || bounces_out) most = std::min(most, kBounceBytes >> std::max(in_shift, out_shift));
    const Cut cut({&from, &to, &fresh, &twin}, most);
    const int64_t read = cut.elements << in_shift, written = cut.elements << out_shift;
    const bool last = task.last && done + cut.elements == task.count;
    const Stretches bytes = cut.stretches(out_shift, last);
    const char* wanted = task.wanted ? task.wanted + (done << out_shift) : nullptr;

    Places result = into_output ? to.places : Places{into_slot ? slot : bounces_out ? bounce(kFolded) : nullptr};
    Places source = from ? from.places : Places{const_cast<char*>(task.sources[0])};
    if (packs) {
      source.first = bounces_in ? bounce(kPacked) : result.first;
      from.transfer(source.first, read, streaming && !bounces_in);
    }
    if (fresh && packs_twin) fresh.transfer(fresh.places.first = twin.places.first, read, false);
    const bool echoes_twin = twin && !folds && (!streaming || two_streams_beat_one()) && !packs_twin;
    if (folds) {
      if (from) task.sources[task.own] = source.first;
      (fresh ? task.folds.refilling : task.folds.plain)(
          cut.stretches(0, last), {result, task.sources, task.source_count, task.divisor, streaming, std::max(task.own, 0),
                                   source.starts, fresh.places});
    } else if (into_neither) {
      result = source;
    } else if (!packs || bounces_in) {
      const Places echo = into_both ? Places{slot} : echoes_twin ? twin.places : Places{};
      loops.move(bytes, {result, source, streaming, fresh.places, echo, task.claims, wanted});
    }

    if (twin && !echoes_twin && !packs_twin)
      loops.move(cut.stretches(in_shift, last), {twin.places, {const_cast<char*>(task.sources[task.own == 0])}, task.streams_output});
    // Of two streamed copies, the second finds its source cached, and so has the time to fetch.
    const bool streams_twice = task.streams_slot && task.streams_output;
    if (slot && !into_slot && !into_both) loops.move(bytes, {{slot}, result, true, {}, {}, false, streams_twice ? nullptr : wanted});
    if (unpacks)
      to.transfer(result.first, written, task.streams_output);
    else if (to && !into_output)
      loops.move(bytes, {to.places, result, task.streams_output, {}, {}, false, streams_twice ? wanted : nullptr});

    done += cut.elements;
    if (fresh) refilled = done;
    if (slot) slot += written;
    for (int index = 0; index < task.source_count; ++index)
      if (index != task.own) task.sources[index] += read;
  }
  return refilled;
}

}  // namespace distcomm
