// LAMB in one pass, for tensors that this rank owns whole. CPU twin: kernels/cpu.
//
// No weight can be written until its tensor's norms are known, which usually costs a second pass: 40 B an
// element. Here one block stays on each multiprocessor and holds u on the chip meanwhile, in shared memory
// and in registers, so the weights' second reading is all that is added to 28 B, and L2 serves most of that.
// Only what does not fit is recomputed.
//
// A block follows a list of operations that schedule.go wrote. MOMENTS takes a chunk as far as u; PUBLISH
// gives out the block's part of a tensor's norms; RESOLVE waits for all parts and adds them in order; WRITE
// moves a chunk's weights. There is no barrier across the grid: a block goes on with the next tensor while
// the others' parts arrive. The launch is cooperative, so every block that is waited for is running.
//
// Compile with REGISTER_PLACES: how many chunks the registers hold. Higher places are in shared memory.
#include "update.cuh"

struct Places {
  float registers[REGISTER_PLACES ? REGISTER_PLACES : 1][8];

  // A thread reads back only what it wrote, so nothing here needs a barrier.
  FN float4 *shared(int place) {
    extern __shared__ float4 held[];
    return held + (place - REGISTER_PLACES) * (CHUNK / 4) + threadIdx.x;
  }
  __forceinline__ void keep(int place, const float (&x)[8]) {
    if (place == LAMB_NOWHERE) return;
    if (place >= REGISTER_PLACES) {
      UNROLL for (int j = 0; j < 8; j += 4) shared(place)[j / 4 * CHUNK_THREADS] = {x[j], x[j + 1], x[j + 2], x[j + 3]};
      return;
    }
    // An index that is not a constant would move the array out of the registers.
    UNROLL for (int i = 0; i < REGISTER_PLACES; i++) UNROLL for (int j = 0; j < 8; j++) registers[i][j] = i == place ? x[j] : registers[i][j];
  }
  __forceinline__ void take(int place, float (&x)[8]) const {
    if (place >= REGISTER_PLACES) {
      UNROLL for (int j = 0; j < 8; j += 4) {
        float4 q = shared(place)[j / 4 * CHUNK_THREADS];
        x[j] = q.x, x[j + 1] = q.y, x[j + 2] = q.z, x[j + 3] = q.w;
      }
      return;
    }
    UNROLL for (int i = 0; i < REGISTER_PLACES; i++) UNROLL for (int j = 0; j < 8; j++) x[j] = i == 0 || i == place ? registers[i][j] : x[j];
  }
};

// A part of a norm travels in one word with the step's epoch, so a reader can tell that it is fresh with no fence.
FN void publish(unsigned long long *word, float part, unsigned epoch) {
  *(volatile unsigned long long *)word = (unsigned long long)epoch << 32 | __float_as_uint(part);
}

FN float await(const unsigned long long *word, unsigned epoch) {
  for (;;)
    if (unsigned long long x = *(const volatile unsigned long long *)word; x >> 32 == epoch) return __uint_as_float((unsigned)x);
}

// fetch_ahead has one warp ask L2 for a later chunk, which keeps memory busy while the block waits or adds.
FN void fetch_ahead(const update_args &a, const lamb_op &op) {
  const update_segment &s = segment_of(a, op.ahead_segment);
  int lane = threadIdx.x % 32, array = lane % 4;
  const char *p = (const char *)(array == 0 ? s.m : array == 1 ? s.v : array == 2 ? s.w : s.g);
  int size = bytes_of(array == 2 ? s.w_type : array == 3 ? s.g_type : DROVER_F32);
  p += (i64)op.ahead_index * CHUNK * size;
#if __CUDA_ARCH__ >= 900
#ifdef AHEAD_FIRST
  unsigned long long policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  if (lane < 4 && (size_t)p % 16 == 0 && array != 2) asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(p), "r"(CHUNK * size), "l"(policy));
  if (lane == 2 && (size_t)p % 16 == 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(p), "r"(CHUNK * size));
#else
  if (lane < 4 && (size_t)p % 16 == 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(p), "r"(CHUNK * size));
#endif
#else
  for (int i = lane / 4 * 128; i < CHUNK * size; i += 8 * 128) asm volatile("prefetch.global.L2 [%0];" ::"l"(p + i));
#endif
}

FN lamb_op read_op(const lamb_op *p) {
  union {
    int2 words[3];
    lamb_op op;
  } u;
  static_assert(sizeof(u.words) == sizeof(u.op));
  UNROLL for (int i = 0; i < 3; i++) u.words[i] = __ldg((const int2 *)p + i);
  return u.op;
}

KERNEL(CHUNK_THREADS, 1) lamb(update_args a) {
  if (skipped(a)) return;
  const lamb_op *ops = (const lamb_op *)a.ops;
  unsigned long long *published = (unsigned long long *)a.published;
  Places places = {};
  double ww = 0, uu = 0;
  float rate = 0;
  for (int at = ((const int *)a.starts)[blockIdx.x];; at++) {
    lamb_op op = read_op(ops + at);
    if (op.kind == LAMB_END) return;
    if (threadIdx.x == 0) asm volatile("prefetch.global.L2 [%0];" ::"l"(ops + at + 16));
    if (op.ahead_segment >= 0 && threadIdx.x / 32 == at % (CHUNK_THREADS / 32)) fetch_ahead(a, op);
    const update_segment &s = segment_of(a, op.segment);
    float w[8], u[8];
    if (op.kind == LAMB_MOMENTS) {
      update_segment own = s;
      with_chunk(op.index, own.n, own.aligned, [&](auto chunk) { advance<AGAIN>(chunk, own, coef_of(a, own), w, u); });
      ww += squares(w), uu += squares(u);
      places.keep(op.u_place, u);
      places.keep(op.w_place, w);
    } else if (op.kind == LAMB_WRITE) {
      update_segment own = s;
      with_chunk(op.index, own.n, own.aligned, [&](auto chunk) {
        if (op.u_place == LAMB_NOWHERE) {
          recall(chunk, own, coef_of(a, own), w, u);
        } else {
          if (op.w_place == LAMB_NOWHERE) chunk.load(w, own.w_type, own.w);
          else places.take(op.w_place, w);
          places.take(op.u_place, u);
        }
        descend(chunk, own, w, u, rate);
      });
    } else if (op.kind == LAMB_PUBLISH) {
      float norms[] = {(float)ww, (float)uu};
      block_sum(norms);
      if (threadIdx.x < 2) publish(published + 2 * op.index + threadIdx.x, threadIdx.x ? norms[1] : norms[0], a.epoch);
      ww = uu = 0;
    } else {
      float lr = coef_of(a, s).lr, part = 0;
      for (int i = threadIdx.x; i < 2 * op.count; i += CHUNK_THREADS) part += await(published + 2 * op.index + i, a.epoch);
      float norms[] = {threadIdx.x % 2 ? 0 : part, threadIdx.x % 2 ? part : 0};
      block_sum(norms);
      float ratio = drover_trust(norms[0], norms[1]);
      if (a.ratios && threadIdx.x == 0) ((float *)a.ratios)[op.segment] = ratio;  // every block writes the same bits
      rate = lr * ratio;
    }
  }
}
