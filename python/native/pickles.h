/* Pickling and unpickling the request and the reply of a call. */
#pragma once

#include "common/base/buffer.h"
#include "python/native/cpython.h"

/* The registered function that runs pickled calls. */
#define PY_PICKLE_FUNCTION "rankwire.python"

/* Whether this process is a REPL or a notebook. */
bool py_main_is_interactive(void);

/* The tuple that a request is pickled from. `number` identifies the call in AWAITED, and is odd if
 * a REPL makes it. */
PyObject *py_request(PyObject *function, PyObject *args, PyObject *kwargs, PyObject *number);
/* If it has remote references, `*pins` gets what must be kept until the call completes. */
rw_buffer *py_dump_request(PyObject *request, rw_lifetime lifetime, PyObject **pins);
/* Returns (function, args, kwargs or None). `*number` gets the call's. */
PyObject *py_load_request(rw_buffer *request, long long *number);

/* `outcome` is (True, result), for the `Call` that it answers. `arguments` is the tuple that the
 * function was given, or NULL. */
rw_buffer *py_dump_outcome(PyObject *outcome, PyObject *arguments, PyObject *call);
/* Returns the remote function's result, or raises its exception. */
PyObject *py_load_result(rw_buffer *reply);
