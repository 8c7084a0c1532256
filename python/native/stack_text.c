/* Reverses, filters, orders and bounds the threads' stacks, so that like workers give like text. */
#include "python/native/stack_text.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"

enum { MAIN_LIMIT = 256 * 1024 };

static const char frame_start[] = "  File \"";

typedef struct thread_stack {
  const char *heading;
  char **lines; /* the most recent call first */
  size_t count;
  bool is_main;
} thread_stack;

static bool starts_with(const char *text, const char *start) {
  return strncmp(text, start, strlen(start)) == 0;
}

static bool is_in(const char *line, const char *folder) {
  const char *path = starts_with(line, frame_start) ? line + strlen(frame_start) : "";
  const char *rest = starts_with(path, folder) ? path + strlen(folder) : "";
  return rest[0] == '/' && !starts_with(rest, "/site-packages/") &&
         !starts_with(rest, "/dist-packages/");
}

/* A thread that runs no Python, or one of a pool or of this package that waits for work. */
static bool is_idle(const thread_stack *thread, const py_stack_layout *layout) {
  static const char *const waits[] = {" wait", " select", " _worker", " _run", " _monitor"};
  if (thread->count == 0) {
    return true;
  }
  /* A handler's thread has no frames but those of its call. */
  bool idle = strstr(thread->lines[thread->count - 1], " in _bootstrap") != NULL;
  for (size_t i = 0; idle && i < thread->count; i++) {
    idle = is_in(thread->lines[i], layout->standard_library) ||
           is_in(thread->lines[i], layout->package);
  }
  for (size_t i = 0; idle && i < RW_COUNT(waits); i++) {
    if (strcmp(strrchr(thread->lines[0], ' '), waits[i]) == 0) {
      return true;
    }
  }
  return false;
}

static int compare(const void *left, const void *right) {
  const thread_stack *a = left;
  const thread_stack *b = right;
  int order = (int)a->is_main - (int)b->is_main;
  for (size_t i = 0; order == 0 && i < RW_MIN(a->count, b->count); i++) {
    order = strcmp(a->lines[i], b->lines[i]);
  }
  return order != 0 ? order : (a->count > b->count) - (a->count < b->count);
}

static void print_heading(FILE *out, const thread_stack *thread) {
  const char *name = strchr(thread->heading, '[');
  const char *end = strrchr(thread->heading, ']');
  if (thread->is_main) {
    (void)fputs("Main thread:\n", out);
  } else if (name != NULL && end > name) {
    (void)fprintf(out, "Thread \"%.*s\":\n", (int)RW_MIN(end - name - 1, 200), name + 1);
  } else {
    (void)fputs("Thread:\n", out);
  }
}

/* Its oldest calls are left out if it does not fit in `room`. */
static void print_thread(FILE *out, const thread_stack *thread, size_t room) {
  print_heading(out, thread);
  size_t count = 0;
  for (size_t size = 0; count < thread->count; count++) {
    bool repeats = count > 0 && strcmp(thread->lines[count], thread->lines[count - 1]) == 0;
    size += repeats ? 0 : strlen(thread->lines[count]);
    if (size > room) {
      (void)fputs("  ...\n", out);
      break;
    }
  }
  while (count > 0) {
    const char *line = thread->lines[--count];
    size_t times = 1;
    for (; count > 0 && strcmp(thread->lines[count - 1], line) == 0; count--) {
      times++;
    }
    (void)fprintf(out, times > 1 ? "%s (%zu times)\n" : "%s\n", line, times);
  }
}

/* Returns how many threads it has put in `threads`, whose lines are in `lines`. */
static size_t parse(char *dump, unsigned long main_thread, char **lines, thread_stack *threads) {
  size_t count = 0;
  for (char *line = NULL; (line = strsep(&dump, "\n")) != NULL;) {
    if (starts_with(line, "Thread 0x")) {
      bool is_main = strtoul(line + strlen("Thread "), NULL, 16) == main_thread;
      threads[count++] = (thread_stack){line, lines, .is_main = is_main};
    } else if (count > 0 && (starts_with(line, frame_start) || strcmp(line, "  ...") == 0)) {
      *lines++ = line;
      threads[count - 1].count++;
    }
  }
  return count;
}

static void print_threads(FILE *out, const thread_stack *threads, size_t count,
                          const py_stack_layout *layout, size_t limit) {
  size_t left_out = 0;
  const thread_stack *each = threads;
  for (; each < threads + count && !each->is_main; each++) {
    size_t used = (size_t)ftell(out);
    if (!is_idle(each, layout) && used < limit) {
      print_thread(out, each, limit - used);
    } else {
      left_out += !is_idle(each, layout);
    }
  }
  if (left_out > 0) {
    (void)fprintf(out, "Threads that are left out, for lack of room: %zu\n", left_out);
  }
  if (each < threads + count) {
    print_thread(out, each, MAIN_LIMIT);
  } else {
    (void)fputs("The main thread has ended, or its stack could not be read.\n", out);
  }
}

char *py_stack_text(char *dump, const py_stack_layout *layout, const char *preface, size_t limit) {
  size_t most = 1;
  for (const char *at = dump; *at != '\0'; at++) {
    most += *at == '\n';
  }
  char **lines = (char **)calloc(most, sizeof *lines);
  thread_stack *threads = calloc(most, sizeof *threads);
  char *text = NULL;
  size_t size = 0;
  FILE *out = lines != NULL && threads != NULL ? open_memstream(&text, &size) : NULL;
  if (out != NULL) {
    size_t count = parse(dump, layout->main_thread, lines, threads);
    qsort(threads, count, sizeof *threads, compare);
    (void)fputs(preface, out);
    print_threads(out, threads, count, layout, limit);
    (void)fclose(out);
  }
  free((void *)lines);
  free(threads);
  return text;
}
