#include "common/base/log.h"
#include "common/base/memory.h"
#include "python/native/native.h"

static PyObject *error_from_status;

struct py_hooks py_hooks;
struct py_names py_names;

#define INTERN(name) ((py_names.name = PyUnicode_InternFromString(#name)) != NULL)

static bool intern_names(void) {
  return INTERN(append) && INTERN(data_ptr) && INTERN(dump) && INTERN(getvalue) && INTERN(items) &&
         INTERN(nbytes) && INTERN(reducer_override) && INTERN(storage_offset) && INTERN(stride) &&
         INTERN(untyped_storage);
}

static bool import(const char *module_name, const char *name, PyObject **found) {
  if (*found == NULL) {
    PyObject *module = PyImport_ImportModule(module_name);
    *found = module == NULL ? NULL : PyObject_GetAttrString(module, name);
    Py_XDECREF(module);
  }
  return *found != NULL;
}

bool py_find_imports(void) {
  static const struct {
    const char *module;
    const char *name;
    PyObject **found;
  } wanted[] = {
      {"concurrent.futures", "Future", &py_hooks.base_future},
      {"contextvars", "Context", &py_hooks.context},
      {"io", "BytesIO", &py_hooks.bytes_io},
      {"pickle", "PickleBuffer", &py_hooks.pickle_buffer},
      {"pickle", "dumps", &py_hooks.plain_dumps},
      {"pickle", "loads", &py_hooks.plain_loads},
      {"rankwire._calls", "by_name", &py_hooks.by_name},
      {"rankwire._future", "Future", &py_hooks.future},
      {"rankwire._lending", "BEGIN", &py_hooks.lent_begin},
      {"rankwire._lending", "END", &py_hooks.lent_end},
      {"rankwire._ref_envelopes", "pack", &py_hooks.pack},
      {"rankwire._pickling", "Reference", &py_hooks.reference_type},
      {"rankwire._pickling", "Pickler", &py_hooks.pickler},
      {"rankwire._pickling", "add_reference", &py_hooks.add_reference},
      {"rankwire._pickling", "dump_with_code", &py_hooks.dump_with_code},
      {"rankwire._pickling", "loads", &py_hooks.loads},
      {"rankwire._pickling", "nest", &py_hooks.nest},
      {"rankwire._pickling", "raise_failure", &py_hooks.raise_failure},
      {"rankwire._pickling", "raise_unpickling_error", &py_hooks.raise_unpickling_error},
      {"rankwire._serving", "run_in_context", &py_hooks.run_in_context},
      {"rankwire._serving", "running_call", &py_hooks.running_call},
      {"rankwire._session", "seconds", &py_hooks.seconds},
      {"rankwire._tensors", "array_fields", &py_hooks.array_fields},
      {"rankwire._tensors", "own_memory", &py_hooks.own_memory},
      {"rankwire._tensors", "rebuild_array", &py_hooks.rebuild_array},
      {"rankwire._tensors", "reducer_for", &py_hooks.reducer_for},
      {"rankwire._torch_tensors", "rebuild_dense", &py_hooks.rebuild_dense},
      {"rankwire._torch_tensors", "reduce_other", &py_hooks.reduce_other},
      {"rankwire._torch_tensors", "set_attributes", &py_hooks.set_attributes},
      {"rankwire._torch_tensors", "tensor_fields", &py_hooks.tensor_fields},
      {"rankwire._workers", "locate", &py_hooks.locate},
  };
  for (size_t i = 0; i < RW_COUNT(wanted); i++) {
    if (!import(wanted[i].module, wanted[i].name, wanted[i].found)) {
      return false;
    }
  }
  return true;
}

PyObject *py_raise(const rw_error *error) { return py_raise_about(error, NULL); }

