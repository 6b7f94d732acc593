// Matrix products.
//
// They are not left to a BLAS, for four reasons. Halves are widened as they are
// packed, and bias, residual and GELU are applied while a result is in the
// cache, where a BLAS needs passes and buffers of its own for each. A BLAS has
// its own threads, which would spin against this package's. Its bits change with
// its version and its thread count. And one older than the CPU, as a stable
// distribution's often is, falls back to narrower vectors without a word.
// scripts/bench-matmul compares the speeds.
//
// A task is a block of Out. It goes along K in chunks of KC: it packs that chunk
// of B into panels that stay in L2, then sweeps MR rows of A, which stay in L1,
// across the panels. An element's sum is the same whatever block it is in, so
// blocks may be cut to suit the number of threads.
#include "exp.h"
#include "model.h"
#include "tile.h"

enum {
  KC = 256,
  MC = 384,         // the most rows in a block, over which the packing of B pays off
  NC = 16 * LANES,  // the most columns: CPUs with wider vectors have larger caches
  GROUP = 48,       // rows of A packed at once: whole tiles, and whole cache lines if it is transposed
  A_ROW = KC + 16,  // the padding keeps rows out of each other's cache sets
  C_ROW = NC + 16,
  MATMUL_FLOATS = KC * NC + GROUP * A_ROW + MC * C_ROW,  // scratch for each thread
  MATMUL_TASK = 1 << 18,                                 // the fewest multiplications worth a task
};

typedef struct {
  drover_matmul_args a;
  int64_t rows, cols;  // of a block
  float *scratch;
} matmul_job;

// finish_row applies all that follows the product to n sums, for Out's elements from at on.
static void finish_row(const drover_matmul_args *a, const float *sums, int64_t at, int64_t col, int64_t n) {
  const int type = a->out.type;
  const int64_t bytes = type_bytes(type);
  const drover_buf out = buf_at(a->out, at), bias = {a->bias.ptr ? a->bias.ptr + col * bytes : NULL, type};
  const drover_buf add = {a->add.ptr ? a->add.ptr + at * bytes : NULL, type};
  for (int64_t i = 0; i < n; i += LANES) {
    vf x = v_load(sums + i);
    if (bias.ptr) x += v_get(bias, i, n);
    if (add.ptr) x += v_get(add, i, n);
    v_put(out, i, n, x);
  }
  if (!a->gelu.ptr) return;
  // From the rounded result, which is where the backward pass takes the slope.
  const drover_buf gelu = buf_at(a->gelu, at);
  for (int64_t i = 0; i < n; i += LANES) v_put(gelu, i, n, v_gelu(v_get(out, i, n)));
}

// pack_b returns the distance between the panels that it writes.
static int64_t pack_b(const drover_matmul_args *a, float *panels, int64_t k0, int64_t k, int64_t col, int64_t cols) {
  if (a->trans_b) {
    pack_transposed(panels, buf_at(a->b, col * a->k + k0), a->k, cols, k);
    return round_up(k, LANES) * NR;
  }
  // A few rows at a time, so that B is read nearly in order.
  for (int64_t r = 0; r < k; r += 8)
    for (int64_t c = 0; c < cols; c += NR)
      pack(panels + c * k + r * NR, NR, NR, buf_at(a->b, (k0 + r) * a->n + col + c), a->n, min64(8, k - r), cols - c);
  return k * NR;
}

// pack_a returns up to GROUP rows of A as whole tiles of fp32: in place, if they are that already.
static strided pack_a(const drover_matmul_args *a, float *group, int64_t k0, int64_t k, int64_t row, int64_t rows) {
  if (a->trans_a) {
    pack(group, GROUP, GROUP, buf_at(a->a, k0 * a->m + row), a->m, k, rows);
    return (strided){group, 1, GROUP};
  }
  drover_buf src = buf_at(a->a, row * a->k + k0);
  if (src.type == DROVER_F32 && rows % MR == 0) return (strided){(const float *)src.ptr, a->k, 1};
  pack(group, A_ROW, round_up(k, LANES), src, a->k, rows, k);
  memset(group + rows * A_ROW, 0, (round_up(rows, MR) - rows) * A_ROW * sizeof *group);
  return (strided){group, A_ROW, 1};
}

// prefetch asks for part of a matrix, which may reach past its end, to be brought into L2.
DROVER_FN void prefetch(drover_buf b, int64_t at, int64_t row, int64_t rows, int64_t cols) {
  int64_t size = type_bytes(b.type);
  for (int64_t r = 0; b.ptr && r < rows; r++)
    for (int64_t i = 0; i < cols * size; i += 64) __builtin_prefetch((const void *)((uintptr_t)b.ptr + (at + r * row) * size + i), 0, 2);
}

