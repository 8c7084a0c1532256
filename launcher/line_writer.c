/* Batches lines for the launcher's two streams, and ends an unfinished one before another. */
#include "launcher/line_writer.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "common/base/error.h"
#include "common/base/text.h"

int rw_write_all(int fd, const char *data, size_t size) {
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

void rw_line_writer_init(rw_line_writer *writer) {
  struct stat out;
  struct stat err;
  writer->merged = fstat(STDOUT_FILENO, &out) == 0 && fstat(STDERR_FILENO, &err) == 0 &&
                   out.st_dev == err.st_dev && out.st_ino == err.st_ino;
}

static rw_line **cursor_of(rw_line_writer *writer, int target) {
  return &writer->unfinished[writer->merged ? STDERR_FILENO : target];
}

void rw_line_writer_say(rw_line_writer *writer, const char *message) {
  rw_text_line cleaned;
  rw_text_clean(cleaned.text, sizeof cleaned.text, message);
  rw_line **cursor = cursor_of(writer, STDERR_FILENO);
  dprintf(STDERR_FILENO, "%srankwire: %s\n", *cursor != NULL ? "\n" : "", cleaned.text);
  *cursor = NULL;
}

void rw_line_writer_flush(rw_line_writer *writer) {
  int target = writer->batch_target;
  if (writer->batched > 0 && writer->failure[target] == 0) {
    writer->failure[target] = rw_write_all(target, writer->batch, writer->batched);
    if (writer->failure[target] != 0 && target == STDOUT_FILENO) {
      rw_error error =
          rw_error_of(RW_UNAVAILABLE, "cannot write to standard output: %s; the job goes on",
                      strerror(writer->failure[target]));
      rw_line_writer_say(writer, error.message);
    }
  }
  writer->batched = 0;
}

static void append(rw_line_writer *writer, int target, const char *data, size_t size) {
  if (target != writer->batch_target) {
    rw_line_writer_flush(writer);
    writer->batch_target = target;
  }
  while (size > 0) {
    size_t taken = RW_MIN(size, sizeof writer->batch - writer->batched);
    memcpy(writer->batch + writer->batched, data, taken);
    writer->batched += taken;
    data += taken;
    size -= taken;
    if (writer->batched == sizeof writer->batch) {
      rw_line_writer_flush(writer);
    }
  }
}

static bool is_only_line_end(const char *text, size_t size) {
  while (size > 0 && (text[size - 1] == '\n' || text[size - 1] == '\r')) {
    size--;
  }
  return size == 0;
}

void rw_line_writer_put(rw_line_writer *writer, rw_line *line, const char *prefix, const char *text,
                        size_t size, bool ended) {
  rw_line **cursor = cursor_of(writer, line->target);
  if (*cursor == line) {
    append(writer, line->target, text + line->shown, size - line->shown);
    *cursor = ended ? NULL : line;
  } else if (line->shown == 0 || !is_only_line_end(text + line->shown, size - line->shown)) {
    if (*cursor != NULL) {
      append(writer, (*cursor)->target, "\n", 1);
    }
    append(writer, line->target, prefix, strlen(prefix));
    append(writer, line->target, text, size);
    *cursor = ended ? NULL : line;
  }
  line->shown = ended ? 0 : size;
}

void rw_line_writer_break(rw_line_writer *writer, rw_line *line, const char *prefix,
                          const char *text, size_t size) {
  rw_line_writer_put(writer, line, prefix, text, size, false);
  rw_line **cursor = cursor_of(writer, line->target);
  if (*cursor == line) {
    append(writer, line->target, "\n", 1);
    *cursor = NULL;
  }
  line->shown = 0;
}
