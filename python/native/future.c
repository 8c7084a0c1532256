/* Reading replies, and the type `Pending`: the part of `rankwire.Future` that suffices for a call
 * which is only waited for, and succeeds. Any other use makes the future "watched", and _future.py
 * then holds its outcome. */
#include "python/native/future.h"

#include <sys/queue.h>

#include "client/client.h"
#include "common/base/assert.h"
#include "common/base/error.h"
#include "common/threads/pool.h"
#include "python/native/buffers.h"
#include "python/native/gil.h"
#include "python/native/hooks.h"
#include "python/native/module.h"
#include "python/native/pickles.h"
#include "python/native/waits.h"

typedef struct pending {
  PyObject ob_base;
  rw_future *future;
  py_reply_reader reader;
  PyObject *result; /* NULL unless it was read before the future was watched */
  int waiters;      /* threads that use `future` without the GIL */
  bool claimed;     /* a thread has begun to read the reply */
  bool watched;
  bool notified;            /* on_reply is to run, or has */
  LIST_ENTRY(pending) link; /* until it is claimed */
} pending;

static LIST_HEAD(, pending) unclaimed;

/* A callee keeps the remote references in a reply for as long as its call's number is here. */
static PyObject *awaited;
static long long last_number;

bool py_reply_reader_await(py_reply_reader *reader) {
  reader->number = PyLong_FromLongLong((2 * ++last_number) + py_main_is_interactive());
  return reader->number != NULL && PySet_Add(awaited, reader->number) == 0;
}

void py_reply_reader_clear(py_reply_reader *reader) {
  Py_CLEAR(reader->decode);
  if (reader->number != NULL) {
    PySet_Discard(awaited, reader->number);
    Py_CLEAR(reader->number);
  }
  Py_CLEAR(reader->pins);
}

PyObject *py_read_reply(const py_reply_reader *reader, rw_buffer *reply, const rw_error *error) {
  if (error != NULL) {
    return py_raise(error);
  }
  if (reader->decode == NULL) {
    return py_load_result(reply);
  }
  return PyObject_CallFunction(reader->decode, "(N)", py_segments(reply));
}

static void on_reply(rw_buffer *reply, const rw_error *error, void *context);

/* Has on_reply run when the call completes. Returns false if it is too late for that. */
static bool notify(pending *self) {
  if (!self->notified && rw_future_notify(self->future, on_reply, self)) {
    self->notified = true;
    Py_INCREF((PyObject *)self); /* for on_reply, which needs the GIL */
  }
  return self->notified;
}

PyObject *py_future_new(rw_future *future, py_reply_reader *reader) {
  pending *self = (pending *)PyType_GenericAlloc((PyTypeObject *)py_hooks.Future, 0);
  if (self == NULL) {
    rw_future_release(future);
    return NULL;
  }
  LIST_INSERT_HEAD(&unclaimed, self, link);
  self->future = future;
  self->reader = *reader;
  *reader = (py_reply_reader){0};
  /* The pins must last as long as the call, whether the future is dropped or never read. */
  if (self->reader.pins != NULL && !notify(self)) {
    Py_CLEAR(self->reader.pins);
  }
  return (PyObject *)self;
}

static int pending_traverse(pending *self, visitproc visit, void *arg) {
  Py_VISIT(Py_TYPE((PyObject *)self));
  Py_VISIT(self->result);
  return 0;
}

static int pending_clear(pending *self) {
  Py_CLEAR(self->result);
  return 0;
}

static void pending_free(pending *self) {
  PyTypeObject *type = Py_TYPE((PyObject *)self);
  PyObject_GC_UnTrack(self);
  if (!self->claimed) {
    LIST_REMOVE(self, link);
  }
  rw_future_release(self->future);
  py_reply_reader_clear(&self->reader);
  pending_clear(self);
  PyObject_GC_Del(self);
  Py_DECREF((PyObject *)type);
}

/* Gives _future.py the result, or if that is NULL, the exception that is set. */
static bool publish(pending *self, PyObject *result) {
  PyObject *returned =
      result != NULL ? PyObject_CallMethod((PyObject *)self, "set_result", "(O)", result)
                     : PyObject_CallMethod((PyObject *)self, "_fail", "(N)", py_take_exception());
  Py_XDECREF(returned);
  return returned != NULL;
}

/* A future that is kept must not keep the reply's memory too. */
static void drop_reply(pending *self) {
  if (self->claimed && self->waiters == 0) {
    rw_future_release(self->future);
    self->future = NULL;
  }
}

/* Reads the reply of a call that has completed, unless another thread has begun to. */
static bool read_reply(pending *self) {
  if (self->claimed) {
    return true;
  }
  RW_ASSERT(self->future != NULL);
  self->claimed = true;
  LIST_REMOVE(self, link);
  py_release_pins();
  rw_buffer *reply = NULL;
  rw_error error;
  rw_status status = rw_future_result(self->future, &reply, &error);
  drop_reply(self);
  PyObject *result = py_read_reply(&self->reader, reply, status == RW_OK ? NULL : &error);
  rw_buffer_unref(reply);
  py_reply_reader_clear(&self->reader);
  if (result != NULL && !self->watched) {
    self->result = result;
    return true;
  }
  bool published = publish(self, result);
  Py_XDECREF(result);
  return published;
}

static void on_reply(rw_buffer *Py_UNUSED(reply), const rw_error *Py_UNUSED(error), void *context) {
  PyGILState_STATE state;
  if (py_enter(&state)) {
    if (!read_reply(context)) {
      PyErr_WriteUnraisable(context);
    }
    Py_DECREF((PyObject *)context);
    py_leave_task(state);
  }
}

