// Arithmetic on arrays of mixed types. CPU twins: kernels/cpu.
#include "chunk.cuh"

// convert copies src to dst, or adds it. It moves each element once.
KERNEL(CHUNK_THREADS) convert(convert_args a) {
  bool aligned = (size_t)a.dst % (4 * bytes_of(a.dst_type)) == 0 && (size_t)a.src % (4 * bytes_of(a.src_type)) == 0;
  with_chunk(blockIdx.x, a.n, aligned, [&](auto chunk) {
    float x[8], old[8];
    if (a.add) chunk.load(old, a.dst_type, a.dst);
    chunk.load(x, a.src_type, a.src);
    UNROLL for (int j = 0; j < 8; j++) if (a.add) x[j] += old[j];
    chunk.store(a.dst_type, a.dst, x);
  });
}

template <int SRC> FN void add_run(const add_rows_args &a, const int *pairs, i64 begin, i64 end) {
  constexpr int COLUMNS = 4, ROWS = 8;  // loads in flight, since a common token's run is thousands of rows
  for (i64 base = threadIdx.x; base < a.width; base += COLUMNS * blockDim.x) {
    float sum[COLUMNS] = {};
    for (i64 i = begin; i < end; i += ROWS) {
      Packet<SRC, 1> x[ROWS][COLUMNS] = {};
      UNROLL for (int r = 0; r < ROWS; r++) {
        i64 row = pairs[2 * min(i + r, end - 1) + 1];
        UNROLL for (int c = 0; c < COLUMNS; c++)
          if (i64 column = base + c * blockDim.x; i + r < end && column < a.width) x[r][c].load(a.src, row * a.width + column);
      }
      UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int c = 0; c < COLUMNS; c++) sum[c] += x[r][c][0];
    }
    UNROLL for (int c = 0; c < COLUMNS; c++) {
      i64 column = base + c * blockDim.x, at = pairs[2 * begin] * a.width + column - a.first;
      if (column < a.width && at >= 0 && at < a.n) put(a.dst_type, a.dst, at, get(a.dst_type, a.dst, at) + sum[c]);
    }
  }
}

// add_rows has a block for each pair. The first block of a run of pairs with one destination sums the
// whole run in order, and the others end at once; so no two blocks write one row.
KERNEL(256) add_rows(add_rows_args a) {
  const int *pairs = (const int *)a.pairs;
  i64 begin = blockIdx.x, row = pairs[2 * begin];
  if ((begin > 0 && pairs[2 * begin - 2] == row) || (row + 1) * a.width <= a.first || row * a.width >= a.first + a.n) return;
  i64 end = begin + 1;
  for (int same = blockDim.x; same == blockDim.x; end += same)
    same = __syncthreads_count(end + threadIdx.x < a.count && pairs[2 * (end + threadIdx.x)] == row);
  if (a.src_type == DROVER_F32) add_run<DROVER_F32>(a, pairs, begin, end);
  else if (a.src_type == DROVER_BF16) add_run<DROVER_BF16>(a, pairs, begin, end);
  else add_run<DROVER_F16>(a, pairs, begin, end);
}
