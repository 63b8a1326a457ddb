// Holds SIGTERM back while traces are written, and then lets it do what it would have done.
//
// The handler stands in front of the program's own, where Python does not see it. So any thread can
// install it, and it works while the main thread is inside C code. A held signal is sent again.
#pragma once

#include <fcntl.h>

#include "python/python.hpp"

namespace aiocoll::termination {

// It is let through after this long, even if another thread never gives up the GIL.
constexpr uint64_t kMostHeldNs = 2'000'000 * us;
constexpr int kLookMs = 500;
// The time that the other threads get to pause the program, before the handler returns to it.
constexpr int kHeadStartMs = 200;

enum class Stage { Idle, Held, Releasing };

inline std::atomic<Stage> stage{Stage::Idle};
inline struct sigaction previous;
inline pid_t owner = 0;  // A forked child has the handler, but not the threads that it tells.
inline int to_writer[2], to_timer[2];  // the pipes by which it does
inline bool stopped = false;

inline void handle(int number, siginfo_t* info, void* context);

inline bool is_installed() {
  struct sigaction current;
  sigaction(SIGTERM, nullptr, &current);
  return current.sa_sigaction == handle;
}

inline bool is_fatal() { return previous.sa_handler == SIG_DFL; }

inline void uninstall() {
  if (is_installed()) sigaction(SIGTERM, &previous, nullptr);
}

// Keeps the main thread from going on, so that the process cannot end in another way meanwhile.
// A child that is forked just then inherits this call, and has no thread that would end it.
inline int pause_program(void*) {
  without_gil([] {
    while (stage != Stage::Idle && owner == getpid()) usleep(1000);
  });
  return 0;
}

inline void release() {
  Stage held = Stage::Held;
  if (!stage.compare_exchange_strong(held, Stage::Releasing)) return;
  // Whatever is installed by now: faulthandler puts this handler back only while it passes a signal
  // on, and would pass this one on again.
  if (is_fatal()) sigaction(SIGTERM, &previous, nullptr);
  kill(getpid(), SIGTERM);
  stage = Stage::Idle;
}

// A thread that never needs the GIL.
inline void release_when_overdue() {
  become_background_thread("aiocoll-sigterm");
  for (char byte; read(to_timer[0], &byte, 1) == 1;) {
    const uint64_t due = now_ns() + kMostHeldNs;
    // Not in the handler: it takes a lock, which the thread that was interrupted may hold. Before
    // 3.13, the main thread notices it only once the writer has asked for the GIL.
    if (is_fatal()) Py_AddPendingCall(pause_program, nullptr);
    while (stage == Stage::Held && now_ns() < due) usleep(10'000);
    release();
  }
}

// It makes only async-signal-safe calls.
inline void handle(int number, siginfo_t* info, void* context) {
  const int saved = errno;
  // Otherwise a later handler has called this one, and has the last word.
  const bool in_front = is_installed();
  if (!is_fatal() && (!in_front || getpid() != owner || info->si_pid == owner)) {
    if (previous.sa_flags & SA_SIGINFO) previous.sa_sigaction(number, info, context);
    else previous.sa_handler(number);
  } else if (in_front && getpid() != owner) {
    uninstall();
    ::raise(number);
  } else if (Stage idle = Stage::Idle; in_front && stage.compare_exchange_strong(idle, Stage::Held)) {
    for (const int end : {to_timer[1], to_writer[1]}) {
      [[maybe_unused]] const ssize_t written = write(end, "", 1);
    }
    // It cannot wait for the traces, since this thread may hold the GIL, or malloc's lock.
    if (is_fatal()) ::poll(nullptr, 0, kHeadStartMs);
  }
  errno = saved;
}

// A library's handler may call the one that it replaced, so standing in front of it again could
// loop. `replaced` says that Python has set a handler since the last time, which rules that out.
// The handler that this one stood in front of before is safe too: Python has set it again.
inline PyObject* hold(PyObject*, PyObject* replaced) {
  if (owner != getpid()) {
    for (int* ends : {to_writer, to_timer}) {
      if (pipe(ends)) return PyErr_SetFromErrno(PyExc_OSError);
      for (const int end : {ends[0], ends[1]}) fcntl(end, F_SETFD, FD_CLOEXEC);
    }
    stage = Stage::Idle;
    try {
      std::thread(release_when_overdue).detach();
    } catch (const std::system_error& error) {
      return PyErr_Format(PyExc_RuntimeError, "cannot start a thread: %s", error.what());
    }
    owner = getpid();
  }
  struct sigaction action;
  sigaction(SIGTERM, nullptr, &action);
  const bool fatal = action.sa_handler == SIG_DFL;
  if (stopped || action.sa_handler == SIG_IGN || action.sa_sigaction == handle) Py_RETURN_NONE;
  if (!fatal && replaced != Py_True && action.sa_handler != previous.sa_handler) Py_RETURN_NONE;
  previous = action;
  action.sa_sigaction = handle;
  action.sa_flags = (action.sa_flags & ~SA_RESETHAND) | SA_SIGINFO | (fatal ? SA_RESTART : 0);
  sigaction(SIGTERM, &action, nullptr);
  Py_RETURN_NONE;
}

inline PyObject* await_held(PyObject*, PyObject*) {
  bool held = false;
  without_gil([&] {
    pollfd file{to_writer[0], POLLIN, 0};
    char byte;
    held = ::poll(&file, 1, kLookMs) > 0 && read(file.fd, &byte, 1) == 1;
  });
  return PyBool_FromLong(held);
}

inline PyObject* release_held(PyObject*, PyObject*) {
  release();
  Py_RETURN_NONE;
}

inline PyObject* stop_holding(PyObject*, PyObject*) {
  stopped = true;
  pause_program(nullptr);
  uninstall();
  Py_RETURN_NONE;
}

}  // namespace aiocoll::termination