static bool has_completed(const pending *self) {
  return self->claimed || rw_future_wait(self->future, 0);
}

static bool is_among(const pending *self, PyObject *numbers) {
  return numbers == Py_None ||
         (self->reader.number != NULL && PySet_Contains(numbers, self->reader.number) == 1);
}

static PyObject *read_replies(PyObject *Py_UNUSED(module), PyObject *arguments) {
  PyObject *numbers = Py_None;
  if (!PyArg_ParseTuple(arguments, "|O", &numbers)) {
    return NULL;
  }
  /* Collected first, since reading a reply runs code that may change `unclaimed`. */
  PyObject *completed = PyList_New(0);
  bool ok = completed != NULL;
  for (pending *each = LIST_FIRST(&unclaimed); ok && each != NULL; each = LIST_NEXT(each, link)) {
    bool wanted = Py_REFCNT((PyObject *)each) > 0 && is_among(each, numbers) && has_completed(each);
    ok = !wanted || PyList_Append(completed, (PyObject *)each) == 0;
  }
  for (Py_ssize_t i = 0; ok && i < PyList_Size(completed); i++) {
    ok = read_reply((pending *)PyList_GetItem(completed, i));
  }
  Py_XDECREF(completed);
  return ok ? Py_NewRef(Py_None) : NULL;
}

static PyObject *pending_waiting(pending *self, PyObject *Py_UNUSED(unused)) {
  char worker[RW_MAX_NAME + 1];
  rw_wait wait = {0};
  return py_wait_object(
      has_completed(self) ? NULL : rw_future_describe_wait(self->future, worker, &wait), &wait);
}

/* Waits in the library, where a handler gives up its slot meanwhile. */
static bool complete(pending *self, PyObject *timeout) {
  if (has_completed(self)) {
    return read_reply(self);
  }
  double seconds = RW_NO_TIMEOUT;
  py_wait wait;
  if (timeout != Py_None && !PyArg_Parse(timeout, "d", &seconds)) {
    return false;
  }
  rw_future *future = self->future;
  self->waiters++;
  rw_status status = RW_OK;
  if (py_wait_begin(&wait, NULL) && !rw_future_wait(future, seconds)) {
    status = rw_fail(&wait.error, RW_DEADLINE_EXCEEDED, "the call has not completed after %g s",
                     seconds);
  }
  bool completed = py_wait_end(&wait, status);
  self->waiters--;
  drop_reply(self);
  return completed && read_reply(self);
}

static PyObject *pending_result(pending *self, PyObject *arguments, PyObject *keywords) {
  static char *names[] = {"timeout", NULL};
  PyObject *timeout = Py_None;
  if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "|O:result", names, &timeout) ||
      !complete(self, timeout)) {
    return NULL;
  }
  if (self->result != NULL) {
    return Py_NewRef(self->result);
  }
  /* Another thread may still be reading the reply, and need a slot of ours for that. */
  rw_pool_begin_blocking();
  PyObject *result = PyObject_CallMethod(py_hooks.BaseFuture, "result", "(O)", self);
  rw_pool_end_blocking();
  return result;
}

static PyObject *pending_done(pending *self, PyObject *Py_UNUSED(unused)) {
  return self->watched || (self->claimed && self->result == NULL)
             ? PyObject_CallMethod(py_hooks.BaseFuture, "done", "(O)", self)
             : PyBool_FromLong(has_completed(self));
}

static PyObject *pending_complete(pending *self, PyObject *timeout) {
  return complete(self, timeout) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *pending_watch(pending *self, PyObject *Py_UNUSED(unused)) {
  self->watched = true;
  if (!has_completed(self) && notify(self)) {
    Py_RETURN_NONE;
  }
  bool published = self->result != NULL ? publish(self, self->result) : read_reply(self);
  return published ? Py_NewRef(Py_None) : NULL;
}

static PyObject *pending_cancel(pending *self, PyObject *Py_UNUSED(unused)) {
  return PyBool_FromLong(!self->claimed && rw_future_cancel(self->future));
}

#define RESULT(name)                                                                   \
  {name, (PyCFunction)(void (*)(void))pending_result, METH_VARARGS | METH_KEYWORDS,    \
   name                                                                                \
   "($self, /, timeout=None)\n--\n\nReturns the result, or raises the exception. The " \
   "call outlasts this `timeout`."}

bool py_future_init(PyObject *module) {
  static PyMethodDef methods[] = {RESULT("result"),
                                  RESULT("wait"),
                                  METHOD("done", pending_done, METH_NOARGS),
                                  METHOD("_complete", pending_complete, METH_O),
                                  METHOD("_waiting", pending_waiting, METH_NOARGS),
                                  METHOD("_watch", pending_watch, METH_NOARGS),
                                  METHOD("_cancel", pending_cancel, METH_NOARGS),
                                  {0}};
  static PyType_Slot slots[] = {{Py_tp_dealloc, pending_free},
                                {Py_tp_traverse, pending_traverse},
                                {Py_tp_clear, pending_clear},
                                {Py_tp_methods, methods},
                                {0}};
  static PyType_Spec spec = {"rankwire._native.Pending", sizeof(pending), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC |
                                 Py_TPFLAGS_DISALLOW_INSTANTIATION,
                             slots};
  static PyMethodDef functions[] = {METHOD("read_replies", read_replies, METH_VARARGS), {0}};
  static PyTypeObject *type;
  awaited = PySet_New(NULL);
  return awaited != NULL && PyModule_AddObjectRef(module, "AWAITED", awaited) == 0 &&
         py_add_type(module, &spec, &type) && PyModule_AddFunctions(module, functions) == 0;
}
