// The part of the CUDA driver's interface that Drover uses. Every function returns a status.
// internal/nvidia/dl/abicheck/cuda.cc holds this file to cuda.h.
#include <stddef.h>

#define DROVER_UUID_BYTES 16

typedef struct {
  int id;
  union {
    int value;
    long long room[8];
  };
} drover_launch_attribute;

typedef struct {
  unsigned grid[3], block[3], shared;
  void *stream;
  drover_launch_attribute *attributes;
  unsigned count;
} drover_launch_config;

// X(symbol, parameters, arguments): functions that need no current context.
#define DROVER_DRIVER_FUNCTIONS(X)                                                        \
  X(cuInit, (unsigned flags), flags)                                                      \
  X(cuDriverGetVersion, (int *version), version)                                          \
  X(cuGetErrorName, (int status, const char **text), status, text)                        \
  X(cuGetErrorString, (int status, const char **text), status, text)                      \
  X(cuDeviceGetCount, (int *count), count)                                                \
  X(cuDeviceGet, (int *device, int ordinal), device, ordinal)                             \
  X(cuDeviceGetName, (char *name, int room, int device), name, room, device)              \
  X(cuDeviceGetUuid_v2, (void *uuid, int device), uuid, device)                           \
  X(cuDeviceGetAttribute, (int *value, int which, int device), value, which, device)      \
  X(cuDevicePrimaryCtxRetain, (void **context, int device), context, device)              \
  X(cuDevicePrimaryCtxRelease_v2, (int device), device)                                   \
  X(cuCtxGetCurrent, (void **context), context)                                           \
  X(cuCtxSetCurrent, (void *context), context)

// The same, for functions that work in the current context.
#define DROVER_CONTEXT_FUNCTIONS(X)                                                                       \
  X(cuCtxGetDevice, (int *device), device)                                                                \
  X(cuCtxGetStreamPriorityRange, (int *least, int *greatest), least, greatest)                            \
  X(cuMemGetInfo_v2, (size_t *free, size_t *total), free, total)                                          \
  X(cuMemAlloc_v2, (void **p, size_t bytes), p, bytes)                                                    \
  X(cuMemFree_v2, (void *p), p)                                                                           \
  X(cuMemHostAlloc, (void **p, size_t bytes, unsigned flags), p, bytes, flags)                            \
  X(cuMemFreeHost, (void *p), p)                                                                          \
  X(cuMemHostRegister_v2, (void *p, size_t bytes, unsigned flags), p, bytes, flags)                       \
  X(cuMemHostUnregister, (void *p), p)                                                                    \
  X(cuMemcpyAsync, (void *dst, void *src, size_t bytes, void *stream), dst, src, bytes, stream)           \
  X(cuMemsetD8Async, (void *p, unsigned char value, size_t bytes, void *stream), p, value, bytes, stream) \
  X(cuStreamCreateWithPriority, (void **stream, unsigned flags, int priority), stream, flags, priority)   \
  X(cuStreamDestroy_v2, (void *stream), stream)                                                           \
  X(cuStreamQuery, (void *stream), stream)                                                                \
  X(cuStreamWaitEvent, (void *stream, void *event, unsigned flags), stream, event, flags)                 \
  X(cuEventCreate, (void **event, unsigned flags), event, flags)                                          \
  X(cuEventDestroy_v2, (void *event), event)                                                              \
  X(cuEventRecord, (void *event, void *stream), event, stream)                                            \
  X(cuEventQuery, (void *event), event)                                                                   \
  X(cuEventElapsedTime, (float *ms, void *start, void *end), ms, start, end)                              \
  X(cuModuleLoadData, (void **module, const void *image), module, image)                                  \
  X(cuModuleUnload, (void *module), module)                                                               \
  X(cuModuleGetFunction, (void **function, void *module, const char *name), function, module, name)       \
  X(cuFuncSetAttribute, (void *function, int which, int value), function, which, value)                   \
  X(cuOccupancyMaxActiveBlocksPerMultiprocessor, (int *blocks, void *function, int threads, size_t shared), \
    blocks, function, threads, shared)                                                                    \
  X(cuTensorMapEncodeTiled,                                                                               \
    (void *map, int type, unsigned rank, void *p, const size_t *sizes, const size_t *strides,             \
     const unsigned *tile, const unsigned *steps, int interleave, int swizzle, int promotion, int fill),  \
    map, type, rank, p, sizes, strides, tile, steps, interleave, swizzle, promotion, fill)                \
  X(cuLaunchKernel,                                                                                       \
    (void *function, unsigned x, unsigned y, unsigned z, unsigned tx, unsigned ty, unsigned tz,           \
     unsigned shared, void *stream, void **arguments, void **extra),                                      \
    function, x, y, z, tx, ty, tz, shared, stream, arguments, extra)                                      \
  X(cuLaunchKernelEx, (const void *config, void *function, void **arguments, void **extra),               \
    config, function, arguments, extra)                                                                   \
  X(cuLaunchCooperativeKernel,                                                                            \
    (void *function, unsigned x, unsigned y, unsigned z, unsigned tx, unsigned ty, unsigned tz,           \
     unsigned shared, void *stream, void **arguments),                                                    \
    function, x, y, z, tx, ty, tz, shared, stream, arguments)

#define DROVER_DRIVER_CONSTANTS(X)                             \
  X(CUDA_ERROR_OUT_OF_MEMORY, 2)                               \
  X(CUDA_ERROR_NO_DEVICE, 100)                                 \
  X(CUDA_ERROR_NOT_READY, 600)                                 \
  X(CUDA_ERROR_SYSTEM_NOT_READY, 802)                          \
  X(CU_STREAM_NON_BLOCKING, 1)                                 \
  X(CU_MEMHOSTALLOC_PORTABLE, 1)                               \
  X(CU_MEMHOSTREGISTER_PORTABLE, 1)                            \
  X(CU_TENSOR_MAP_DATA_TYPE_UINT8, 0)                          \
  X(CU_TENSOR_MAP_DATA_TYPE_UINT16, 1)                         \
  X(CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 7)                        \
  X(CU_TENSOR_MAP_INTERLEAVE_NONE, 0)                          \
  X(CU_TENSOR_MAP_SWIZZLE_128B, 3)                             \
  X(CU_TENSOR_MAP_L2_PROMOTION_L2_128B, 2)                     \
  X(CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE, 0)                      \
  X(CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 2)                        \
  X(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 6)  \
  X(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 8)        \
  X(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16)              \
  X(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 38)                     \
  X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)          \
  X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)          \
  X(CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, 91) \
  X(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 97)
