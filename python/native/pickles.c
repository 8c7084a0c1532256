/* Runs CPython's pickler from C, so that no bytecode runs (see arrays.c). What it cannot pickle
 * goes through _pickling.py, and remote references through _rref_sending.py.
 *
 * A request is (module, function, args, kwargs, number). With a module, the function is its
 * name there, which spares both ends the import that a pickled function costs. A reply is (True,
 * result), or (False, failure). */
#include "python/native/pickles.h"

#include "python/native/buffers.h"
#include "python/native/hooks.h"
#include "python/native/module.h"
#include "python/native/pickle_segments.h"
#include "python/native/serving.h"

/* The most objects that one walk visits. This also ends a walk of a cycle. */
enum { WALK_BUDGET = 256 };

static const char request_phrase[] = "the function or its arguments";
static const char result_phrase[] = "the result";

static PyObject *protocol;

/* The state of a walk through a value's tuples, lists and dicts. */
typedef struct walk {
  int budget;
  /* If NULL, the walk fails at any leaf that is not a scalar. Otherwise such leaves are added to
   * this list, and the walk fails at a container or a leaf that has a referrer besides its parent
   * and `arguments`. */
  PyObject *others;
  PyObject *arguments; /* a tuple */
} walk;

static bool is_scalar(PyObject *value) {
  return value == Py_None || PyBool_Check(value) || PyLong_CheckExact(value) ||
         PyFloat_CheckExact(value) || PyUnicode_CheckExact(value) || PyBytes_CheckExact(value);
}

static bool has_other_referrers(PyObject *value, PyObject *arguments) {
  Py_ssize_t known = 1;
  for (Py_ssize_t i = 0; i < Py_SIZE(arguments); i++) {
    known += PyTuple_GetItem(arguments, i) == value;
  }
  return Py_REFCNT(value) > known;
}

// NOLINTNEXTLINE(misc-no-recursion): the budget bounds it.
static bool walk_value(PyObject *value, walk *state) {
  if (--state->budget < 0) {
    return false;
  }
  if (is_scalar(value)) {
    return true;
  }
  bool ok = state->others == NULL || !has_other_referrers(value, state->arguments);
  if (PyTuple_CheckExact(value)) {
    for (Py_ssize_t i = 0; ok && i < Py_SIZE(value); i++) {
      ok = walk_value(PyTuple_GetItem(value, i), state);
    }
  } else if (PyList_CheckExact(value)) {
    for (Py_ssize_t i = 0; ok && i < Py_SIZE(value); i++) {
      ok = walk_value(PyList_GetItem(value, i), state);
    }
  } else if (PyDict_CheckExact(value)) {
    PyObject *key = NULL;
    PyObject *item = NULL;
    for (Py_ssize_t at = 0; ok && PyDict_Next(value, &at, &key, &item);) {
      ok = walk_value(key, state) && walk_value(item, state);
    }
  } else {
    ok = ok && state->others != NULL && PyList_Append(state->others, value) == 0;
  }
  return ok;
}

static bool is_plain(PyObject *value) { return walk_value(value, &(walk){.budget = WALK_BUDGET}); }

/* Whether no other code can reach the memory of a result, as that of one which its function has
 * just computed. It then needs no copy. */
static bool is_private(PyObject *outcome, PyObject *arguments) {
  if (arguments == NULL || (Py_SIZE(arguments) > 0 && Py_REFCNT(arguments) > 1)) {
    return false;
  }
  walk state = {WALK_BUDGET, PyList_New(0), arguments};
  PyObject *answer = state.others != NULL && walk_value(outcome, &state)
                         ? PyObject_CallFunctionObjArgs(py_hooks.own_memory, state.others, NULL)
                         : NULL;
  bool only_ours = answer == Py_True;
  Py_XDECREF(answer);
  Py_XDECREF(state.others);
  PyErr_Clear(); /* In doubt, it is copied. */
  return only_ours;
}

