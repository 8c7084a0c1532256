/* The thread that reads the workers' pipes, and cuts what it reads into lines. */
#include "launcher/output.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/queue.h>

#include "common/base/error.h"
#include "launcher/line_writer.h"

/* A longer line is relayed as several, which bounds the memory for each pipe. */
#define MAX_LINE RW_MIB
/* A line without an end is shown once its pipe has been quiet for this long, */
#define QUIET (300 * RW_MILLISECOND)
/* or has been added to for this long, as a row of dots is, */
#define LONGEST_HOLD (2 * RW_SECOND)
/* unless it is too long for a prompt or a progress bar. */
#define MAX_UNFINISHED (2 * RW_KIB)

/* In place of a rank, for the launcher's own lines, which have no prefix. */
enum { LAUNCHER = RW_NO_RANK - 1 };
/* With more of the worker's own lines after it, an excerpt is worth repeating. */
enum { FEW_LINES = 5 };

typedef struct stream {
  rw_output_source *source;
  int fd; /* -1 once it has ended */
  rw_line line;
  char *text; /* MAX_LINE + 1 bytes, which cost memory only once they are used */
  size_t size;
  TAILQ_ENTRY(stream) held;
  rw_time held_since;
  rw_time show_at; /* 0 unless it is in the list of held lines */
} stream;

/* Whichever thread sets the second of these frees the excerpt. */
enum { EXCERPT_READY = 1, EXCERPT_UNWANTED = 2 };

struct rw_output_source {
  rw_output_source *next;
  _Atomic rw_rank rank;
  _Atomic int32_t restart_count;
  atomic_int excerpt_state;
  rw_excerpt excerpt;

  /* The relay's. */
  stream streams[2];
  rw_log_file log;
  rw_tail *tail;
  rw_time last_error_at;
  uint64_t error_lines;
};

struct rw_output {
  pthread_t thread;
  int epoll;
  FILE *real_stderr;
  rw_output_source *own;
  /* The main thread's until it closes `own`, and then the relay's. */
  rw_output_source *_Atomic sources;

  /* The relay's. */
  rw_log_folder logs;
  int32_t workers;
  uint8_t *hidden_streams;   /* a copy, since a relay that is stuck outlives the options */
  TAILQ_HEAD(, stream) held; /* in the order of `show_at` */
  uint64_t lines;            /* of workers, that went where standard error goes */
  rw_line_writer writer;
};

typedef struct prefix {
  char text[16];
} prefix;

static prefix prefix_of(const stream *from) {
  rw_rank rank = from->source->rank;
  prefix result = {""};
  if (rank >= 0) {
    (void)snprintf(result.text, sizeof result.text, "[%d] ", rank);
  } else if (rank == RW_NO_RANK) {
    result = (prefix){"[spare] "};
  }
  return result;
}

static bool is_shown(const rw_output *output, const stream *from) {
  rw_rank rank = from->source->rank;
  /* The descriptors 1 and 2 are also the streams' bits. */
  return rank < 0 || (output->hidden_streams[rank % output->workers] & from->line.target) == 0;
}

static void release_hold(rw_output *output, stream *from) {
  if (from->show_at != 0) {
    TAILQ_REMOVE(&output->held, from, held);
    from->show_at = 0;
  }
}

/* Takes note of a whole line. Its mark is the number of other pipes' lines before it. */
static void record_line(rw_output *output, stream *from, const char *line, size_t size) {
  rw_output_source *source = from->source;
  bool is_error = from->line.target == STDERR_FILENO;
  release_hold(output, from);
  if (is_error && source->tail != NULL) {
    rw_tail_add(source->tail, line, size, output->lines - source->error_lines);
  }
  if (source->rank != LAUNCHER && is_shown(output, from) && (is_error || output->writer.merged)) {
    output->lines++;
    source->error_lines += is_error;
  }
}

