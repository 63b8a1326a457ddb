// All that the native core asks of the operating system and the CPU beyond POSIX and C++17.
// Only Linux shares memory between ranks. Elsewhere those calls fail, and nothing else needs them.
#pragma once

#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstddef>
#include <cstdint>

#if defined(__linux__)
#include <linux/futex.h>
#include <linux/memfd.h>
#include <sys/syscall.h>
#endif

namespace aiocoll {

constexpr size_t KiB = 1024;
constexpr size_t MiB = 1024 * KiB;
constexpr size_t kLine = 64;
constexpr uint64_t us = 1000;  // in nanoseconds

constexpr size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

// The clock of Python's time.monotonic.
inline uint64_t now_ns() {
  timespec t;
#if defined(__APPLE__)
  clock_gettime(CLOCK_UPTIME_RAW, &t);
#else
  clock_gettime(CLOCK_MONOTONIC, &t);
#endif
  return uint64_t(t.tv_sec) * 1'000'000'000 + t.tv_nsec;
}

inline void full_fence() { std::atomic_thread_fence(std::memory_order_seq_cst); }

inline void pause_cpu() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Asks for the line to itself, where a load followed by a store would go to the other core twice.
inline void prefetch_to_write(const void* address) {
#if defined(__x86_64__)
  asm volatile("prefetchw (%0)" : : "r"(address));  // The builtin needs a newer baseline.
#else
  __builtin_prefetch(address, 1);
#endif
}

// Signals are for the application's threads.
inline void become_background_thread(const char* name) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
#if defined(__APPLE__)
  pthread_setname_np(name);
#else
  pthread_setname_np(pthread_self(), name);
#endif
}

// In the functions below, a timeout is under a second, and 0 is none.
#if defined(__linux__)

constexpr int kMapPopulated = MAP_POPULATE;

// Python has it too, but not when it was built against an old C library, as conda's is.
inline int anonymous_file() { return syscall(SYS_memfd_create, "aiocoll", MFD_CLOEXEC); }
inline void keep_from_children(void* memory, size_t bytes) { madvise(memory, bytes, MADV_DONTFORK); }
inline void prefer_huge_pages(void* memory, size_t bytes) { madvise(memory, bytes, MADV_HUGEPAGE); }

inline void futex_wake(std::atomic<uint32_t>& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE, 1, nullptr, nullptr, 0);
}

inline void futex_wait(std::atomic<uint32_t>& word, uint32_t seen, long timeout_ns) {
  const timespec timeout{0, timeout_ns};
  syscall(SYS_futex, &word, FUTEX_WAIT, seen, timeout_ns ? &timeout : nullptr, nullptr, 0);
}

inline void wait_readable(pollfd* files, size_t count, long timeout_ns) {
  const timespec timeout{0, timeout_ns};
  ppoll(files, count, timeout_ns ? &timeout : nullptr, nullptr);
}

inline ssize_t read_process(pid_t pid, const iovec* here, const iovec* there, size_t count) {
  return process_vm_readv(pid, here, count, there, count, 0);
}

#else

constexpr int kMapPopulated = 0;

inline int anonymous_file() { return errno = ENOSYS, -1; }
inline void keep_from_children(void*, size_t) {}
inline void prefer_huge_pages(void*, size_t) {}
inline void futex_wake(std::atomic<uint32_t>&) {}
inline void futex_wait(std::atomic<uint32_t>&, uint32_t, long) { sched_yield(); }

inline void wait_readable(pollfd* files, size_t count, long timeout_ns) {
  poll(files, count, timeout_ns ? (timeout_ns + 999'999) / 1'000'000 : -1);
}

inline ssize_t read_process(pid_t, const iovec*, const iovec*, size_t) { return -1; }

#endif

}  // namespace aiocoll
