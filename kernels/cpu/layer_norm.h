// LayerNorm and its gradient. A row is read from memory once, and again from the cache.
#include "model.h"
#include "rows.h"

// The variance is taken around the mean, in a pass of its own: E[x²] − mean²
// loses it when the mean is large, as it is in a trained residual stream.
static void layer_norm_task(const void *arg, int64_t task, int thread) {
  const drover_layer_norm_args a = *(const drover_layer_norm_args *)arg;
  int64_t w = a.width, share = rows_per_task(w), first = task * share, end = min64(a.rows, first + share);
  // Each pass is short and ends in a long chain, so a pass over all the task's rows lets them overlap.
  for (int64_t r = first; r < end; r++) {
    vf sum = {0};
    for (int64_t i = 0; i < w; i += LANES) sum += v_get(buf_at(a.x, r * w), i, w);
    a.stats[2 * r] = v_sum(sum) / (float)w;
  }
  for (int64_t r = first; r < end; r++) {
    vf squares = {0};
    for (int64_t i = 0; i < w; i += LANES) {
      vf d = v_select(v_first(w - i), v_get(buf_at(a.x, r * w), i, w) - a.stats[2 * r], v_set(0));
      squares += d * d;
    }
    a.stats[2 * r + 1] = 1 / sqrtf(v_sum(squares) / (float)w + DROVER_LAYERNORM_EPS);
  }
  for (int64_t r = first; r < end; r++) {
    drover_buf x = buf_at(a.x, r * w), out = buf_at(a.out, r * w);
    float mean = a.stats[2 * r], scale = a.stats[2 * r + 1];
    for (int64_t i = 0; i < w; i += LANES)
      v_put(out, i, w, (v_get(x, i, w) - mean) * scale * v_get(a.gain, i, w) + v_get(a.bias, i, w));
  }
}

int ISA(drover_layer_norm)(drover_team *team, const drover_layer_norm_args *a) {
  drover_parallel(team, ceil_div(a->rows, rows_per_task(a->width)), layer_norm_task, a);
  return 0;
}

typedef struct {
  drover_layer_norm_backward_args a;
  column_sums sums;  // parts holds three sets: for dgain, dbias and dxsum
} layer_norm_backward_job;

// With y the normalised row and g = dout · gain, dx = scale · (g − mean(g) − y · mean(g·y)).
static void layer_norm_backward_task(const void *arg, int64_t task, int thread) {
  const drover_layer_norm_backward_args a = ((const layer_norm_backward_job *)arg)->a;
  const column_sums s = ((const layer_norm_backward_job *)arg)->sums;
  int64_t w = a.width, set = sums_floats(&s);
  float *dgain = s.parts + task * s.stride, *dbias = dgain + set, *dxsum = dbias + set;
  for (int i = 0; i < 3; i++) memset(dgain + i * set, 0, s.stride * sizeof(float));
  for (int64_t r = task * s.rows; r < min64(a.rows, (task + 1) * s.rows); r++) {
    drover_buf x = buf_at(a.x, r * w), dout = buf_at(a.dout, r * w), dx = buf_at(a.dx, r * w);
    float mean = a.stats[2 * r], scale = a.stats[2 * r + 1];
    vf sum_g = {0}, sum_gy = {0};
    for (int64_t i = 0; i < w; i += LANES) {
      vf y = (v_get(x, i, w) - mean) * scale, d = v_get(dout, i, w), g = d * v_get(a.gain, i, w);
      sum_g += g;
      sum_gy += g * y;
      v_add_to(dgain + i, d * y);
      v_add_to(dbias + i, d);
    }
    float mean_g = v_sum(sum_g) / (float)w, mean_gy = v_sum(sum_gy) / (float)w;
    for (int64_t i = 0; i < w; i += LANES) {
      vf y = (v_get(x, i, w) - mean) * scale;
      vf d = (v_get(dout, i, w) * v_get(a.gain, i, w) - mean_g - y * mean_gy) * scale;
      if (a.dresidual.ptr) d += v_get(buf_at(a.dresidual, r * w), i, w);
      v_put(dx, i, w, d);
      v_add_to(dxsum + i, d);
    }
  }
}

int ISA(drover_layer_norm_backward)(drover_team *team, const drover_layer_norm_backward_args *a) {
  layer_norm_backward_job j = {*a, plan_sums(a->rows, a->width)};
  int64_t set = sums_floats(&j.sums);
  if (!(j.sums.parts = drover_scratch(team, 3 * set * sizeof(float)))) return 1;
  drover_parallel(team, j.sums.count, layer_norm_backward_task, &j);
  finish_sums(team, j.sums, j.sums.parts, a->dgain);
  finish_sums(team, j.sums, j.sums.parts + set, a->dbias);
  if (a->dxsum.ptr) finish_sums(team, j.sums, j.sums.parts + 2 * set, a->dxsum);
  return 0;
}
