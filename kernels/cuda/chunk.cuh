// A block's view of one chunk of several equally long arrays, whose types are known only at run time.
//
// A thread has two runs of four elements, half a chunk apart, so that a warp's fp32 accesses cover whole
// cache lines. WIDE needs a whole chunk of aligned arrays. Without it the thread has the same elements,
// one at a time, and reads 0 past the end; so a result does not depend on alignment.
#pragma once
#include "common.cuh"

#ifndef STORE
#define STORE __stcs
#endif
#ifndef LOAD
#define LOAD __ldcs
#endif
enum Reuse { ONCE, AGAIN };  // whether the L2 cache should keep what is read

template <bool WIDE> struct Chunk {
  i64 first, n;

  __forceinline__ Chunk(i64 index, i64 n) : first(index * CHUNK + 4 * threadIdx.x), n(n) {}
  __forceinline__ i64 at(int j) const { return first + j / 4 * (CHUNK / 2) + j % 4; }

  template <Reuse REUSE, class Word> FN Word fetch(const Word *p) { return REUSE == ONCE ? LOAD(p) : __ldcg(p); }

  template <Reuse REUSE = ONCE> __forceinline__ void load(float (&x)[8], int type, const void *p) const {
    if (!WIDE) {
      UNROLL for (int j = 0; j < 8; j++) x[j] = at(j) < n ? get(type, p, at(j)) : 0;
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
      UNROLL for (int j = 0; j < 8; j++) if (at(j) < n) put(type, p, at(j), x[j]);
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