static void break_line(rw_output *output, stream *from, size_t size) {
  record_line(output, from, from->text, size);
  if (is_shown(output, from)) {
    rw_line_writer_break(&output->writer, &from->line, prefix_of(from).text, from->text, size);
  }
}

static void show_unfinished(rw_output *output, stream *from) {
  release_hold(output, from);
  if (from->size <= MAX_UNFINISHED && is_shown(output, from)) {
    rw_line_writer_put(&output->writer, &from->line, prefix_of(from).text, from->text, from->size,
                       false);
    rw_line_writer_flush(&output->writer);
  }
}

static void hold_unfinished(rw_output *output, stream *from) {
  rw_time now = rw_now();
  from->held_since = from->show_at == 0 ? now : from->held_since;
  if (now - from->held_since < LONGEST_HOLD) {
    release_hold(output, from);
    from->show_at = now + QUIET;
    TAILQ_INSERT_TAIL(&output->held, from, held);
  }
}

/* A carriage return on its own ends a line too, or a progress bar would show only when done. */
static bool ends_line(const stream *from, size_t at) {
  return from->text[at] == '\n' ||
         (from->text[at] == '\r' && at + 1 < from->size && from->text[at + 1] != '\n');
}

/* Relays the whole lines, none of which ends before `scan_from`, and keeps the rest. */
static void relay_lines(rw_output *output, stream *from, size_t scan_from) {
  prefix before = prefix_of(from);
  size_t start = 0;
  for (size_t at = scan_from; at < from->size; at++) {
    if (ends_line(from, at)) {
      const char *line = from->text + start;
      record_line(output, from, line, at + 1 - start);
      if (is_shown(output, from)) {
        rw_line_writer_put(&output->writer, &from->line, before.text, line, at + 1 - start, true);
      }
      start = at + 1;
    }
  }
  if (from->size - start > MAX_LINE) {
    break_line(output, from, MAX_LINE);
    start = MAX_LINE;
  }
  from->size -= start;
  memmove(from->text, from->text + start, from->size);
  rw_line_writer_flush(&output->writer);
  if (from->size > 0) {
    hold_unfinished(output, from);
  }
}

static void write_log(rw_output *output, rw_output_source *source, const char *data, size_t size) {
  rw_rank rank = source->rank;
  rw_error error;
  if (rank != LAUNCHER && rw_log_file_write(&output->logs, &source->log, rank,
                                            source->restart_count, data, size, &error) != RW_OK) {
    rw_line_writer_say(&output->writer, error.message);
  }
}

static void set_excerpt_state(rw_output_source *source, int bit) {
  if (atomic_fetch_or(&source->excerpt_state, bit) == (EXCERPT_READY | EXCERPT_UNWANTED) - bit) {
    rw_excerpt_clear(&source->excerpt);
  }
}

static void make_excerpt(rw_output_source *source) {
  rw_rank rank = source->rank;
  if (source->tail != NULL && rank >= 0) {
    source->excerpt = rw_tail_excerpt(source->tail, rank, rw_now() - source->last_error_at);
  }
  free(source->tail);
  source->tail = NULL;
  set_excerpt_state(source, EXCERPT_READY);
}

static void end_stream(rw_output *output, stream *from) {
  rw_output_source *source = from->source;
  if (from->size > 0) {
    break_line(output, from, from->size);
    rw_line_writer_flush(&output->writer);
  }
  epoll_ctl(output->epoll, EPOLL_CTL_DEL, from->fd, NULL);
  close(from->fd);
  from->fd = -1;
  free(from->text);
  from->text = NULL;
  if (from->line.target == STDERR_FILENO) {
    make_excerpt(source);
  }
  if (source->streams[0].fd < 0 && source->streams[1].fd < 0) {
    /* A worker that printed nothing has a file too. */
    write_log(output, source, "", 0);
    rw_log_file_close(&source->log);
  }
}

