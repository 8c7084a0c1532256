/* Exchanging NCCL ids, and copying to and from a CUDA device. */
#include "python/native/gpu.h"

#include "agent/extension.h"
#include "gpu/driver.h"
#include "gpu/nccl_library.h"
#include "python/native/buffers.h"
#include "python/native/gil.h"
#include "python/native/module.h"

int py_to_ring(PyObject *tuple, void *address) {
  rw_ring *ring = address;
  const char *ranks = NULL;
  Py_ssize_t bytes = 0;
  int parsed = PyArg_ParseTuple(tuple, "iz#i", &ring->id, &ranks, &bytes, &ring->root);
  ring->ranks = (const void *)ranks;
  ring->size = (size_t)bytes / sizeof(rw_rank);
  return parsed;
}

static PyObject *unique_ids(py_agent *self, PyObject *arguments) {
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

static PyObject *share_ids(py_agent *self, PyObject *arguments) {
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

static PyObject *cuda_device(py_agent *self, PyObject *Py_UNUSED(unused)) {
  int device = 0;
  py_wait wait;
  bool done = py_wait_begin(&wait, self) &&
              py_wait_end(&wait, rw_cuda_default_device(self->agent, &device, &wait.error));
  return done ? PyLong_FromLong(device) : NULL;
}

static PyObject *interface(py_agent *self, PyObject *Py_UNUSED(unused)) {
  if (!py_agent_check(self)) {
    return NULL;
  }
  const char *name = rw_agent_runtime(self->agent)->settings.ifname;
  char for_nccl[IF_NAMESIZE + 1];
  return Py_BuildValue("sz", name, rw_nccl_needs_interface(name, for_nccl) ? for_nccl : NULL);
}

static PyObject *download(PyObject *Py_UNUSED(module), PyObject *arguments) {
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

static PyObject *upload(PyObject *Py_UNUSED(module), PyObject *arguments) {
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

static PyObject *upload_stream(PyObject *Py_UNUSED(module), PyObject *arguments) {
  int device = 0;
  CUstream stream = NULL;
  py_wait wait;
  bool done = PyArg_ParseTuple(arguments, "i", &device) && py_wait_begin(&wait, NULL) &&
              py_wait_end(&wait, rw_device_upload_stream(device, &stream, &wait.error));
  return done ? PyLong_FromVoidPtr(stream) : NULL;
}

bool py_gpu_init(PyObject *module) {
  static PyMethodDef methods[] = {
      METHOD("unique_ids", unique_ids, METH_VARARGS),
      METHOD("share_ids", share_ids, METH_VARARGS),
      METHOD("cuda_device", cuda_device, METH_NOARGS),
      METHOD("interface", interface, METH_NOARGS),
      {0},
  };
  static PyMethodDef functions[] = {
      METHOD("cuda_download", download, METH_VARARGS),
      METHOD("cuda_upload", upload, METH_VARARGS),
      METHOD("cuda_upload_stream", upload_stream, METH_VARARGS),
      {0},
  };
  return py_agent_add_methods(methods) && PyModule_AddFunctions(module, functions) == 0;
}