/* A pickler's reducer_override. `references` is the list for remote references, or None. */
static PyObject *reduce(PyObject *references, PyObject *value) {
  if (references != Py_None && PyObject_TypeCheck(value, (PyTypeObject *)py_hooks.RRef)) {
    return PyObject_CallFunctionObjArgs(py_hooks.add_reference, value, references, NULL);
  }
  PyObject *kind = PyWeakref_NewRef((PyObject *)Py_TYPE(value), NULL);
  PyObject *reducer =
      kind == NULL ? NULL : PyObject_CallFunctionObjArgs(py_hooks.reducer_for, kind, NULL);
  PyObject *reduction = NULL;
  if (reducer != NULL) {
    reduction = reducer == Py_None ? Py_NewRef(Py_NotImplemented)
                                   : PyObject_CallFunctionObjArgs(reducer, value, NULL);
  }
  Py_XDECREF(kind);
  Py_XDECREF(reducer);
  return reduction;
}

bool py_main_is_interactive(void) {
  /* Only an interactive interpreter has a prompt. */
  PyObject *answer =
      PySys_GetObject("ps1") == NULL ? NULL : PyObject_CallNoArgs(py_hooks.main_is_interactive);
  bool is = answer == Py_True;
  Py_XDECREF(answer);
  PyErr_Clear();
  return is;
}

/* Whether `value` is a function or a class of the module __main__. A REPL or a notebook shares that
 * with no other process. */
static bool is_of_main(PyObject *value) {
  PyObject *module = PyCallable_Check(value) ? py_text_attribute(value, py_names.module) : NULL;
  bool is = module != NULL && PyUnicode_CompareWithASCIIString(module, "__main__") == 0;
  Py_XDECREF(module);
  return is;
}

/* Fails for what must be sent as code. */
static PyObject *reduce_for_repl(PyObject *references, PyObject *value) {
  return is_of_main(value) ? PyErr_Format(PyExc_ValueError, "it cannot be imported")
                           : reduce(references, value);
}

/* Returns the pickle, and appends its out-of-band buffers to `buffers`. */
static PyObject *run_pickler(PyObject *value, PyObject *reducer, PyObject *buffers) {
  PyObject *stream = PyObject_CallNoArgs(py_hooks.BytesIO);
  PyObject *pickler =
      stream == NULL ? NULL
                     : PyObject_CallFunction(py_hooks.Pickler, "OOON", stream, protocol, Py_True,
                                             PyObject_GetAttr(buffers, py_names.append));
  PyObject *dumped =
      pickler == NULL || PyObject_SetAttr(pickler, py_names.reducer_override, reducer) != 0
          ? NULL
          : PyObject_CallMethodObjArgs(pickler, py_names.dump, value, NULL);
  PyObject *pickle = dumped == NULL ? NULL : py_call_method(stream, py_names.getvalue);
  Py_XDECREF(dumped);
  Py_XDECREF(pickler);
  Py_XDECREF(stream);
  return pickle;
}

static PyObject *pickle_value(PyObject *value, const char *what, PyObject *references,
                              PyObject *buffers, bool for_repl) {
  static PyMethodDef reducer_override = METHOD("reducer_override", reduce, METH_O);
  static PyMethodDef repl_override = METHOD("reducer_override", reduce_for_repl, METH_O);
  PyObject *reducer =
      PyCFunction_NewEx(for_repl ? &repl_override : &reducer_override, references, NULL);
  PyObject *pickle = reducer == NULL ? NULL : run_pickler(value, reducer, buffers);
  if (reducer != NULL && pickle == NULL && PyErr_ExceptionMatches(PyExc_Exception)) {
    PyErr_Clear();
    PyList_SetSlice(buffers, 0, PY_SSIZE_T_MAX, NULL);
    if (references != Py_None) {
      PyList_SetSlice(references, 0, PY_SSIZE_T_MAX, NULL);
    }
    pickle = PyObject_CallFunction(py_hooks.dump_with_code, "OsNON", value, what,
                                   PyCFunction_NewEx(&reducer_override, references, NULL), buffers,
                                   PyBool_FromLong(for_repl));
  }
  Py_XDECREF(reducer);
  return pickle;
}

/* `references` is as for `reduce`, `call` is the one that a reply answers, and `lent` is as for
 * py_message_segments. */
