// Keeps daemon threads from crashing the interpreter's exit.
//
// Before 3.14, Python ends a thread that asks for the GIL during finalization by unwinding its
// stack. That runs destructors without the GIL, and aborts the process at a noexcept frame, which
// torch has wherever it releases the GIL. So such a thread is stopped where it is, as 3.14 does.
#pragma once

#include <Python.h>
#include <unistd.h>

#include <atomic>
#include <exception>
#include <thread>

namespace aiocoll {

inline std::atomic<std::thread::id> exiting_thread;

// Never returns in a thread that Python is ending.
inline void stop_if_finalizing() {
  const std::thread::id exiting = exiting_thread.load(std::memory_order_relaxed);
  if (exiting == std::thread::id() || exiting == std::this_thread::get_id()) return;
#if PY_VERSION_HEX >= 0x030D0000
  while (Py_IsFinalizing()) pause();
#else
  while (_Py_IsFinalizing()) pause();
#endif
}

inline PyObject* begin_exit(PyObject*, PyObject*) {
  exiting_thread = std::this_thread::get_id();
  static const std::terminate_handler previous = std::set_terminate([] {
    if (!std::current_exception()) stop_if_finalizing();  // That unwinding is no C++ exception.
    previous();
  });
  Py_RETURN_NONE;
}

}  // namespace aiocoll
