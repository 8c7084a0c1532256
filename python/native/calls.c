/* Making a call: from the arguments of `rpc_sync` to the wire, and from the reply to its result. */
#include "common/threads/nesting.h"
#include "python/native/native.h"

/* The arguments of Agent.call and Agent.start_call. */
enum { TO, FUNCTION, ARGS, KWARGS, TIMEOUT, ALLOW_PICKLE, RAW, INTERNAL, ARGUMENTS };

typedef struct outgoing {
  rw_target to;
  const char *function;
  rw_buffer *request;
  double timeout;
  unsigned depth;
  py_reply_reader reader;
  PyObject *located; /* these two own the strings above, where the arguments do not */
  PyObject *named;
} outgoing;

/* A callee keeps the remote references in a reply for as long as its call's number is here. */
static PyObject *awaited;
static long long last_number;

bool py_calls_init(PyObject *module) {
  awaited = PySet_New(NULL);
  return awaited != NULL && PyModule_AddObjectRef(module, "AWAITED", awaited) == 0;
}

static bool parse_target(PyObject *to, outgoing *call) {
  call->to.rank = RW_NO_RANK;
  if (PyUnicode_CheckExact(to)) {
    return PyArg_Parse(to, "s", &call->to.name);
  }
  if (PyLong_CheckExact(to)) {
    return PyArg_Parse(to, "i", &call->to.rank);
  }
  call->located = PyObject_CallFunctionObjArgs(py_hooks.locate, to, NULL);
  return call->located != NULL &&
         PyArg_ParseTuple(call->located, "zi", &call->to.name, &call->to.rank);
}

static bool parse_timeout(PyObject *timeout, outgoing *call) {
  if (timeout == Py_None) {
    return true;
  }
  PyObject *seconds = PyObject_CallFunctionObjArgs(py_hooks.seconds, timeout, NULL);
  bool parsed = seconds != NULL && PyArg_Parse(seconds, "d", &call->timeout);
  Py_XDECREF(seconds);
  return parsed;
}

static rw_buffer *named_request(PyObject *const *given, rw_lifetime lifetime, outgoing *call) {
  call->named = PyObject_CallFunctionObjArgs(py_hooks.by_name, given[FUNCTION], given[ARGS],
                                             given[KWARGS], given[RAW], NULL);
  PyObject *segments = NULL;
  PyObject *decode = NULL;
  if (call->named == NULL ||
      !PyArg_ParseTuple(call->named, "sOO", &call->function, &segments, &decode)) {
    return NULL;
  }
  call->reader.decode = Py_NewRef(decode);
  return py_borrow(segments, lifetime);
}

static rw_buffer *pickled_request(PyObject *const *given, rw_lifetime lifetime, outgoing *call) {
  call->function = PY_PICKLE_FUNCTION;
  py_reply_reader *reader = &call->reader;
  reader->number = PyLong_FromLongLong(++last_number);
  if (reader->number == NULL || PySet_Add(awaited, reader->number) != 0) {
    return NULL;
  }
  PyObject *request =
      py_request(given[FUNCTION], given[ARGS], given[KWARGS], reader->number, &reader->label);
  rw_buffer *buffer = request == NULL ? NULL : py_dump_request(request, lifetime, &reader->pins);
  Py_XDECREF(request);
  return buffer;
}

/* The arguments stay as they are for `lifetime`. Whatever this returns, `call` must be cleared. */
static bool prepare(PyObject *const *given, Py_ssize_t count, rw_lifetime lifetime,
                    outgoing *call) {
  *call = (outgoing){0};
  if (!py_check_count(count, ARGUMENTS) || !parse_target(given[TO], call) ||
      !parse_timeout(given[TIMEOUT], call)) {
    return false;
  }
  /* The package's own calls are quick, and the program's may be waiting for them. */
  call->depth = given[INTERNAL] == Py_True ? RW_MAX_DEPTH : py_call_depth();
  bool pickled = PyCallable_Check(given[FUNCTION]) && PyObject_IsTrue(given[ALLOW_PICKLE]) == 1;
  call->request =
      pickled ? pickled_request(given, lifetime, call) : named_request(given, lifetime, call);
  return call->request != NULL;
}

static void clear(outgoing *call) {
  rw_buffer_unref(call->request);
  py_reply_reader_clear(&call->reader);
  Py_XDECREF(call->located);
  Py_XDECREF(call->named);
  py_release_pins();
}

void py_reply_reader_clear(py_reply_reader *reader) {
  Py_CLEAR(reader->decode);
  Py_CLEAR(reader->label);
  if (reader->number != NULL) {
    PySet_Discard(awaited, reader->number);
    Py_CLEAR(reader->number);
  }
  Py_CLEAR(reader->pins);
}

PyObject *py_read_reply(const py_reply_reader *reader, rw_buffer *reply, const rw_error *error) {
  if (error != NULL) {
    return py_raise_about(error, reader->label);
  }
  if (reader->decode == NULL) {
    return py_load_result(reply);
  }
  return PyObject_CallFunction(reader->decode, "(N)", py_segments(reply));
}

PyObject *py_agent_call(py_agent *self, PyObject *const *arguments, Py_ssize_t count) {
  outgoing call;
  py_wait wait;
  PyObject *result = NULL;
  if (prepare(arguments, count, RW_UNTIL_COMPLETED, &call) && py_wait_begin(&wait, self)) {
    rw_buffer *reply = NULL;
    unsigned outer = rw_nesting_swap(call.depth);
    rw_status status = rw_client_call(rw_agent_client(self->agent), call.to, call.function,
                                      call.request, call.timeout, &reply, &wait.error);
    rw_nesting_swap(outer);
    if (py_wait_end(&wait, RW_OK)) {
      result = py_read_reply(&call.reader, reply, status == RW_OK ? NULL : &wait.error);
    }
    rw_buffer_unref(reply);
  }
  clear(&call);
  return result;
}

PyObject *py_agent_start_call(py_agent *self, PyObject *const *arguments, Py_ssize_t count) {
  outgoing call;
  py_wait wait;
  PyObject *started = NULL;
  if (prepare(arguments, count, RW_UNTIL_RETURN, &call) &&
      (rw_buffer_size(call.request) > PY_SMALL_PAYLOAD ? py_wait_begin(&wait, self)
                                                       : py_wait_begin_lazily(&wait, self))) {
    rw_future *future = NULL;
    unsigned outer = rw_nesting_swap(call.depth);
    rw_status status =
        rw_client_start(rw_agent_client(self->agent), call.to, call.function, call.request,
                        call.timeout, NULL, NULL, &future, &wait.error);
    rw_nesting_swap(outer);
    if (!py_wait_end(&wait, RW_OK)) {
      rw_future_release(future);
    } else if (status != RW_OK) {
      py_raise_about(&wait.error, call.reader.label);
    } else {
      started = py_future_new(future, &call.reader);
    }
  }
  clear(&call);
  return started;
}
