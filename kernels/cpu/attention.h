// Causal attention. A task is one head of one sequence, so no two write the same
// gradient. Scores are made for a few queries at a time and never stored whole.
#include "exp.h"
#include "model.h"
#include "tile.h"

// QUERIES is how many rows of scores the backward pass holds. The keys' and the
// values' gradients are read and written once for each such block.
enum { QUERIES = 8 * MR };

// head is one task's operands as fp32, in rows of width, padded with zeros.
typedef struct {
  int64_t context, head_width;
  int64_t width, rows;  // head_width and context, rounded up to whole tiles
  int64_t scores_row;
  float scale;
  float *q, *k, *v, *keys, *values;  // keys and values are k and v transposed, in panels
  float *dout, *dk, *dv;
  float *p, *ds;  // QUERIES rows of probabilities, and of the scores' gradients
  float *strip;   // MR rows on their way out
} head;

typedef struct {
  drover_attention_args a;
  float *scratch;
  int64_t floats;  // for each thread
} attention_job;

// lay_out returns how many floats a head needs, and places them at scratch unless that is null.
static int64_t lay_out(head *h, const drover_attention_args *a, float *scratch) {
  *h = (head){a->context, a->head_width, round_up(a->head_width, NR), round_up(a->context + MR, NR)};
  h->scores_row = h->rows + 16;
  h->scale = 1 / sqrtf((float)a->head_width);
  int64_t matrix = h->rows * h->width, scores = QUERIES * h->scores_row;
  if (scratch) {
    float **matrices[] = {&h->q, &h->k, &h->v, &h->keys, &h->values, &h->dout, &h->dk, &h->dv};
    for (int i = 0; i < 8; i++) *matrices[i] = scratch + i * matrix;
    h->p = scratch + 8 * matrix;
    h->ds = h->p + scores;
    h->strip = h->ds + scores;
  }
  return round_up(8 * matrix + 2 * scores + MR * h->width, 32);
}

static void load_rows(const head *h, float *dst, drover_buf src, int64_t src_row) {
  pack(dst, h->width, h->width, src, src_row, h->context, h->head_width);
  memset(dst + h->context * h->width, 0, MR * h->width * sizeof *dst);
}

// against sets MR rows of out to the dot products of rows, from row i on, with
// the columns of panels as far as causality lets any of them see.
static void against(const head *h, float *out, const float *rows, int64_t i, const float *panels) {
  strided a = {rows + i * h->width, h->width, 1};
  int64_t depth = round_up(h->head_width, LANES);
  for (int64_t c = 0; c < min64(h->context, i + MR); c += NR) tile(out + c, h->scores_row, &a, panels + c * depth, NR, h->head_width, 0);
}

// mix sets MR rows of out to weighted sums of n rows, or adds those to them.
static void mix(const head *h, float *out, strided weights, const float *rows, int64_t n, int add) {
  for (int64_t c = 0; c < h->width; c += NR) tile(out + c, h->width, &weights, rows + c, h->width, n, add);
}

static void attend(const head *h, drover_buf out, int64_t out_row, float *log_sum_exp) {
  for (int64_t i = 0; i < h->context; i += MR) {
    int64_t seen = min64(h->context, i + MR);
    float sums[MR], tops[MR];
    against(h, h->p, h->q, i, h->keys);
    for (int64_t r = 0; i + r < seen; r++)
      sums[r] = exponentiate(h->p + r * h->scores_row, i + r + 1, round_up(seen, LANES), h->scale, &tops[r]);
    mix(h, h->strip, (strided){h->p, h->scores_row, 1}, h->v, seen, 0);
    for (int64_t r = 0; i + r < seen; r++) {
      log_sum_exp[i + r] = tops[r] * h->scale + logf(sums[r]);
      drover_buf row = buf_at(out, (i + r) * out_row);
      float share = 1 / sums[r];
      for (int64_t c = 0; c < h->head_width; c += LANES) v_put(row, c, h->head_width, v_load(h->strip + r * h->width + c) * share);
    }
  }
}