// upcoming is part of a matrix that will be read next, and is asked for a few rows at each tile.
typedef struct {
  drover_buf b;
  int64_t at, row, rows, cols, share;
} upcoming;

DROVER_FN upcoming spread(drover_buf b, int64_t at, int64_t row, int64_t rows, int64_t cols, int64_t tiles) {
  return (upcoming){b, at, row, rows, cols, ceil_div(rows, tiles)};
}

DROVER_FN void advance(upcoming *u) {
  prefetch(u->b, u->at, u->row, min64(u->share, u->rows), u->cols);
  u->at += u->share * u->row;
  u->rows -= u->share;
}

// Packing and finishing are bound by the latency of memory, and a tile leaves
// memory idle. So each tile fetches a little of what those will touch next.
static void matmul_task(const void *arg, int64_t task, int thread) {
  const matmul_job *j = arg;
  const drover_matmul_args *a = &j->a;
  int64_t across = ceil_div(a->n, j->cols), row = task / across * j->rows, col = task % across * j->cols;
  int64_t rows = min64(j->rows, a->m - row), cols = min64(j->cols, a->n - col), tiles = ceil_div(cols, NR);
  float *panels = j->scratch + (int64_t)thread * MATMUL_FLOATS, *group = panels + KC * NC, *block = group + GROUP * A_ROW;

  for (int64_t k0 = 0; k0 < a->k; k0 += KC) {
    int64_t k = min64(KC, a->k - k0), k1 = k0 + k, next_k = min64(KC, a->k - k1), panel = pack_b(a, panels, k0, k, col, cols);
    int64_t all = tiles * ceil_div(rows, MR);
    upcoming next_a = {0}, next_b = a->trans_b ? spread(a->b, col * a->k + k1, a->k, cols, next_k, all)
                                               : spread(a->b, k1 * a->n + col, a->n, next_k, cols, all);
    strided left = {0};
    for (int64_t r = 0; r < rows; r += MR, left.p += MR * left.row) {
      if (r % GROUP == 0) {
        int64_t height = min64(GROUP, rows - r), more = r + GROUP < rows;
        int64_t top = more ? row + r + GROUP : row, from = more ? k0 : k1, depth = more ? k : next_k;
        left = pack_a(a, group, k0, k, row + r, height);
        next_a = a->trans_a ? spread(a->a, from * a->m + top, a->m, depth, GROUP, tiles * ceil_div(height, MR))
                            : spread(a->a, top * a->k + from, a->k, GROUP, depth, tiles * ceil_div(height, MR));
      }
      float *sums = a->k > KC ? block + r * C_ROW : block;  // with one chunk, nothing need outlast its rows
      for (int64_t c = 0; c < cols; c += NR) {
        advance(&next_a);
        advance(&next_b);
        if (next_k == 0) {
          int64_t at = (row + r) * a->n + col + c;
          prefetch(a->out, at, a->n, MR, NR);
          prefetch(a->add, at, a->n, MR, NR);
          prefetch(a->gelu, at, a->n, MR, NR);
        }
        tile(sums + c, C_ROW, &left, panels + c / NR * panel, NR, k, k0 > 0);
      }
      if (next_k > 0) continue;
      for (int64_t i = r; i < min64(rows, r + MR); i++, sums += C_ROW) finish_row(a, sums, (row + i) * a->n + col, col, cols);
    }
  }
}

int ISA(drover_matmul)(drover_team *team, const drover_matmul_args *a) {
  int64_t threads = drover_threads(team), down = ceil_div(a->m, MC), across = ceil_div(a->n, NC);
  matmul_job j = {*a, .scratch = drover_scratch(team, threads * MATMUL_FLOATS * sizeof(float))};
  if (!j.scratch) return 1;
  // Large blocks pack least. Cut further only while threads would stand idle.
  for (;;) {
    j.rows = round_up(ceil_div(a->m, down), MR);
    j.cols = round_up(ceil_div(a->n, across), NR);
    int64_t tasks = ceil_div(a->m, j.rows) * ceil_div(a->n, j.cols);
    int even = 8 * tasks >= 7 * round_up(tasks, threads);
    if (even || j.rows * j.cols * a->k < 2 * MATMUL_TASK || (j.rows <= 32 && j.cols == NR)) {
      drover_parallel(team, tasks, matmul_task, &j);
      return 0;
    }
    if (j.rows >= j.cols || j.cols == NR) down++;
    else across++;
  }
}
