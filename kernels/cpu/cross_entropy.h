// The loss and its gradient. Logits are read once and written once, by way of an fp32 row in the cache.
#include "exp.h"
#include "model.h"
#include "rows.h"

typedef struct {
  drover_cross_entropy_args a;
  float *rows;     // one for each thread
  double *losses;  // one for each task
} cross_entropy_job;

static void cross_entropy_task(const void *arg, int64_t task, int thread) {
  const cross_entropy_job j = *(const cross_entropy_job *)arg;
  int64_t n = j.a.vocab, share = rows_per_task(n);
  float *row = j.rows + thread * round_up(n, 16);
  double loss = 0;
  for (int64_t r = task * share; r < min64(j.a.rows, (task + 1) * share); r++) {
    drover_buf logits = buf_at(j.a.logits, r * n);
    int32_t target = j.a.targets[r];
    if (target < 0) {
      if (j.a.gradient) memset(logits.ptr, 0, n * type_bytes(logits.type));
      continue;
    }
    convert(buf_of(row), logits, n);
    float right = row[target], top, sum = exponentiate(row, n, 0, 1, &top);
    loss += log(sum) + ((double)top - right);
    if (!j.a.gradient) continue;
    row[target] -= sum;
    float scale = j.a.scale / sum;
    for (int64_t i = 0; i < n; i += LANES) v_put(logits, i, n, v_load(row + i) * scale);
  }
  j.losses[task] = loss;
}

int ISA(drover_cross_entropy)(drover_team *team, const drover_cross_entropy_args *a) {
  int64_t tasks = ceil_div(a->rows, rows_per_task(a->vocab)), floats = drover_threads(team) * round_up(a->vocab, 16);
  float *scratch = drover_scratch(team, floats * sizeof(float) + tasks * sizeof(double));
  if (!scratch) return 1;
  cross_entropy_job j = {*a, scratch, (double *)(scratch + floats)};
  drover_parallel(team, tasks, cross_entropy_task, &j);
  double loss = 0;
  for (int64_t i = 0; i < tasks; i++) loss += j.losses[i];
  *a->total += loss;
  return 0;
}