static PyObject *dump_segments(PyObject *value, const char *what, PyObject *references,
                               PyObject *call, bool *lent) {
  PyObject *buffers = PyList_New(0);
  bool for_repl = py_main_is_interactive() || py_call_is_from_repl(call);
  PyObject *pickle =
      buffers == NULL ? NULL : pickle_value(value, what, references, buffers, for_repl);
  if (pickle != NULL && references != Py_None && PyList_Size(references) > 0) {
    pickle = PyObject_CallFunction(py_hooks.pack, "NOOsO", pickle, buffers, references, what, call);
  }
  PyObject *segments = pickle == NULL ? NULL : py_message_segments(pickle, buffers, lent);
  Py_XDECREF(pickle);
  Py_XDECREF(buffers);
  return segments;
}

static PyObject *dump_value(PyObject *Py_UNUSED(module), PyObject *arguments) {
  PyObject *value = NULL;
  const char *what = NULL;
  return PyArg_ParseTuple(arguments, "Os", &value, &what)
             ? dump_segments(value, what, Py_None, NULL, NULL)
             : NULL;
}

static rw_buffer *dump_plain(PyObject *value) {
  PyObject *pickle = PyObject_CallFunctionObjArgs(py_hooks.plain_dumps, value, protocol, NULL);
  rw_buffer *buffer = pickle == NULL ? NULL : py_buffer_of_bytes(pickle);
  Py_XDECREF(pickle);
  return buffer;
}

/* The value's memory lasts for `lifetime`, and what it lends for `lent_lifetime`. A request has
 * `pins`, and a reply has a `call`. */
static rw_buffer *dump(PyObject *value, const char *what, PyObject *call, PyObject **pins,
                       rw_lifetime lifetime, rw_lifetime lent_lifetime) {
  bool lent = false;
  PyObject *references = PyList_New(0);
  PyObject *segments = references == NULL ? NULL
                                          : dump_segments(value, what, references, call,
                                                          lifetime == lent_lifetime ? NULL : &lent);
  if (segments != NULL && pins != NULL && PyList_Size(references) > 0) {
    *pins = Py_NewRef(references);
  }
  Py_XDECREF(references);
  if (segments != NULL && PyList_Size(segments) > RW_MAX_SEGMENTS) {
    segments = PyObject_CallFunction(py_hooks.nest, "Ni", segments, RW_MAX_SEGMENTS);
  }
  rw_buffer *buffer =
      segments == NULL ? NULL : py_borrow(segments, lent ? lent_lifetime : lifetime);
  Py_XDECREF(segments);
  return buffer;
}

rw_buffer *py_dump_request(PyObject *request, rw_lifetime lifetime, PyObject **pins) {
  return is_plain(request)
             ? dump_plain(request)
             : dump(request, request_phrase, Py_None, pins, lifetime, RW_UNTIL_COMPLETED);
}

rw_buffer *py_dump_outcome(PyObject *outcome, PyObject *arguments, PyObject *call) {
  if (is_plain(outcome)) {
    return dump_plain(outcome);
  }
  /* A garbage collection that frees a tensor would release the GIL before the result has been
   * copied. */
  bool collecting = PyGC_Disable();
  rw_lifetime lifetime = is_private(outcome, arguments) ? RW_UNTIL_RELEASED : RW_UNTIL_RETURN;
  rw_buffer *reply = dump(outcome, result_phrase, call, NULL, lifetime, RW_UNTIL_RELEASED);
  if (collecting) {
    PyGC_Enable();
  }
  return reply;
}

/* Replaces the exception that is set with one that says what could not be unpickled. */
static PyObject *fail_unpickling(const char *what) {
  return PyObject_CallFunction(py_hooks.raise_unreadable, "Ns", py_take_exception(), what);
}

/* Returns a tuple of `size` items. */
static PyObject *load(rw_buffer *buffer, const char *what, Py_ssize_t size) {
  PyObject *value = NULL;
  if (rw_buffer_count(buffer) == 1) {
    PyObject *data = py_segment(buffer, 0);
    value = data == NULL ? NULL : PyObject_CallFunctionObjArgs(py_hooks.plain_loads, data, NULL);
    Py_XDECREF(data);
  } else {
    value = PyObject_CallFunction(py_hooks.loads, "Ns", py_segments_apart(buffer), what);
  }
  if (value != NULL && !(PyTuple_CheckExact(value) && Py_SIZE(value) == size)) {
    Py_CLEAR(value);
    PyErr_SetString(PyExc_ValueError, "it is not from this version of Rankwire");
  }
  return value != NULL ? value : fail_unpickling(what);
}

