/* Reading a call's reply, at once or through a `rankwire.Future`. */
#pragma once

#include "python/native/cpython.h"

typedef struct py_reply_reader {
  PyObject *decode; /* takes the reply's segments; NULL for a pickle */
  PyObject *number; /* of a pickled call. It is in AWAITED until this is cleared */
  PyObject *pins;   /* the remote references in the request, or NULL */
} py_reply_reader;

/* Gives the reader of a pickled call its `number`. */
bool py_reply_reader_await(py_reply_reader *reader);
void py_reply_reader_clear(py_reply_reader *reader);
/* `error` is NULL if there is a reply. */
PyObject *py_read_reply(const py_reply_reader *reader, rw_buffer *reply, const rw_error *error);

/* A `rankwire.Future`. It takes `future`, and the contents of `reader`. */
PyObject *py_future_new(rw_future *future, py_reply_reader *reader);
