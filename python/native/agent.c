/* The type `Agent`: creating and stopping it, its worker table, and changes of membership. */
#include "python/native/agent.h"

#include <math.h>

#include "agent/agent.h"
#include "common/base/memory.h"
#include "common/config/option_table.h"
#include "common/membership/worker_table.h"
#include "python/native/buffers.h"
#include "python/native/gil.h"
#include "python/native/module.h"

static PyTypeObject *agent_type;

bool py_agent_check(const py_agent *self) {
  return py_check_not_forked() &&
         (!self->job->closed || py_fail_precondition("the agent has shut down"));
}

static bool fill_table(rw_worker_table *table, PyObject *rows) {
  for (Py_ssize_t i = 0; i < PyList_Size(rows); i++) {
    const char *name = NULL;
    rw_rank rank = 0;
    const char *address = NULL;
    rw_error error;
    if (!PyArg_ParseTuple(PyList_GetItem(rows, i), "sis:workers", &name, &rank, &address)) {
      return false;
    }
    if (rw_worker_table_add(table, name, rank, address, &error) != RW_OK) {
      py_raise(&error);
      return false;
    }
  }
  return true;
}

/* `format` is that of PyArg_Parse, where "b" stands for a bool. */
static bool read_option(PyObject *given, const char *name, const char *format, void *field) {
  PyObject *value = PyDict_GetItemString(given, name);
  if (value != NULL && *format == 'b') {
    value = PyObject_IsTrue(value) == 1 ? Py_True : Py_False;
  }
  return value == NULL || (PyErr_Occurred() == NULL && PyArg_Parse(value, format, field));
}

#define FORMAT_OF(field) \
  _Generic(field, const char *: "s", bool: "b", int32_t: "i", uint64_t: "L", double: "d")
#define AND_READ(field, ...) \
  &&read_option(given, #field, FORMAT_OF(options.field), (void *)&options.field)

static PyObject *agent_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
  rw_options options = RW_OPTIONS_INIT;
  PyObject *given = NULL;
  PyObject *rows = NULL;
  if (!(PyArg_ParseTuple(arguments, "O!O", &PyDict_Type, &given, &rows) RW_OPTIONS(AND_READ))) {
    return NULL;
  }
  rw_worker_table *table = rows == Py_None ? NULL : rw_worker_table_create();
  options.workers = table;
  py_agent *self = NULL;
  if (table == NULL || fill_table(table, rows)) {
    self = (py_agent *)PyType_GenericAlloc(type, 0);
  }
  if (self != NULL) {
    rw_error error;
    self->job = self;
    self->callbacks = PyList_New(0);
    if (self->callbacks == NULL ||
        (rw_agent_create(&options, &self->agent, &error) != RW_OK && !py_raise(&error))) {
      Py_CLEAR(self);
    }
  }
  rw_worker_table_destroy(table);
  return (PyObject *)self;
}

/* An agent that was never closed is left running, with its callbacks: the process is exiting. */
static void agent_free(py_agent *self) {
  if (self->job != self) {
    Py_DECREF((PyObject *)self->job);
  } else if (self->agent == NULL) {
    Py_XDECREF(self->callbacks);
  }
  py_free_object((PyObject *)self);
}

static PyObject *agent_group(py_agent *self, PyObject *Py_UNUSED(unused)) {
  if (!py_agent_check(self)) {
    return NULL;
  }
  if (rw_agent_group(self->agent) == NULL) {
    Py_RETURN_NONE;
  }
  py_agent *group = (py_agent *)PyType_GenericAlloc(agent_type, 0);
  if (group != NULL) {
    group->agent = rw_agent_group(self->agent);
    group->job = (py_agent *)Py_NewRef((PyObject *)self->job);
  }
  return (PyObject *)group;
}

static PyObject *agent_close(py_agent *self, PyObject *Py_UNUSED(unused)) {
  self = self->job;
  if (!py_agent_check(self)) {
    return NULL;
  }
  self->closed = true;
  while (self->users > 0) {
    py_sleep_briefly();
  }
  PyThreadState *thread = PyEval_SaveThread();
  rw_agent_destroy(self->agent);
  PyEval_RestoreThread(thread);
  self->agent = NULL;
  Py_CLEAR(self->callbacks);
  py_release_pins();
  Py_RETURN_NONE;
}

