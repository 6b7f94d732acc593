// Calls into NCCL through the table that library.go fills.
#include <stdint.h>

#include "nccl_abi.h"

#define FIELD(result, name, parameters) result(*name) parameters;
typedef struct {
  DROVER_NCCL_FUNCTIONS(FIELD)
} drover_nccl_table;
extern drover_nccl_table drover_nccl;

#define NAME(result, name, parameters) #name " "
static inline const char *drover_nccl_names(void) { return DROVER_NCCL_FUNCTIONS(NAME); }

#define CONSTANT(name, value) name = value,
enum { DROVER_NCCL_CONSTANTS(CONSTANT) };

static inline int drover_nccl_version(void *get_version, int *version) { return ((int (*)(int *))get_version)(version); }
static inline const char *drover_nccl_describe(int status) { return drover_nccl.ncclGetErrorString(status); }
static inline const char *drover_nccl_last_warning(void) { return drover_nccl.ncclGetLastError(NULL); }
static inline int drover_nccl_new_id(drover_nccl_id *id) { return drover_nccl.ncclGetUniqueId(id); }
static inline int drover_nccl_abort(void *comm) { return drover_nccl.ncclCommAbort(comm); }
static inline int drover_nccl_destroy(void *comm) { return drover_nccl.ncclCommDestroy(comm); }

static inline int drover_nccl_async_error(void *comm) {
  int failure = ncclSuccess, status = drover_nccl.ncclCommGetAsyncError(comm, &failure);
  return status ? status : failure;
}

typedef struct {
  void *comm;
  int status, rank, world;
} drover_nccl_member;

static inline drover_nccl_member drover_nccl_join(drover_nccl_id id, int rank, int world) {
  drover_nccl_member m = {.rank = rank, .world = world};
  m.status = drover_nccl.ncclCommInitRank(&m.comm, world, id, rank);
  return m;
}

static inline drover_nccl_member drover_nccl_split(void *parent, int color, int key) {
  drover_nccl_member m = {0};
  m.status = drover_nccl.ncclCommSplit(parent, color < 0 ? DROVER_NCCL_NO_COLOR : color, key, &m.comm, NULL);
  if (!m.status && m.comm) m.status = drover_nccl.ncclCommUserRank(m.comm, &m.rank);
  if (!m.status && m.comm) m.status = drover_nccl.ncclCommCount(m.comm, &m.world);
  return m;
}

enum { DROVER_ALL_REDUCE, DROVER_REDUCE, DROVER_REDUCE_SCATTER, DROVER_ALL_GATHER, DROVER_BROADCAST, DROVER_SEND, DROVER_RECV };

// drover_nccl_call is the arguments of one of NCCL's functions.
typedef struct {
  uintptr_t src, dst;
  size_t n;
  int function, dtype, op, peer;
} drover_nccl_call;

static inline int drover_nccl_issue(const drover_nccl_call *c, void *comm, void *stream) {
  void *src = (void *)c->src, *dst = (void *)c->dst;
  switch (c->function) {
    case DROVER_ALL_REDUCE: return drover_nccl.ncclAllReduce(src, dst, c->n, c->dtype, c->op, comm, stream);
    case DROVER_REDUCE: return drover_nccl.ncclReduce(src, dst, c->n, c->dtype, c->op, c->peer, comm, stream);
    case DROVER_REDUCE_SCATTER: return drover_nccl.ncclReduceScatter(src, dst, c->n, c->dtype, c->op, comm, stream);
    case DROVER_ALL_GATHER: return drover_nccl.ncclAllGather(src, dst, c->n, c->dtype, comm, stream);
    case DROVER_BROADCAST: return drover_nccl.ncclBroadcast(src, dst, c->n, c->dtype, c->peer, comm, stream);
    case DROVER_SEND: return drover_nccl.ncclSend(src, c->n, c->dtype, c->peer, comm, stream);
    default: return drover_nccl.ncclRecv(dst, c->n, c->dtype, c->peer, comm, stream);
  }
}

// An open group belongs to a thread, so it begins and ends in one call from Go, also after an error.
static inline int drover_nccl_group(const drover_nccl_call *calls, size_t count, void *comm, void *stream) {
  int status = drover_nccl.ncclGroupStart();
  if (status) return status;
  for (size_t i = 0; i < count && !status; i++) status = drover_nccl_issue(&calls[i], comm, stream);
  int ended = drover_nccl.ncclGroupEnd();
  return status ? status : ended;
}
