/* Converting between Python's buffers and rw_buffer, where possible without a copy. */
#pragma once

#include "common/base/buffer.h"
#include "python/native/cpython.h"

/* Up to this size the library copies a payload anyway, too quickly to release the GIL for it. */
enum { PY_SMALL_PAYLOAD = 64 * 1024 };

/* These make a `Memory`: of bytes that `owner` keeps valid, of a copy, of new bytes, of a PyTorch
 * storage, and of a buffer's segment. */
PyObject *py_memory_new(void *data, Py_ssize_t size, PyObject *owner);
PyObject *py_memory_copy(const void *data, size_t size);
PyObject *py_memory_allocate(size_t size, char **data);
PyObject *py_memory_in_storage(PyObject *storage, Py_ssize_t offset, Py_ssize_t size);
PyObject *py_segment(rw_buffer *buffer, size_t index);
/* Whether it is a `Memory` from py_memory_in_storage or `memory_at`. */
bool py_is_tensor_memory(PyObject *exporter);

/* A list of writable objects, one for each segment, that share the buffer's memory. */
PyObject *py_segments(rw_buffer *buffer);
/* As py_segments, but any after the first can be kept without the rest. */
PyObject *py_segments_apart(rw_buffer *buffer);
/* A list of bytes, one for each segment. */
PyObject *py_copies(rw_buffer *buffer);

/* A buffer over a list of objects with contiguous memory, which it keeps alive unless it copies. */
rw_buffer *py_buffer(PyObject *list, bool copy);
/* The same without a copy, where objects other than `bytes` stay unchanged for `lifetime`. */
rw_buffer *py_borrow(PyObject *list, rw_lifetime lifetime);
rw_buffer *py_buffer_of_bytes(PyObject *bytes);
/* A buffer that outlives the object: that of a received segment, or else a copy. */
rw_buffer *py_lasting_buffer(PyObject *exporter);
/* Releases the objects that the library has finished with. */
void py_release_pins(void);
