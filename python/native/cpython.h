/* CPython's stable API, and helpers for it that every file of the extension uses. In these files a
 * function needs the GIL unless it says otherwise, and sets an exception if it fails. */
#pragma once

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <rankwire/rankwire.h>
#include <stdlib.h>
#include <string.h>

/* From 3.12 on None is immortal, which the functions of these names know. The macros of 3.11 would
 * overflow its reference count. */
#undef Py_NewRef
#undef Py_XNewRef

#define METHOD(name, function, flags) {name, (PyCFunction)(void (*)(void))(function), flags, NULL}

static inline PyObject *py_call_method(PyObject *self, PyObject *name) {
  return PyObject_CallMethodObjArgs(self, name, NULL);
}

/* The attribute if it is a str, or else NULL. It sets no exception. */
PyObject *py_text_attribute(PyObject *object, PyObject *name);

/* Raises the matching `rankwire.Error`, and returns NULL. */
PyObject *py_raise(const rw_error *error);
/* Raises FAILED_PRECONDITION, and returns false. */
bool py_fail_precondition(const char *message);
/* Clears the exception that is set, and returns it. */
PyObject *py_take_exception(void);
bool py_check_not_forked(void);
/* Checks the number of arguments of a METH_FASTCALL function. */
bool py_check_count(Py_ssize_t count, Py_ssize_t expected);
/* A converter for "O&", from an int. */
int py_to_pointer(PyObject *number, void *address);
/* Makes the type that `spec` describes, and adds it to the module. */
bool py_add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **type);
/* The last step of a tp_dealloc. */
void py_free_object(PyObject *self);
