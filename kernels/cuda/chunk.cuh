// A block's view of one chunk of several equally long arrays, whose types are known only at run time.
//
// A thread has two runs of four elements, half a chunk apart, so that a warp's fp32 accesses cover whole
// cache lines. WIDE needs a whole chunk of aligned arrays. Without it the thread has the same elements,
// one at a time, and reads 0 past the end; so a result does not depend on alignment.
#pragma once
#include "common.cuh"

typedef unsigned long long Policy;
FN Policy policy(int which) {
  Policy p[3];
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(p[0]));
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(p[1]));
  asm("createpolicy.fractional.L2::evict_last.b64 %0;" : "=l"(p[2]));
  return which == 0 ? p[0] : which == 1 ? p[1] : p[2];
}
enum Reuse { ONCE, AGAIN };

template <bool WIDE> struct Chunk {
  i64 first;
  int left;  // elements from first to the end, or more than the thread has
  Policy once = policy(0), again = policy(0), out = policy(0);

  __forceinline__ Chunk(i64 index, i64 n) : first(index * CHUNK + 4 * threadIdx.x), left(min(n - first, (i64)CHUNK)) {}
  FN int step(int j) { return j / 4 * (CHUNK / 2) + j % 4; }
  __forceinline__ i64 at(int j) const { return first + step(j); }

  template <Reuse REUSE> __forceinline__ float4 fetch(const float4 *p) const {
    float4 x;
    asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.f32 {%0, %1, %2, %3}, [%4], %5;" : "=f"(x.x), "=f"(x.y), "=f"(x.z), "=f"(x.w) : "l"(p), "l"(REUSE == ONCE ? once : again));
    return x;
  }
  template <Reuse REUSE> __forceinline__ uint2 fetch(const uint2 *p) const {
    uint2 x;
    asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v2.u32 {%0, %1}, [%2], %3;" : "=r"(x.x), "=r"(x.y) : "l"(p), "l"(REUSE == ONCE ? once : again));
    return x;
  }
  __forceinline__ void STORE(float4 *p, float4 x) const {
    asm volatile("st.global.L1::no_allocate.L2::cache_hint.v4.f32 [%4], {%0, %1, %2, %3}, %5;" ::"f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w), "l"(p), "l"(out));
  }
  __forceinline__ void STORE(uint2 *p, uint2 x) const {
    asm volatile("st.global.L1::no_allocate.L2::cache_hint.v2.u32 [%2], {%0, %1}, %3;" ::"r"(x.x), "r"(x.y), "l"(p), "l"(out));
  }

  template <Reuse REUSE = ONCE> __forceinline__ void load(float (&x)[8], int type, const void *p) const {
    if (!WIDE) {
      p = (const char *)p + first * bytes_of(type);
      UNROLL for (int j = 0; j < 8; j++) x[j] = step(j) < left ? get(type, p, step(j)) : 0;
    } else if (type == DROVER_F32) {
      UNROLL for (int j = 0; j < 8; j += 4) {
        float4 q = fetch<REUSE>((const float4 *)((const float *)p + at(j)));
        x[j] = q.x, x[j + 1] = q.y, x[j + 2] = q.z, x[j + 3] = q.w;
      }
    } else {
      uint2 a = fetch<REUSE>((const uint2 *)((const short *)p + at(0))), b = fetch<REUSE>((const uint2 *)((const short *)p + at(4)));
      unsigned words[] = {a.x, a.y, b.x, b.y};
      UNROLL for (int j = 0; j < 4; j++) unpack(type, words[j], x[2 * j], x[2 * j + 1]);
    }
  }

  __forceinline__ void store(int type, void *p, const float (&x)[8]) const {
    if (!WIDE) {
      p = (char *)p + first * bytes_of(type);
      UNROLL for (int j = 0; j < 8; j++) if (step(j) < left) put(type, p, step(j), x[j]);
    } else if (type == DROVER_F32) {
      UNROLL for (int j = 0; j < 8; j += 4) STORE((float4 *)((float *)p + at(j)), make_float4(x[j], x[j + 1], x[j + 2], x[j + 3]));
    } else {
      UNROLL for (int j = 0; j < 8; j += 4)
        STORE((uint2 *)((short *)p + at(j)), make_uint2(pack(type, x[j], x[j + 1]), pack(type, x[j + 2], x[j + 3])));
    }
  }
};

// with_chunk calls work with the fastest view that the chunk allows.
template <class Work> FN void with_chunk(i64 index, i64 n, bool aligned, Work work) {
  if (aligned && (index + 1) * CHUNK <= n) work(Chunk<true>(index, n));
  else work(Chunk<false>(index, n));
}