/* Returns whether there may be more to read at once. */
static bool relay_some(rw_output *output, stream *from) {
  size_t held = from->size;
  ssize_t count = read(from->fd, from->text + held, MAX_LINE + 1 - held);
  if (count > 0) {
    if (from->line.target == STDERR_FILENO) {
      from->source->last_error_at = rw_now();
    }
    write_log(output, from->source, from->text + held, (size_t)count);
    from->size += (size_t)count;
    relay_lines(output, from, held == 0 ? 0 : held - 1);
  } else if (count == 0 || errno != EAGAIN) {
    end_stream(output, from);
  }
  return count > 0;
}

/* Shows the lines that are due, and returns the milliseconds until the next is, or -1. */
static int show_held_lines(rw_output *output) {
  for (stream *first = NULL; (first = TAILQ_FIRST(&output->held)) != NULL;) {
    rw_time due = first->show_at;
    rw_time left = due - rw_now();
    if (left > 0) {
      return (int)(left / RW_MILLISECOND) + 1;
    }
    /* The rest may have come while a slow reader held us up. */
    (void)relay_some(output, first);
    if (first->show_at == due) {
      show_unfinished(output, first);
    }
  }
  return -1;
}

static void *relay(void *argument) {
  rw_output *output = argument;
  /* A write past `ulimit -f` then fails, and does not kill the launcher. */
  sigset_t blocked;
  sigemptyset(&blocked);
  sigaddset(&blocked, SIGXFSZ);
  pthread_sigmask(SIG_BLOCK, &blocked, NULL);
  for (int timeout = -1; output->own->streams[1].fd >= 0; timeout = show_held_lines(output)) {
    struct epoll_event event;
    if (epoll_wait(output->epoll, &event, 1, timeout) == 1) {
      (void)relay_some(output, event.data.ptr);
    }
  }
  /* A pipe that was handed to a process outside the job may never end, so do not wait for that. */
  for (rw_output_source *source = output->sources; source != NULL; source = source->next) {
    for (stream *from = source->streams; from < source->streams + 2; from++) {
      while (from->fd >= 0 && relay_some(output, from)) {
      }
      if (from->fd >= 0) {
        end_stream(output, from);
      }
    }
  }
  return NULL;
}

static rw_status cannot_relay(int cause, rw_error *error) {
  rw_fail(error, RW_RESOURCE_EXHAUSTED, "cannot relay the workers' output: %s%s", strerror(cause),
          cause == EMFILE ? "; raise `ulimit -n`" : "");
  return RW_RESOURCE_EXHAUSTED;
}

static void free_source(rw_output_source *source) {
  for (stream *each = source->streams; each < source->streams + 2; each++) {
    if (each->fd >= 0) {
      close(each->fd);
    }
    free(each->text);
  }
  free(source->tail);
  rw_excerpt_clear(&source->excerpt);
  free(source);
}

/* Sets errno if it fails. The relay leaves the stream alone while `*fd` is open and unused. */
static bool open_stream(rw_output *output, stream *opened, int *fd) {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) {
    return false;
  }
  opened->fd = ends[0];
  *fd = ends[1];
  opened->text = malloc(MAX_LINE + 1);
  struct epoll_event event = {.events = EPOLLIN, .data.ptr = opened};
  return opened->text != NULL && fcntl(ends[0], F_SETFL, O_NONBLOCK) == 0 &&
         epoll_ctl(output->epoll, EPOLL_CTL_ADD, ends[0], &event) == 0;
}

rw_status rw_output_add(rw_output *output, rw_rank rank, int32_t restart_count, int fds[2],
                        rw_output_source **added, rw_error *error) {
  rw_output_source *source = RW_NEW(rw_output_source);
  *source = (rw_output_source){.next = output->sources,
                               .rank = rank,
                               .restart_count = restart_count,
                               .streams = {{source, .fd = -1, .line.target = STDOUT_FILENO},
                                           {source, .fd = -1, .line.target = STDERR_FILENO}},
                               .tail = rank == LAUNCHER ? NULL : rw_tail_create()};
  fds[0] = fds[1] = -1;
  if ((rank != LAUNCHER && !open_stream(output, &source->streams[0], &fds[0])) ||
      !open_stream(output, &source->streams[1], &fds[1])) {
    int cause = errno;
    /* The reading ends first, so that the relay sees no hang-up. */
    free_source(source);
    for (int i = 0; i < 2 && fds[i] >= 0; i++) {
      close(fds[i]);
    }
    return cannot_relay(cause, error);
  }
  output->sources = source;
  *added = source;
  return RW_OK;
}

