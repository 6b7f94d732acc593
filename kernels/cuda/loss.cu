// Softmax, cross-entropy and their gradient in one pass over the logits. CPU twin: kernels/cpu.
// Compile with TYPE, and LANES: the elements in a Packet, which divides the vocabulary.
#include "common.cuh"

typedef Packet<TYPE, LANES> P;

// Only these GPUs run 2,048 threads on a multiprocessor.
constexpr int BLOCKS = __CUDA_ARCH__ == 800 || __CUDA_ARCH__ / 100 == 9 || __CUDA_ARCH__ / 100 == 10 ? 2 : 1;

// cross_entropy has a block for each row. It reads each logit once and writes its gradient: the first
// `held` logits of the row wait in shared memory for the softmax's denominator, and only the rest are read again.
KERNEL(1024, BLOCKS) cross_entropy(loss_args a) {
  constexpr int BATCH = 2;
  extern __shared__ uint4 held[];
  __shared__ float tops[32];
  void *row = (char *)a.logits + (i64)blockIdx.x * a.vocab * bytes_of(TYPE);
  int target = ((const int *)a.targets)[blockIdx.x], stride = blockDim.x * LANES;
  if (target < 0) {
    for (int i = threadIdx.x * LANES; i < a.vocab && a.gradient; i += stride) P{}.store(row, i);
    if (threadIdx.x == 0) ((float *)a.losses)[blockIdx.x] = 0;
    return;
  }
  // A target outside the vocabulary poisons the loss instead of reading another row.
  float wanted = threadIdx.x == 0 && target < a.vocab ? get(TYPE, row, target) : INFINITE - INFINITE;

  float top = -3e38f, sum[1] = {};  // the sum of exp(x − top) so far
  for (int first = threadIdx.x * LANES; first < a.vocab; first += BATCH * stride) {
    P x[BATCH];
    UNROLL for (int b = 0; b < BATCH; b++) if (int i = first + b * stride; i < a.vocab) x[b].load(row, i);
    UNROLL for (int b = 0; b < BATCH; b++) if (int i = first + b * stride; i < a.vocab) {
      if (i < a.held) x[b].store(held, i);
      float before = top;
      UNROLL for (int j = 0; j < LANES; j++) top = fmaxf(top, x[b][j]);
      sum[0] *= fast_exp2((before - top) * LOG2E);
      UNROLL for (int j = 0; j < LANES; j++) sum[0] += fast_exp2((x[b][j] - top) * LOG2E);
    }
  }
  float mine = top;
  top = warp_max(top);
  if (threadIdx.x % 32 == 0) tops[threadIdx.x / 32] = top;
  __syncthreads();
  top = warp_max(threadIdx.x % 32 < blockDim.x / 32 ? tops[threadIdx.x % 32] : top);
  sum[0] *= fast_exp2((mine - top) * LOG2E);
  block_sum(sum);
  if (threadIdx.x == 0) ((float *)a.losses)[blockIdx.x] = top - wanted + logf(sum[0]);
  if (!a.gradient) return;

  float scale = a.scale * (a.loss_scale ? *(const float *)a.loss_scale : 1), share = scale / sum[0];
  for (int i = threadIdx.x * LANES; i < a.vocab; i += stride) {
    P x;
    if (i < a.held) x.load(held, i);
    else x.load(row, i);
    float d[LANES];
    UNROLL for (int j = 0; j < LANES; j++) d[j] = fast_exp2((x[j] - top) * LOG2E) * share;
    if ((unsigned)(target - i) < LANES) UNROLL for (int j = 0; j < LANES; j++) d[j] -= i + j == target ? scale : 0;
    P::of(d).store(row, i);
  }
}

// total_loss is one block, which adds the rows' losses in a fixed order.
KERNEL(1024) total_loss(loss_args a) {
  double sum[1] = {};
  _Pragma("unroll 8") for (i64 i = threadIdx.x; i < a.rows; i += blockDim.x) sum[0] += ((const float *)a.losses)[i];
  block_sum(sum);
  if (threadIdx.x == 0) *(double *)a.total += sum[0];
}