static PyObject *run_step(py_agent *self, rw_status (*step)(rw_agent *, rw_error *)) {
  py_wait wait;
  return py_wait_begin(&wait, self) && py_wait_end(&wait, step(self->agent, &wait.error))
             ? Py_NewRef(Py_None)
             : NULL;
}

static PyObject *agent_start(py_agent *self, PyObject *Py_UNUSED(unused)) {
  return run_step(self, rw_agent_start);
}

static PyObject *agent_leave(py_agent *self, PyObject *Py_UNUSED(unused)) {
  return run_step(self, rw_agent_leave);
}

static PyObject *agent_shutdown(py_agent *self, PyObject *arguments) {
  double timeout = 0;
  py_wait wait;
  bool done = PyArg_ParseTuple(arguments, "d", &timeout) && py_wait_begin(&wait, self) &&
              py_wait_end(&wait, rw_agent_shutdown(self->agent, timeout, &wait.error));
  return done ? Py_NewRef(Py_None) : NULL;
}

static PyObject *agent_regroup(py_agent *self, PyObject *arguments) {
  int min_workers = 0;
  double timeout = 0;
  uint64_t generation = 0;
  py_wait wait;
  bool done =
      PyArg_ParseTuple(arguments, "id", &min_workers, &timeout) && py_wait_begin(&wait, self) &&
      py_wait_end(&wait,
                  rw_agent_regroup(self->agent, min_workers, timeout, &generation, &wait.error));
  return done ? PyLong_FromUnsignedLongLong(generation) : NULL;
}

static PyObject *agent_generation(py_agent *self, PyObject *Py_UNUSED(unused)) {
  return py_agent_check(self) ? PyLong_FromUnsignedLongLong(rw_agent_generation(self->agent))
                              : NULL;
}

static PyObject *agent_call_timeout(py_agent *self, PyObject *Py_UNUSED(unused)) {
  if (!py_agent_check(self)) {
    return NULL;
  }
  rw_time span = rw_agent_runtime(self->agent)->settings.call_timeout;
  return PyFloat_FromDouble(span == RW_NEVER ? INFINITY : rw_seconds(span));
}

static PyObject *agent_progress(py_agent *self, PyObject *arguments) {
  const char *name = NULL;
  unsigned long long value = 0;
  rw_error error;
  if (!PyArg_ParseTuple(arguments, "zK", &name, &value) || !py_agent_check(self)) {
    return NULL;
  }
  return rw_agent_progress(self->agent, name, value, &error) == RW_OK ? Py_NewRef(Py_None)
                                                                      : py_raise(&error);
}

static PyObject *tuple_of(const rw_worker_row *row) {
  const rw_worker_info *info = &row->info;
  return Py_BuildValue("sisHsz", info->name, info->rank, info->ip, info->port,
                       rw_worker_state_name(info->state),
                       row->group[0] == '\0' ? NULL : row->group);
}

/* The table may have changed since `info` was read from it. */
static rw_worker_row row_of(const py_agent *self, const rw_worker_info *info) {
  rw_worker_row row = {0};
  (void)!rw_worker_table_find(rw_agent_workers(self->agent), info->name, 0, &row, NULL);
  row.info = *info;
  return row;
}

static PyObject *agent_worker(py_agent *self, PyObject *arguments) {
  const char *name = NULL;
  rw_rank rank = RW_NO_RANK;
  if (!PyArg_ParseTuple(arguments, "|zi", &name, &rank) || !py_agent_check(self)) {
    return NULL;
  }
  const rw_worker_table *table = rw_agent_workers(self->agent);
  rw_worker_info info;
  rw_error error;
  rw_status status = RW_OK;
  if (PyTuple_Size(arguments) == 0) {
    status = rw_worker_table_current(table, &info, &error);
  } else {
    status = name != NULL ? rw_worker_table_by_name(table, name, &info, &error)
                          : rw_worker_table_by_rank(table, rank, &info, &error);
  }
  if (status != RW_OK) {
    return py_raise(&error);
  }
  rw_worker_row row = row_of(self, &info);
  return tuple_of(&row);
}

