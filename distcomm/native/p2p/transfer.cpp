#include "p2p/transfer.h"

#include <cstring>
#include <functional>
#include <utility>

#include "copy/task.h"
#include "exchange/batch.h"
#include "loops/instruction_set.h"

namespace distcomm {
namespace {

// Of a pipe, after which its reader is told. Short ones let the two work side by side; in a duplex both are busy
// anyway.
constexpr int64_t kPiece = 64 << 10, kDuplexPiece = 256 << 10;
// MPI has the kernel copy one dense tensor once. That is slow from the sender's cache, but from main memory it matches
// two copies by ranks that are both busy. Between chiplets the pipe itself passes through main memory.
constexpr int64_t kMostPipedInDuplex = 32 << 20, kMostPipedFar = 12 << 20;
constexpr int kUnwatchedChunks = 2;  // that go before a sender looks for its peer's notes

}  // namespace

bool Transfer::advance() {
  try {
    return busy_ && step();
  } catch (const std::exception&) {
    failure_ = std::current_exception(), busy_ = false;
    return true;
  }
}

void Transfer::raise_failure() const {
  if (failure_) std::rethrow_exception(failure_);
}

bool Transfer::lends_memory() {
  const auto done = [&](Chunk& chunk) { return line_.messages.done(chunk.requests); };
  try {
    return !line_.messages.done(envelope_requests_) || !line_.messages.done(description_requests_) ||
           !std::all_of(chunks_.begin(), chunks_.end(), done);
  } catch (const MpiFailure&) {
    return true;
  }
}

void Transfer::load(std::shared_ptr<const Payload> payload, Tensors tensors) {
  if (payload->bytes > unmoved()) throw std::logic_error("a load is longer than the rest of its message");
  load_end_ = position_ + payload->bytes;
  payload_ = std::move(payload), busy_ = true, since_ = 0;
  tensors_.emplace(std::move(tensors));
}

void Transfer::skip() {
  if (pipe() && !sends_) pipe()->release(envelope_.start + envelope_.bytes);
  position_ = envelope_.bytes;
  under_way_ = false;
}

bool Transfer::outgrows_cache() const { return worth_non_temporal(2 * envelope_.bytes << duplex_); }

int64_t Transfer::next_piece(int64_t available) const {
  return std::min(
      {available, duplex_ ? kDuplexPiece : kPiece, left_of_load(), Pipe::until_wrap(envelope_.start + position_)});
}

Transfer::Chunk* Transfer::next_chunk() {
  const int bytes = std::min<int64_t>(line_.chunk_bytes, left_of_load());
  if (!bytes || chunks_.size() == kInFlight) return nullptr;
  char* data = cursor(position_).dense(bytes);
  const bool buffered = !data;
  if (buffered) {
    if (std::count_if(chunks_.begin(), chunks_.end(), std::mem_fn(&Chunk::buffered)) == kBuffers) return nullptr;
    std::unique_ptr<char[]>& buffer = buffers_[buffered_++ % kBuffers];
    if (!buffer) buffer.reset(new char[std::min<int64_t>(line_.chunk_bytes, unmoved())]);
    data = buffer.get();
  }
  position_ += bytes;
  return &chunks_.emplace_back(Chunk{{}, data, position_ - bytes, bytes, buffered});
}

void Transfer::copy(int64_t position, int64_t bytes, char* slot, bool packs, bool non_temporal) {
  if (!bytes) return;
  thread_local Segments rows;
  const Stream::Cursor at = payload_->stream.has_long_rows() ? cursor(position).by_rows(bytes, rows) : cursor(position);
  const char* source = packs ? nullptr : slot;
  const LoopScope scope(non_temporal);
  perform({.count = bytes,
           .last = position + bytes == load_end_,
           .reads = {1},
           .writes = {1},
           .sources = &source,
           .source_count = 1,
           .own = packs ? 0 : -1,
           .input = packs ? at : Stream::Cursor(),
           .output = packs ? Stream::Cursor() : at,
           .slot = packs ? slot : nullptr,
           .folds = {},
           .divisor = 1,
           .non_temporal_output = non_temporal && !packs,
           .non_temporal_slot = non_temporal && packs,
           .writes_both = false,
           .claims = false,
           .wanted = nullptr});
}

Sending::Sending(Line line, bool duplex, const std::string& description, int64_t bytes, int64_t offer)
    : Transfer(line, duplex) {
  if (description.size() > INT32_MAX) throw std::invalid_argument("the description of x has more than 2 GiB");
  description_ = description, envelope_.description_bytes = description.size(), envelope_.bytes = bytes;
  envelope_.offer = offer;
}

bool Sending::step() {
  if (!payload_ && !offer()) return busy_ = false, true;
  if (!under_way_) return send_envelope(), true;
  const bool told = line_.messages.done(envelope_requests_) && line_.messages.done(description_requests_);
  if (!payload_) {
    busy_ = !told;
    return told;
  }
  if (pipe() ? write_piece() : send_chunks()) return true;
  if (left_of_load() || !chunks_.empty() || (!unmoved() && !told)) return false;
  under_way_ = unmoved(), busy_ = false;
  return true;
}

// Over TCP each message costs more than copying a packet twice, so the envelope takes what would not fill one.
int64_t Sending::worth_enclosing() const {
  constexpr int kWidestElement = 16;
  const int64_t bytes = envelope_.bytes, packets = bytes / Messages::kPacket * Messages::kPacket;
  if (offer()) return 0;
  if (bytes <= kShort) return bytes;
  if (line_.pipes || !line_.messages.cuts_chunks() || bytes > line_.chunk_bytes) return 0;
  const int64_t rest = std::min(bytes, divide_up(bytes - packets, kWidestElement) * kWidestElement);
  return sizeof envelope_ + encloses_description() * description_.size() + rest <= Messages::kPacket ? rest : 0;
}

void Sending::send_envelope() {
  const int64_t enclosed = envelope_.enclosed_bytes = worth_enclosing();
  const bool far = line_.pipes && Pipe::at(line_.pipes, 0).reader_is_far();
  const bool left_to_mpi =
      duplex_ && !offer() && unmoved() > (far ? kMostPipedFar : kMostPipedInDuplex) && cursor(0).dense(unmoved());
  const bool piped = line_.pipes && enclosed < unmoved() && !left_to_mpi;
  for (int number = 0; piped && !pipe() && number < Pipe::kPerRank; ++number)
    if (Pipe::at(line_.pipes, number).claim(envelope_.bytes, envelope_.start)) envelope_.pipe = number;
  text_.assign((const char*)&envelope_, sizeof envelope_);
  if (encloses_description()) text_ += description_;
  text_.resize(text_.size() + enclosed);
  copy(0, enclosed, text_.data() + text_.size() - enclosed, true, false);
  position_ = enclosed;
  under_way_ = true;
  line_.messages.send(text_.data(), text_.size(), line_.peer, line_.tag, false, envelope_requests_);
  if (!encloses_description())
    line_.messages.send(description_.data(), description_.size(), line_.peer, line_.tag, false, description_requests_);
}

bool Sending::write_piece() {
  const uint64_t at = envelope_.start + position_;
  const int64_t bytes = next_piece(Pipe::kRing);
  if (!bytes || pipe()->room(at) < bytes) return false;
  copy(position_, bytes, pipe()->data(at), true, pipe()->reader_is_far());
  pipe()->publish(at + bytes);
  position_ += bytes;
  return true;
}

bool Sending::send_chunks() {
  const int64_t number = position_ / line_.chunk_bytes;
  // A rank that has left discards what it gets, so a long message would seem to arrive.
  stalled_ = number >= kUnwatchedChunks && left_of_load() && line_.messages.pending(line_.peer, line_.note_tag);
  if (Chunk* chunk = stalled_ ? nullptr : next_chunk()) {
    if (chunk->buffered) copy(chunk->position, chunk->bytes, chunk->data, true, false);
    line_.messages.send(chunk->data, chunk->bytes, line_.peer, line_.tag, number % 2 && unmoved(), chunk->requests);
    return true;
  }
  if (chunks_.empty() || !line_.messages.done(chunks_.front().requests)) return false;
  chunks_.pop_front();
  return true;
}

bool Receiving::step() {
  if (!payload_) return receive_envelope();
  if (position_ < envelope_.enclosed_bytes) {
    const int64_t bytes = std::min(envelope_.enclosed_bytes - position_, left_of_load());
    copy(position_, bytes, enclosed_ + position_, false, false);
    position_ += bytes;
  }
  if (pipe() ? read_piece() : receive_chunks()) return true;
  if (left_of_load() || !chunks_.empty()) return false;
  under_way_ = unmoved(), busy_ = false;
  return true;
}

char* Receiving::make_room() {
  if (envelope_.enclosed_bytes == envelope_.bytes) return nullptr;
  room_.reset(new (std::nothrow) char[envelope_.bytes]);
  return room_.get();
}

bool Receiving::rewind() {
  if (room_) {
    enclosed_ = room_.get();
    envelope_.enclosed_bytes = envelope_.bytes;
    envelope_.pipe = -1;
  }
  if (envelope_.enclosed_bytes < envelope_.bytes) return false;
  position_ = 0;
  return true;
}

void Receiving::put_back() {
  put_back_ = true;
  under_way_ = false;
}

void Receiving::take_over(Receiving& earlier) {
  envelope_ = earlier.envelope_;
  envelope_.offer = 0;  // The earlier one has declined it.
  description_ = std::move(earlier.description_);
  text_ = std::move(earlier.text_);
  room_ = std::move(earlier.room_);
  enclosed_ = earlier.enclosed_;
  opened_ = under_way_ = true;
}

// It is probed for, since a receive that was posted would have to be cancelled if the group closes.
bool Receiving::receive_envelope() {
  const Messages& messages = line_.messages;
  if (auto* earlier = static_cast<Receiving*>(before_.get()); !under_way_ && earlier && earlier->put_back_)
    take_over(*earlier);
  if (!under_way_) {
    if (!messages.pending(line_.peer, line_.tag)) return false;
    text_.reset(new char[Messages::kPacket]), under_way_ = true;
    messages.receive(text_.get(), Messages::kPacket, line_.peer, line_.tag, envelope_requests_);
  }
  if (!messages.done(envelope_requests_)) return false;
  if (!std::exchange(opened_, true)) {
    memcpy(&envelope_, text_.get(), sizeof envelope_);
    description_.resize(envelope_.description_bytes);
    enclosed_ = text_.get() + sizeof envelope_ + encloses_description() * description_.size();
    if (encloses_description())
      memcpy(description_.data(), text_.get() + sizeof envelope_, description_.size());
    else
      messages.receive(description_.data(), description_.size(), line_.peer, line_.tag, description_requests_);
  }
  busy_ = !messages.done(description_requests_);
  return !busy_;
}

bool Receiving::read_piece() {
  const uint64_t at = envelope_.start + position_;
  const int64_t bytes = next_piece(pipe()->unread(at, seen_));
  if (!bytes) return false;
  copy(position_, bytes, pipe()->data(at), false, outgrows_cache());
  position_ += bytes;
  pipe()->release(at + bytes);
  return true;
}

bool Receiving::receive_chunks() {
  if (Chunk* chunk = next_chunk()) {
    line_.messages.receive(chunk->data, chunk->bytes, line_.peer, line_.tag, chunk->requests);
    return true;
  }
  if (chunks_.empty() || !line_.messages.done(chunks_.front().requests)) return false;
  if (const Chunk& chunk = chunks_.front(); chunk.buffered)
    copy(chunk.position, chunk.bytes, chunk.data, false, outgrows_cache());
  chunks_.pop_front();
  return true;
}

}  // namespace distcomm