PyObject *py_raise_about(const rw_error *error, PyObject *label) {
  PyObject *message = PyUnicode_FromString(error->message);
  if (message != NULL && label != NULL) {
    PyObject *original = message;
    message = PyObject_CallMethod(original, "replace", "sOi", PY_PICKLE_FUNCTION, label, 1);
    Py_DECREF(original);
  }
  PyObject *ranks = PyTuple_New(error->rank_count);
  for (uint32_t i = 0; ranks != NULL && i < error->rank_count; i++) {
    PyTuple_SetItem(ranks, i, PyLong_FromLong(error->ranks[i]));
  }
  PyObject *exception =
      PyObject_CallFunction(error_from_status, "sNN", rw_status_name(error->code), message, ranks);
  if (exception != NULL) {
    PyErr_SetObject((PyObject *)Py_TYPE(exception), exception);
    Py_DECREF(exception);
  }
  return NULL;
}

PyObject *py_take_exception(void) {
  PyObject *type = NULL;
  PyObject *exception = NULL;
  PyObject *traceback = NULL;
  PyErr_Fetch(&type, &exception, &traceback);
  PyErr_NormalizeException(&type, &exception, &traceback);
  if (traceback != NULL) {
    PyException_SetTraceback(exception, traceback);
  }
  Py_XDECREF(type);
  Py_XDECREF(traceback);
  return exception;
}

bool py_check_count(Py_ssize_t count, Py_ssize_t expected) {
  if (count != expected) {
    PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", expected, count);
  }
  return count == expected;
}

bool py_add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **type) {
  *type = (PyTypeObject *)PyType_FromSpec(spec);
  return *type != NULL && PyModule_AddType(module, *type) == 0;
}

void py_free_object(PyObject *self) {
  PyTypeObject *type = Py_TYPE(self);
  PyObject_Free(self);
  Py_DECREF((PyObject *)type);
}

static PyObject *warn(PyObject *module, PyObject *message) {
  (void)module;
  const char *text = NULL;
  if (!PyArg_Parse(message, "s", &text)) {
    return NULL;
  }
  rw_log(RW_LOG_WARNING, "%s", text);
  Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"memory_at", py_memory_at, METH_VARARGS, NULL},
    {"memory_in", py_memory_in, METH_VARARGS, NULL},
    {"address_of", py_address_of, METH_O, NULL},
    {"span", py_span, METH_VARARGS, NULL},
    {"reduce_array", py_reduce_array, METH_O, NULL},
    {"reduce_ordered_dict", py_reduce_ordered_dict, METH_O, NULL},
    METHOD("reduce_tensor", py_reduce_tensor, METH_FASTCALL),
    {"knows_storage", py_knows_storage, METH_VARARGS, NULL},
    METHOD("fill_storage", py_fill_storage, METH_FASTCALL),
    {"lasting_memory", py_lasting_memory, METH_O, NULL},
    {"dump", py_dump, METH_VARARGS, NULL},
    {"become_event_loop", py_become_event_loop, METH_NOARGS, NULL},
    {"cuda_download", py_cuda_download, METH_VARARGS, NULL},
    {"cuda_upload", py_cuda_upload, METH_VARARGS, NULL},
    {"cuda_upload_stream", py_cuda_upload_stream, METH_VARARGS, NULL},
    {"read_replies", py_read_replies, METH_VARARGS, NULL},
    {"stop_callbacks", py_stop_callbacks, METH_NOARGS, NULL},
    {"run_blocking", py_run_blocking, METH_O, NULL},
    {"warn", warn, METH_O, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "rankwire._native", .m_size = -1,
                                 .m_methods = functions};

// NOLINTNEXTLINE(bugprone-reserved-identifier,misc-use-internal-linkage): Python looks for it.
RW_API PyObject *PyInit__native(void);

PyObject *PyInit__native(void) {
  py_gil_init();
  bool ready = import("rankwire._errors", "from_status", &error_from_status) && intern_names() &&
               py_pickles_init();
  PyObject *module = ready ? PyModule_Create(&definition) : NULL;
  if (module != NULL &&
      !(py_memory_init(module) && py_agent_init(module) && py_future_init(module) &&
        py_serving_init(module) && py_comm_init(module) && py_calls_init(module) &&
        PyModule_AddStringConstant(module, "PICKLE_FUNCTION", PY_PICKLE_FUNCTION) == 0)) {
    Py_CLEAR(module);
  }
  return module;
}
