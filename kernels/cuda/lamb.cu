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

constexpr int WARPS = CHUNK_THREADS / 32;

// Norms joins the warps' and the blocks' parts of ‖w‖² and ‖u‖², always in the same order. It has no barrier,
// which would drain the block's loads twice for every tensor: the last warp to finish a tensor publishes for
// the block, and the first to need its ratio resolves it. Both count the block's tensors in `turn`.
struct Norms {
  static constexpr int RING = 8;  // more than the tensors that a warp can be ahead of another
  float2 parts[RING][WARPS];
  int arrived[RING], claimed[RING];
  unsigned long long ratios[RING];

  // A number travels in one word with a tag, so a reader can tell that it is fresh with no fence.
  FN void offer(unsigned long long *word, float x, unsigned tag) {
    *(volatile unsigned long long *)word = (unsigned long long)tag << 32 | __float_as_uint(x);
  }
  FN unsigned long long peek(const unsigned long long *word) { return *(const volatile unsigned long long *)word; }
  FN float await(const unsigned long long *word, unsigned long long seen, unsigned tag) {
    while (seen >> 32 != tag) __nanosleep(100), seen = peek(word);
    return __uint_as_float((unsigned)seen);
  }
  // once runs an atomic on one lane, and tells the warp whether it was chosen.
  template <class Atomic> FN bool once(Atomic chosen) { return __any_sync(~0u, threadIdx.x % 32 == 0 && chosen()); }

  __forceinline__ void publish(int turn, float ww, float uu, unsigned long long *to, unsigned epoch) {
    int lane = threadIdx.x % 32, at = turn % RING;
    float2 mine = {warp_sum(ww), warp_sum(uu)};
    bool last = once([&] {
      parts[at][threadIdx.x / 32] = mine;
      asm volatile("fence.acq_rel.cta;" ::: "memory");
      bool last = atomicAdd(&arrived[at], 1) % WARPS == WARPS - 1;
      asm volatile("fence.acq_rel.cta;" ::: "memory");
      return last;
    });
    if (!last) return;
    __syncwarp();
    float2 part = lane < WARPS ? parts[at][lane] : float2{};
    part = {warp_sum(part.x), warp_sum(part.y)};
    if (lane < 2) offer(to + lane, lane ? part.y : part.x, epoch);
  }

  __forceinline__ float resolve(int turn, const unsigned long long *from, int count, unsigned epoch) {
    constexpr int BATCH = 9;  // one round trip for up to 144 blocks
    int lane = threadIdx.x % 32, at = turn % RING;
    if (once([&] { return atomicExch(&claimed[at], turn) != turn; })) {
      float sum = 0;  // ‖w‖² on even lanes, and ‖u‖² on odd ones
      for (int first = lane; first < 2 * count; first += 32 * BATCH) {
        unsigned long long seen[BATCH];
        UNROLL for (int j = 0; j < BATCH; j++) if (int i = first + 32 * j; i < 2 * count) seen[j] = peek(from + i);
        UNROLL for (int j = 0; j < BATCH; j++) if (int i = first + 32 * j; i < 2 * count) sum += await(from + i, seen[j], epoch);
      }
      float ratio = drover_trust(warp_sum(lane % 2 ? 0 : sum), warp_sum(lane % 2 ? sum : 0));
      if (lane == 0) offer(&ratios[at], ratio, turn);
      __syncwarp();
    }
    return await(&ratios[at], peek(&ratios[at]), turn);
  }
};

// Program reads a block's operations 32 at a time, one to a lane, so that no load of data waits for one.
struct Program {
  const int4 *ops;
  int4 mine;
  int at = 0;

  __forceinline__ lamb_op peek(int ahead) const {
    union {
      int4 words;
      lamb_op op;
    } u = {{__shfl_sync(~0u, mine.x, at + ahead), __shfl_sync(~0u, mine.y, at + ahead), __shfl_sync(~0u, mine.z, at + ahead), __shfl_sync(~0u, mine.w, at + ahead)}};
    static_assert(sizeof(u.words) == sizeof(u.op));
    return u.op;
  }
  __forceinline__ lamb_op next() {
    if (at % 32 == 0) mine = __ldg(ops + at + threadIdx.x % 32);
    lamb_op op = peek(0);
    at++;
    return op;
  }
};

