// The inner loops, and the choice among their builds.
#pragma once

#include <cstdint>
#include <string>

#include "loops/loops.h"

namespace distcomm {

struct Loops {
  const char* name;
  FindFold* find_fold;
  FindSums* find_sums;
  MoveBytes* move_bytes;
  Move* move;
  MoveRows* move_rows;
  MoveColumns* move_columns;
  MovePieces* move_pieces;
  Transpose* transpose;
  Weave* weave;
  Unweave* unweave;
};

extern Loops loops;

// Throws std::invalid_argument if this processor cannot run the named build.
void use_instruction_set(const std::string& name);

// Whether a call that touches this much memory writes past the cache, which it would only flush.
bool worth_non_temporal(int64_t bytes, bool peers_are_near = false);
// Orders those stores before later ones; a release does not.
void fence_non_temporal_stores();

// Holds the processor in the state that the loops need, on this thread.
// Subnormals are kept even if the program asked to flush them, and non-temporal stores are visible on leaving.
class LoopScope {
 public:
  explicit LoopScope(bool non_temporal);
  ~LoopScope();
  LoopScope(const LoopScope&) = delete;

 private:
  bool non_temporal_;
  uint64_t control_;
};

}  // namespace distcomm
