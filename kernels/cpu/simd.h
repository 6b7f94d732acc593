// Vectors of fp32 for one instruction set, and their conversion to and from memory.
//
// Kernels are written once, in a header, over the type vf, which takes C's
// operators. Three small files compile that header, each of this form:
//
//   #define DROVER_AVX512  // or DROVER_AVX2, or neither for the portable build
//   #include "simd.h"
//   #include "the kernels' header"
//   DROVER_END_ISA
//
// ISA(name) gives each build's entry points names of their own: see DROVER_PICK.
#ifndef DROVER_SIMD_H
#define DROVER_SIMD_H

#include <math.h>
#include <string.h>

#include "team.h"

#define DROVER_PRAGMA_(x) _Pragma(#x)
#ifdef __clang__
#define DROVER_TARGET(features) DROVER_PRAGMA_(clang attribute push(__attribute__((target(features))), apply_to = function))
#else
#define DROVER_TARGET(features) DROVER_PRAGMA_(GCC target(features))
#endif

#if defined(DROVER_AVX512)
#include <immintrin.h>
DROVER_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c")
#define ISA(name) name##_avx512
#define LANES 16
#elif defined(DROVER_AVX2)
#include <immintrin.h>
DROVER_TARGET("avx2,fma,f16c")
#define ISA(name) name##_avx2
#define LANES 8
#else
#define ISA(name) name##_portable
#define LANES 4  // SSE2 and NEON
#endif

#if defined(__clang__) && LANES > 4
#define DROVER_END_ISA _Pragma("clang attribute pop")
#else
#define DROVER_END_ISA
#endif

#include "../internal/arith/arith.h"

typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));
typedef uint16_t vh __attribute__((vector_size(2 * LANES)));

DROVER_FN int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
DROVER_FN int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }
DROVER_FN int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
DROVER_FN int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
DROVER_FN int type_bytes(int type) { return type == DROVER_F32 ? 4 : 2; }

// buf_at returns b from element i on.
DROVER_FN drover_buf buf_at(drover_buf b, int64_t i) { return (drover_buf){b.ptr + i * type_bytes(b.type), b.type}; }
DROVER_FN drover_buf buf_of(const float *p) { return (drover_buf){(char *)p, DROVER_F32}; }

DROVER_FN vf v_set(float x) { return x - (vf){0}; }  // subtracting 0 keeps −0, so it compiles to nothing

// v_load and v_store take any alignment.
DROVER_FN vf v_load(const float *p) {
  vf v;
  memcpy(&v, p, sizeof v);
  return v;
}
DROVER_FN void v_store(float *p, vf v) { memcpy(p, &v, sizeof v); }

// v_select takes a's lanes where mask, the result of a comparison, holds, and b's elsewhere.
DROVER_FN vf v_select(vi mask, vf a, vf b) { return (vf)((mask & (vi)a) | (~mask & (vi)b)); }

