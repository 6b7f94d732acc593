// Causal attention without the tensor cores, for fp32 and for heads that attention.cu does not take.
// A warp has one token of one head, and its lanes share the head's width. Compile with TYPE and HEAD.
#include "common.cuh"

constexpr int PER_LANE = (HEAD + 31) / 32;

struct Vector {
  float x[PER_LANE] = {};

  Vector() {}
  Vector(const void *p, i64 at) {
    UNROLL for (int j = 0; j < PER_LANE; j++) if (int i = 32 * j + threadIdx.x % 32; i < HEAD) x[j] = get(TYPE, p, at + i);
  }
  void store(void *p, i64 at, float scale) const {
    UNROLL for (int j = 0; j < PER_LANE; j++) if (int i = 32 * j + threadIdx.x % 32; i < HEAD) put(TYPE, p, at + i, x[j] * scale);
  }
  float dot(const Vector &other) const {
    float sum = 0;
    UNROLL for (int j = 0; j < PER_LANE; j++) sum += x[j] * other.x[j];
    return warp_sum(sum);
  }
  void blend(float keep, float take, const Vector &other) {
    UNROLL for (int j = 0; j < PER_LANE; j++) x[j] = keep * x[j] + take * other.x[j];
  }
};

enum { Q, K, V };

// Token is a warp's place, and gives the offsets of any token t of its sequence and head.
struct Token {
  i64 index, head, sequence, heads, context;
  int t;
  float scale = 1 / sqrtf(HEAD);

  Token(const attention_args &a) : heads(a.heads), context(a.context) {
    index = ((i64)blockIdx.x * blockDim.x + threadIdx.x) / 32;
    t = index % context, head = index / context % heads, sequence = index / context / heads;
  }
  i64 qkv(int t, int which) const { return (((sequence * context + t) * 3 + which) * heads + head) * HEAD; }
  i64 out(int t) const { return ((sequence * context + t) * heads + head) * HEAD; }
  i64 scalar(int other) const { return index - t + other; }
};

KERNEL(128) forward(attention_args a) {
  Token me(a);
  if (me.sequence >= a.batch) return;
  Vector q(a.qkv, me.qkv(me.t, Q)), out;
  float top = -INFINITE, sum = 0;
  for (int t = 0; t <= me.t; t++) {
    float score = q.dot({a.qkv, me.qkv(t, K)}) * me.scale, before = top;
    top = fmaxf(top, score);
    float keep = expf(before - top), p = expf(score - top);
    sum = keep * sum + p;
    out.blend(keep, p, {a.qkv, me.qkv(t, V)});
  }
  out.store(a.out, me.out(me.t), 1 / sum);
  if (threadIdx.x % 32 == 0) ((float *)a.lse)[me.index] = top + logf(sum);
}

KERNEL(128) backward_queries(attention_args a) {
  Token me(a);
  if (me.sequence >= a.batch) return;
  Vector q(a.qkv, me.qkv(me.t, Q)), dout(a.dout, me.out(me.t)), dq;
  float lse = ((const float *)a.lse)[me.index], delta = dout.dot({a.out, me.out(me.t)});
  for (int t = 0; t <= me.t; t++) {
    Vector k(a.qkv, me.qkv(t, K));
    dq.blend(1, expf(q.dot(k) * me.scale - lse) * (dout.dot({a.qkv, me.qkv(t, V)}) - delta), k);
  }
  dq.store(a.dqkv, me.qkv(me.t, Q), me.scale);
  if (threadIdx.x % 32 == 0) ((float *)a.delta)[me.index] = delta;
}

KERNEL(128) backward_keys(attention_args a) {
  Token me(a);
  if (me.sequence >= a.batch) return;
  Vector k(a.qkv, me.qkv(me.t, K)), v(a.qkv, me.qkv(me.t, V)), dk, dv;
  for (int t = me.t; t < a.context; t++) {
    Vector q(a.qkv, me.qkv(t, Q)), dout(a.dout, me.out(t));
    float p = expf(q.dot(k) * me.scale - ((const float *)a.lse)[me.scalar(t)]);
    dv.blend(1, p, dout);
    dk.blend(1, p * (dout.dot(v) - ((const float *)a.delta)[me.scalar(t)]), q);
  }
  dk.store(a.dqkv, me.qkv(me.t, K), me.scale);
  dv.store(a.dqkv, me.qkv(me.t, V), 1);
}
