/* Taking the GIL on the library's threads, and releasing it while a Python thread waits. */
#pragma once

#include <stdatomic.h>

#include "common/threads/interrupt.h"
#include "python/native/agent.h"

/* Takes the GIL on one of the library's threads. Returns false if the interpreter is exiting. */
bool py_enter(PyGILState_STATE *state);
void py_leave(PyGILState_STATE state);
/* As py_leave at the end of a pool's task: the GIL is kept for the next task on this thread. */
void py_leave_task(PyGILState_STATE state);

/* Lets other threads run for a millisecond. */
void py_sleep_briefly(void);

/* A call into the library that runs without the GIL, and that Ctrl-C ends. */
typedef struct py_wait {
  rw_interrupt interrupt;
  PyThreadState *thread; /* NULL while it has the GIL */
  py_agent *agent;
  const atomic_bool *stop;
  bool checks_signals;
  bool raised; /* by a signal handler */
  rw_error error;
} py_wait;

/* `agent` may be NULL. It is not closed meanwhile, and this fails if it has been. */
bool py_wait_begin(py_wait *wait, py_agent *agent);
/* For brief work that seldom blocks: the GIL is released only if it does. */
bool py_wait_begin_lazily(py_wait *wait, py_agent *agent);
/* The wait also ends, as at its deadline, once `stop` is set. That may be NULL. */
void py_wait_begin_until(py_wait *wait, const atomic_bool *stop);
/* Takes the GIL back. Fails unless `status` is RW_OK and no signal handler has raised. */
bool py_wait_end(py_wait *wait, rw_status status);
