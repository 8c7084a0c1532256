/* The thread that reads the workers' pipes, and writes their lines with a rank in front. */
#include "launcher/output.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/base/memory.h"

/* A longer line is relayed as several, which bounds the memory for each pipe. */
#define MAX_LINE RW_MIB
#define BATCH (64 * RW_KIB)

/* In place of a rank, for the launcher's own lines, which have no prefix. */
enum { LAUNCHER = RW_NO_RANK - 1 };

typedef struct rw_output_source {
  struct rw_output_source *next;
  int fd; /* -1 once it has ended */
  int target;
  _Atomic rw_rank rank;
  char *text; /* MAX_LINE + 1 bytes, which cost memory only once they are used */
  size_t size;
} source;

struct rw_output {
  pthread_t thread;
  int epoll;
  FILE *real_stderr;
  source *own;
  /* The main thread's until it closes `own`, and then the relay's. */
  source *_Atomic sources;

  /* The relay's. */
  int failure[STDERR_FILENO + 1]; /* errno, by target */
  char batch[BATCH];
  size_t batched;
};

/* Returns 0 or errno. */
static int write_all(int fd, const char *data, size_t size) {
  while (size > 0) {
    ssize_t written = write(fd, data, size);
    if (written >= 0) {
      data += written;
      size -= (size_t)written;
    } else if (errno == EAGAIN) {
      poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, -1);
    } else if (errno != EINTR) {
      return errno;
    }
  }
  return 0;
}

static void flush(rw_output *output, int target) {
  if (output->failure[target] == 0) {
    output->failure[target] = write_all(target, output->batch, output->batched);
    if (output->failure[target] != 0 && target == STDOUT_FILENO) {
      dprintf(STDERR_FILENO, "rankwire: cannot write to standard output: %s; the job goes on\n",
              strerror(output->failure[target]));
    }
  }
  output->batched = 0;
}

static void append(rw_output *output, int target, const char *data, size_t size) {
  while (size > 0) {
    size_t taken = RW_MIN(size, BATCH - output->batched);
    memcpy(output->batch + output->batched, data, taken);
    output->batched += taken;
    data += taken;
    size -= taken;
    if (output->batched == BATCH) {
      flush(output, target);
    }
  }
}

static void append_line(rw_output *output, const source *from, const char *line, size_t size) {
  rw_rank rank = from->rank;
  char prefix[16] = "[spare] ";
  if (rank >= 0) {
    (void)snprintf(prefix, sizeof prefix, "[%d] ", rank);
  }
  append(output, from->target, prefix, rank == LAUNCHER ? 0 : strlen(prefix));
  append(output, from->target, line, size);
}

/* A carriage return on its own ends a line too, or a progress bar would show only when done. */
static bool ends_line(const source *from, size_t at) {
  return from->text[at] == '\n' ||
         (from->text[at] == '\r' && at + 1 < from->size && from->text[at + 1] != '\n');
}

/* Relays the whole lines, none of which ends before `scan_from`, and keeps the rest. */
static void relay_lines(rw_output *output, source *from, size_t scan_from) {
  size_t start = 0;
  for (size_t at = scan_from; at < from->size; at++) {
    if (ends_line(from, at)) {
      append_line(output, from, from->text + start, at + 1 - start);
      start = at + 1;
    }
  }
  if (from->size - start > MAX_LINE) {
    append_line(output, from, from->text, MAX_LINE);
    append(output, from->target, "\n", 1);
    start = MAX_LINE;
  }
  from->size -= start;
  memmove(from->text, from->text + start, from->size);
  flush(output, from->target);
}

static void end_source(rw_output *output, source *from) {
  if (from->size > 0) {
    append_line(output, from, from->text, from->size);
    append(output, from->target, "\n", 1);
    flush(output, from->target);
  }
  epoll_ctl(output->epoll, EPOLL_CTL_DEL, from->fd, NULL);
  close(from->fd);
  from->fd = -1;
  free(from->text);
  from->text = NULL;
}

