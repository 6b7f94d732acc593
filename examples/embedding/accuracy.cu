struct accuracy_args {
  double *total;
  const float *logits;
  const int *targets;
  int rows, classes;
};

// accuracy has a thread for each row. The order of the atomic additions varies, but
// whole numbers add exactly in any order, so the result does not.
extern "C" __global__ void accuracy(accuracy_args a) {
  int row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= a.rows) return;
  const float *logits = a.logits + (long long)row * a.classes;
  int best = 0;
  for (int i = 1; i < a.classes; i++) {
    if (logits[i] > logits[best]) best = i;
  }
  if (best == a.targets[row]) atomicAdd(a.total, 1.0);
}
