// What the library's C and Go halves call in each other, beside the Go entry points.
#include <stdlib.h>

#include "drover.h"

// Keeps a copy of text as the calling thread's drover_error().
void host_set_error(const char *text, size_t bytes);

int host_is_forked(void);

// Has forked children give up fd, for as long as it is the file that it is now.
void host_keep_from_children(int fd);

// Moves the handlers that the program has installed so far to the alternate stack.
void host_secure_handlers(void);
