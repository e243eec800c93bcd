// One side of a point-to-point message.
//
// An envelope goes first, over MPI, which matches it by peer and tag. It has the tree's description, and says where the
// bytes are that it does not enclose: in one of the sender's pipes, or in further messages.
#pragma once

#include <exception>
#include <list>
#include <string>

#include "copy/stream.h"
#include "p2p/pipe.h"
#include "plan/plan.h"
#include "wire/messages.h"

namespace distcomm {

// The way to one peer, under one tag.
struct Line {
  const Messages& messages;
  int peer, tag, note_tag;
  int chunk_bytes;  // of each further message
  uintptr_t pipes;  // the sender's first; 0 unless the two share memory
};

// It moves its bytes in one or more loads. Every load but the last has a whole number of chunks.
class Transfer : public std::enable_shared_from_this<Transfer> {
 public:
  Transfer(Line line, bool duplex) : line_(line), duplex_(duplex) {}
  Transfer(const Transfer&) = delete;
  virtual ~Transfer() = default;

  // Does what it can without waiting, and gives whether that was anything. Needs no GIL.
  bool advance();
  // False once it needs a load, has moved the last one, or has failed.
  bool busy() const { return busy_; }
  bool failed() const { return (bool)failure_; }
  void raise_failure() const;

  void load(std::shared_ptr<const Payload> payload, Tensors tensors);
  // A sender may offer to move the bytes between the GPUs. Its envelope then goes before any load, with this number,
  // which is otherwise 0. If the two ranks then do move them, each skips them here.
  int64_t offer() const { return envelope_.offer; }
  void skip();
  Tensors& tensors() { return *tensors_; }

  bool under_way() const { return under_way_; }  // it has begun with MPI, and has not finished
  bool lends_memory();                           // to MPI, which may yet use it
  bool stalled() const { return stalled_; }      // until the peer's note has been read
  int64_t unmoved() const { return envelope_.bytes - position_; }
  int64_t bytes() const { return envelope_.bytes; }
  bool piped() const { return pipe(); }
  const std::string& description() const { return description_; }

 protected:
  struct Envelope {
    int64_t bytes = 0, description_bytes = 0, enclosed_bytes = 0;
    int64_t pipe = -1;
    uint64_t start = 0;  // in that pipe
    int64_t offer = 0;
  };
  static constexpr int kShort = 4096;  // a description, or bytes, that an envelope encloses on any line
  bool encloses_description() const { return envelope_.description_bytes <= kShort; }

  struct Chunk {
    Requests requests;
    char* data;  // in a tensor if it lies densely there, else in a buffer
    int64_t position;
    int bytes;
    bool buffered;
  };
  static constexpr int kInFlight = 8, kBuffers = 2;  // chunks

  virtual bool step() = 0;
  Pipe* pipe() const { return envelope_.pipe < 0 ? nullptr : &Pipe::at(line_.pipes, envelope_.pipe); }
  int64_t left_of_load() const { return load_end_ - position_; }
  Stream::Cursor cursor(int64_t position) const {
    return {payload_->stream, position - load_end_ + payload_->bytes, tensors_->addresses.data()};
  }
  int64_t next_piece(int64_t available) const;
  Chunk* next_chunk();  // null unless another may be posted
  void copy(int64_t position, int64_t bytes, char* slot, bool packs, bool non_temporal);
  bool outgrows_cache() const;

  const Line line_;
  const bool duplex_;  // its thread moves another message the other way meanwhile
  Envelope envelope_;
  std::string description_;
  Requests envelope_requests_, description_requests_;
  std::shared_ptr<const Payload> payload_;
  int64_t position_ = 0;
  std::list<Chunk> chunks_;  // in flight
  bool busy_ = true, under_way_ = false, stalled_ = false;
  bool put_back_ = false;             // The next transfer of its line gets its message.
  std::shared_ptr<Transfer> before_;  // the one that must end first

 private:
  friend class Post;

  std::optional<Tensors> tensors_;
  int64_t load_end_ = 0;
  std::unique_ptr<char[]> buffers_[kBuffers];
  int64_t buffered_ = 0;  // chunks so far
  std::exception_ptr failure_;

  enum Turn { kOpen, kEnded, kAbandoned };
  std::atomic<Turn> turn_ = kOpen;
  double since_ = 0;  // when it last advanced; 0 until its turn has come, and after a load
  bool sends_ = false;
};

class Sending final : public Transfer {
 public:
  Sending(Line line, bool duplex, const std::string& description, int64_t bytes, int64_t offer);

 private:
  bool step() override;
  int64_t worth_enclosing() const;
  void send_envelope();
  bool write_piece();
  bool send_chunks();

  std::string text_;
};

class Receiving final : public Transfer {
 public:
  using Transfer::Transfer;

  // Allocates room for a message that will be put back, and gives its address; or null if there is no memory. Loading
  // the message there lets its sender go on, which may be waiting in a `sendrecv` that has to put one back as well.
  char* make_room();
  // Whether all of the message is here, in its envelope or in that room. If so, the next load starts at its beginning.
  bool rewind();
  // Leaves the message, whose envelope has come, to the next receive. It has been rewound, or was never loaded.
  void put_back();

 private:
  bool step() override;
  void take_over(Receiving& earlier);
  bool receive_envelope();
  bool read_piece();
  bool receive_chunks();

  std::unique_ptr<char[]> text_, room_;
  char* enclosed_ = nullptr;  // the bytes that are already here, in one of those two
  bool opened_ = false;
  uint64_t seen_ = 0;  // as in Pipe
};

}  // namespace distcomm
