/* Making a call: from the arguments of `rpc_sync` to the wire, and from the reply to its result. */
#include "client/client.h"
#include "common/base/error.h"
#include "common/base/text.h"
#include "common/link/frame.h"
#include "common/threads/nesting.h"
#include "common/threads/pool.h"
#include "python/native/buffers.h"
#include "python/native/future.h"
#include "python/native/gil.h"
#include "python/native/hooks.h"
#include "python/native/module.h"
#include "python/native/pickles.h"
#include "python/native/serving.h"

/* The arguments of Agent.call and Agent.start_call. The last may be left out. */
enum {
  TO,
  FUNCTION,
  ARGS,
  KWARGS,
  TIMEOUT,
  LABEL,
  ALLOW_PICKLE,
  RAW,
  INTERNAL,
  SERIAL_KEY,
  ARGUMENTS
};

typedef struct outgoing {
  rw_call_options options;
  char label[RW_MAX_LABEL + 1];
  rw_buffer *request;
  py_reply_reader reader;
  PyObject *located; /* these two own the strings in `options`, where the arguments do not */
  PyObject *named;
} outgoing;

static bool parse_target(PyObject *to, outgoing *call) {
  call->options.to.rank = RW_NO_RANK;
  if (PyUnicode_CheckExact(to)) {
    return PyArg_Parse(to, "s", &call->options.to.name);
  }
  if (PyLong_CheckExact(to)) {
    return PyArg_Parse(to, "i", &call->options.to.rank);
  }
  call->located = PyObject_CallFunctionObjArgs(py_hooks.locate, to, NULL);
  return call->located != NULL &&
         PyArg_ParseTuple(call->located, "zi", &call->options.to.name, &call->options.to.rank);
}

static bool parse_timeout(PyObject *timeout, outgoing *call) {
  if (timeout == Py_None) {
    return true;
  }
  PyObject *seconds = PyObject_CallFunctionObjArgs(py_hooks.seconds, timeout, NULL);
  bool parsed = seconds != NULL && PyArg_Parse(seconds, "d", &call->options.timeout);
  Py_XDECREF(seconds);
  return parsed;
}

static rw_buffer *named_request(PyObject *const *given, rw_lifetime lifetime, outgoing *call) {
  call->named = PyObject_CallFunctionObjArgs(py_hooks.by_name, given[FUNCTION], given[ARGS],
                                             given[KWARGS], given[RAW], NULL);
  PyObject *segments = NULL;
  PyObject *decode = NULL;
  if (call->named == NULL ||
      !PyArg_ParseTuple(call->named, "sOO", &call->options.function, &segments, &decode)) {
    return NULL;
  }
  call->reader.decode = Py_NewRef(decode);
  return py_borrow(segments, lifetime);
}

/* Takes `name`, which may be NULL. */
static void append_name(char label[RW_MAX_LABEL + 1], PyObject *name) {
  const char *text = name == NULL ? NULL : PyUnicode_AsUTF8AndSize(name, NULL);
  size_t used = strlen(label);
  if (text == NULL) {
    PyErr_Clear(); /* A name that is not Unicode is no reason to fail the call. */
  } else if (used < RW_MAX_LABEL) {
    if (used > 0) {
      label[used++] = '.';
    }
    rw_text_clean(label + used, RW_MAX_LABEL + 1 - used, text);
  }
  Py_XDECREF(name);
}

/* A str is its own label. A function's is "module.qualname", a partial's is that of its function,
 * and any other callable's is that of its class. */
static void write_label(char label[RW_MAX_LABEL + 1], PyObject *source) {
  if (PyUnicode_CheckExact(source)) {
    append_name(label, Py_NewRef(source));
    return;
  }
  PyObject *function = Py_NewRef(source);
  for (int depth = 0; depth < 8 && Py_IS_TYPE(function, (PyTypeObject *)py_hooks.partial);
       depth++) {
    Py_DECREF(function); /* `source` keeps it */
    function = PyObject_GetAttr(function, py_names.func);
  }
  append_name(label, py_text_attribute(function, py_names.module));
  PyObject *name = py_text_attribute(function, py_names.qualname);
  append_name(label, name != NULL ? name : PyType_GetQualName(Py_TYPE(function)));
  Py_DECREF(function);
}

