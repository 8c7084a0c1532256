/* Running Python handlers, and the type `Call`: a request that one of them is handling. */
#include "python/native/serving.h"

#include "common/base/assert.h"
#include "common/base/memory.h"
#include "common/threads/nesting.h"
#include "python/native/buffers.h"
#include "python/native/gil.h"
#include "python/native/hooks.h"
#include "python/native/module.h"
#include "python/native/pickles.h"

typedef struct incoming {
  PyObject ob_base;
  rw_call *call; /* NULL once it is ended */
  long long number;
  unsigned inner_depth; /* of the calls that its function makes */
} incoming;

static PyTypeObject *incoming_type;

/* The caller must end what this returns. */
static rw_call *take_call(incoming *self) {
  RW_ASSERT(self->call != NULL);
  rw_call *call = self->call;
  self->call = NULL;
  return call;
}

static PyObject *become_event_loop(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
  rw_this_nesting.serves_many = true;
  Py_RETURN_NONE;
}

/* A coroutine, or a thread that inherited a context, has its depth from the context variable. */
unsigned py_call_depth(bool blocking) {
  unsigned depth = rw_this_nesting.depth;
  PyObject *running =
      rw_nesting_open_levels() == 0 ? NULL : PyObject_CallNoArgs(py_hooks.running_call);
  if (running != NULL && Py_IS_TYPE(running, incoming_type) &&
      ((incoming *)running)->call != NULL) {
    depth = RW_MAX(depth, ((incoming *)running)->inner_depth);
  }
  Py_XDECREF(running);
  return depth > 0 ? depth : rw_nesting_call_depth(blocking);
}

bool py_call_is_from_repl(PyObject *call) {
  return call != NULL && Py_IS_TYPE(call, incoming_type) && ((incoming *)call)->number % 2 != 0;
}

static void incoming_free(incoming *self) {
  if (self->call != NULL) {
    rw_call_fail(take_call(self), RW_INTERNAL, "the handler ended without an answer");
  }
  py_free_object((PyObject *)self);
}

static bool check_open(const incoming *self) {
  if (self->call == NULL) {
    PyErr_SetString(PyExc_RuntimeError, "the call has been answered");
  }
  return self->call != NULL;
}

static PyObject *incoming_segments(incoming *self, PyObject *Py_UNUSED(unused)) {
  return check_open(self) ? py_segments(rw_call_request(self->call)) : NULL;
}

static PyObject *incoming_number(incoming *self, PyObject *Py_UNUSED(unused)) {
  return PyLong_FromLongLong(self->number);
}

/* Takes `reply`, which is NULL if it could not be made. */
static PyObject *send_reply(incoming *self, rw_buffer *reply) {
  bool open = reply != NULL && check_open(self);
  if (open) {
    rw_call *call = take_call(self);
    /* No other thread may run until the function's own memory has been copied. */
    bool lasts =
        rw_buffer_size(reply) > PY_SMALL_PAYLOAD && rw_buffer_lifetime(reply) == RW_UNTIL_RELEASED;
    PyThreadState *thread = lasts ? PyEval_SaveThread() : NULL;
    rw_call_reply(call, reply);
    if (thread != NULL) {
      PyEval_RestoreThread(thread);
    }
  }
  rw_buffer_unref(reply);
  if (open) {
    py_release_pins();
  }
  return open ? Py_NewRef(Py_None) : NULL;
}

static PyObject *incoming_reply(incoming *self, PyObject *segments) {
  return send_reply(self, py_borrow(segments, RW_UNTIL_RETURN));
}

/* Takes `result`, and keeps it until it has been copied: to free a tensor releases the GIL. */
static PyObject *succeed(incoming *self, PyObject *result, PyObject *arguments) {
  PyObject *outcome = PyTuple_Pack(2, Py_True, result);
  Py_DECREF(result);
  PyObject *sent = outcome == NULL
                       ? NULL
                       : send_reply(self, py_dump_outcome(outcome, arguments, (PyObject *)self));
  Py_XDECREF(outcome);
  return sent;
}

static PyObject *incoming_succeed(incoming *self, PyObject *result) {
  return succeed(self, Py_NewRef(result), NULL);
}

static PyObject *incoming_run(incoming *self, PyObject *later_types) {
  PyObject *work =
      check_open(self) ? py_load_request(rw_call_request(self->call), &self->number) : NULL;
  if (work == NULL) {
    return NULL;
  }
  PyObject *arguments = PyTuple_GetItem(work, 1);
  PyObject *keywords = PyTuple_GetItem(work, 2);
  PyObject *result =
      PyObject_Call(PyTuple_GetItem(work, 0), arguments, keywords == Py_None ? NULL : keywords);
  if (result != NULL && PySequence_Contains(later_types, (PyObject *)Py_TYPE(result)) != 1) {
    result = succeed(self, result, arguments);
  }
  Py_DECREF(work);
  return result;
}