// v_first returns the mask of the first n lanes.
DROVER_FN vi v_first(int64_t n) {
  static const int32_t index[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  vi v;
  memcpy(&v, index, sizeof v);
  return v < (int32_t)min64(n, LANES);
}

// v_max and v_min return b where either is NaN.
#if LANES == 16
DROVER_FN vf v_sqrt(vf x) { return _mm512_sqrt_ps(x); }
DROVER_FN vf v_max(vf a, vf b) { return _mm512_max_ps(a, b); }
DROVER_FN vf v_min(vf a, vf b) { return _mm512_min_ps(a, b); }
DROVER_FN float v_sum(vf x) { return _mm512_reduce_add_ps(x); }
DROVER_FN float v_largest(vf x) { return _mm512_reduce_max_ps(x); }
DROVER_FN vu v_extend(vh h) { return (vu)_mm512_cvtepu16_epi32((__m256i)h); }
DROVER_FN vh v_truncate(vu u) { return (vh)_mm512_cvtepi32_epi16((__m512i)u); }
DROVER_FN vf v_from_f16(vh h) { return _mm512_cvtph_ps((__m256i)h); }
DROVER_FN vh v_to_f16(vf x) { return (vh)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#elif LANES == 8
DROVER_FN vf v_sqrt(vf x) { return _mm256_sqrt_ps(x); }
DROVER_FN vf v_max(vf a, vf b) { return _mm256_max_ps(a, b); }
DROVER_FN vf v_min(vf a, vf b) { return _mm256_min_ps(a, b); }
DROVER_FN float v_sum(vf x) {
  __m128 s = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  s += _mm_movehl_ps(s, s);
  return s[0] + s[1];
}
DROVER_FN float v_largest(vf x) {
  __m128 s = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
  s = _mm_max_ps(s, _mm_movehl_ps(s, s));
  return s[0] > s[1] ? s[0] : s[1];
}
DROVER_FN vu v_extend(vh h) { return (vu)_mm256_cvtepu16_epi32((__m128i)h); }
DROVER_FN vh v_truncate(vu u) {  // of lanes below 2¹⁶
  return (vh)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)u), _mm256_extracti128_si256((__m256i)u, 1));
}
DROVER_FN vf v_from_f16(vh h) { return _mm256_cvtph_ps((__m128i)h); }
DROVER_FN vh v_to_f16(vf x) { return (vh)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#else
DROVER_FN vf v_sqrt(vf x) {
#if defined(__x86_64__)
  return __builtin_ia32_sqrtps(x);
#elif defined(__aarch64__)
  __asm__("fsqrt %0.4s, %0.4s" : "+w"(x));
  return x;
#else
  return (vf){sqrtf(x[0]), sqrtf(x[1]), sqrtf(x[2]), sqrtf(x[3])};
#endif
}
DROVER_FN vf v_max(vf a, vf b) { return v_select(a > b, a, b); }
DROVER_FN vf v_min(vf a, vf b) { return v_select(a < b, a, b); }
DROVER_FN float v_sum(vf x) { return (x[0] + x[2]) + (x[1] + x[3]); }
DROVER_FN float v_largest(vf x) {
  x = v_max(x, (vf){x[2], x[3], x[0], x[1]});
  return x[0] > x[1] ? x[0] : x[1];
}
DROVER_FN vu v_extend(vh h) { return __builtin_convertvector(h, vu); }
DROVER_FN vh v_truncate(vu u) { return __builtin_convertvector(u, vh); }

// Shifted into fp32's fields, an fp16 reads 2¹¹² too small, subnormals too.
static __attribute__((noinline, unused)) vf v_from_f16(vh h) {
  vu u = v_extend(h), magnitude = (u & 0x7fff) << 13;
  vu special = (vu)((u & 0x7c00) == 0x7c00) & 0x7f800000;
  return (vf)((vu)((vf)magnitude * 0x1p112f) | special | (u & 0x8000) << 16);
}
static __attribute__((noinline, unused)) vh v_to_f16(vf x) {
  vu magnitude = (vu)x & 0x7fffffff;
  vu normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  vu subnormal = (vu)((vf)magnitude + 0.5f) - 0x3f000000;  // the sum's last place is 2⁻²⁴, as fp16's is
  vf h = v_select((vf)magnitude < 0x1p-14f, (vf)subnormal, (vf)normal);
  h = v_select((vf)magnitude >= 65520.0f, (vf)((vu){0} + 0x7c00), h);
  h = v_select(x != x, (vf)((vu){0} + 0x7e00), h);
  return v_truncate((vu)h | ((vu)x >> 16 & 0x8000));
}
#endif

DROVER_FN vf v_from_bf16(vh h) { return (vf)(v_extend(h) << 16); }

// Rounding could carry a NaN into infinity, so a NaN is cut short instead.
DROVER_FN vh v_to_bf16(vf x) {
  vu u = (vu)x;
  return v_truncate((vu)v_select(x != x, (vf)(u | 0x400000), (vf)(u + 0x7fff + (u >> 16 & 1))) >> 16);
}

DROVER_FN vf v_from_half(vh h, int type) { return type == DROVER_BF16 ? v_from_bf16(h) : v_from_f16(h); }
DROVER_FN vh v_to_half(vf x, int type) { return type == DROVER_BF16 ? v_to_bf16(x) : v_to_f16(x); }

// v_round returns x as a buffer of the type would give it back.
DROVER_FN vf v_round(vf x, int type) { return type == DROVER_F32 ? x : v_from_half(v_to_half(x, type), type); }

#if LANES == 16
static __attribute__((noinline, unused)) vf v_get_part(drover_buf b, int64_t n) {
  __mmask16 mask = (1u << n) - 1;
  if (b.type == DROVER_F32) return _mm512_maskz_loadu_ps(mask, b.ptr);
  return v_from_half((vh)_mm256_maskz_loadu_epi16(mask, b.ptr), b.type);
}
static __attribute__((noinline, unused)) void v_put_part(drover_buf b, int64_t n, vf x) {
  __mmask16 mask = (1u << n) - 1;
  if (b.type == DROVER_F32) _mm512_mask_storeu_ps(b.ptr, mask, x);
  else _mm256_mask_storeu_epi16(b.ptr, mask, (__m256i)v_to_half(x, b.type));
}
#else
static __attribute__((noinline, unused)) vf v_get_part(drover_buf b, int64_t n) {
  union { vf f; vh h; } v = {{0}};
  memcpy(&v, b.ptr, n * type_bytes(b.type));
  return b.type == DROVER_F32 ? v.f : v_from_half(v.h, b.type);
}
static __attribute__((noinline, unused)) void v_put_part(drover_buf b, int64_t n, vf x) {
  union { vf f; vh h; } v = {x};
  if (b.type != DROVER_F32) v.h = v_to_half(x, b.type);
  memcpy(b.ptr, &v, n * type_bytes(b.type));
}
#endif

// v_get returns b's elements from i on, with 0 in the lanes from end on, which
// it does not read. So one loop serves any type, length and alignment:
//
//   for (int64_t i = 0; i < n; i += LANES) v_put(dst, i, n, 2 * v_get(src, i, n));
DROVER_FN vf v_get(drover_buf b, int64_t i, int64_t end) {
  if (__builtin_expect(end - i < LANES, 0)) return v_get_part(buf_at(b, i), end - i);
  if (b.type == DROVER_F32) return v_load((const float *)b.ptr + i);
  vh h;
  memcpy(&h, b.ptr + 2 * i, sizeof h);
  return v_from_half(h, b.type);
}

// v_put is the reverse of v_get. It rounds to nearest even.
DROVER_FN void v_put(drover_buf b, int64_t i, int64_t end, vf x) {
  if (__builtin_expect(end - i < LANES, 0)) {
    v_put_part(buf_at(b, i), end - i, x);
  } else if (b.type == DROVER_F32) {
    v_store((float *)b.ptr + i, x);
  } else {
    vh h = v_to_half(x, b.type);
    memcpy(b.ptr + 2 * i, &h, sizeof h);
  }
}

// convert copies n elements between buffers of any types.
static __attribute__((noinline, unused)) void convert(drover_buf dst, drover_buf src, int64_t n) {
  for (int64_t i = 0; i < n; i += LANES) v_put(dst, i, n, v_get(src, i, n));
}

#endif