static rw_buffer *pickled_request(PyObject *const *given, rw_lifetime lifetime, outgoing *call) {
  call->options.function = PY_PICKLE_FUNCTION;
  call->options.label = call->label;
  write_label(call->label, given[LABEL]);
  py_reply_reader *reader = &call->reader;
  PyObject *request = py_reply_reader_await(reader)
                          ? py_request(given[FUNCTION], given[ARGS], given[KWARGS], reader->number)
                          : NULL;
  rw_buffer *buffer = request == NULL ? NULL : py_dump_request(request, lifetime, &reader->pins);
  Py_XDECREF(request);
  return buffer;
}

/* Whatever this returns, `call` must be cleared. */
static bool prepare(PyObject *const *given, Py_ssize_t count, bool blocking, outgoing *call) {
  *call = (outgoing){0};
  if (count == ARGUMENTS) {
    call->options.serial_key = PyLong_AsUnsignedLongLongMask(given[SERIAL_KEY]);
  }
  if ((count != ARGUMENTS && !py_check_count(count, SERIAL_KEY)) || PyErr_Occurred() != NULL ||
      !parse_target(given[TO], call) || !parse_timeout(given[TIMEOUT], call)) {
    return false;
  }
  /* The package's own calls are quick, and the program's may be waiting for them. */
  call->options.depth = given[INTERNAL] == Py_True ? RW_MAX_DEPTH : py_call_depth(blocking);
  rw_lifetime lifetime = blocking ? RW_UNTIL_COMPLETED : RW_UNTIL_RETURN;
  bool pickled = PyCallable_Check(given[FUNCTION]) && PyObject_IsTrue(given[ALLOW_PICKLE]) == 1 &&
                 PyObject_IsTrue(given[RAW]) == 0;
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

/* Runs without the GIL. */
static rw_status call_and_wait(rw_client *client, const outgoing *call, rw_buffer **reply,
                               rw_error *error) {
  rw_future *future = NULL;
  RW_TRY(rw_pool_check_waiters(error));
  RW_TRY(rw_client_start_call(client, &call->options, call->request, &future, error));
  rw_status status = rw_future_result(future, reply, error);
  rw_future_release(future);
  return status;
}

static PyObject *agent_call(py_agent *self, PyObject *const *arguments, Py_ssize_t count) {
  outgoing call;
  py_wait wait;
  PyObject *result = NULL;
  if (prepare(arguments, count, true, &call) && py_wait_begin(&wait, self)) {
    rw_buffer *reply = NULL;
    rw_status status = call_and_wait(rw_agent_client(self->agent), &call, &reply, &wait.error);
    if (py_wait_end(&wait, RW_OK)) {
      result = py_read_reply(&call.reader, reply, status == RW_OK ? NULL : &wait.error);
    }
    rw_buffer_unref(reply);
  }
  clear(&call);
  return result;
}

static PyObject *agent_start_call(py_agent *self, PyObject *const *arguments, Py_ssize_t count) {
  outgoing call;
  py_wait wait;
  PyObject *started = NULL;
  if (prepare(arguments, count, false, &call) &&
      (rw_buffer_size(call.request) > PY_SMALL_PAYLOAD ? py_wait_begin(&wait, self)
                                                       : py_wait_begin_lazily(&wait, self))) {
    rw_future *future = NULL;
    rw_status status = rw_client_start_call(rw_agent_client(self->agent), &call.options,
                                            call.request, &future, &wait.error);
    if (py_wait_end(&wait, status)) {
      started = py_future_new(future, &call.reader);
    } else {
      rw_future_release(future);
    }
  }
  clear(&call);
  return started;
}

bool py_calls_init(void) {
  static PyMethodDef methods[] = {
      METHOD("call", agent_call, METH_FASTCALL),
      METHOD("start_call", agent_start_call, METH_FASTCALL),
      {0},
  };
  return py_agent_add_methods(methods);
}
