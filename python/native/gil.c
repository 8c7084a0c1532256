/* The GIL and thread states of the library's threads, and waits that run signal handlers. */
#include "python/native/gil.h"

#include <pthread.h>
#include <unistd.h>

#include "common/base/thread.h"
#include "common/runtime/grpc_lifetime.h"
#include "common/threads/pool.h"
#include "python/native/buffers.h"
#include "python/native/module.h"

static atomic_bool callbacks_stopped;
static atomic_int entering; /* threads that are waiting for the GIL in py_enter */

static _Thread_local bool has_thread_state;
static _Thread_local enum { ROLE_UNKNOWN, ROLE_MAIN, ROLE_OTHER } role;
static _Thread_local py_wait *lazy_wait;

static void forget_role(void) { role = ROLE_UNKNOWN; }

static bool is_main_thread(void) {
  if (role == ROLE_UNKNOWN) {
    role = rw_thread_id() == getpid() ? ROLE_MAIN : ROLE_OTHER;
  }
  return role == ROLE_MAIN;
}

static void release_gil(void) { PyGILState_Release(PyGILState_UNLOCKED); }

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
  RW_ASSERT_NO_LOCKS();
  if (rw_pool_keep(NULL)) {
    if (!callbacks_stopped) {
      *state = PyGILState_UNLOCKED;
      return true;
    }
    release_gil();
  }
  entering++;
  bool open = !callbacks_stopped;
  if (open) {
    *state = PyGILState_Ensure();
  }
  entering--;
  /* A second Ensure keeps the thread's state, and so its threading.local, between calls. */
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

void py_leave_task(PyGILState_STATE state) {
  py_release_pins();
  if (state == PyGILState_UNLOCKED) {
    rw_pool_keep(release_gil);
  } else {
    PyGILState_Release(state);
  }
}

void py_sleep_briefly(void) {
  PyThreadState *thread = PyEval_SaveThread();
  usleep(1000);
  PyEval_RestoreThread(thread);
}

/* A thread that asks a finalized interpreter for the GIL crashes. One that already has a thread
 * state is stopped, as a daemon thread is. */
static PyObject *stop_callbacks(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
  callbacks_stopped = true;
  while (entering > 0 && !rw_is_forked_child()) {
    py_sleep_briefly();
  }
  Py_RETURN_NONE;
}

static PyObject *run_blocking(PyObject *Py_UNUSED(module), PyObject *wait) {
  rw_pool_begin_blocking();
  PyObject *result = PyObject_CallNoArgs(wait);
  rw_pool_end_blocking();
  return result;
}

/* A lazy wait that has yet to block still has it. */
static void take_gil_back(const py_wait *wait) {
  if (wait->thread != NULL) {
    PyEval_RestoreThread(wait->thread);
  } else {
    rw_pool_keep(NULL);
  }
}

static bool should_end(rw_interrupt *interrupt) {
  py_wait *wait = (py_wait *)interrupt;
  if (wait->checks_signals) {
    RW_ASSERT_NO_LOCKS();
    take_gil_back(wait);
    py_release_pins();
    wait->raised = PyErr_CheckSignals() != 0;
    wait->thread = PyEval_SaveThread();
  }
  return wait->raised || (wait->stop != NULL && *wait->stop);
}

static bool begin(py_wait *wait, py_agent *agent, const atomic_bool *stop) {
  if (agent != NULL) {
    if (!py_agent_check(agent)) {
      return false;
    }
    agent = agent->job;
    agent->users++;
  }
  wait->agent = agent;
  wait->stop = stop;
  wait->raised = false;
  /* Only the main thread runs signal handlers. Another must not ask for the GIL in the middle of a
   * wait, since an exiting interpreter would stop it there. */
  wait->checks_signals = is_main_thread();
  if (wait->checks_signals || stop != NULL) {
    rw_interrupt_push(&wait->interrupt, should_end);
  }
  wait->thread = NULL;
  return true;
}

bool py_wait_begin(py_wait *wait, py_agent *agent) {
  if (!begin(wait, agent, NULL)) {
    return false;
  }
  wait->thread = PyEval_SaveThread();
  return true;
}

static void release_for_lazy_wait(void) { lazy_wait->thread = PyEval_SaveThread(); }

bool py_wait_begin_lazily(py_wait *wait, py_agent *agent) {
  if (!begin(wait, agent, NULL)) {
    return false;
  }
  lazy_wait = wait;
  rw_pool_keep(release_for_lazy_wait);
  return true;
}

void py_wait_begin_until(py_wait *wait, const atomic_bool *stop) {
  begin(wait, NULL, stop);
  wait->thread = PyEval_SaveThread();
}

bool py_wait_end(py_wait *wait, rw_status status) {
  take_gil_back(wait);
  if (wait->agent != NULL) {
    RW_ASSERT(wait->agent->users > 0);
    wait->agent->users--;
  }
  if ((wait->checks_signals || wait->stop != NULL) && rw_interrupt_pop(&wait->interrupt) &&
      wait->raised) {
    return false;
  }
  py_release_pins();
  if (status != RW_OK) {
    py_raise(&wait->error);
  }
  return status == RW_OK;
}

bool py_gil_init(PyObject *module) {
  static PyMethodDef functions[] = {
      METHOD("stop_callbacks", stop_callbacks, METH_NOARGS),
      METHOD("run_blocking", run_blocking, METH_O),
      {0},
  };
  pthread_atfork(NULL, NULL, forget_role);
  return PyModule_AddFunctions(module, functions) == 0;
}
