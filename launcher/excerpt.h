/* The last lines of a worker's standard error, and the part of them that says why it failed. */
#pragma once

#include <rankwire/worker_table.h>
#include <stdbool.h>

#include "common/base/clock.h"

/* A heading and the lines below it, each cleaned. Start from zeros. */
typedef struct rw_excerpt {
  char *lines; /* an argz vector */
  size_t size;
  int count;
  bool is_traceback;
  /* To tell whether it still ends the launcher's output: the `mark` of its first line, and the
   * number of the worker's own lines after its last. */
  uint64_t mark;
  int followed_by;
} rw_excerpt;

/* Cleans and appends a line, unless the excerpt has as many as one may have. */
void rw_excerpt_add(rw_excerpt *excerpt, const char *line);
/* The line after `line`, or the first after NULL; NULL at the end. */
const char *rw_excerpt_next(const rw_excerpt *excerpt, const char *line);
void rw_excerpt_print(const rw_excerpt *excerpt);
void rw_excerpt_clear(rw_excerpt *excerpt);

/* Release it with free(). NULL if memory ran out. */
typedef struct rw_tail rw_tail;
rw_tail *rw_tail_create(void);

/* `line` includes its end, if it has one. After a lone carriage return the next replaces it. */
void rw_tail_add(rw_tail *tail, const char *line, size_t size, uint64_t mark);

/* The last traceback with those that it is chained to, or else the last lines; empty if there are
 * none. `silence` is the time from the last line to the worker's end. */
rw_excerpt rw_tail_excerpt(rw_tail *tail, rw_rank rank, rw_time silence);
