/* What other files need to know of a running handler. */
#pragma once

#include "python/native/cpython.h"

/* As rw_nesting_call_depth, for the current context. It cannot fail. */
unsigned py_call_depth(bool blocking);

/* Whether `call`, which may be NULL or None, is a `Call` from a REPL or a notebook. */
bool py_call_is_from_repl(PyObject *call);
