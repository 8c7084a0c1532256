/* Reading the description of a ring from Python. */
#pragma once

#include "python/native/cpython.h"

/* A converter for "O&". The rw_ring borrows from the tuple. */
int py_to_ring(PyObject *tuple, void *address);