/* Returns whether there may be more to read at once. */
static bool relay_some(rw_output *output, source *from) {
  size_t held = from->size;
  ssize_t count = read(from->fd, from->text + held, MAX_LINE + 1 - held);
  if (count > 0) {
    from->size += (size_t)count;
    relay_lines(output, from, held == 0 ? 0 : held - 1);
  } else if (count == 0 || errno != EAGAIN) {
    end_source(output, from);
  }
  return count > 0;
}

static void *relay(void *argument) {
  rw_output *output = argument;
  while (output->own->fd >= 0) {
    struct epoll_event event;
    if (epoll_wait(output->epoll, &event, 1, -1) == 1) {
      (void)relay_some(output, event.data.ptr);
    }
  }
  /* A pipe that was handed to a process outside the job may never end, so do not wait for that. */
  for (source *from = output->sources; from != NULL; from = from->next) {
    while (from->fd >= 0 && relay_some(output, from)) {
    }
    if (from->fd >= 0) {
      end_source(output, from);
    }
  }
  return NULL;
}

static rw_status cannot_relay(int cause, rw_error *error) {
  rw_fail(error, RW_RESOURCE_EXHAUSTED, "cannot relay the workers' output: %s%s", strerror(cause),
          cause == EMFILE ? "; raise `ulimit -n`" : "");
  return RW_RESOURCE_EXHAUSTED;
}

rw_status rw_output_add(rw_output *output, rw_rank rank, int target, int *fd,
                        rw_output_source **added, rw_error *error) {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) {
    return cannot_relay(errno, error);
  }
  source *from = RW_NEW(source);
  *from = (source){.next = output->sources,
                   .fd = ends[0],
                   .target = target,
                   .rank = rank,
                   .text = malloc(MAX_LINE + 1)};
  struct epoll_event event = {.events = EPOLLIN, .data.ptr = from};
  if (from->text == NULL || fcntl(ends[0], F_SETFL, O_NONBLOCK) != 0 ||
      epoll_ctl(output->epoll, EPOLL_CTL_ADD, ends[0], &event) != 0) {
    rw_status status = cannot_relay(errno, error);
    close(ends[0]);
    close(ends[1]);
    free(from->text);
    free(from);
    return status;
  }
  output->sources = from;
  *added = from;
  *fd = ends[1];
  return RW_OK;
}

void rw_output_set_rank(rw_output_source *from, rw_rank rank) { from->rank = rank; }

static void destroy(rw_output *output) {
  for (source *from = output->sources, *next = NULL; from != NULL; from = next) {
    next = from->next;
    free(from->text);
    free(from);
  }
  close(output->epoll);
  free(output);
}

static rw_status start(rw_output *output, rw_error *error) {
  output->epoll = epoll_create1(EPOLL_CLOEXEC);
  if (output->epoll < 0) {
    return cannot_relay(errno, error);
  }
  int fd = -1;
  RW_TRY(rw_output_add(output, LAUNCHER, STDERR_FILENO, &fd, &output->own, error));
  FILE *messages = fcntl(fd, F_SETFL, O_NONBLOCK) == 0 ? fdopen(fd, "w") : NULL;
  if (messages == NULL) {
    return cannot_relay(errno, error);
  }
  int cause = pthread_create(&output->thread, NULL, relay, output);
  if (cause != 0) {
    (void)fclose(messages);
    return cannot_relay(cause, error);
  }
  setlinebuf(messages);
  output->real_stderr = stderr;
  stderr = messages;
  return RW_OK;
}

rw_status rw_output_create(rw_output **output, rw_error *error) {
  *output = RW_NEW(rw_output);
  rw_status status = start(*output, error);
  if (status != RW_OK) {
    destroy(*output);
  }
  return status;
}

void rw_output_close(rw_output *output) {
  FILE *messages = stderr;
  stderr = output->real_stderr;
  (void)fclose(messages);
}

bool rw_output_finish(rw_output *output, rw_time span, bool *lost) {
  rw_time deadline = rw_after(span);
  struct timespec until = {.tv_sec = deadline / RW_SECOND, .tv_nsec = deadline % RW_SECOND};
  if (pthread_clockjoin_np(output->thread, NULL, CLOCK_MONOTONIC, &until) != 0) {
    return false;
  }
  int failure = output->failure[STDOUT_FILENO];
  *lost = failure != 0 && failure != EPIPE && failure != EBADF;
  destroy(output);
  return true;
}
