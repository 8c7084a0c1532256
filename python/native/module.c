#include "python/native/native.h"

static PyObject *error_from_status;

PyObject *py_raise(const rw_error *error) {
  PyObject *ranks = PyTuple_New(error->rank_count);
  for (uint32_t i = 0; ranks != NULL && i < error->rank_count; i++) {
    PyTuple_SetItem(ranks, i, PyLong_FromLong(error->ranks[i]));
  }
  PyObject *exception = PyObject_CallFunction(error_from_status, "ssN", rw_status_name(error->code),
                                              error->message, ranks);
  if (exception != NULL) {
    PyErr_SetObject((PyObject *)Py_TYPE(exception), exception);
    Py_DECREF(exception);
  }
  return NULL;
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

static PyMethodDef functions[] = {
    {"memory_at", py_memory_at, METH_VARARGS, NULL},
    {"cuda_download", py_cuda_download, METH_VARARGS, NULL},
    {"cuda_upload", py_cuda_upload, METH_VARARGS, NULL},
    {"retire", py_retire, METH_NOARGS, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "rankwire._native", .m_size = -1,
                                 .m_methods = functions};

// NOLINTNEXTLINE(bugprone-reserved-identifier,misc-use-internal-linkage): Python looks for it.
RW_API PyObject *PyInit__native(void);

PyObject *PyInit__native(void) {
  PyObject *errors = PyImport_ImportModule("rankwire._errors");
  error_from_status = errors == NULL ? NULL : PyObject_GetAttrString(errors, "from_status");
  Py_XDECREF(errors);
  PyObject *module = error_from_status == NULL ? NULL : PyModule_Create(&definition);
  if (module != NULL && !(py_memory_init(module) && py_agent_init(module) &&
                          py_calls_init(module) && py_comm_init(module))) {
    Py_CLEAR(module);
  }
  return module;
}
