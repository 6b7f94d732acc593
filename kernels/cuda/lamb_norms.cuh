// How lamb.cu joins the warps' and the blocks' parts of a tensor's ‖w‖² and ‖u‖², always in the same order.
//
// There is no barrier, which would drain a block's loads twice for every tensor. The last warp to finish a
// tensor publishes for its block, and the first to need the ratio resolves it for the others. `turn` counts
// the block's tensors from 1. A number travels in one word with a tag, so a reader can tell that it is fresh.
#pragma once
#include "common.cuh"

typedef unsigned long long Word;

FN Word word_of(unsigned high, float low) { return (Word)high << 32 | __float_as_uint(low); }
FN unsigned high_of(Word word) { return word >> 32; }
FN float low_of(Word word) { return __uint_as_float((unsigned)word); }

// by_one_lane runs work once for the warp, and gives every lane the result.
template <class Work> FN auto by_one_lane(Work work) { return __shfl_sync(~0u, threadIdx.x % 32 == 0 ? work() : 0, 0); }

// Norms lives in shared memory, where only atomics touch it.
struct Norms {
  static constexpr int WARPS = CHUNK_THREADS / 32;
  static constexpr int RING = 8;  // more than the tensors by which schedule.go lets one warp lead another
  Word parts[RING][WARPS], ratios[RING];
  int arrived[RING], claimed[RING];

  FN Word read(Word *word) { return atomicCAS(word, 0, 0); }

  __forceinline__ void clear() {
    if (int i = threadIdx.x; i < RING) arrived[i] = claimed[i] = ratios[i] = 0;
    __syncthreads();
  }

  __forceinline__ void publish(int turn, float ww, float uu, volatile Word *to, unsigned epoch) {
    int lane = threadIdx.x % 32, at = turn % RING;
    Word mine = word_of(__float_as_uint(warp_sum(ww)), warp_sum(uu));
    int before = by_one_lane([&] {
      atomicExch(&parts[at][threadIdx.x / 32], mine);
      asm volatile("fence.acq_rel.cta;" ::: "memory");
      return atomicAdd(&arrived[at], 1);
    });
    if (before % WARPS != WARPS - 1) return;
    asm volatile("fence.acq_rel.cta;" ::: "memory");
    __syncwarp();
    Word part = lane < WARPS ? read(&parts[at][lane]) : 0;
    ww = warp_sum(__uint_as_float(high_of(part))), uu = warp_sum(low_of(part));
    if (lane < 2) to[lane] = word_of(epoch, lane ? uu : ww);
  }

  // resolve returns the trust ratio, once `count` blocks have published.
  __forceinline__ float resolve(int turn, const volatile Word *from, int count, unsigned epoch) {
    constexpr int BATCH = 9;  // one round trip for up to 144 blocks
    int lane = threadIdx.x % 32, at = turn % RING;
    if (by_one_lane([&] { return atomicExch(&claimed[at], turn); }) != turn) {
      float sum = 0;  // ‖w‖² on even lanes, and ‖u‖² on odd ones
      for (int first = lane; first < 2 * count;) {
        Word seen[BATCH];
        UNROLL for (int j = 0; j < BATCH; j++) seen[j] = first + 32 * j < 2 * count ? from[first + 32 * j] : word_of(epoch, 0);
        float part = 0;
        bool fresh = true;
        UNROLL for (int j = 0; j < BATCH; j++) fresh &= high_of(seen[j]) == epoch, part += low_of(seen[j]);
        if (fresh) sum += part, first += 32 * BATCH;
      }
      float ratio = drover_trust(warp_sum(lane % 2 ? 0 : sum), warp_sum(lane % 2 ? sum : 0));
      if (lane == 0) atomicExch(&ratios[at], word_of(turn, ratio));
      return ratio;
    }
    for (;; __nanosleep(40))
      if (Word seen = by_one_lane([&] { return read(&ratios[at]); }); high_of(seen) == turn) return low_of(seen);
  }
};
