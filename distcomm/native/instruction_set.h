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

enum class Work { kLocal, kExchange, kExchangeOnOneChiplet };
// Whether a call that touches this much memory writes past the cache, which it would only flush.
bool worth_streaming(int64_t bytes, Work work = Work::kLocal);
// Orders those stores before later ones; a release does not.
void fence_streamed_stores();

// Holds the processor in the state that the loops need, on this thread.
// Subnormals are kept even if the program asked to flush them, and streamed stores are visible on leaving.
class LoopScope {
 public:
  explicit LoopScope(bool streaming);
  ~LoopScope();
  LoopScope(const LoopScope&) = delete;

 private:
  bool streaming_;
  uint64_t control_;
};

}  // namespace distcomm
