/* The type `Agent`, to which other files add methods. */
#pragma once

#include "python/native/cpython.h"

typedef struct py_agent {
  PyObject ob_base;
  rw_agent *agent;
  /* Itself; or for the handle of a named group, a reference to the one that has the fields below.
   */
  struct py_agent *job;
  PyObject *callbacks; /* a list of those that the library holds for the agent's life */
  size_t users;        /* waits in progress and open communicators, which `close` waits for */
  bool closed;
} py_agent;

/* Fails once it is closed, and in a forked child. */
bool py_agent_check(const py_agent *self);
bool py_agent_add_methods(PyMethodDef *methods);
