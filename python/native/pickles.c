/* The pickles of a call. Plain data goes straight to CPython's pickler, and the rest through
 * _parcels.py.
 *
 * A request is (module, function, args, kwargs, copy, number). With a module, the function is its
 * name there, which spares both ends the import that a pickled function costs. A reply is (True,
 * result), or (False, failure). */
#include "python/native/native.h"

/* How many objects are looked at. It also ends a cycle. */
enum { PLAIN_OBJECTS = 256 };

static const char request_noun[] = "the function or its arguments";
static const char result_noun[] = "the result";

static PyObject *protocol;
static PyObject *module_key;
static PyObject *name_key;

bool py_pickles_init(void) {
  protocol = PyLong_FromLong(5);
  module_key = PyUnicode_InternFromString("__module__");
  name_key = PyUnicode_InternFromString("__qualname__");
  return protocol != NULL && module_key != NULL && name_key != NULL;
}

// NOLINTNEXTLINE(misc-no-recursion): `budget` bounds it.
static bool is_plain(PyObject *value, int *budget) {
  if (--*budget < 0) {
    return false;
  }
  bool plain = true;
  if (PyTuple_CheckExact(value)) {
    for (Py_ssize_t i = 0; plain && i < Py_SIZE(value); i++) {
      plain = is_plain(PyTuple_GetItem(value, i), budget);
    }
  } else if (PyList_CheckExact(value)) {
    for (Py_ssize_t i = 0; plain && i < Py_SIZE(value); i++) {
      plain = is_plain(PyList_GetItem(value, i), budget);
    }
  } else if (PyDict_CheckExact(value)) {
    PyObject *key = NULL;
    PyObject *item = NULL;
    for (Py_ssize_t at = 0; plain && PyDict_Next(value, &at, &key, &item);) {
      plain = is_plain(key, budget) && is_plain(item, budget);
    }
  } else {
    plain = value == Py_None || PyBool_Check(value) || PyLong_CheckExact(value) ||
            PyFloat_CheckExact(value) || PyUnicode_CheckExact(value) || PyBytes_CheckExact(value);
  }
  return plain;
}

/* A request has `pins`, and a reply has the `call` that it answers. */
static rw_buffer *dump(PyObject *value, const char *noun, bool copy, PyObject *call,
                       PyObject **pins) {
  int budget = PLAIN_OBJECTS;
  bool plain = is_plain(value, &budget);
  PyObject *dumped =
      plain ? PyObject_CallFunctionObjArgs(py_imports.plain_dumps, value, protocol, NULL)
            : PyObject_CallFunction(py_imports.pack, "OsO", value, noun, call);
  if (dumped == NULL) {
    return NULL;
  }
  if (!plain && pins != NULL && PyTuple_GetItem(dumped, 1) != Py_None) {
    *pins = Py_NewRef(PyTuple_GetItem(dumped, 1));
  }
  rw_buffer *buffer =
      plain ? py_buffer_of_bytes(dumped) : py_buffer(PyTuple_GetItem(dumped, 0), copy);
  Py_DECREF(dumped);
  return buffer;
}

rw_buffer *py_dump_request(PyObject *request, bool copy, PyObject **pins) {
  return dump(request, request_noun, copy, Py_None, pins);
}

rw_buffer *py_dump_result(PyObject *result, bool copy, PyObject *call) {
  PyObject *outcome = PyTuple_Pack(2, Py_True, result);
  rw_buffer *buffer = outcome == NULL ? NULL : dump(outcome, result_noun, copy, call, NULL);
  Py_XDECREF(outcome);
  return buffer;
}

/* Replaces the exception that is set with one that says what could not be unpickled. */
static PyObject *explain(const char *noun) {
  return PyObject_CallFunction(py_imports.unreadable, "Ns", py_take_exception(), noun);
}

/* Returns a tuple of `size` items. */
static PyObject *load(rw_buffer *buffer, const char *noun, Py_ssize_t size) {
  PyObject *value = NULL;
  if (rw_buffer_count(buffer) == 1) {
    PyObject *data = py_segment(buffer, 0);
    value = data == NULL ? NULL : PyObject_CallFunctionObjArgs(py_imports.plain_loads, data, NULL);
    Py_XDECREF(data);
  } else {
    value = PyObject_CallFunction(py_imports.loads, "Ns", py_segments(buffer), noun);
  }
  if (value != NULL && !(PyTuple_CheckExact(value) && Py_SIZE(value) == size)) {
    Py_CLEAR(value);
    PyErr_SetString(PyExc_ValueError, "it is not from this version of Rankwire");
  }
  return value != NULL ? value : explain(noun);
}