static PyObject *incoming_fail(incoming *self, PyObject *arguments) {
  int code = 0;
  const char *message = NULL;
  Py_ssize_t size = 0;
  if (!PyArg_ParseTuple(arguments, "iy#", &code, &message, &size) || !check_open(self)) {
    return NULL;
  }
  rw_call_fail(take_call(self), (rw_status)code, message);
  Py_RETURN_NONE;
}

static PyObject *incoming_caller(incoming *self, PyObject *Py_UNUSED(unused)) {
  if (!check_open(self)) {
    return NULL;
  }
  const rw_identity *identity = rw_call_identity(self->call);
  return Py_BuildValue("zsss", rw_call_worker(self->call), rw_role_name(identity->role),
                       identity->tenant, identity->job);
}

static PyObject *incoming_time_left(incoming *self, PyObject *Py_UNUSED(unused)) {
  return PyFloat_FromDouble(self->call == NULL ? 0 : rw_call_time_left(self->call));
}

static PyObject *incoming_cancelled(incoming *self, PyObject *Py_UNUSED(unused)) {
  return PyBool_FromLong(self->call == NULL || rw_call_cancelled(self->call));
}

/* An interpreter that is exiting answers nothing: the caller is about to hear that we are gone. */
static void handle(rw_call *call, void *handler) {
  PyGILState_STATE state;
  if (!py_enter(&state)) {
    return;
  }
  incoming *wrapped = (incoming *)PyType_GenericAlloc(incoming_type, 0);
  PyObject *result = NULL;
  if (wrapped == NULL) {
    rw_call_fail(call, RW_RESOURCE_EXHAUSTED, "the worker is out of memory");
  } else {
    wrapped->call = call;
    wrapped->inner_depth = rw_this_nesting.depth;
    PyObject *member = rw_call_worker(call) != NULL ? Py_True : Py_False;
    /* An empty context, so that no context variable passes from one call to the next. */
    PyObject *context = PyObject_CallNoArgs(py_hooks.Context);
    result = context == NULL ? NULL
                             : PyObject_CallFunctionObjArgs(py_hooks.run_in_context, context,
                                                            handler, wrapped, member, NULL);
    Py_XDECREF(context);
  }
  if (result == NULL) {
    PyErr_WriteUnraisable(handler);
  }
  Py_XDECREF(result);
  Py_XDECREF((PyObject *)wrapped);
  py_leave_task(state);
}

static PyObject *agent_register(py_agent *self, PyObject *arguments) {
  const char *name = NULL;
  PyObject *handler = NULL;
  int workers_only = 0;
  rw_error error;
  if (!PyArg_ParseTuple(arguments, "sOp", &name, &handler, &workers_only) ||
      !py_agent_check(self) || PyList_Append(self->job->callbacks, handler) != 0) {
    return NULL;
  }
  rw_server *server = rw_agent_server(self->agent);
  rw_status status = workers_only
                         ? rw_server_register_for_workers(server, name, handle, handler, &error)
                         : rw_server_register(server, name, handle, handler, &error);
  return status == RW_OK ? Py_NewRef(Py_None) : py_raise(&error);
}

bool py_serving_init(PyObject *module) {
  static PyMethodDef methods[] = {METHOD("segments", incoming_segments, METH_NOARGS),
                                  METHOD("run", incoming_run, METH_O),
                                  METHOD("number", incoming_number, METH_NOARGS),
                                  METHOD("reply", incoming_reply, METH_O),
                                  METHOD("succeed", incoming_succeed, METH_O),
                                  METHOD("fail", incoming_fail, METH_VARARGS),
                                  METHOD("caller", incoming_caller, METH_NOARGS),
                                  METHOD("time_left", incoming_time_left, METH_NOARGS),
                                  METHOD("cancelled", incoming_cancelled, METH_NOARGS),
                                  {0}};
  static PyType_Slot slots[] = {{Py_tp_dealloc, incoming_free}, {Py_tp_methods, methods}, {0}};
  static PyType_Spec spec = {"rankwire._native.Call", sizeof(incoming), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  static PyMethodDef agent_methods[] = {METHOD("register", agent_register, METH_VARARGS), {0}};
  static PyMethodDef functions[] = {METHOD("become_event_loop", become_event_loop, METH_NOARGS),
                                    {0}};
  return py_add_type(module, &spec, &incoming_type) && py_agent_add_methods(agent_methods) &&
         PyModule_AddFunctions(module, functions) == 0;
}
