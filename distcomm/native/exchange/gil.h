// Releases and takes the GIL.
//
// Python ends a daemon thread that asks for the GIL during exit, by unwinding its stack. That would abort the process
// in a destructor, or free objects without the GIL. So such a thread waits for the end instead, as from Python 3.14 on.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <exception>

namespace distcomm {

template <class Job>
auto unless_python_ends(Job job) {
  try {
    return job();
  } catch (...) {
    while (!std::current_exception()) pause();  // That unwinding is no exception of C++.
    throw;
  }
}

// Any Python code may give the GIL up, and ask for it again.
struct PythonFunction : nanobind::handle {
  PythonFunction(nanobind::handle function = {}) : handle(function) {}
  template <class... Arguments>
  nanobind::object operator()(Arguments&&... arguments) const {
    return unless_python_ends([&] { return handle::operator()(std::forward<Arguments>(arguments)...); });
  }
};

class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() {
    unless_python_ends([&] { PyEval_RestoreThread(thread_); });
  }

 private:
  PyThreadState* const thread_ = PyEval_SaveThread();
};

class WithGil {
 public:
  WithGil() = default;
  WithGil(const WithGil&) = delete;
  ~WithGil() { PyGILState_Release(state_); }

 private:
  const PyGILState_STATE state_ = unless_python_ends(PyGILState_Ensure);
};

}  // namespace distcomm
