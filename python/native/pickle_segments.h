/* Laying out a pickle and its out-of-band buffers as the segments of a message. */
#pragma once

#include "python/native/cpython.h"

/* Returns a list of the segments, which share the buffers' memory. Unless `lent` is NULL, it is set
 * if some of the buffers are lent, and the others are then copied. */
PyObject *py_message_segments(PyObject *pickle, PyObject *buffers, bool *lent);
