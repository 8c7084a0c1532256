/* Taking the GIL on the library's threads, and releasing it on Python's. */
#include <stdatomic.h>
#include <unistd.h>

#include "common/rpc/pool.h"
#include "common/rpc/runtime.h"
#include "python/native/native.h"

static atomic_bool retired;
static atomic_int entering;

static _Thread_local bool has_thread_state;

static void drop_thread_state(void) {
  PyGILState_STATE state = PyGILState_UNLOCKED;
  if (py_enter(&state)) {
    /* While the state is still held: a destructor that takes the GIL, as a tensor's does, would
     * otherwise free it a second time. */
    PyThreadState_Clear(PyThreadState_Get());
    PyGILState_Release(PyGILState_LOCKED);
    PyGILState_Release(state);
  }
}

bool py_enter(PyGILState_STATE *state) {
  entering++;
  bool open = !retired;
  if (open) {
    *state = PyGILState_Ensure();
  }
  entering--;
  /* A second hold keeps the thread's state, and so its threading.local, from one call to the next.
   */
  if (open && !has_thread_state) {
    has_thread_state = true;
    PyGILState_Ensure();
    rw_pool_at_thread_end(drop_thread_state);
  }
  return open;
}

void py_leave(PyGILState_STATE state) {
  py_release_pins();
  PyGILState_Release(state);
}

/* A thread that asks a finalized interpreter for the GIL crashes. One that already has a thread
 * state is stopped, as a daemon thread is. */
PyObject *py_retire(PyObject *module, PyObject *unused) {
  (void)module;
  (void)unused;
  retired = true;
  PyThreadState *thread = PyEval_SaveThread();
  while (entering > 0 && !rw_runtime_forked()) {
    usleep(100);
  }
  PyEval_RestoreThread(thread);
  Py_RETURN_NONE;
}

static bool should_end(rw_interrupt *interrupt) {
  py_wait *wait = (py_wait *)interrupt;
  if (wait->hears_signals) {
    PyEval_RestoreThread(wait->thread);
    py_release_pins();
    wait->raised = PyErr_CheckSignals() != 0;
    wait->thread = PyEval_SaveThread();
  }
  return wait->raised || (wait->stop != NULL && *wait->stop);
}

static void begin(py_wait *wait, py_agent *agent, const atomic_bool *stop) {
  wait->agent = agent;
  wait->stop = stop;
  wait->raised = false;
  /* Only the main thread runs signal handlers. Another must not ask for the GIL in the middle of a
   * wait, since an exiting interpreter would stop it there. */
  wait->hears_signals = gettid() == getpid();
  if (wait->hears_signals || stop != NULL) {
    rw_interrupt_push(&wait->interrupt, should_end);
  }
  wait->thread = PyEval_SaveThread();
}

bool py_wait_begin(py_wait *wait, py_agent *agent) {
  if (agent != NULL) {
    if (!py_agent_check(agent)) {
      return false;
    }
    agent->waits++;
  }
  begin(wait, agent, NULL);
  return true;
}

void py_wait_begin_until(py_wait *wait, const atomic_bool *stop) { begin(wait, NULL, stop); }

bool py_wait_end(py_wait *wait, rw_status status) {
  PyEval_RestoreThread(wait->thread);
  if (wait->agent != NULL) {
    wait->agent->waits--;
  }
  if ((wait->hears_signals || wait->stop != NULL) && rw_interrupt_pop(&wait->interrupt) &&
      wait->raised) {
    return false;
  }
  py_release_pins();
  if (status != RW_OK) {
    py_raise(&wait->error);
  }
  return status == RW_OK;
}
