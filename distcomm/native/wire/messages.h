// Nonblocking MPI messages of bytes, through functions that Python looks up in the library that mpi4py loaded.
// So the extension links no MPI, and its loops never need the GIL to make progress.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

namespace distcomm {

struct MpiApi {
  uintptr_t isend, issend, irecv, test, iprobe, cancel, request_free;  // addresses of the functions
  uintptr_t comm, byte;                                                // handles
  bool pointer_handles;                                                // as in Open MPI; MPICH's are ints
};

struct MpiFailure : std::runtime_error {
  explicit MpiFailure(int code) : std::runtime_error(std::to_string(code)) {}
};

struct Outgoing {
  const char* data;
  int bytes, peer;
};

struct Incoming {
  char* data;
  int bytes, peer;
  size_t number;  // the caller's choice; it is free again once awaited
};

// The messages that carry one chunk.
struct Requests {
  union Request {
    void* pointer;
    int integer;
  };
  std::vector<Request> handles;
  size_t ended = 0;
};

class Messages {
 public:
  static constexpr int kPacket = 63 << 10;  // fits one of TCP's largest packets, and Open MPI's eager limit
  static constexpr int kCrumb = 256;        // so few bytes join the message before them

  Messages(const MpiApi& api, int whole_bytes) : api_(api), whole_bytes_(whole_bytes) {}

  bool cuts_chunks() const { return whole_bytes_ > 0; }

  // A synchronous send waits for its receive. So a `paced` sender cannot run ahead, and a long message needs no
  // buffers, where UCX would copy megabytes through its own.
  void send(const char* data, int bytes, int peer, int tag, bool paced, Requests& requests) const {
    start(const_cast<char*>(data), bytes, peer, tag, requests, [&](int length, bool last) {
      return (paced && last) || length >= kWorthAHandshake ? api_.issend : api_.isend;
    });
  }
  void receive(char* data, int bytes, int peer, int tag, Requests& requests) const {
    start(data, bytes, peer, tag, requests, [&](int, bool) { return api_.irecv; });
  }

  bool done(Requests& requests) const {
    while (requests.ended < requests.handles.size()) {
      int flag = 0;
      Status status;
      check(call(api_.test, (void*)&requests.handles[requests.ended++], &flag,
                 (void*)&status));  // one that fails is gone too
      if (!flag) return --requests.ended, false;
    }
    return true;
  }

  // Whether a message has come that no receive was posted for. Asking lets MPI advance all others of this process.
  bool pending(int peer, int tag) const {
    int flag;
    Status status;
    with_handles([&](auto comm, auto) { return call(api_.iprobe, peer, tag, comm, &flag, (void*)&status); });
    return flag;
  }

  // MPI may still use their buffer afterwards, so that must never be freed.
  void abandon(Requests& requests, bool cancel) const {
    for (; requests.ended < requests.handles.size(); ++requests.ended) {
      if (cancel) call(api_.cancel, (void*)&requests.handles[requests.ended]);
      call(api_.request_free, (void*)&requests.handles[requests.ended]);
    }
  }

 private:
  static constexpr int kWorthAHandshake = 256 << 10;  // bytes

  struct Status {
    int64_t room[16];  // more than any MPI's
  };

  int first_length(int bytes) const { return bytes > kPacket + kCrumb && bytes < whole_bytes_ ? kPacket : bytes; }

  template <class... Arguments>
  static int call(uintptr_t function, Arguments... arguments) {
    return reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
  }
  static void check(int code) {
    if (code) throw MpiFailure(code);
  }
  template <class Call>
  void with_handles(Call call) const {
    check(api_.pointer_handles ? call((void*)api_.comm, (void*)api_.byte) : call((int)api_.comm, (int)api_.byte));
  }
  template <class Choose>
  void start(char* data, int bytes, int peer, int tag, Requests& requests, Choose function) const {
    requests.handles.clear(), requests.ended = 0;
    for (int length; bytes; data += length, bytes -= length) {
      length = first_length(bytes);
      Requests::Request request;
      with_handles([&](auto comm, auto byte) {
        return call(function(length, length == bytes), (void*)data, length, byte, peer, tag, comm, (void*)&request);
      });
      requests.handles.push_back(request);
    }
  }

  MpiApi api_;
  int whole_bytes_;
};

}  // namespace distcomm
