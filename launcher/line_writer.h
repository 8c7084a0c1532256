/* Writes the lines of many pipes to the launcher's standard output and standard error, so that no
 * two share a line, even if one is shown before its end. For the relay's thread only. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <unistd.h>

#include "common/base/memory.h"

/* One pipe's current line. */
typedef struct rw_line {
  int target;   /* STDOUT_FILENO or STDERR_FILENO */
  size_t shown; /* bytes that were written before its end came */
} rw_line;

typedef struct rw_line_writer {
  bool merged; /* both targets are one file or terminal */
  /* By target, the line that the cursor is in. If they are merged, only standard error's counts. */
  rw_line *unfinished[STDERR_FILENO + 1];
  int failure[STDERR_FILENO + 1]; /* errno, by target */
  int batch_target;
  size_t batched;
  char batch[64 * RW_KIB];
} rw_line_writer;

void rw_line_writer_init(rw_line_writer *writer);

/* `text` is the line from its start, as far as it is known. If `ended`, the next call is for a new
 * line. A line that another has interrupted is written again from its start when it goes on, so
 * that it stands whole in the output. */
void rw_line_writer_put(rw_line_writer *writer, rw_line *line, const char *prefix, const char *text,
                        size_t size, bool ended);
/* Ends a line whose text has no end of its own. */
void rw_line_writer_break(rw_line_writer *writer, rw_line *line, const char *prefix,
                          const char *text, size_t size);
void rw_line_writer_flush(rw_line_writer *writer);

/* Writes "rankwire: MESSAGE", cleaned, to standard error at once. */
void rw_line_writer_say(rw_line_writer *writer, const char *message);

/* Writes all of it, even to a descriptor that does not block. Returns 0 or errno. */
int rw_write_all(int fd, const char *data, size_t size);