PyObject *py_load_result(rw_buffer *reply) {
  PyObject *outcome = load(reply, result_phrase, 2);
  if (outcome == NULL) {
    return NULL;
  }
  PyObject *value = PyTuple_GetItem(outcome, 1);
  PyObject *result = PyTuple_GetItem(outcome, 0) == Py_True
                         ? Py_NewRef(value)
                         : PyObject_CallFunctionObjArgs(py_hooks.raise_failure, value, NULL);
  Py_DECREF(outcome);
  return result;
}

/* The name of the module whose global `name` is `function`, or NULL. It sets no exception. */
static PyObject *module_name_of(PyObject *function, PyObject *name) {
  PyObject *module_name = name == NULL ? NULL : py_text_attribute(function, py_names.module);
  PyObject *module =
      module_name == NULL ? NULL : PyDict_GetItem(PyImport_GetModuleDict(), module_name);
  if (module == NULL || !PyModule_Check(module) ||
      PyDict_GetItem(PyModule_GetDict(module), name) != function) {
    Py_CLEAR(module_name);
  }
  return module_name;
}

PyObject *py_request(PyObject *function, PyObject *args, PyObject *kwargs, PyObject *number) {
  PyObject *name = py_text_attribute(function, py_names.qualname);
  PyObject *module_name =
      py_main_is_interactive() && is_of_main(function) ? NULL : module_name_of(function, name);
  PyObject *positional = args == Py_None ? PyTuple_New(0) : PySequence_Tuple(args);
  PyObject *keywords = NULL;
  if (positional != NULL) {
    keywords = kwargs == Py_None
                   ? Py_NewRef(Py_None)
                   : PyObject_CallFunctionObjArgs((PyObject *)&PyDict_Type, kwargs, NULL);
  }
  PyObject *request = NULL;
  if (keywords != NULL) {
    request = module_name != NULL
                  ? PyTuple_Pack(5, module_name, name, positional, keywords, number)
                  : PyTuple_Pack(5, Py_None, function, positional, keywords, number);
  }
  Py_XDECREF(name);
  Py_XDECREF(module_name);
  Py_XDECREF(positional);
  Py_XDECREF(keywords);
  return request;
}

/* The function is looked up for each call, since it may have been redefined. */
static PyObject *find_function(PyObject *module_name, PyObject *name) {
  /* PyImport_GetModule waits for another thread's import, and is slow for what was not imported. */
  bool is_main = PyUnicode_Check(module_name) &&
                 PyUnicode_CompareWithASCIIString(module_name, "__main__") == 0;
  PyObject *module = is_main ? Py_XNewRef(PyDict_GetItem(PyImport_GetModuleDict(), module_name))
                             : PyImport_GetModule(module_name);
  if (module == NULL && PyErr_Occurred() == NULL) {
    module = PyImport_Import(module_name);
  }
  PyObject *function = module == NULL ? NULL : PyObject_GetAttr(module, name);
  Py_XDECREF(module);
  return function != NULL ? function : fail_unpickling(request_phrase);
}

PyObject *py_load_request(rw_buffer *request, long long *number) {
  PyObject *given = load(request, request_phrase, 5);
  PyObject *module_name = NULL;
  PyObject *function = NULL;
  PyObject *args = NULL;
  PyObject *kwargs = NULL;
  if (given == NULL ||
      !PyArg_ParseTuple(given, "OOO!OL", &module_name, &function, &PyTuple_Type, &args, &kwargs,
                        number) ||
      (kwargs != Py_None && !PyArg_Parse(kwargs, "O!", &PyDict_Type, &kwargs))) {
    Py_XDECREF(given);
    return NULL;
  }
  function = module_name == Py_None ? Py_NewRef(function) : find_function(module_name, function);
  PyObject *loaded = function == NULL ? NULL : PyTuple_Pack(3, function, args, kwargs);
  Py_XDECREF(function);
  Py_DECREF(given);
  return loaded;
}

bool py_pickles_init(PyObject *module) {
  static PyMethodDef functions[] = {METHOD("dump", dump_value, METH_VARARGS), {0}};
  protocol = PyLong_FromLong(5);
  return protocol != NULL && PyModule_AddFunctions(module, functions) == 0 &&
         PyModule_AddStringConstant(module, "PICKLE_FUNCTION", PY_PICKLE_FUNCTION) == 0;
}