/* Those of a named group; or with NULL those of the generation, or only its lost members. */
static PyObject *list_workers(const py_agent *self, const char *group, bool lost_members) {
  if (!py_agent_check(self)) {
    return NULL;
  }
  size_t count = 0;
  rw_worker_info *infos = rw_worker_table_list(rw_agent_workers(self->agent), group, &count);
  if (infos == NULL) {
    return PyErr_NoMemory();
  }
  PyObject *list = PyList_New(0);
  for (size_t i = 0; list != NULL && i < count; i++) {
    rw_worker_row row = row_of(self, &infos[i]);
    if (lost_members) {
      rw_worker_row_as_member(&row);
    }
    if (!lost_members || row.info.state == RW_LOST) {
      PyObject *tuple = tuple_of(&row);
      if (tuple == NULL || PyList_Append(list, tuple) != 0) {
        Py_CLEAR(list);
      }
      Py_XDECREF(tuple);
    }
  }
  free(infos);
  return list;
}

static PyObject *agent_workers(py_agent *self, PyObject *arguments) {
  const char *group = NULL;
  return PyArg_ParseTuple(arguments, "|z", &group) ? list_workers(self, group, false) : NULL;
}

static PyObject *agent_lost_members(py_agent *self, PyObject *Py_UNUSED(unused)) {
  return list_workers(self, NULL, true);
}

/* The agent's watchers are given the `info` of a whole row. */
static void on_change(const rw_worker_info *worker, const char *cause, void *callback) {
  PyGILState_STATE state;
  if (py_enter(&state)) {
    PyObject *result = PyObject_CallFunction(
        callback, "Ns", tuple_of(RW_CONTAINER(worker, const rw_worker_row, info)), cause);
    if (result == NULL) {
      PyErr_WriteUnraisable(callback);
    }
    Py_XDECREF(result);
    py_leave(state);
  }
}

static PyObject *agent_watch(py_agent *self, PyObject *callback) {
  rw_error error;
  if (!py_agent_check(self) || PyList_Append(self->job->callbacks, callback) != 0) {
    return NULL;
  }
  return rw_agent_watch(self->agent, on_change, callback, &error) == RW_OK ? Py_NewRef(Py_None)
                                                                           : py_raise(&error);
}

bool py_agent_init(PyObject *module) {
  static PyMethodDef methods[] = {
      METHOD("start", agent_start, METH_NOARGS),
      METHOD("shutdown", agent_shutdown, METH_VARARGS),
      METHOD("leave", agent_leave, METH_NOARGS),
      METHOD("close", agent_close, METH_NOARGS),
      METHOD("worker", agent_worker, METH_VARARGS),
      METHOD("workers", agent_workers, METH_VARARGS),
      METHOD("lost_members", agent_lost_members, METH_NOARGS),
      METHOD("group", agent_group, METH_NOARGS),
      METHOD("watch", agent_watch, METH_O),
      METHOD("progress", agent_progress, METH_VARARGS),
      METHOD("generation", agent_generation, METH_NOARGS),
      METHOD("call_timeout", agent_call_timeout, METH_NOARGS),
      METHOD("regroup", agent_regroup, METH_VARARGS),
      {0},
  };
  static PyType_Slot slots[] = {
      {Py_tp_new, agent_new}, {Py_tp_dealloc, agent_free}, {Py_tp_methods, methods}, {0}};
  static PyType_Spec spec = {"rankwire._native.Agent", sizeof(py_agent), 0, Py_TPFLAGS_DEFAULT,
                             slots};
  return py_add_type(module, &spec, &agent_type);
}

bool py_agent_add_methods(PyMethodDef *methods) {
  bool added = true;
  for (PyMethodDef *each = methods; added && each->ml_name != NULL; each++) {
    PyObject *method = PyDescr_NewMethod(agent_type, each);
    added = method != NULL &&
            PyObject_SetAttrString((PyObject *)agent_type, each->ml_name, method) == 0;
    Py_XDECREF(method);
  }
  return added;
}
