// The optimizer's kernels that give each chunk a block of its own. Bandwidth sets their time; the bytes
// below are for bf16 gradients and weights with an fp32 master. CPU twins: kernels/cpu.
#include "update.cuh"

// begin decides the step on the device, so that the host need not wait for the norm.
KERNEL(256) begin(update_args a) {
  __shared__ drover_state state;
  __shared__ double grad;
  if (threadIdx.x == 0) {
    state = *(drover_state *)a.state;
    grad = drover_begin(&state, &a.policy, a.sum_squares ? *(const double *)a.sum_squares : 0);
    *(drover_state *)a.state = state;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < a.group_count && !state.skipped; i += blockDim.x)
    ((drover_coef *)a.coefs)[i] = drover_coefficients(a.rule, (const drover_group *)a.groups + i, &state, grad);
}

FN void note_ratio(const update_args &a, update_chunk at, float ratio) {
  if (a.ratios && at.index == 0 && threadIdx.x == 0) ((float *)a.ratios)[at.segment] = ratio;
}

// sgd moves 20 B an element with momentum, and 12 without.
KERNEL(CHUNK_THREADS, 2) sgd(update_args a) {
  update_chunk at = ((const update_chunk *)a.chunks)[blockIdx.x];
  if (skipped(a)) return;
  update_segment s = segment_of(a, at.segment);
  with_chunk(at.index, s.n, s.aligned, [&](auto chunk) {
    float g[8], w[8], buffer[8] = {};
    if (s.m) chunk.load(buffer, DROVER_F32, s.m);
    chunk.load(w, s.w_type, s.w);
    drover_coef c = coef_of(a, s);
    chunk.load(g, s.g_type, s.g);
    UNROLL for (int j = 0; j < 8; j++) w[j] = drover_sgd(&c, g[j], w[j], &buffer[j]);
    if (s.m) chunk.store(DROVER_F32, s.m, buffer);
    write(chunk, s, w);
  });
  note_ratio(a, at, 1);
}

// adam is AdamW, and LAMB where it takes no trust ratio: 28 B an element. For a chunk of a shared tensor
// it is LAMB's first pass, 22 B, which leaves the weights for finish.
KERNEL(CHUNK_THREADS, 2) adam(update_args a) {
  update_chunk at = ((const update_chunk *)a.chunks)[blockIdx.x];
  if (skipped(a)) return;
  update_segment s = segment_of(a, at.segment);
  float w[8], u[8];
  with_chunk(at.index, s.n, s.aligned, [&](auto chunk) {
    advance(chunk, chunk, s, coef_of(a, s), w, u);
    if (at.slot < 0) descend(chunk, s, w, u, coef_of(a, s).lr);
  });
  if (at.slot < 0) return note_ratio(a, at, 1);
  float norms[] = {squares(w), squares(u)};
  block_sum(norms);
  if (threadIdx.x == 0) ((float2 *)a.partials)[blockIdx.x - a.shared_first] = {norms[0], norms[1]};
}

// shared_norms has a block for each slot, and adds up this rank's chunks of that tensor.
KERNEL(256) shared_norms(update_args a) {
  update_slot slot = ((const update_slot *)a.slots)[blockIdx.x];
  int count = skipped(a) ? 0 : slot.count;
  double norms[2] = {};
  _Pragma("unroll 4") for (int i = threadIdx.x; i < count; i += blockDim.x) {
    float2 part = ((const float2 *)a.partials)[slot.first + i];
    norms[0] += part.x, norms[1] += part.y;
  }
  block_sum(norms);
  if (threadIdx.x == 0) UNROLL for (int i = 0; i < 2; i++) ((double *)a.shared_norms)[2 * blockIdx.x + i] = norms[i];
}

// finish is LAMB's second pass over shared tensors, 18 B an element. It goes backwards, to start with
// what the first pass left in the L2 cache.
KERNEL(CHUNK_THREADS, 2) finish(update_args a) {
  update_chunk at = ((const update_chunk *)a.chunks)[a.shared_first + a.shared_count - 1 - blockIdx.x];
  if (skipped(a)) return;
  update_segment s = segment_of(a, at.segment);
  const double *norms = (const double *)a.shared_norms + 2 * at.slot;
  double ww = norms[0], uu = norms[1];
  with_chunk(at.index, s.n, s.aligned, [&](auto chunk) {
    float w[8], u[8];
    recall(chunk, s, coef_of(a, s), w, u);
    float ratio = drover_trust(ww, uu);
    descend(chunk, s, w, u, coef_of(a, s).lr * ratio);
    note_ratio(a, at, ratio);
  });
}
