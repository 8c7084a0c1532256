/* The type `Comm`. The library lets nobody use a communicator that is being renewed or destroyed,
 * so its users are counted here, under the GIL. */
#include <pthread.h>

#include "common/base/error.h"
#include "common/runtime/grpc_lifetime.h"
#include "python/native/gil.h"
#include "python/native/gpu.h"
#include "python/native/module.h"

/* How long a close or a renewal waits for the other users to finish. */
enum { USERS_WAIT_MS = 2000 };

typedef struct py_comm {
  PyObject ob_base;
  rw_comm *comm;
  py_agent *agent; /* which counts `comm` among its users, and so outlives it */
  size_t users;    /* calls in progress, and one while the handle is acquired */
  pthread_t holder;
  bool acquired;
  bool renewing;
  atomic_bool closed;
  bool abandoned; /* close has given up waiting, so the last user destroys it */
} py_comm;

static PyTypeObject *comm_type;

static void destroy(py_comm *self) {
  rw_comm *comm = self->comm;
  self->comm = NULL;
  PyThreadState *thread = PyEval_SaveThread();
  rw_comm_destroy(comm);
  PyEval_RestoreThread(thread);
  self->agent->users--;
}

static bool has_handle(const py_comm *self) {
  return self->acquired && pthread_equal(self->holder, pthread_self());
}

static bool begin_use(py_comm *self) {
  bool usable =
      py_check_not_forked() &&
      (!self->closed || py_fail_precondition("the communicator is closed: make a new one")) &&
      (!self->renewing ||
       py_fail_precondition("the communicator is being renewed: wait for renew()"));
  self->users += usable ? 1 : 0;
  return usable;
}

static void end_use(py_comm *self) {
  RW_ASSERT(self->users > 0);
  if (--self->users == 0 && self->abandoned) {
    destroy(self);
  }
}

/* Returns whether the users have become as few as `most`. */
static bool await_users(const py_comm *self, size_t most) {
  for (int waited = 0; self->users > most && waited < USERS_WAIT_MS; waited++) {
    py_sleep_briefly();
  }
  return self->users <= most;
}

/* A close ends this wait, and end_wait then reports that as the cause. */
static void begin_wait(py_comm *self, py_wait *wait) { py_wait_begin_until(wait, &self->closed); }

static bool end_wait(const py_comm *self, py_wait *wait, rw_status status) {
  if (status != RW_OK && self->closed) {
    status = rw_fail(&wait->error, RW_CANCELLED, "the communicator was closed during this wait");
  }
  return py_wait_end(wait, status);
}

static PyObject *finish_use(py_comm *self, py_wait *wait, rw_status status) {
  bool done = end_wait(self, wait, status);
  end_use(self);
  return done ? Py_NewRef(Py_None) : NULL;
}

static PyObject *rank_size_device(const rw_comm *comm) {
  return Py_BuildValue("iii", rw_comm_rank(comm), rw_comm_size(comm), rw_comm_device(comm));
}

static PyObject *agent_comm(py_agent *agent, PyObject *arguments) {
  rw_ring ring;
  int device = 0;
  double timeout = 0;
  if (!PyArg_ParseTuple(arguments, "O&id", py_to_ring, &ring, &device, &timeout)) {
    return NULL;
  }
  py_comm *self = (py_comm *)PyType_GenericAlloc(comm_type, 0);
  if (self == NULL) {
    return NULL;
  }
  self->agent = (py_agent *)Py_NewRef((PyObject *)agent->job);
  agent->job->users++;
  py_wait wait;
  if (py_wait_begin(&wait, agent) &&
      py_wait_end(&wait,
                  rw_comm_create(agent->agent, ring, device, timeout, &self->comm, &wait.error))) {
    return Py_BuildValue("NN", self, rank_size_device(self->comm));
  }
  if (self->comm != NULL) { /* Ctrl-C came as it succeeded */
    destroy(self);
  } else {
    agent->job->users--;
  }
  Py_DECREF((PyObject *)self);
  return NULL;
}

/* A communicator that was never closed is left open: the process is exiting, or is a forked child.
 */
static void comm_free(py_comm *self) {
  if (self->comm == NULL) {
    Py_XDECREF((PyObject *)self->agent);
  }
  py_free_object((PyObject *)self);
}