#ifdef AHEAD
// The warp asks L2 for its own part of a later operation's data.
FN void fetch_ahead(const update_args &a, lamb_op op) {
  bool moments = op.kind == LAMB_MOMENTS, write = op.kind == LAMB_WRITE && op.w_place == LAMB_NOWHERE;
  if (!((moments && (KINDS & 1)) || (write && (KINDS & (op.u_place == LAMB_NOWHERE ? 4 : 2))))) return;
  const update_segment &s = segment_of(a, op.segment);
  int lane = threadIdx.x % 32, array = lane / 8;
  const char *p = (const char *)(array == 0 ? s.w : array == 1 ? s.m : array == 2 ? s.v : s.g);
  i64 i = (i64)op.index * CHUNK + threadIdx.x / 32 * 128 + lane % 4 * 32 + lane / 4 % 2 * (CHUNK / 2);
  if (i < s.n && array < (moments ? 4 : op.u_place == LAMB_NOWHERE ? 3 : 1))
    asm volatile("prefetch.global.L2 [%0];" ::"l"(p + i * bytes_of(array == 0 ? s.w_type : array == 3 ? s.g_type : DROVER_F32)));
}
#endif

KERNEL(CHUNK_THREADS, 1) lamb(update_args a) {
  __shared__ Norms norms;
  Program program = {(const int4 *)a.ops + ((const int *)a.starts)[blockIdx.x]};
  if (skipped(a)) return;
  if (int i = threadIdx.x; i < Norms::RING) norms.arrived[i] = norms.claimed[i] = norms.ratios[i] = 0;
  __syncthreads();

  unsigned long long *published = (unsigned long long *)a.published;
  Places places = {};
  double ww = 0, uu = 0;
  float rate = 0;
  for (int publishes = 0, resolves = 0;;) {
    lamb_op op = program.next();
    if (op.kind == LAMB_END) return;
#ifdef AHEAD
    if ((program.at - 1) % 32 + AHEAD < 32) fetch_ahead(a, program.peek(AHEAD - 1));
#endif
    const update_segment &s = segment_of(a, op.segment);
    float w[8], u[8];
    if (op.kind == LAMB_MOMENTS) {
      with_chunk(op.index, s.n, s.aligned, [&](auto chunk) {
        chunk.once = policy(op.cache), chunk.again = policy(op.w_cache), chunk.out = policy(op.out_cache);
        advance<AGAIN>(chunk, s, coef_of(a, s), w, u);
      });
      ww += squares(w), uu += squares(u);
      places.keep(op.u_place, u);
      places.keep(op.w_place, w);
    } else if (op.kind == LAMB_WRITE) {
      with_chunk(op.index, s.n, s.aligned, [&](auto chunk) {
        chunk.once = policy(op.cache), chunk.out = policy(op.out_cache);
        if (op.u_place == LAMB_NOWHERE) {
          recall(chunk, s, coef_of(a, s), w, u);
        } else {
          if (op.w_place == LAMB_NOWHERE) chunk.load(w, s.w_type, s.w);
          else places.take(op.w_place, w);
          places.take(op.u_place, u);
        }
        descend(chunk, s, w, u, rate);
      });
    } else if (op.kind == LAMB_PUBLISH) {
      norms.publish(++publishes, ww, uu, published + 2 * op.index, a.epoch);
      ww = uu = 0;
    } else {
      float ratio = norms.resolve(++resolves, published + 2 * op.index, op.count, a.epoch);
      if (a.ratios && threadIdx.x == 0) ((float *)a.ratios)[op.segment] = ratio;  // every block writes the same bits
      rate = coef_of(a, s).lr * ratio;
    }
  }
}
