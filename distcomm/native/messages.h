// Nonblocking MPI messages of bytes, through functions that Python looks up in the library that mpi4py loaded.
// So the extension links no MPI, and its loops never need the GIL to make progress.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace distcomm {

struct MpiApi {
  uintptr_t isend, issend, irecv, test, iprobe, cancel, request_free;  // addresses of the functions
  uintptr_t comm, byte;                                                // handles
  bool pointer_handles;                                                // as in Open MPI; MPICH's are ints
};

struct MpiFailure : std::runtime_error {
  explicit MpiFailure(int code) : std::runtime_error(std::to_string(code)) {}
};

struct Request {
  union {
    void* pointer;
    int integer;
  } handle{};
  bool active = false;
};

class Messages {
 public:
  explicit Messages(const MpiApi& api) : api_(api) {}

  // A synchronous send waits for its receive, and so needs no buffers. UCX would copy megabytes through its own.
  void send(const char* data, int bytes, int peer, int tag, Request& request) const {
    start(bytes >= kWorthAHandshake ? api_.issend : api_.isend, const_cast<char*>(data), bytes, peer, tag, request);
  }
  void receive(char* data, int bytes, int peer, int tag, Request& request) const {
    start(api_.irecv, data, bytes, peer, tag, request);
  }

  bool done(Request& request) const {
    if (!request.active) return true;
    int flag = 0;
    Status status;
    request.active = false;  // a request that fails is gone too
    check(call(api_.test, (void*)&request.handle, &flag, (void*)&status));
    request.active = !flag;
    return flag;
  }

  // Lets MPI advance whatever else is pending in this process.
  void progress(int peer, int tag) const {
    int flag;
    Status status;
    with_handles([&](auto comm, auto) { return call(api_.iprobe, peer, tag, comm, &flag, (void*)&status); });
  }

  // MPI may still use the request's buffer afterwards, so that must never be freed.
  void abandon(Request& request, bool cancel) const {
    if (!request.active) return;
    if (cancel) call(api_.cancel, (void*)&request.handle);
    call(api_.request_free, (void*)&request.handle);
    request.active = false;
  }

 private:
  static constexpr int kWorthAHandshake = 256 << 10;  // bytes

  struct Status {
    int64_t room[16];  // more than any MPI's
  };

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
  void start(uintptr_t function, void* data, int bytes, int peer, int tag, Request& request) const {
    with_handles([&](auto comm, auto byte) { return call(function, data, bytes, byte, peer, tag, comm, (void*)&request.handle); });
    request.active = true;
  }

  MpiApi api_;
};

}  // namespace distcomm
