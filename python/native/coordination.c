/* The methods of `Agent` for the collectives, snapshots and the store. */
#include "agent/coordination/collective.h"
#include "agent/coordination/snapshot.h"
#include "agent/coordination/store.h"
#include "common/base/error.h"
#include "python/native/buffers.h"
#include "python/native/gil.h"
#include "python/native/module.h"

static PyObject *barrier(py_agent *self, PyObject *arguments) {
  const char *name = NULL;
  double timeout = 0;
  py_wait wait;
  bool done = PyArg_ParseTuple(arguments, "zd", &name, &timeout) && py_wait_begin(&wait, self) &&
              py_wait_end(&wait, rw_agent_barrier(self->agent, name, timeout, &wait.error));
  return done ? Py_NewRef(Py_None) : NULL;
}

static PyObject *await_membership(py_agent *self, PyObject *arguments) {
  double timeout = 0;
  py_wait wait;
  bool done = PyArg_ParseTuple(arguments, "d", &timeout) && py_wait_begin_lazily(&wait, self) &&
              py_wait_end(&wait, rw_agent_await_membership(self->agent, timeout, &wait.error));
  return done ? Py_NewRef(Py_None) : NULL;
}

/* A list of segments for each value. */
static PyObject *to_lists(const rw_collective_values *values) {
  PyObject *lists = PyList_New((Py_ssize_t)rw_buffer_count(values->small));
  for (size_t i = 0; lists != NULL && i < rw_buffer_count(values->small); i++) {
    PyObject *segments = values->large != NULL && values->large[i] != NULL
                             ? py_segments_apart(values->large[i])
                             : Py_BuildValue("[N]", py_segment(values->small, i));
    if (segments == NULL || PyList_SetItem(lists, (Py_ssize_t)i, segments) != 0) {
      Py_CLEAR(lists);
    }
  }
  return lists;
}

/* An all-gather, or with a root a broadcast. Here and in `publish` the GIL is kept until the value
 * has been copied, so that no other thread changes or frees its memory meanwhile. */
static PyObject *exchange(py_agent *self, PyObject *arguments) {
  const char *name = NULL;
  PyObject *pieces = NULL;
  double timeout = 0;
  rw_rank root = 0;
  if (!PyArg_ParseTuple(arguments, "zOd|i", &name, &pieces, &timeout, &root)) {
    return NULL;
  }
  const rw_rank *from = PyTuple_Size(arguments) == 4 ? &root : NULL;
  rw_buffer *value = py_buffer(pieces, false);
  rw_collective_values values = {0};
  py_wait wait;
  bool done = value != NULL && py_wait_begin_lazily(&wait, self) &&
              py_wait_end(&wait, rw_agent_exchange(self->agent, name, from, value, timeout, &values,
                                                   &wait.error));
  PyObject *lists = done ? to_lists(&values) : NULL;
  rw_collective_values_free(&values);
  rw_buffer_unref(value);
  py_release_pins();
  return lists;
}

static PyObject *small_value_limit(py_agent *self, PyObject *all_gather) {
  return py_agent_check(self) ? PyLong_FromUnsignedLongLong(
                                    rw_agent_small_value_limit(self->agent, all_gather == Py_True))
                              : NULL;
}

/* With a timeout, it publishes a shard. */
static PyObject *publish(py_agent *self, PyObject *arguments) {
  const char *name = NULL;
  PyObject *pieces = NULL;
  double timeout = 0;
  rw_buffer *value = PyArg_ParseTuple(arguments, "sO|d", &name, &pieces, &timeout)
                         ? py_buffer(pieces, false)
                         : NULL;
  bool is_shard = PyTuple_Size(arguments) == 3;
  uint64_t version = 0;
  py_wait wait;
  bool done = value != NULL && py_wait_begin_lazily(&wait, self) &&
              py_wait_end(&wait, is_shard ? rw_agent_publish_shard(self->agent, name, value,
                                                                   timeout, &version, &wait.error)
                                          : rw_agent_publish(self->agent, name, value, &version,
                                                             &wait.error));
  rw_buffer_unref(value);
  py_release_pins();
  return done ? PyLong_FromUnsignedLongLong(version) : NULL;
}

static PyObject *fetch(py_agent *self, PyObject *arguments) {
  const char *name = NULL;
  unsigned long long newer_than = 0;
  double timeout = 0;
  rw_fetched fetched = {0};
  py_wait wait;
  bool done = PyArg_ParseTuple(arguments, "sKd", &name, &newer_than, &timeout) &&
              py_wait_begin(&wait, self) &&
              py_wait_end(&wait, rw_agent_fetch_shards(self->agent, name, newer_than, timeout,
                                                       &fetched, &wait.error));
  PyObject *values = done ? PyList_New((Py_ssize_t)fetched.count) : NULL;
  for (size_t i = 0; values != NULL && i < fetched.count; i++) {
    PyObject *segments = py_segments_apart(fetched.values[i]);
    if (segments == NULL || PyList_SetItem(values, (Py_ssize_t)i, segments) != 0) {
      Py_CLEAR(values);
    }
  }
  PyObject *result = values == NULL ? NULL
                                    : Py_BuildValue("KNN", (unsigned long long)fetched.number,
                                                    PyBool_FromLong(fetched.sharded), values);
  rw_fetched_free(&fetched);
  return result;
}

