// Shares tasks among XLA's own threads. The caller works too, so it never waits for a thread to start.
#pragma once

#include <sched.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <thread>

#include "simd.h"
#include "xla/ffi/api/ffi.h"

constexpr int MOST_THREADS = 64, WORTH_A_THREAD = 1 << 15;
// A small product takes less time than waking a thread, so a helper waits this long for the next.
constexpr std::chrono::microseconds LINGER{100};

// Each thread starts on a range of its own, where it can prefetch its next task, and then helps with the others.
struct Job {
  struct alignas(LINE) Range {
    std::atomic<int64_t> next;
    int64_t end;
  };
  const std::function<void(int64_t)>& task;
  int threads;
  std::atomic<int> joined{1};
  Range ranges[MOST_THREADS];

  Job(const std::function<void(int64_t)>& task, int64_t tasks, int threads) : task(task), threads(threads) {
    for (int i = 0; i < threads; i++) {
      ranges[i].next.store(tasks * i / threads, std::memory_order_relaxed);
      ranges[i].end = tasks * (i + 1) / threads;
    }
  }

  void work(int first) {
    for (int i = 0; i < threads; i++) {
      Range& range = ranges[(first + i) % threads];
      for (int64_t index; (index = range.next++) < range.end;) task(index);
    }
  }
};

// The one job that helpers can join. A job outlives every helper that is `inside`.
struct Board {
  std::atomic<bool> taken{false};
  std::atomic<Job*> job{nullptr};
  std::atomic<uint64_t> posted{0};
  std::atomic<int> helpers{0}, inside{0};
};
inline Board board;

INLINE void spin(int turn) {
  if (turn % 1024 == 1023) std::this_thread::yield();  // the thread that it waits for may have no core
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

inline void help() {
  using Clock = std::chrono::steady_clock;
  uint64_t seen = 0;
  for (auto deadline = Clock::now() + LINGER; seen != board.posted || Clock::now() < deadline; spin(0)) {
    if (seen == board.posted) continue;
    seen = board.posted;
    board.inside++;
    if (Job* job = board.job) job->work(job->joined++);
    board.inside--;
    deadline = Clock::now() + LINGER;
  }
  board.helpers--;
}

// XLA has a thread for each simulated device, which may be many more than there are cores to spin on.
inline int cores() {
#if defined(__linux__)
  if (cpu_set_t allowed; sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return std::thread::hardware_concurrency();
}

struct Threads {
  xla::ffi::ThreadPool pool;
  int64_t most;

  Threads(xla::ffi::ThreadPool pool, int64_t multiplications) : pool(pool) {
    static const int available = std::min(cores(), MOST_THREADS);
    most = std::min<int64_t>({pool.num_threads(), available, 1 + multiplications / WORTH_A_THREAD});
  }
};

// Runs task(0) to task(tasks - 1). Of several simulated devices, those that find the board taken work alone.
inline void parallel(Threads team, int64_t tasks, const std::function<void(int64_t)>& task) {
  int threads = std::min(team.most, tasks);
  if (threads < 2 || board.taken.exchange(true)) return Job(task, tasks, 1).work(0);
  Job job(task, tasks, threads);
  board.job = &job;
  board.posted++;
  for (int missing = threads - 1 - board.helpers; missing > 0; missing--) {
    board.helpers++;
    team.pool.Schedule([] { help(); });
  }
  job.work(0);
  board.job = nullptr;
  for (int turn = 0; board.inside; turn++) spin(turn);
  board.taken = false;
}
