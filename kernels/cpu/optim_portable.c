#define DROVER_REAL_LANES LANES
#include "simd.h"
#include "optim_kernels.h"
DROVER_END_ISA
