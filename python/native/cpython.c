/* Raising the library's errors, checking arguments, and making types. */
#include "python/native/cpython.h"

#include "common/base/error.h"
#include "common/runtime/grpc_lifetime.h"
#include "python/native/hooks.h"

PyObject *py_text_attribute(PyObject *object, PyObject *name) {
  PyObject *text = PyObject_GetAttr(object, name);
  if (text == NULL || !PyUnicode_CheckExact(text)) {
    PyErr_Clear();
    Py_CLEAR(text);
  }
  return text;
}

PyObject *py_raise(const rw_error *error) {
  PyObject *ranks = PyTuple_New(error->rank_count);
  for (uint32_t i = 0; ranks != NULL && i < error->rank_count; i++) {
    PyTuple_SetItem(ranks, i, PyLong_FromLong(error->ranks[i]));
  }
  PyObject *exception = PyObject_CallFunction(py_hooks.from_status, "ssN",
                                              rw_status_name(error->code), error->message, ranks);
  if (exception != NULL) {
    PyErr_SetObject((PyObject *)Py_TYPE(exception), exception);
    Py_DECREF(exception);
  }
  return NULL;
}

bool py_fail_precondition(const char *message) {
  rw_error error = rw_error_of(RW_FAILED_PRECONDITION, "%s", message);
  return py_raise(&error) != NULL;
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

bool py_check_not_forked(void) {
  rw_error error;
  return rw_check_not_forked(&error) == RW_OK || py_raise(&error) != NULL;
}

bool py_check_count(Py_ssize_t count, Py_ssize_t expected) {
  if (count != expected) {
    PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", expected, count);
  }
  return count == expected;
}

int py_to_pointer(PyObject *number, void *address) {
  void *pointer = PyLong_AsVoidPtr(number);
  memcpy(address, (const void *)&pointer, sizeof pointer);
  return PyErr_Occurred() == NULL;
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
