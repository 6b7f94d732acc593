// The register-blocked product under MatMul and attention, and the packing of its operands.
#ifndef DROVER_TILE_H
#define DROVER_TILE_H

#include "simd.h"

// A tile is MR rows of two vectors. Its sums, two vectors of B and one element
// of A must fit in the registers: 32 with AVX-512 and NEON, else 16.
#if LANES == 16 || defined(__aarch64__)
enum { MR = 8, NR = 2 * LANES };
#else
enum { MR = 6, NR = 2 * LANES };
#endif

#define UNROLL _Pragma("GCC unroll 16")

// strided is a matrix of fp32 whose element (r, c) is p[r·row + c·col].
typedef struct {
  const float *p;
  int64_t row, col;
} strided;

// tile sets the MR × NR matrix c to a·b, or adds that to it. a is MR × k, and b is k × NR.
static __attribute__((noinline)) void tile(float *c, int64_t c_row, const strided *a, const float *b, int64_t b_row, int64_t k, int add) {
  vf left[MR] = {0}, right[MR] = {0};
  const float *p = a->p;
  const int64_t a_row = a->row, a_col = a->col;
  _Pragma("GCC unroll 2") for (; k > 0; k--, p += a_col, b += b_row) {
    vf b0 = v_load(b), b1 = v_load(b + LANES);
    UNROLL for (int r = 0; r < MR; r++) {
      vf x = v_set(p[r * a_row]);
      left[r] += x * b0;
      right[r] += x * b1;
    }
  }
  UNROLL for (int r = 0; r < MR; r++, c += c_row) {
    v_store(c, add ? left[r] + v_load(c) : left[r]);
    v_store(c + LANES, add ? right[r] + v_load(c + LANES) : right[r]);
  }
}

// pack copies a rows × cols matrix into fp32, and pads each row with zeros to width, a whole number of vectors.
static void pack(float *dst, int64_t dst_row, int64_t width, drover_buf src, int64_t src_row, int64_t rows, int64_t cols) {
  for (int64_t r = 0; r < rows; r++, dst += dst_row, src = buf_at(src, src_row))
    for (int64_t c = 0; c < width; c += LANES) v_store(dst + c, c < cols ? v_get(src, c, cols) : v_set(0));
}

#if LANES == 16
#define ZIP_LOW 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define ZIP_HIGH 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#elif LANES == 8
#define ZIP_LOW 0, 8, 1, 9, 2, 10, 3, 11
#define ZIP_HIGH 4, 12, 5, 13, 6, 14, 7, 15
#else
#define ZIP_LOW 0, 4, 1, 5
#define ZIP_HIGH 2, 6, 3, 7
#endif
#ifdef __clang__
#define v_zip(a, b, half) __builtin_shufflevector(a, b, half)
#else
#define v_zip(a, b, half) __builtin_shuffle(a, b, (vi){half})
#endif

// transpose shuffles a square of vectors perfectly, log₂ LANES times. Each
// shuffle rotates the bits of an element's index by one, so together they swap
// its row and its column.
DROVER_FN void transpose(vf v[LANES]) {
  UNROLL for (int round = 1; round < LANES; round *= 2) {
    vf next[LANES];
    UNROLL for (int i = 0; i < LANES / 2; i++) {
      next[2 * i] = v_zip(v[i], v[i + LANES / 2], ZIP_LOW);
      next[2 * i + 1] = v_zip(v[i], v[i + LANES / 2], ZIP_HIGH);
    }
    UNROLL for (int i = 0; i < LANES; i++) v[i] = next[i];
  }
}

// pack_transposed writes the transpose of a rows × cols matrix as fp32 panels
// of NR columns, one after another. Each is padded with zeros to NR columns and
// to cols rounded up to whole vectors.
static void pack_transposed(float *dst, drover_buf src, int64_t src_row, int64_t rows, int64_t cols) {
  for (int64_t r = 0; r < round_up(rows, NR); r += LANES) {
    float *panel = dst + r / NR * NR * round_up(cols, LANES) + r % NR;
    for (int64_t c = 0; c < cols; c += LANES) {
      drover_buf at = buf_at(src, r * src_row + c);
      strided square = {(const float *)at.ptr, src_row, 1};
      float staged[LANES * LANES];
      if (src.type != DROVER_F32 || r + LANES > rows || c + LANES > cols) {
        if (r + LANES > rows) memset(staged, 0, sizeof staged);
        pack(staged, LANES, LANES, at, src_row, min64(LANES, rows - r), cols - c);
        square = (strided){staged, LANES, 1};
      }
      vf v[LANES];
      UNROLL for (int i = 0; i < LANES; i++) v[i] = v_load(square.p + i * square.row);
      transpose(v);
      UNROLL for (int i = 0; i < LANES; i++) v_store(panel + (c + i) * NR, v[i]);
    }
  }
}

#endif