static PyObject *unpublish(py_agent *self, PyObject *arguments) {
  const char *name = NULL;
  py_wait wait;
  bool done = PyArg_ParseTuple(arguments, "s", &name) && py_wait_begin(&wait, self) &&
              py_wait_end(&wait, rw_agent_unpublish(self->agent, name, &wait.error));
  return done ? Py_NewRef(Py_None) : NULL;
}

static PyObject *abort_collective(py_agent *self, PyObject *arguments) {
  const char *name = NULL;
  const char *message = NULL;
  Py_ssize_t size = 0;
  int for_value = 0;
  py_wait wait;
  if (!PyArg_ParseTuple(arguments, "zy#p", &name, &message, &size, &for_value) ||
      !py_wait_begin(&wait, self)) {
    return NULL;
  }
  /* RW_UNKNOWN is the code of a SerializationError. */
  rw_error cause = rw_error_of(for_value ? RW_UNKNOWN : RW_INVALID_ARGUMENT, "%s", message);
  rw_agent_abort_collective(self->agent, name, &cause);
  return py_wait_end(&wait, RW_OK) ? Py_NewRef(Py_None) : NULL;
}

/* The strings and bytes are borrowed from two tuples. Free both arrays. */
static bool borrow_arguments(PyObject *keys, PyObject *values, const char ***texts,
                             rw_bytes **bytes) {
  *texts = (const char **)calloc((size_t)PyTuple_Size(keys) + 1, sizeof **texts);
  *bytes = calloc((size_t)PyTuple_Size(values) + 1, sizeof **bytes);
  if (*texts == NULL || *bytes == NULL) {
    PyErr_NoMemory();
    return false;
  }
  for (Py_ssize_t i = 0; i < PyTuple_Size(keys); i++) {
    if (!PyArg_Parse(PyTuple_GetItem(keys, i), "s;a key must be a str", &(*texts)[i])) {
      return false;
    }
  }
  for (Py_ssize_t i = 0; i < PyTuple_Size(values); i++) {
    char *data = NULL;
    Py_ssize_t size = 0;
    if (PyBytes_AsStringAndSize(PyTuple_GetItem(values, i), &data, &size) != 0) {
      return false;
    }
    (*bytes)[i] = (rw_bytes){data, (size_t)size};
  }
  return true;
}

static rw_status run(rw_agent *agent, const char *name, rw_store_operation call, rw_error *error) {
  if (!rw_store_find_operation(name, &call.code) ||
      (call.code == rankwire_v1_StoreRequest_SET && call.key_count != call.value_count)) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "%s cannot take %zu keys and %zu values", name,
                   call.key_count, call.value_count);
  }
  return rw_store_run(rw_agent_store(agent), call, error);
}

static PyObject *store_request(py_agent *self, PyObject *arguments) {
  const char *name = NULL;
  PyObject *keys = NULL;
  PyObject *values = NULL;
  long long amount = 0;
  double timeout = 0;
  unsigned long long generation = 0;
  if (!PyArg_ParseTuple(arguments, "sO!O!LdK", &name, &PyTuple_Type, &keys, &PyTuple_Type, &values,
                        &amount, &timeout, &generation)) {
    return NULL;
  }
  const char **texts = NULL;
  rw_bytes *bytes = NULL;
  bool flag = false;
  int64_t number = 0;
  rw_buffer *result = NULL;
  py_wait wait;
  bool done = borrow_arguments(keys, values, &texts, &bytes);
  rw_store_operation call = {.keys = texts,
                             (size_t)PyTuple_Size(keys),
                             bytes,
                             (size_t)PyTuple_Size(values),
                             amount,
                             timeout,
                             generation,
                             &flag,
                             &number,
                             &result};
  done = done && py_wait_begin(&wait, self) &&
         py_wait_end(&wait, run(self->agent, name, call, &wait.error));
  PyObject *answer =
      done ? Py_BuildValue("NLN", PyBool_FromLong(flag), (long long)number, py_copies(result))
           : NULL;
  rw_buffer_unref(result);
  free((void *)texts);
  free(bytes);
  return answer;
}

bool py_coordination_init(void) {
  static PyMethodDef methods[] = {
      METHOD("await_membership", await_membership, METH_VARARGS),
      METHOD("barrier", barrier, METH_VARARGS),
      METHOD("all_gather", exchange, METH_VARARGS),
      METHOD("broadcast", exchange, METH_VARARGS),
      METHOD("abort_collective", abort_collective, METH_VARARGS),
      METHOD("small_value_limit", small_value_limit, METH_O),
      METHOD("publish", publish, METH_VARARGS),
      METHOD("fetch", fetch, METH_VARARGS),
      METHOD("unpublish", unpublish, METH_VARARGS),
      METHOD("store", store_request, METH_VARARGS),
      {0},
  };
  return py_agent_add_methods(methods);
}