void rw_output_set_rank(rw_output_source *source, rw_rank rank, int32_t restart_count) {
  /* In this order, since the relay reads the rank first. */
  source->restart_count = restart_count;
  source->rank = rank;
}

const rw_output_source *rw_output_find(const rw_output *output, rw_rank rank,
                                       int32_t restart_count) {
  for (const rw_output_source *each = output->sources; each != NULL; each = each->next) {
    if (each->rank == rank && each->restart_count == restart_count) {
      return (each->excerpt_state & EXCERPT_UNWANTED) == 0 ? each : NULL;
    }
  }
  return NULL;
}

const rw_excerpt *rw_output_excerpt(const rw_output_source *source) {
  return source->excerpt_state == EXCERPT_READY ? &source->excerpt : NULL;
}

void rw_output_supersede(rw_output_source *source) {
  if (source->restart_count > 0) {
    set_excerpt_state(source, EXCERPT_UNWANTED);
  }
}

void rw_output_destroy(rw_output *output) {
  for (rw_output_source *each = output->sources, *next = NULL; each != NULL; each = next) {
    next = each->next;
    free_source(each);
  }
  close(output->epoll);
  free(output->hidden_streams);
  free(output);
}

static rw_status start(rw_output *output, rw_error *error) {
  output->epoll = epoll_create1(EPOLL_CLOEXEC);
  if (output->epoll < 0) {
    return cannot_relay(errno, error);
  }
  int fds[2];
  RW_TRY(rw_output_add(output, LAUNCHER, 0, fds, &output->own, error));
  FILE *messages = fcntl(fds[1], F_SETFL, O_NONBLOCK) == 0 ? fdopen(fds[1], "w") : NULL;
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

rw_status rw_output_create(const rw_run_options *options, const rw_log_folder *logs,
                           rw_output **output, rw_error *error) {
  *output = RW_NEW(rw_output);
  size_t workers = (size_t)options->plan.workers;
  (*output)->workers = options->plan.workers;
  (*output)->hidden_streams = memcpy(gpr_zalloc(workers), options->hidden_streams, workers);
  (*output)->logs = *logs;
  TAILQ_INIT(&(*output)->held);
  rw_line_writer_init(&(*output)->writer);
  rw_status status = start(*output, error);
  if (status != RW_OK) {
    rw_output_destroy(*output);
  }
  return status;
}

void rw_output_close(rw_output *output) {
  FILE *messages = stderr;
  stderr = output->real_stderr;
  (void)fclose(messages);
}

bool rw_output_finish(rw_output *output, rw_time span) {
  /* Before glibc 2.31 a join can time out only by the wall clock, which may jump ahead. */
  for (rw_time deadline = rw_after(span); span > 0; span = deadline - rw_now()) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    rw_time end = (now.tv_sec * RW_SECOND) + now.tv_nsec + span;
    struct timespec until = {.tv_sec = end / RW_SECOND, .tv_nsec = end % RW_SECOND};
    if (pthread_timedjoin_np(output->thread, NULL, &until) == 0) {
      return true;
    }
  }
  return false;
}

bool rw_output_was_lost(const rw_output *output) {
  int failure = output->writer.failure[STDOUT_FILENO];
  return failure != 0 && failure != EPIPE && failure != EBADF;
}

bool rw_output_ends_with(const rw_output *output, const rw_output_source *source) {
  return is_shown(output, &source->streams[1]) &&
         source->excerpt.mark == output->lines - source->error_lines &&
         source->excerpt.followed_by <= FEW_LINES;
}
