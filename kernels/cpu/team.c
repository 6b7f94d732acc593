// A step of a small model is some hundred kernels of tens of microseconds each,
// so helpers spin between kernels, and sleep only after a longer pause.
//
// A job's tasks are dealt out in equal runs, which keeps the same rows in the
// same core's cache from kernel to kernel, and a thread that ends its own run
// takes from the others'. The caller waits for tasks, never for threads: a
// helper that the system has not scheduled holds nothing up.
#include "team.h"

#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { LINE = 128, SPINS_PER_YIELD = 256, SPIN_NS = 200000 };

typedef struct {
  _Alignas(LINE) _Atomic int64_t left;  // tasks of this run that nobody has claimed
  int64_t end;
  drover_team *team;
  pthread_t thread;
} member;

struct drover_team {
  int threads, started, isa;
  member *members;
  void *scratch;
  size_t scratch_bytes;
  pthread_mutex_t lock;
  pthread_cond_t wake;

  // fn, arg and each member's end may be read only while holding a claimed
  // task, which keeps the caller from starting another job.
  _Alignas(LINE) _Atomic uint64_t job;
  drover_task fn;
  const void *arg;
  _Atomic int sleepers, closing;
  _Alignas(LINE) _Atomic int64_t unfinished;
};

int drover_best_isa(void) {
#ifdef __x86_64__
  __builtin_cpu_init();
  // Every CPU with AVX2 and FMA has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return DROVER_ISA_PORTABLE;
  int wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
             __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return wide ? DROVER_ISA_AVX512 : DROVER_ISA_AVX2;
#else
  return DROVER_ISA_PORTABLE;
#endif
}

// relax passes a moment of spinning, and now and then offers the core to others.
static void relax(unsigned spins) {
  if (spins % SPINS_PER_YIELD == 0) sched_yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

static int64_t now_ns(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return (int64_t)t.tv_sec * 1000000000 + t.tv_nsec;
}

static void work(drover_team *team, int me) {
  int64_t done = 0;
  for (int i = 0; i < team->threads; i++) {
    member *m = &team->members[(me + i) % team->threads];
    int64_t left = atomic_load_explicit(&m->left, memory_order_relaxed);
    while (left > 0) {
      if (!atomic_compare_exchange_weak(&m->left, &left, left - 1)) continue;
      team->fn(team->arg, m->end - left, me);
      done++;
      left = atomic_load_explicit(&m->left, memory_order_relaxed);
    }
  }
  if (done) atomic_fetch_sub(&team->unfinished, done);
}

static void await_job(drover_team *team, uint64_t seen) {
  int64_t start = now_ns();
  for (unsigned spins = 1; team->job == seen; spins++) {
    relax(spins);
    if (spins % SPINS_PER_YIELD != 0 || now_ns() - start < SPIN_NS) continue;
    pthread_mutex_lock(&team->lock);
    team->sleepers++;
    while (team->job == seen) pthread_cond_wait(&team->wake, &team->lock);
    team->sleepers--;
    pthread_mutex_unlock(&team->lock);
  }
}

static void announce(drover_team *team) {
  team->job++;
  if (team->sleepers == 0) return;
  pthread_mutex_lock(&team->lock);
  pthread_cond_broadcast(&team->wake);
  pthread_mutex_unlock(&team->lock);
}

static void *helper(void *arg) {
  member *m = arg;
  drover_team *team = m->team;
  for (uint64_t seen = 0;;) {
    await_job(team, seen);
    seen = team->job;
    if (team->closing) return NULL;
    work(team, (int)(m - team->members));
  }
}

void drover_parallel(drover_team *team, int64_t tasks, drover_task fn, const void *arg) {
  if (tasks <= 1 || team->threads == 1) {
    for (int64_t i = 0; i < tasks; i++) fn(arg, i, 0);
    return;
  }
  team->fn = fn;
  team->arg = arg;
  team->unfinished = tasks;
  int64_t begin = 0;
  for (int i = 0; i < team->threads; i++) {
    member *m = &team->members[i];
    int64_t end = (tasks * (i + 1) + team->threads - 1) / team->threads;
    m->end = end;
    atomic_store_explicit(&m->left, end - begin, memory_order_release);
    begin = end;
  }
  announce(team);
  work(team, 0);
  for (unsigned spins = 1; team->unfinished > 0; spins++) relax(spins);
}

drover_team *drover_team_new(int threads, int isa) {
  drover_team *team = aligned_alloc(LINE, sizeof *team);
  member *members = aligned_alloc(LINE, threads * sizeof *members);
  if (!team || !members) {
    free(team);
    free(members);
    errno = ENOMEM;
    return NULL;
  }
  memset(team, 0, sizeof *team);
  memset(members, 0, threads * sizeof *members);
  team->threads = threads;
  team->isa = isa;
  team->members = members;
  pthread_mutex_init(&team->lock, NULL);
  pthread_cond_init(&team->wake, NULL);

  // Signals are for Go's threads or the host program's. Faults and the profiler's stay open.
  sigset_t blocked, old;
  sigfillset(&blocked);
  const int open[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGPROF};
  for (size_t i = 0; i < sizeof open / sizeof *open; i++) sigdelset(&blocked, open[i]);
  pthread_sigmask(SIG_BLOCK, &blocked, &old);
  int err = 0;
  for (team->started = 1; team->started < threads; team->started++) {
    member *m = &members[team->started];
    m->team = team;
    if ((err = pthread_create(&m->thread, NULL, helper, m))) break;
  }
  pthread_sigmask(SIG_SETMASK, &old, NULL);
  if (!err) return team;
  drover_team_free(team);
  errno = err;
  return NULL;
}

void drover_team_free(drover_team *team) {
  team->closing = 1;
  announce(team);
  for (int i = 1; i < team->started; i++) pthread_join(team->members[i].thread, NULL);
  pthread_cond_destroy(&team->wake);
  pthread_mutex_destroy(&team->lock);
  free(team->scratch);
  free(team->members);
  free(team);
}

int drover_threads(const drover_team *team) { return team->threads; }
int drover_isa(const drover_team *team) { return team->isa; }

void *drover_scratch(drover_team *team, size_t bytes) {
  if (bytes <= team->scratch_bytes && team->scratch) return team->scratch;
  free(team->scratch);
  team->scratch_bytes = (bytes / LINE + 1) * LINE;
  return team->scratch = aligned_alloc(LINE, team->scratch_bytes);
}
