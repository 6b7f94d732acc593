// Cutting a matrix's rows into tasks, and summing its columns over them.
#ifndef DROVER_ROWS_H
#define DROVER_ROWS_H

#include "simd.h"

enum {
  TASK_ELEMENTS = 8192,  // a few microseconds of work, against about 50 ns to claim it
  MAX_PARTS = 256,       // bounds the partial sums that are kept, and added up afterwards
};

DROVER_FN int64_t rows_per_task(int64_t width) { return ceil_div(TASK_ELEMENTS, width); }

// column_sums is a row of fp32 sums from each run of rows. The runs depend on
// the matrix's shape alone, and are added in order.
typedef struct {
  float *parts;
  int64_t count, rows, width, stride;  // count runs, each of that many rows
  drover_buf out;
} column_sums;

DROVER_FN column_sums plan_sums(int64_t rows, int64_t width) {
  int64_t run = max64(max64(rows_per_task(width), 32), ceil_div(rows, MAX_PARTS));
  return (column_sums){.count = ceil_div(rows, run), .rows = run, .width = width, .stride = round_up(width, 16)};
}

DROVER_FN int64_t sums_floats(const column_sums *s) { return s->count * s->stride; }
DROVER_FN void v_add_to(float *p, vf x) { v_store(p, v_load(p) + x); }

static void finish_sums_task(const void *arg, int64_t task, int thread) {
  const column_sums s = *(const column_sums *)arg;
  int64_t span = round_up(rows_per_task(s.count), 16), end = min64(s.width, (task + 1) * span);
  for (int64_t i = task * span; i < end; i += LANES) {
    vf sum = {0};
    for (int64_t p = 0; p < s.count; p++) sum += v_load(s.parts + p * s.stride + i);
    v_put(s.out, i, end, sum);
  }
}

static void finish_sums(drover_team *team, column_sums s, float *parts, drover_buf out) {
  s.parts = parts;
  s.out = out;
  drover_parallel(team, ceil_div(s.width, round_up(rows_per_task(s.count), 16)), finish_sums_task, &s);
}

#endif
