/* Turns the stacks of all threads, as faulthandler writes them, into the text that people read. */
#pragma once

#include <limits.h>
#include <stddef.h>

typedef struct py_stack_layout {
  unsigned long main_thread;
  char standard_library[PATH_MAX];
  char package[PATH_MAX];
} py_stack_layout;

/* As rw_stack_fn, after the line or lines of `preface`. It changes `dump`, and needs no GIL. */
char *py_stack_text(char *dump, const py_stack_layout *layout, const char *preface, size_t limit);
