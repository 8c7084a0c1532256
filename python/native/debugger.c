/* What rankwire/_debugger.py needs of the library: a function for `rankwire debug`, and a hook. */
#include "agent/agent.h"
#include "common/base/error.h"
#include "python/native/gil.h"
#include "python/native/module.h"
#include "server/server.h"

#define FUNCTION "rankwire.debug"

static PyObject *request_of(const rw_call *call) {
  const rw_buffer *request = rw_call_request(call);
  rw_bytes bytes = rw_buffer_count(request) == 1 ? rw_buffer_segment(request, 0) : (rw_bytes){0};
  return PyBytes_FromStringAndSize(bytes.data, (Py_ssize_t)bytes.size);
}

static void audit(const rw_agent *agent, const rw_call *call, const rw_error *outcome) {
  const rw_runtime *runtime = rw_agent_runtime(agent);
  const rw_identity *self = rw_credentials_self(runtime->credentials);
  if (outcome->code == RW_PERMISSION_DENIED) {
    rw_telemetry_refusal(runtime->telemetry, rw_call_identity(call), rw_call_certificate(call),
                         NULL, FUNCTION, outcome);
  } else if (outcome->code == RW_OK) {
    rw_telemetry_access(runtime->telemetry, "debug", self->tenant, self->job,
                        rw_worker_table_self(runtime->workers).name, rw_call_identity(call),
                        rw_call_certificate(call), NULL);
  }
}

/* `context` is a tuple of the agent's address and the handler. That returns a status, and the reply
 * or the error's message. */
static void handle(rw_call *call, void *context) {
  PyGILState_STATE state;
  if (!py_enter(&state)) {
    rw_call_fail(call, RW_UNAVAILABLE, "the worker is exiting");
    return;
  }
  const rw_agent *agent = PyLong_AsVoidPtr(PyTuple_GetItem(context, 0));
  PyObject *request = request_of(call);
  bool attaches = request != NULL && PyBytes_AsString(request)[0] == 'A';
  PyObject *result = request == NULL
                         ? NULL
                         : PyObject_CallFunctionObjArgs(PyTuple_GetItem(context, 1), request, NULL);
  int code = RW_INTERNAL;
  const char *text = "the debugger has failed: see the worker's log";
  Py_ssize_t size = 0;
  if (result == NULL || !PyArg_ParseTuple(result, "iy#", &code, &text, &size)) {
    PyErr_WriteUnraisable(context);
  }
  rw_buffer *reply = code == RW_OK ? rw_buffer_copy(text, (size_t)size) : NULL;
  rw_error outcome = code == RW_OK ? (rw_error){0} : rw_error_of((rw_status)code, "%s", text);
  Py_XDECREF(result);
  Py_XDECREF(request);
  py_leave(state);
  if (attaches) {
    audit(agent, call, &outcome);
  }
  if (code == RW_OK) {
    rw_call_reply(call, reply);
    rw_buffer_unref(reply);
  } else {
    rw_call_fail(call, outcome.code, outcome.message);
  }
}

static PyObject *serve_debugger(py_agent *self, PyObject *handler) {
  PyObject *context =
      py_agent_check(self) ? Py_BuildValue("NO", PyLong_FromVoidPtr(self->agent), handler) : NULL;
  bool kept = context != NULL && PyList_Append(self->job->callbacks, context) == 0;
  if (kept) {
    rw_server_register_internal(rw_agent_server(self->agent), FUNCTION, handle, context);
  }
  Py_XDECREF(context);
  return kept ? Py_NewRef(Py_None) : NULL;
}

/* The values of the flags with which `rankwire debug` finds this job; empty where it needs none.
 * None for a process that runs alone, with no address. */
static PyObject *debug_flags(py_agent *self, PyObject *Py_UNUSED(unused)) {
  if (!py_agent_check(self)) {
    return NULL;
  }
  const rw_placement *placement = rw_agent_placement(self->agent);
  const rw_runtime *runtime = rw_agent_runtime(self->agent);
  if (placement->discovery == RW_DISCOVER_ALONE) {
    Py_RETURN_NONE;
  }
  rw_address_text address = rw_endpoints_format(&placement->coordinators);
  rw_worker_info first;
  if (placement->discovery == RW_DISCOVER_TABLE &&
      rw_worker_table_by_rank(runtime->workers, 0, &first, NULL) == RW_OK) {
    rw_address host = rw_worker_address(&first);
    address = rw_address_format(&host);
  }
  const rw_endpoint *only = &placement->coordinators.each[0];
  bool usual = placement->coordinators.count == 1 && only->port == RW_DEFAULT_PORT &&
               strcmp(only->host, "127.0.0.1") == 0;
  bool maybe_shared = !usual && placement->discovery == RW_DISCOVER_COORDINATOR;
  const char *job = rw_credentials_self(runtime->credentials)->job;
  return Py_BuildValue("{sssssssNss}", "--coordinator", usual ? "" : address.text,  //
                       "--job", strcmp(job, "default") == 0 ? "" : job,             //
                       "--launch", maybe_shared ? placement->launch.id : "",        //
                       "--certs", PyUnicode_DecodeFSDefault(runtime->settings.certs), "--insecure",
                       runtime->settings.insecure ? "1" : "");
}

/* Returns `choose()(*args, **kwargs)`. A debugger stops in the frame that called it, so there must
 * be no Python frame between the program and the debugger. */
static PyObject *call_chosen(PyObject *Py_UNUSED(self), PyObject *arguments, PyObject *keywords) {
  PyObject *choose = PyTuple_GetItem(arguments, 0);
  PyObject *chosen = choose == NULL ? NULL : PyObject_CallNoArgs(choose);
  PyObject *rest = chosen == NULL ? NULL : PyTuple_GetSlice(arguments, 1, PY_SSIZE_T_MAX);
  PyObject *result = rest == NULL ? NULL : PyObject_Call(chosen, rest, keywords);
  Py_XDECREF(rest);
  Py_XDECREF(chosen);
  return result;
}

bool py_debugger_init(PyObject *Py_UNUSED(module)) {
  static PyMethodDef methods[] = {
      METHOD("serve_debugger", serve_debugger, METH_O),
      METHOD("debug_flags", debug_flags, METH_NOARGS),
      METHOD("call_chosen", call_chosen, METH_VARARGS | METH_KEYWORDS),
      {0},
  };
  return py_agent_add_methods(methods);
}
