// Reduces several arrays into one, left to right, for every type and reduction.
//
// Each element is computed alone and half precision is carried in fp32, so the
// result depends on neither the vector width nor where a message was cut.
#ifndef __clang__
#pragma GCC optimize("no-trapping-math")  // or a loop that selects between floats is not vectorised
#endif
#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum { FP32, BF16, FP16, FP64, INT32, INT64, BYTE };  // device.DType
enum { SUM, PRODUCT, MAX, MIN, AVERAGE };             // collective.Reduction
enum { TILE = 512 };                                  // elements whose running results stay in L1

#define INLINE static inline __attribute__((always_inline))
#if defined(__x86_64__) && defined(__GLIBC__) && __GNUC__ >= 12
#define FOR_EACH_CPU __attribute__((target_clones("arch=x86-64-v4", "avx2", "default")))
#elif defined(__x86_64__) && defined(__GLIBC__) && __GNUC__ >= 6
#define FOR_EACH_CPU __attribute__((target_clones("avx2", "default")))
#else
#define FOR_EACH_CPU
#endif

INLINE uint32_t bits_of(float x) {
  uint32_t bits;
  memcpy(&bits, &x, sizeof bits);
  return bits;
}

INLINE float float_of(uint32_t bits) {
  float x;
  memcpy(&x, &bits, sizeof x);
  return x;
}

INLINE float from_bf16(uint16_t h) { return float_of((uint32_t)h << 16); }

INLINE uint16_t to_bf16(float x) {
  uint32_t bits = bits_of(x);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// The fp16 conversions compute every case and then select, so that they vectorise.
INLINE float from_fp16(uint16_t h) {
  int32_t magnitude = h & 0x7fff;
  uint32_t normal = ((uint32_t)magnitude << 13) + ((magnitude >= 0x7c00 ? 255u - 31 : 127u - 15) << 23);
  uint32_t subnormal = bits_of((float)magnitude * 0x1p-24f);
  return float_of((magnitude < 0x400 ? subnormal : normal) | (uint32_t)(h & 0x8000) << 16);
}

INLINE uint16_t to_fp16(float x) {
  uint32_t bits = bits_of(x), magnitude = bits & 0x7fffffff;
  uint32_t normal = (magnitude - ((127u - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // The last place of 0.5 is 2^-24, fp16's least, so the addition does the rounding.
  uint32_t subnormal = bits_of(float_of(magnitude) + 0.5f) - bits_of(0.5f);
  uint32_t h = magnitude < bits_of(0x1p-14f) ? subnormal : normal;
  h = magnitude >= bits_of(65536.0f) ? 0x7c00 : h;
  return x != x ? 0x7e00 : h | (bits >> 16 & 0x8000);
}

// Which of two NaNs an addition returns depends on the order of its operands,
// which the compiler chooses loop by loop. So all are stored as one.
INLINE float to_fp32(float x) { return x != x ? __builtin_nanf("") : x; }
INLINE double to_fp64(double x) { return x != x ? __builtin_nan("") : x; }

#define AS_IS(x) (x)
// W is a type in which arithmetic wraps round rather than overflows.
#define ADD(W, a, b) ((W)(a) + (W)(b))
#define MULTIPLY(W, a, b) ((W)(a) * (W)(b))
#define LARGER(W, a, b) ((a) > (b) || (a) != (a) ? (a) : (b))
#define SMALLER(W, a, b) ((a) < (b) || (a) != (a) ? (a) : (b))

// KERNEL defines one reduction on elements stored as T and carried as A. dst may
// be one of the inputs, but overlaps none in any other way.
#define KERNEL(name, T, A, W, LOAD, STORE, OP)                                                    \
  FOR_EACH_CPU static void name(void *out, const uintptr_t *inputs, int count, size_t n, int divisor) { \
    T *dst = out;                                                                                 \
    const T *first = (const T *)inputs[0];                                                        \
    if (count == 2 && divisor == 1) {                                                             \
      const T *second = (const T *)inputs[1];                                                     \
      _Pragma("GCC ivdep") for (size_t i = 0; i < n; i++) {                                       \
        A a = LOAD(first[i]), b = LOAD(second[i]);                                                \
        dst[i] = STORE((A)OP(W, a, b));                                                           \
      }                                                                                           \
      return;                                                                                     \
    }                                                                                             \
    for (size_t at = 0; at < n; at += TILE) {                                                     \
      size_t len = n - at < TILE ? n - at : TILE;                                                 \
      A running[TILE];                                                                            \
      for (size_t i = 0; i < len; i++) running[i] = LOAD(first[at + i]);                          \
      for (int k = 1; k < count; k++) {                                                           \
        const T *next = (const T *)inputs[k] + at;                                                \
        for (size_t i = 0; i < len; i++) {                                                        \
          A a = running[i], b = LOAD(next[i]);                                                    \
          running[i] = (A)OP(W, a, b);                                                            \
        }                                                                                         \
      }                                                                                           \
      if (divisor > 1)                                                                            \
        for (size_t i = 0; i < len; i++) running[i] = (A)(running[i] / divisor);                  \
      for (size_t i = 0; i < len; i++) dst[at + i] = STORE(running[i]);                           \
    }                                                                                             \
  }

#define KERNELS(type, ...)                      \
  KERNEL(type##_sum, __VA_ARGS__, ADD)          \
  KERNEL(type##_product, __VA_ARGS__, MULTIPLY) \
  KERNEL(type##_max, __VA_ARGS__, LARGER)       \
  KERNEL(type##_min, __VA_ARGS__, SMALLER)

KERNELS(fp32, float, float, float, AS_IS, to_fp32)
KERNELS(bf16, uint16_t, float, float, from_bf16, to_bf16)
KERNELS(fp16, uint16_t, float, float, from_fp16, to_fp16)
KERNELS(fp64, double, double, double, AS_IS, to_fp64)
KERNELS(int32, int32_t, int32_t, uint32_t, AS_IS, AS_IS)
KERNELS(int64, int64_t, int64_t, uint64_t, AS_IS, AS_IS)
KERNELS(byte, uint8_t, uint8_t, uint8_t, AS_IS, AS_IS)

#define RUN(type)                                                           \
  switch (reduction) {                                                      \
    case SUM: type##_sum(dst, inputs, count, n, 1); return;                 \
    case AVERAGE: type##_sum(dst, inputs, count, n, divisor); return;       \
    case PRODUCT: type##_product(dst, inputs, count, n, 1); return;         \
    case MAX: type##_max(dst, inputs, count, n, 1); return;                 \
    default: type##_min(dst, inputs, count, n, 1); return;                  \
  }

void drover_fold(int type, int reduction, void *dst, const uintptr_t *inputs, int count, size_t n, int divisor) {
  switch (type) {
    case FP32: RUN(fp32)
    case BF16: RUN(bf16)
    case FP16: RUN(fp16)
    case FP64: RUN(fp64)
    case INT32: RUN(int32)
    case INT64: RUN(int64)
    case BYTE: RUN(byte)
  }
}
