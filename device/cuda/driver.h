// Calls into the CUDA driver through the table that driver.go fills.
#include "driver_abi.h"

#define FIELD(name, parameters, ...) int(*name) parameters;
typedef struct {
  DROVER_DRIVER_FUNCTIONS(FIELD) DROVER_CONTEXT_FUNCTIONS(FIELD)
} drover_driver_table;
extern drover_driver_table drover_driver;

#define NAME(name, ...) #name " "
static inline const char *drover_driver_names(void) { return DROVER_DRIVER_FUNCTIONS(NAME) DROVER_CONTEXT_FUNCTIONS(NAME); }

#define CONSTANT(name, value) name = value,
enum { DROVER_DRIVER_CONSTANTS(CONSTANT) };

#define CALL(name, parameters, ...) \
  static inline int drover_##name parameters { return drover_driver.name(__VA_ARGS__); }
DROVER_DRIVER_FUNCTIONS(CALL)

// The current context belongs to a thread, and goroutines move between threads, so each call brings
// its context. A thread that had another one belongs to a host program, and gets it back.
static inline int drover_enter(void *context, void **before) {
  int status = drover_cuCtxGetCurrent(before);
  return status || *before == context ? status : drover_cuCtxSetCurrent(context);
}

static inline void drover_leave(void *context, void *before) {
  if (before && before != context) drover_cuCtxSetCurrent(before);
}

#define SPREAD(...) __VA_ARGS__
#define CALL_IN_CONTEXT(name, parameters, ...)                         \
  static inline int drover_##name(void *context, SPREAD parameters) { \
    void *before = NULL;                                               \
    int status = drover_enter(context, &before);                       \
    if (!status) status = drover_driver.name(__VA_ARGS__);             \
    drover_leave(context, before);                                     \
    return status;                                                     \
  }
DROVER_CONTEXT_FUNCTIONS(CALL_IN_CONTEXT)