PyObject *py_load_result(rw_buffer *reply) {
  PyObject *outcome = load(reply, result_noun, 2);
  if (outcome == NULL) {
    return NULL;
  }
  PyObject *value = PyTuple_GetItem(outcome, 1);
  PyObject *result = PyTuple_GetItem(outcome, 0) == Py_True
                         ? Py_NewRef(value)
                         : PyObject_CallFunctionObjArgs(py_imports.raise_failure, value, NULL);
  Py_DECREF(outcome);
  return result;
}

/* The name of the module in which `function` is `name`, or NULL. It sets no exception. */
static PyObject *home_of(PyObject *function, PyObject *name) {
  PyObject *home = PyObject_GetAttr(function, module_key);
  if (home == NULL) {
    PyErr_Clear();
    return NULL;
  }
  PyObject *module = PyDict_GetItem(PyImport_GetModuleDict(), home);
  if (module == NULL || !PyModule_Check(module) ||
      PyDict_GetItem(PyModule_GetDict(module), name) != function) {
    Py_CLEAR(home);
  }
  return home;
}

PyObject *py_request(PyObject *function, PyObject *args, PyObject *kwargs, PyObject *copy,
                     PyObject *number, PyObject **label) {
  PyObject *home = NULL;
  *label = PyObject_GetAttr(function, name_key);
  if (*label != NULL && PyUnicode_CheckExact(*label)) {
    home = home_of(function, *label);
  } else {
    PyErr_Clear();
    Py_XDECREF(*label);
    *label = PyType_GetQualName(Py_TYPE(function));
  }
  PyObject *positional = args == Py_None ? PyTuple_New(0) : PySequence_Tuple(args);
  PyObject *keywords = NULL;
  if (positional != NULL) {
    keywords = kwargs == Py_None
                   ? Py_NewRef(Py_None)
                   : PyObject_CallFunctionObjArgs((PyObject *)&PyDict_Type, kwargs, NULL);
  }
  PyObject *request = NULL;
  if (keywords != NULL) {
    request = home != NULL ? PyTuple_Pack(6, home, *label, positional, keywords, copy, number)
                           : PyTuple_Pack(6, Py_None, function, positional, keywords, copy, number);
  }
  Py_XDECREF(home);
  Py_XDECREF(positional);
  Py_XDECREF(keywords);
  return request;
}

/* Looked up for each call, since it may have been redefined. */
static PyObject *find(PyObject *home, PyObject *name) {
  /* PyImport_GetModule waits for another thread's import, and is slow for what was not imported. */
  bool is_main = PyUnicode_Check(home) && PyUnicode_CompareWithASCIIString(home, "__main__") == 0;
  PyObject *module = is_main ? Py_XNewRef(PyDict_GetItem(PyImport_GetModuleDict(), home))
                             : PyImport_GetModule(home);
  if (module == NULL && PyErr_Occurred() == NULL) {
    module = PyImport_Import(home);
  }
  PyObject *function = module == NULL ? NULL : PyObject_GetAttr(module, name);
  Py_XDECREF(module);
  return function != NULL ? function : explain(request_noun);
}

PyObject *py_load_request(rw_buffer *request, long long *number) {
  PyObject *given = load(request, request_noun, 6);
  if (given == NULL || !PyArg_Parse(PyTuple_GetItem(given, 5), "L", number)) {
    Py_XDECREF(given);
    return NULL;
  }
  PyObject *home = PyTuple_GetItem(given, 0);
  PyObject *function = PyTuple_GetItem(given, 1);
  function = home == Py_None ? Py_NewRef(function) : find(home, function);
  PyObject *loaded = function == NULL
                         ? NULL
                         : PyTuple_Pack(4, function, PyTuple_GetItem(given, 2),
                                        PyTuple_GetItem(given, 3), PyTuple_GetItem(given, 4));
  Py_XDECREF(function);
  Py_DECREF(given);
  return loaded;
}
