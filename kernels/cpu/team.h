// The threads that run kernels, and the choice of instruction set.
#ifndef DROVER_TEAM_H
#define DROVER_TEAM_H

#include <stddef.h>
#include <stdint.h>

enum { DROVER_ISA_PORTABLE, DROVER_ISA_AVX2, DROVER_ISA_AVX512 };

// drover_buf is an operand. It is absent if ptr is null. The pointer is a char *
// so that cgo passes structs of these by value with no check and no allocation.
typedef struct {
  char *ptr;
  int type;  // DROVER_F32, DROVER_BF16 or DROVER_F16
} drover_buf;

// drover_team is a caller and its helper threads. One thread at a time may use it.
typedef struct drover_team drover_team;

// drover_best_isa returns the widest instruction set that this CPU and its OS support.
int drover_best_isa(void);

// drover_team_new starts threads − 1 helpers. On failure it sets errno and returns null.
drover_team *drover_team_new(int threads, int isa);
void drover_team_free(drover_team *team);
int drover_threads(const drover_team *team);
int drover_isa(const drover_team *team);

// drover_parallel calls fn(arg, task, thread) for each task in [0, tasks), and
// returns once all have ended. Which thread runs a task depends on timing, so
// thread, in [0, drover_threads), may only choose scratch memory: for the same
// bits on any number of threads, cut work by its size alone, and add partial
// sums up in the order of their tasks.
typedef void (*drover_task)(const void *arg, int64_t task, int thread);
void drover_parallel(drover_team *team, int64_t tasks, drover_task fn, const void *arg);

// drover_scratch returns memory aligned to 64 bytes that lasts until the next
// call, or null if there is none to be had. Tasks must not call it.
void *drover_scratch(drover_team *team, size_t bytes);

// A function that simd.h's ISA(name) defines once for each instruction set is
// declared with DROVER_DECLARE(type, name, parameters) and found with DROVER_PICK.
#ifdef __x86_64__
#define DROVER_DECLARE(type, name, params) type name##_portable params, name##_avx2 params, name##_avx512 params
#define DROVER_PICK(team, name) \
  (drover_isa(team) == DROVER_ISA_AVX512 ? name##_avx512 : drover_isa(team) == DROVER_ISA_AVX2 ? name##_avx2 : name##_portable)
#else
#define DROVER_DECLARE(type, name, params) type name##_portable params
#define DROVER_PICK(team, name) name##_portable
#endif

#endif
