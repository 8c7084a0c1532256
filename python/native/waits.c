/* Tells the worker's activity (common/telemetry/activity.h) of what only Python knows: waits that
 * are not the library's, PyTorch's collectives, and the debugger. */
#include "python/native/waits.h"

#include "agent/agent.h"
#include "common/base/text.h"
#include "common/runtime/grpc_lifetime.h"
#include "python/native/agent.h"
#include "python/native/module.h"

typedef struct python_wait {
  PyObject ob_base;
  rw_activity *activity;
  rw_wait wait;
  char operation[RW_MAX_OPERATION + 1];
  char worker[RW_MAX_NAME + 1];
  char subject[RW_MAX_SUBJECT + 1];
} python_wait;

static PyTypeObject *wait_type;

/* NULL, with no exception, once the agent is closed: a process group may outlive it. */
static rw_activity *activity_of(const py_agent *self) {
  if (!py_agent_check(self)) {
    PyErr_Clear();
    return NULL;
  }
  return rw_agent_runtime(self->agent)->activity;
}

PyObject *py_wait_object(rw_activity *activity, const rw_wait *wait) {
  python_wait *self = (python_wait *)PyType_GenericAlloc(wait_type, 0);
  if (self != NULL && activity != NULL) {
    self->activity = rw_activity_ref(activity);
    self->wait = *wait;
    rw_text_copy(self->operation, sizeof self->operation, wait->operation);
    rw_text_copy(self->worker, sizeof self->worker, wait->worker);
    rw_text_copy(self->subject, sizeof self->subject, wait->subject);
    self->wait.operation = self->operation;
    self->wait.worker = self->worker;
    self->wait.subject = self->subject;
    rw_wait_begin(activity, &self->wait);
  }
  return (PyObject *)self;
}

static PyObject *wait_end(python_wait *self, PyObject *Py_UNUSED(unused)) {
  if (!rw_is_forked_child()) {
    rw_wait_end(self->activity, &self->wait);
  }
  Py_RETURN_NONE;
}

static PyObject *wait_enter(PyObject *self, PyObject *Py_UNUSED(unused)) { return Py_NewRef(self); }

static void wait_free(python_wait *self) {
  Py_DECREF(wait_end(self, NULL));
  if (self->activity != NULL) {
    rw_activity_unref(self->activity);
  }
  py_free_object((PyObject *)self);
}

static PyObject *wait_in_group(py_agent *self, PyObject *arguments) {
  rw_wait wait = {0};
  unsigned long long group = 0;
  unsigned long long sequence = 0;
  double deadline = 0;
  int main = 0;
  if (!PyArg_ParseTuple(arguments, "KKsidp", &group, &sequence, &wait.operation, &wait.peer,
                        &deadline, &main)) {
    return NULL;
  }
  wait.kind = sequence == 0 ? rankwire_v1_Wait_POINT_TO_POINT : rankwire_v1_Wait_COLLECTIVE;
  wait.thread = main ? rankwire_v1_Wait_MAIN : rankwire_v1_Wait_BACKGROUND;
  wait.group = group;
  wait.sequence = sequence;
  wait.deadline = rw_span(deadline);
  return py_wait_object(activity_of(self), &wait);
}

static PyObject *enter_group(py_agent *self, PyObject *arguments) {
  unsigned long long group = 0;
  unsigned long long sequence = 0;
  int rank = 0;
  const char *operation = NULL;
  if (!PyArg_ParseTuple(arguments, "KiKz", &group, &rank, &sequence, &operation)) {
    return NULL;
  }
  rw_activity *activity = activity_of(self);
  if (activity != NULL) {
    rw_activity_enter(activity, group, rank, sequence, operation);
  }
  Py_RETURN_NONE;
}

static PyObject *leave_group(py_agent *self, PyObject *group) {
  rw_activity *activity = activity_of(self);
  if (activity != NULL) {
    rw_activity_leave_group(activity, PyLong_AsUnsignedLongLongMask(group));
  }
  return PyErr_Occurred() == NULL ? Py_NewRef(Py_None) : NULL;
}

static PyObject *set_breakpoint(py_agent *self, PyObject *stopped) {
  rw_activity *activity = activity_of(self);
  if (activity != NULL) {
    rw_activity_set_breakpoint(activity, stopped == Py_True);
  }
  Py_RETURN_NONE;
}

bool py_waits_init(PyObject *module) {
  static PyMethodDef methods[] = {
      METHOD("__enter__", wait_enter, METH_NOARGS),
      METHOD("__exit__", wait_end, METH_VARARGS),
      {0},
  };
  static PyType_Slot slots[] = {{Py_tp_dealloc, wait_free}, {Py_tp_methods, methods}, {0}};
  static PyType_Spec spec = {"rankwire._native.Wait", sizeof(python_wait), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  static PyMethodDef of_agent[] = {
      METHOD("wait_in_group", wait_in_group, METH_VARARGS),
      METHOD("enter_group", enter_group, METH_VARARGS),
      METHOD("leave_group", leave_group, METH_O),
      METHOD("set_breakpoint", set_breakpoint, METH_O),
      {0},
  };
  return py_add_type(module, &spec, &wait_type) && py_agent_add_methods(of_agent);
}
