/* The types `Pending`, a call that we made, and `Call`, one that we are handling. */
#include "python/native/native.h"

typedef struct pending {
  PyObject ob_base;
  rw_future *future;
  PyObject *callback; /* until it has run; the library holds a reference to us as long */
} pending;

typedef struct incoming {
  PyObject ob_base;
  rw_call *call; /* NULL once it is ended */
} incoming;

static PyTypeObject *pending_type;
static PyTypeObject *incoming_type;

static void pending_free(pending *self) {
  rw_future_release(self->future);
  Py_XDECREF(self->callback);
  py_free_object((PyObject *)self);
}

static PyObject *pending_wait(pending *self, PyObject *arguments) {
  double seconds = 0;
  py_wait wait;
  if (!PyArg_ParseTuple(arguments, "d", &seconds) || !py_wait_begin(&wait, NULL)) {
    return NULL;
  }
  bool done = rw_future_wait(self->future, seconds);
  return py_wait_end(&wait, RW_OK) ? PyBool_FromLong(done) : NULL;
}

static PyObject *take_reply(bool succeeded, rw_buffer *reply) {
  PyObject *segments = succeeded ? py_segments(reply) : NULL;
  rw_buffer_unref(reply);
  return segments;
}

/* Only once the call has completed, so it does not wait. */
static PyObject *pending_result(pending *self, PyObject *unused) {
  (void)unused;
  rw_buffer *reply = NULL;
  rw_error error;
  return rw_future_result(self->future, &reply, &error) == RW_OK ? take_reply(true, reply)
                                                                 : py_raise(&error);
}

static PyObject *pending_cancel(pending *self, PyObject *unused) {
  (void)unused;
  return PyBool_FromLong(rw_future_cancel(self->future));
}

static void on_reply(rw_buffer *reply, const rw_error *error, void *context) {
  (void)reply;
  (void)error;
  pending *self = context;
  PyGILState_STATE state;
  if (py_enter(&state)) {
    PyObject *result = PyObject_CallFunctionObjArgs(self->callback, self, NULL);
    if (result == NULL) {
      PyErr_WriteUnraisable(self->callback);
    }
    Py_XDECREF(result);
    Py_CLEAR(self->callback);
    Py_DECREF((PyObject *)self);
    py_leave(state);
  }
}

typedef struct outgoing {
  rw_target to;
  const char *function;
  rw_buffer *request;
  double timeout;
  PyObject *callback;
} outgoing;

static bool parse_call(PyObject *arguments, outgoing *call) {
  PyObject *segments = NULL;
  int copy = 0;
  *call = (outgoing){0};
  if (PyArg_ParseTuple(arguments, "zisOpd|O", &call->to.name, &call->to.rank, &call->function,
                       &segments, &copy, &call->timeout, &call->callback)) {
    call->request = py_buffer(segments, copy);
  }
  return call->request != NULL;
}

PyObject *py_agent_call(py_agent *self, PyObject *arguments) {
  outgoing call;
  py_wait wait;
  if (!parse_call(arguments, &call) || !py_wait_begin(&wait, self)) {
    rw_buffer_unref(call.request);
    return NULL;
  }
  rw_buffer *reply = NULL;
  rw_status status = rw_client_call(rw_agent_client(self->agent), call.to, call.function,
                                    call.request, call.timeout, &reply, &wait.error);
  rw_buffer_unref(call.request);
  return take_reply(py_wait_end(&wait, status), reply);
}

PyObject *py_agent_start_call(py_agent *self, PyObject *arguments) {
  outgoing call;
  pending *started =
      parse_call(arguments, &call) ? (pending *)PyType_GenericAlloc(pending_type, 0) : NULL;
  if (started == NULL) {
    rw_buffer_unref(call.request);
    return NULL;
  }
  started->callback = Py_XNewRef(call.callback);
  Py_INCREF((PyObject *)started);
  py_wait wait;
  rw_status status = RW_UNKNOWN;
  bool succeeded = py_wait_begin(&wait, self);
  if (succeeded) {
    status = rw_client_start(rw_agent_client(self->agent), call.to, call.function, call.request,
                             call.timeout, on_reply, started, &started->future, &wait.error);
    succeeded = py_wait_end(&wait, status);
  }
  rw_buffer_unref(call.request);
  if (status != RW_OK) {
    Py_DECREF((PyObject *)started);
  }
  if (!succeeded) {
    Py_CLEAR(started);
  }
  return (PyObject *)started;
}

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

static PyObject *incoming_reply(incoming *self, PyObject *arguments) {
  PyObject *segments = NULL;
  int copy = 0;
  rw_buffer *reply =
      PyArg_ParseTuple(arguments, "Op", &segments, &copy) ? py_buffer(segments, copy) : NULL;
  bool open = reply != NULL && check_open(self);
  if (open) {
    rw_call_reply(self->call, reply);
    self->call = NULL;
  }
  rw_buffer_unref(reply);
  return open ? Py_NewRef(Py_None) : NULL;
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
    result = PyObject_CallFunction(handler, "NNO", wrapped, py_segments(rw_call_request(call)),
                                   rw_call_worker(call) != NULL ? Py_True : Py_False);
  }
  if (result == NULL) {
    PyErr_WriteUnraisable(handler);
  }
  Py_XDECREF(result);
  py_leave(state);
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

bool py_calls_init(PyObject *module) {
  enum { FLAGS = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION };
  static PyMethodDef pending_methods[] = {METHOD("wait", pending_wait, METH_VARARGS),
                                          METHOD("result", pending_result, METH_NOARGS),
                                          METHOD("cancel", pending_cancel, METH_NOARGS),
                                          {0}};
  static PyMethodDef incoming_methods[] = {METHOD("reply", incoming_reply, METH_VARARGS),
                                           METHOD("fail", incoming_fail, METH_VARARGS),
                                           METHOD("caller", incoming_caller, METH_NOARGS),
                                           METHOD("time_left", incoming_time_left, METH_NOARGS),
                                           METHOD("cancelled", incoming_cancelled, METH_NOARGS),
                                           {0}};
  static PyType_Slot pending_slots[] = {
      {Py_tp_dealloc, pending_free}, {Py_tp_methods, pending_methods}, {0}};
  static PyType_Slot incoming_slots[] = {
      {Py_tp_dealloc, incoming_free}, {Py_tp_methods, incoming_methods}, {0}};
  static PyType_Spec pending_spec = {"rankwire._native.Pending", sizeof(pending), 0, FLAGS,
                                     pending_slots};
  static PyType_Spec incoming_spec = {"rankwire._native.Call", sizeof(incoming), 0, FLAGS,
                                      incoming_slots};
  return py_add_type(module, &pending_spec, &pending_type) &&
         py_add_type(module, &incoming_spec, &incoming_type);
}
