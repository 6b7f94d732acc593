// The optimizer's loops, each over one chunk. Bytes are for an element in fp32.
//
// Each copies its segment and coefficients first: otherwise any store might
// have changed them, and they would be loaded again for every vector.
#include "optim.h"

DROVER_FN vf drover_sqrt(vf x) { return v_sqrt(x); }

// fetch asks for what a loop will reach soon: a core's own prefetcher stops at each page's end.
DROVER_FN void fetch(drover_buf b, int64_t i) { __builtin_prefetch((const void *)((uintptr_t)buf_at(b, i).ptr + 512)); }

// Reads 4 B, from the chunk's four quarters at once: memory serves four streams faster than one.
void ISA(drover_squares_task)(const void *arg, int64_t task, int thread) {
  drover_chunk *chunk = &((const drover_pass *)arg)->chunks[task];
  const drover_buf grad = chunk->segment->grad;
  const int64_t end = chunk->end;
  vf a = {0}, b = {0}, c = {0}, d = {0};
  const int64_t first = chunk->first, quarter = (end - first) / (4 * LANES) * LANES;
  for (int64_t i = first; i < first + quarter; i += LANES) {
    vf p = v_get(grad, i, end), q = v_get(grad, i + quarter, end);
    vf r = v_get(grad, i + 2 * quarter, end), s = v_get(grad, i + 3 * quarter, end);
    a += p * p;
    b += q * q;
    c += r * r;
    d += s * s;
  }
  for (int64_t i = first + 4 * quarter; i < end; i += LANES) {
    vf p = v_get(grad, i, end);
    a += p * p;
  }
  chunk->sums[0] = v_sum((a + b) + (c + d));
}

void ISA(drover_scale_task)(const void *arg, int64_t task, int thread) {
  const drover_pass pass = *(const drover_pass *)arg;
  const drover_chunk chunk = pass.chunks[task];
  const drover_buf grad = chunk.segment->grad;
  for (int64_t i = chunk.first; i < chunk.end; i += LANES) v_put(grad, i, chunk.end, pass.factor * v_get(grad, i, chunk.end));
}

DROVER_FN void put_weight(const drover_segment *s, int64_t i, int64_t end, vf w) {
  v_put(s->weight, i, end, w);
  if (s->copy.ptr) v_put(s->copy, i, end, w);
}

// Moves 20 B with momentum: reads g, w and the buffer, and writes the last two.
void ISA(drover_sgd_task)(const void *arg, int64_t task, int thread) {
  const drover_pass *pass = arg;
  const drover_chunk chunk = pass->chunks[task];
  const drover_segment s = *chunk.segment;
  const drover_coef c = ((const drover_coef *)pass->coefs)[s.group];
  const int64_t end = chunk.end;
  for (int64_t i = chunk.first; i < end; i += LANES) {
    fetch(s.grad, i), fetch(s.weight, i);
    if (s.m) fetch(buf_of(s.m), i);
    vf buffer = s.m ? v_get(buf_of(s.m), i, end) : (vf){0};
    vf w = drover_sgd(&c, v_get(s.grad, i, end), v_get(s.weight, i, end), &buffer);
    if (s.m) v_put(buf_of(s.m), i, end, buffer);
    put_weight(&s, i, end, w);
  }
}

// AdamW, and LAMB's first pass. Reads g, w, m and v and writes m and v, 24 B;
// then writes w, or where a trust ratio applies sums w² and u² instead.
// Lanes past the end hold 0 throughout, and so add nothing.
void ISA(drover_moments_task)(const void *arg, int64_t task, int thread) {
  const drover_pass *pass = arg;
  drover_chunk *chunk = &pass->chunks[task];
  const drover_segment s = *chunk->segment;
  const drover_coef c = ((const drover_coef *)pass->coefs)[s.group];
  const int64_t end = chunk->end;
  vf ww = {0}, uu = {0};
  for (int64_t i = chunk->first; i < end; i += LANES) {
    fetch(s.grad, i), fetch(s.weight, i), fetch(buf_of(s.m), i), fetch(buf_of(s.v), i);
    vf w = v_get(s.weight, i, end), m = v_get(buf_of(s.m), i, end), v = v_get(buf_of(s.v), i, end);
    drover_moments(&c, v_get(s.grad, i, end), &m, &v);
    v_put(buf_of(s.m), i, end, m);
    v_put(buf_of(s.v), i, end, v);
    vf u = drover_direction(&c, w, m, v);
    if (!s.adapt) {
      put_weight(&s, i, end, w - c.lr * u);
      continue;
    }
    ww += w * w;
    uu += u * u;
    if (s.u) v_put(buf_of(s.u), i, end, u);
  }
  chunk->sums[0] = v_sum(ww);
  chunk->sums[1] = v_sum(uu);
}

// LAMB's second pass. Where u was kept it reads the cache, and 4 B go to memory;
// otherwise it reads w, m and v again and writes w, 16 B.
void ISA(drover_move_task)(const void *arg, int64_t task, int thread) {
  const drover_pass *pass = arg;
  const drover_chunk chunk = pass->chunks[task];
  const drover_segment s = *chunk.segment;
  if (s.ratio < 0) return;
  const drover_coef c = ((const drover_coef *)pass->coefs)[s.group];
  const float rate = c.lr * s.ratio;
  const int64_t end = chunk.end;
  for (int64_t i = chunk.first; i < end; i += LANES) {
    vf w = v_get(s.weight, i, end);
    vf u = s.u ? v_get(buf_of(s.u), i, end) : drover_direction(&c, w, v_get(buf_of(s.m), i, end), v_get(buf_of(s.v), i, end));
    put_weight(&s, i, end, w - rate * u);
  }
}
