// The threads of one call. They are OpenMP's, so that torch and these kernels share a pool and do not compete.
#pragma once
#include <omp.h>
#include <sched.h>

#include <atomic>
#include <vector>

#include "simd.h"

struct Range {
  int64_t begin, end;
};

class Team {
 public:
  struct alignas(64) Counter : std::atomic<int> {
    Counter() : std::atomic<int>(0) {}
  };
  struct Shared {
    explicit Shared(int threads) : taken(2 * threads) {}
    Counter arrived, round;
    std::vector<Counter> taken;  // [round % 2][thread]: how much of that thread's share has been started
  };

  explicit Team(Shared& shared) : rank(omp_get_thread_num()), size(omp_get_num_threads()), shared(shared) {}

  Range share(int64_t count) const { return share_of(rank, count); }

  // Calls body(i) once for each i below `count`; at most once between two barriers. A thread works through its own
  // share in order, and then helps its neighbours, whose tasks may be larger or whose cores may be busy.
  template <class Body>
  INLINE void distribute(int64_t count, Body body) {
    for (int offset = 0; offset < std::min(size, 4); offset++) {
      const int owner = (rank + offset) % size;
      const Range range = share_of(owner, count);
      for (int64_t task; (task = range.begin + taken(owner)++) < range.end;) body(task);
    }
  }

  // OpenMP's own barrier spins for milliseconds, which starves a gateway or a second worker on the same cores.
  void barrier() {
    round++;
    taken(rank).store(0, std::memory_order_relaxed);
    if (shared.arrived++ == size - 1) {
      shared.arrived.store(0, std::memory_order_relaxed), shared.round.store(round);
      return;
    }
    for (int spins = 0; shared.round.load() != round; spins++) {
      if (spins > 500) sched_yield();
#if defined(__x86_64__)
      _mm_pause();
#endif
    }
  }

  const int rank, size;

 private:
  Range share_of(int thread, int64_t count) const { return {count * thread / size, count * (thread + 1) / size}; }
  Counter& taken(int thread) { return shared.taken[round % 2 * size + thread]; }

  Shared& shared;
  int round = 0;
};

template <class Body>
void run_team(int threads, Body body) {
  Team::Shared shared(threads);
#pragma omp parallel num_threads(threads)
  {
    Team team(shared);
    body(team);
  }
}

// Aligned working memory that is kept between calls. Reserve it before the team starts: that may throw.
template <class T>
class Buffer {
 public:
  T* reserve(int64_t count) {
    size_t needed = blocks_of(sizeof(Floats), count * sizeof(T));
#if defined(__SANITIZE_ADDRESS__)
    vectors = std::vector<Floats>(needed);  // Spare room would hide an overrun from the sanitizer.
#endif
    if (vectors.size() < needed) vectors = std::vector<Floats>(needed + needed / 4);
    return reinterpret_cast<T*>(vectors.data());
  }

 private:
  std::vector<Floats> vectors;
};