// score_gradients turns query i's scores into probabilities, and their gradients
// into the scores': ds = p · (dp − dout·out) · scale. Both are 0 for the next MR
// keys at least, which is as far past the diagonal as a tile reaches.
static void score_gradients(const head *h, float *p, float *ds, int64_t i, drover_buf out, float log_sum_exp) {
  vf dot = {0};
  for (int64_t c = 0; c < h->head_width; c += LANES) dot += v_load(h->dout + i * h->width + c) * v_get(out, c, h->head_width);
  float mean = v_sum(dot), scale = h->scale;
  int64_t c = 0;
  for (; c <= i; c += LANES) {
    vi seen = v_first(i + 1 - c);
    vf e = v_exp(v_load(p + c) * scale - log_sum_exp);
    v_store(p + c, v_select(seen, e, v_set(0)));
    v_store(ds + c, v_select(seen, e * (v_load(ds + c) - mean) * scale, v_set(0)));
  }
  for (; c < i + MR; c += LANES) {
    v_store(p + c, v_set(0));
    v_store(ds + c, v_set(0));
  }
}

static void attend_backward(const head *h, drover_buf dq, int64_t dq_row, drover_buf out, int64_t out_row, const float *log_sum_exp) {
  for (int64_t first = 0; first < h->context; first += QUERIES) {
    int64_t end = min64(h->context, first + QUERIES);
    for (int64_t i = first; i < end; i += MR) {
      int64_t seen = min64(end, i + MR);
      float *p = h->p + (i - first) * h->scores_row, *ds = h->ds + (i - first) * h->scores_row;
      against(h, p, h->q, i, h->keys);
      against(h, ds, h->dout, i, h->values);
      for (int64_t r = 0; i + r < seen; r++)
        score_gradients(h, p + r * h->scores_row, ds + r * h->scores_row, i + r, buf_at(out, (i + r) * out_row), log_sum_exp[i + r]);
      mix(h, h->strip, (strided){ds, h->scores_row, 1}, h->k, seen, 0);
      for (int64_t r = 0; i + r < seen; r++) convert(buf_at(dq, (i + r) * dq_row), buf_of(h->strip + r * h->width), h->head_width);
    }
    // Keys before the block already have a gradient; those inside it get their first.
    for (int64_t key = 0; key < end; key += MR) {
      int64_t i = max64(first, key), at = (i - first) * h->scores_row + key;
      mix(h, h->dv + key * h->width, (strided){h->p + at, 1, h->scores_row}, h->dout + i * h->width, end - i, key < first);
      mix(h, h->dk + key * h->width, (strided){h->ds + at, 1, h->scores_row}, h->q + i * h->width, end - i, key < first);
    }
  }
}

static void attention_task(const void *arg, int64_t task, int thread) {
  const attention_job *j = arg;
  const drover_attention_args *a = &j->a;
  head h;
  lay_out(&h, a, j->scratch + thread * j->floats);
  int64_t d = a->heads * a->head_width, row = task / a->heads * a->context, col = task % a->heads * a->head_width;
  drover_buf q = buf_at(a->qkv, row * 3 * d + col), k = buf_at(q, d), v = buf_at(k, d), out = buf_at(a->out, row * d + col);
  float *log_sum_exp = a->log_sum_exp + task * a->context;

  load_rows(&h, h.q, q, 3 * d);
  pack_transposed(h.keys, k, 3 * d, h.context, h.head_width);
  if (!a->dqkv.ptr) {
    load_rows(&h, h.v, v, 3 * d);
    attend(&h, out, d, log_sum_exp);
    return;
  }
  load_rows(&h, h.k, k, 3 * d);
  pack_transposed(h.values, v, 3 * d, h.context, h.head_width);
  load_rows(&h, h.dout, buf_at(a->dout, row * d + col), d);
  drover_buf dq = buf_at(a->dqkv, row * 3 * d + col);
  attend_backward(&h, dq, 3 * d, out, d, log_sum_exp);
  for (int64_t i = 0; i < h.context; i++) {
    convert(buf_at(dq, (3 * i + 1) * d), buf_of(h.dk + i * h.width), h.head_width);
    convert(buf_at(dq, (3 * i + 2) * d), buf_of(h.dv + i * h.width), h.head_width);
  }
}

int ISA(drover_attention)(drover_team *team, const drover_attention_args *a) {
  head h;
  attention_job j = {*a, .floats = lay_out(&h, a, NULL)};
  if (!(j.scratch = drover_scratch(team, drover_threads(team) * j.floats * sizeof(float)))) return 1;
  drover_parallel(team, a->batch * a->heads, attention_task, &j);
  return 0;
}
