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
  struct Shared {
    alignas(64) std::atomic<int> arrived{0};
    alignas(64) std::atomic<int> round{0};
    alignas(64) std::atomic<int> next_task{0};
  };

  explicit Team(Shared& shared) : rank(omp_get_thread_num()), size(omp_get_num_threads()), shared(shared) {}

  Range share(int64_t count) const { return {count * rank / size, count * (rank + 1) / size}; }

  // For work of uneven size. Counts from 0 after each barrier.
  int take_task() { return shared.next_task.fetch_add(1, std::memory_order_relaxed); }

  // OpenMP's own barrier spins for milliseconds, which starves a gateway or a second worker on the same cores.
  void barrier() {
    int round = shared.round.load();
    if (shared.arrived.fetch_add(1) == size - 1) {
      shared.arrived = 0, shared.next_task = 0, shared.round = round + 1;
      return;
    }
    for (int spins = 0; shared.round.load() == round; spins++) {
      if (spins > 500) sched_yield();
#if defined(__x86_64__)
      _mm_pause();
#endif
    }
  }

  const int rank, size;

 private:
  Shared& shared;
};

template <class Body>
void run_team(int threads, Body body) {
  Team::Shared shared;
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
    if (vectors.size() < needed) vectors = std::vector<Floats>(needed + needed / 4);
    return reinterpret_cast<T*>(vectors.data());
  }

 private:
  std::vector<Floats> vectors;
};
