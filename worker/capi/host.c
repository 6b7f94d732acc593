// Keeps the Go runtime out of the way of the program that has loaded it: its signals and its forks.
#define _GNU_SOURCE
#include "host.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

// Go needs this library's thread-local variables in static TLS, of which dlopen has very little.
static pthread_key_t last_error;

void host_set_error(const char *text, size_t bytes) {
  free(pthread_getspecific(last_error));
  pthread_setspecific(last_error, strndup(text, bytes));
}

const char *drover_error(void) {
  const char *text = pthread_getspecific(last_error);
  return text ? text : "";
}

// The signals that Go takes when it is loaded, with the handlers from before and after.
static const int taken[] = {SIGSEGV, SIGBUS, SIGFPE, SIGPIPE, SIGURG};
enum { TAKEN = sizeof taken / sizeof *taken };
static struct sigaction programs[TAKEN], gos[TAKEN];
static sigset_t loaders_mask;

typedef struct {
  dev_t device;
  ino_t inode;
} kept_file;

static pthread_mutex_t kept_lock = PTHREAD_MUTEX_INITIALIZER;
static kept_file *kept; // indexed by fd; an entry that was never set has no inode
static int kept_count;
static int forked;

int host_is_forked(void) { return forked; }

void host_keep_from_children(int fd) {
  struct stat file;
  if (fstat(fd, &file)) return;
  pthread_mutex_lock(&kept_lock);
  if (fd >= kept_count) {
    int count = 2 * fd + 1;
    kept_file *grown = realloc(kept, count * sizeof *kept);
    if (grown) {
      memset(grown + kept_count, 0, (count - kept_count) * sizeof *kept);
      kept = grown, kept_count = count;
    }
  }
  if (fd < kept_count) kept[fd] = (kept_file){file.st_dev, file.st_ino};
  pthread_mutex_unlock(&kept_lock);
}

static void before_fork(void) { pthread_mutex_lock(&kept_lock); }
static void in_parent(void) { pthread_mutex_unlock(&kept_lock); }

// A child has none of Go's threads. It may only make calls that are async-signal-safe here.
static void in_child(void) {
  int saved_errno = errno;
  forked = 1;
  for (int i = 0; i < TAKEN; i++) {
    struct sigaction now;
    if (!sigaction(taken[i], NULL, &now) && now.sa_sigaction == gos[i].sa_sigaction) sigaction(taken[i], &programs[i], NULL);
  }
  for (int fd = 0; fd < kept_count; fd++) {
    struct stat file;
    if (kept[fd].inode && !fstat(fd, &file) && file.st_dev == kept[fd].device && file.st_ino == kept[fd].inode) close(fd);
  }
  kept_count = 0;
  pthread_mutex_unlock(&kept_lock);
  errno = saved_errno;
}

// Go's own constructor runs between these two, and all its threads inherit the mask that it finds.
// So a signal sent to the process goes to one of the program's threads, as sigwait and EINTR need.
__attribute__((constructor(101))) static void before_go(void) {
  pthread_key_create(&last_error, free);
  for (int i = 0; i < TAKEN; i++) sigaction(taken[i], NULL, &programs[i]);
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &loaders_mask);
}

__attribute__((constructor)) static void after_go(void) {
  pthread_sigmask(SIG_SETMASK, &loaders_mask, NULL);
  for (int i = 0; i < TAKEN; i++) sigaction(taken[i], NULL, &gos[i]);
  pthread_atfork(before_fork, in_parent, in_child);
}

// A thread that is inside a call runs on a goroutine's small stack, which a handler would overrun.
// Go does this for the handlers that it finds when it is loaded, but that is usually before main.
void host_secure_handlers(void) {
  for (int sig = 1; sig < NSIG; sig++) {
    struct sigaction action;
    if (sigaction(sig, NULL, &action) || action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN || action.sa_flags & SA_ONSTACK) continue;
    action.sa_flags |= SA_ONSTACK;
    sigaction(sig, &action, NULL);
  }
}
