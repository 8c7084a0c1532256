/* The ids of rings, and copies to and from a CUDA device. */
#include "agent/extension.h"
#include "gpu/driver.h"
#include "gpu/nccl_library.h"
#include "python/native/native.h"

int py_to_ring(PyObject *tuple, void *address) {
  rw_ring *ring = address;
  const char *ranks = NULL;
  Py_ssize_t bytes = 0;
  int parsed = PyArg_ParseTuple(tuple, "iz#i", &ring->id, &ranks, &bytes, &ring->root);
  ring->ranks = (const void *)ranks;
  ring->size = (size_t)bytes / sizeof(rw_rank);
  return parsed;
}

int py_to_pointer(PyObject *number, void *address) {
  void *pointer = PyLong_AsVoidPtr(number);
  memcpy(address, (const void *)&pointer, sizeof pointer);
  return PyErr_Occurred() == NULL;
}

PyObject *py_agent_unique_ids(py_agent *self, PyObject *arguments) {
  rw_ring ring;
  Py_ssize_t count = 0;
  double timeout = 0;
  rw_buffer *ids = NULL;
  py_wait wait;
  bool done = PyArg_ParseTuple(arguments, "O&nd", py_to_ring, &ring, &count, &timeout) &&
              py_wait_begin(&wait, self) &&
              py_wait_end(&wait, rw_nccl_unique_ids(self->agent, ring, (size_t)count, timeout, &ids,
                                                    &wait.error));
  PyObject *list = done ? py_copies(ids) : NULL;
  rw_buffer_unref(ids);
  return list;
}

PyObject *py_agent_share_ids(py_agent *self, PyObject *arguments) {
  rw_ring ring;
  PyObject *pieces = NULL;
  double timeout = 0;
  if (!PyArg_ParseTuple(arguments, "O&Od", py_to_ring, &ring, &pieces, &timeout)) {
    return NULL;
  }
  /* Copied, since the root returns before the others have them. */
  rw_buffer *own = py_buffer(pieces, true);
  rw_buffer *ids = NULL;
  py_wait wait;
  bool done =
      own != NULL && py_wait_begin(&wait, self) &&
      py_wait_end(&wait, rw_ring_share_ids(self->agent, ring, own, timeout, &ids, &wait.error));
  PyObject *list = done ? py_copies(ids) : NULL;
  rw_buffer_unref(own);
  rw_buffer_unref(ids);
  return list;
}

PyObject *py_agent_cuda_device(py_agent *self, PyObject *unused) {
  (void)unused;
  int device = 0;
  py_wait wait;
  bool done = py_wait_begin(&wait, self) &&
              py_wait_end(&wait, rw_cuda_default_device(self->agent, &device, &wait.error));
  return done ? PyLong_FromLong(device) : NULL;
}

PyObject *py_agent_interface(py_agent *self, PyObject *unused) {
  (void)unused;
  if (!py_agent_check(self)) {
    return NULL;
  }
  const char *name = rw_agent_runtime(self->agent)->settings.ifname;
  char for_nccl[IF_NAMESIZE + 1];
  return Py_BuildValue("sz", name, rw_nccl_needs_interface(name, for_nccl) ? for_nccl : NULL);
}

PyObject *py_cuda_download(PyObject *module, PyObject *arguments) {
  (void)module;
  void *source = NULL;
  Py_ssize_t size = 0;
  struct CUstream_st *stream = NULL;
  rw_buffer *copy = NULL;
  py_wait wait;
  bool done =
      PyArg_ParseTuple(arguments, "O&nO&", py_to_pointer, &source, &size, py_to_pointer, &stream) &&
      py_wait_begin(&wait, NULL) &&
      py_wait_end(&wait, rw_cuda_download(&(rw_bytes){source, (size_t)size}, 1, stream, &copy,
                                          &wait.error));
  PyObject *segments = done ? py_segments(copy) : NULL;
  rw_buffer_unref(copy);
  return segments;
}

PyObject *py_cuda_upload(PyObject *module, PyObject *arguments) {
  (void)module;
  Py_buffer source;
  void *destination = NULL;
  struct CUstream_st *stream = NULL;
  if (!PyArg_ParseTuple(arguments, "y*O&O&", &source, py_to_pointer, &destination, py_to_pointer,
                        &stream)) {
    return NULL;
  }
  rw_bytes segment = {source.buf, (size_t)source.len};
  py_wait wait;
  bool done = py_wait_begin(&wait, NULL) &&
              py_wait_end(&wait, rw_cuda_upload(segment, destination, stream, &wait.error));
  PyBuffer_Release(&source);
  return done ? Py_NewRef(Py_None) : NULL;
}

PyObject *py_cuda_upload_stream(PyObject *module, PyObject *arguments) {
  (void)module;
  int device = 0;
  CUstream stream = NULL;
  py_wait wait;
  bool done = PyArg_ParseTuple(arguments, "i", &device) && py_wait_begin(&wait, NULL) &&
              py_wait_end(&wait, rw_device_upload_stream(device, &stream, &wait.error));
  return done ? PyLong_FromVoidPtr(stream) : NULL;
}
