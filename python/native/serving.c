/* The type `Call`, a request that we are handling. */
#include "python/native/native.h"

typedef struct incoming {
  PyObject ob_base;
  rw_call *call; /* NULL once it is ended */
  long long number;
} incoming;

static PyTypeObject *incoming_type;

static void incoming_free(incoming *self) {
  if (self->call != NULL) {
    rw_call_fail(self->call, RW_INTERNAL, "the handler ended without an answer");
  }
  py_free_object((PyObject *)self);
}

static bool check_open(const incoming *self) {
  if (self->call == NULL) {
    PyErr_SetString(PyExc_RuntimeError, "the call has been answered");
  }
  return self->call != NULL;
}

static PyObject *incoming_segments(incoming *self, PyObject *unused) {
  (void)unused;
  return check_open(self) ? py_segments(rw_call_request(self->call)) : NULL;
}

static PyObject *incoming_load(incoming *self, PyObject *unused) {
  (void)unused;
  return check_open(self) ? py_load_request(rw_call_request(self->call), &self->number) : NULL;
}

static PyObject *incoming_number(incoming *self, PyObject *unused) {
  (void)unused;
  return PyLong_FromLongLong(self->number);
}

/* Takes `reply`, which is NULL if it could not be made. */
static PyObject *send_reply(incoming *self, rw_buffer *reply) {
  bool open = reply != NULL && check_open(self);
  if (open) {
    rw_call *call = self->call;
    self->call = NULL;
    PyThreadState *thread = rw_buffer_size(reply) > PY_SMALL_PAYLOAD ? PyEval_SaveThread() : NULL;
    rw_call_reply(call, reply);
    if (thread != NULL) {
      PyEval_RestoreThread(thread);
    }
  }
  rw_buffer_unref(reply);
  return open ? Py_NewRef(Py_None) : NULL;
}

static PyObject *incoming_reply(incoming *self, PyObject *segments) {
  return send_reply(self, py_buffer(segments, false));
}

static PyObject *incoming_succeed(incoming *self, PyObject *const *arguments, Py_ssize_t count) {
  return py_check_count(count, 2)
             ? send_reply(self,
                          py_dump_result(arguments[0], arguments[1] == Py_True, (PyObject *)self))
             : NULL;
}

static PyObject *incoming_fail(incoming *self, PyObject *arguments) {
  int code = 0;
  const char *message = NULL;
  Py_ssize_t size = 0;
  if (!PyArg_ParseTuple(arguments, "iy#", &code, &message, &size) || !check_open(self)) {
    return NULL;
  }
  rw_call_fail(self->call, (rw_status)code, message);
  self->call = NULL;
  Py_RETURN_NONE;
}

static PyObject *incoming_caller(incoming *self, PyObject *unused) {
  (void)unused;
  if (!check_open(self)) {
    return NULL;
  }
  const rw_identity *identity = rw_call_identity(self->call);
  return Py_BuildValue("zsss", rw_call_worker(self->call), rw_role_name(identity->role),
                       identity->tenant, identity->job);
}

static PyObject *incoming_time_left(incoming *self, PyObject *unused) {
  (void)unused;
  return PyFloat_FromDouble(self->call == NULL ? 0 : rw_call_time_left(self->call));
}

static PyObject *incoming_cancelled(incoming *self, PyObject *unused) {
  (void)unused;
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
    PyObject *member = rw_call_worker(call) != NULL ? Py_True : Py_False;
    result = PyObject_CallFunctionObjArgs(handler, wrapped, member, NULL);
  }
  if (result == NULL) {
    PyErr_WriteUnraisable(handler);
  }
  Py_XDECREF(result);
  Py_XDECREF((PyObject *)wrapped);
  py_leave_task(state);
}

PyObject *py_agent_register(py_agent *self, PyObject *arguments) {
  const char *name = NULL;
  PyObject *handler = NULL;
  int workers_only = 0;
  rw_error error;
  if (!PyArg_ParseTuple(arguments, "sOp", &name, &handler, &workers_only) ||
      !py_agent_check(self) || PyList_Append(self->callbacks, handler) != 0) {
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
                                  METHOD("load", incoming_load, METH_NOARGS),
                                  METHOD("number", incoming_number, METH_NOARGS),
                                  METHOD("reply", incoming_reply, METH_O),
                                  METHOD("succeed", incoming_succeed, METH_FASTCALL),
                                  METHOD("fail", incoming_fail, METH_VARARGS),
                                  METHOD("caller", incoming_caller, METH_NOARGS),
                                  METHOD("time_left", incoming_time_left, METH_NOARGS),
                                  METHOD("cancelled", incoming_cancelled, METH_NOARGS),
                                  {0}};
  static PyType_Slot slots[] = {{Py_tp_dealloc, incoming_free}, {Py_tp_methods, methods}, {0}};
  static PyType_Spec spec = {"rankwire._native.Call", sizeof(incoming), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  return py_add_type(module, &spec, &incoming_type);
}