static PyObject *comm_close(py_comm *self, PyObject *Py_UNUSED(unused)) {
  if (rw_is_forked_child() || atomic_exchange(&self->closed, true)) {
    Py_RETURN_NONE;
  }
  if (has_handle(self) || !await_users(self, 0)) {
    self->abandoned = true;
    Py_RETURN_NONE;
  }
  py_wait wait;
  py_wait_begin_until(&wait, NULL);
  rw_comm_destroy(self->comm);
  bool done = py_wait_end(&wait, RW_OK);
  self->comm = NULL;
  self->agent->users--;
  return done ? Py_NewRef(Py_None) : NULL;
}

static PyObject *comm_renew(py_comm *self, PyObject *arguments) {
  double timeout = 0;
  if (!PyArg_ParseTuple(arguments, "d", &timeout) || !begin_use(self)) {
    return NULL;
  }
  self->renewing = true;
  bool done =
      (!has_handle(self) && await_users(self, 1)) ||
      py_fail_precondition(
          "cannot renew a communicator that is in use: release its handle and end its waits");
  if (done) {
    py_wait wait;
    begin_wait(self, &wait);
    done = end_wait(self, &wait, rw_comm_renew(self->comm, timeout, &wait.error));
  }
  PyObject *place = done ? rank_size_device(self->comm) : NULL;
  self->renewing = false;
  end_use(self);
  return place;
}

/* If it succeeds, its use lasts until comm_release. */
static PyObject *comm_acquire(py_comm *self, PyObject *Py_UNUSED(unused)) {
  if (!begin_use(self)) {
    return NULL;
  }
  struct ncclComm *handle = NULL;
  py_wait wait;
  begin_wait(self, &wait);
  rw_status status = rw_comm_acquire(self->comm, &handle, &wait.error);
  PyObject *address = end_wait(self, &wait, status) ? PyLong_FromVoidPtr(handle) : NULL;
  if (address == NULL) {
    if (status == RW_OK) { /* nothing was started, so this does not wait */
      status = rw_comm_release(self->comm, RW_DEFAULT_TIMEOUT, &wait.error);
      (void)status;
    }
    end_use(self);
    return NULL;
  }
  self->acquired = true;
  self->holder = pthread_self();
  return address;
}

static PyObject *comm_release(py_comm *self, PyObject *arguments) {
  double timeout = 0;
  if (!PyArg_ParseTuple(arguments, "d", &timeout) || !py_check_not_forked()) {
    return NULL;
  }
  self->acquired = false;
  py_wait wait;
  begin_wait(self, &wait);
  return finish_use(self, &wait, rw_comm_release(self->comm, timeout, &wait.error));
}

static PyObject *comm_wait(py_comm *self, PyObject *arguments) {
  struct CUstream_st *stream = NULL;
  double timeout = 0;
  if (!PyArg_ParseTuple(arguments, "O&d", py_to_pointer, &stream, &timeout) || !begin_use(self)) {
    return NULL;
  }
  py_wait wait;
  begin_wait(self, &wait);
  return finish_use(self, &wait, rw_comm_wait(self->comm, stream, timeout, &wait.error));
}

static PyObject *comm_check(py_comm *self, PyObject *Py_UNUSED(unused)) {
  if (!begin_use(self)) {
    return NULL;
  }
  py_wait wait;
  begin_wait(self, &wait);
  return finish_use(self, &wait, rw_comm_check(self->comm, &wait.error));
}

bool py_comm_init(PyObject *module) {
  static PyMethodDef methods[] = {
      METHOD("acquire", comm_acquire, METH_NOARGS),
      METHOD("release", comm_release, METH_VARARGS),
      METHOD("wait", comm_wait, METH_VARARGS),
      METHOD("check", comm_check, METH_NOARGS),
      METHOD("renew", comm_renew, METH_VARARGS),
      METHOD("close", comm_close, METH_NOARGS),
      {0},
  };
  static PyType_Slot slots[] = {{Py_tp_dealloc, comm_free}, {Py_tp_methods, methods}, {0}};
  static PyType_Spec spec = {"rankwire._native.Comm", sizeof(py_comm), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  static PyMethodDef agent_methods[] = {METHOD("comm", agent_comm, METH_VARARGS), {0}};
  return py_add_type(module, &spec, &comm_type) && py_agent_add_methods(agent_methods);
}
