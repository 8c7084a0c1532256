/* Pickling NumPy arrays and PyTorch's dense CPU tensors as their memory and a layout.
 *
 * This is in C because no bytecode may run, and the GIL must not be released, between a handler's
 * return and the copy of its result: another thread could then change the arrays, under a lock that
 * the handler has just given up. So only attributes and methods that keep the GIL are used here.
 * _tensors.py and _torch_tensors.py rebuild these, and pickle all other kinds. */
#include "common/base/memory.h"
#include "python/native/buffers.h"
#include "python/native/hooks.h"
#include "python/native/module.h"

/* A view keeps its strides by travelling with the gaps between its elements. It is thin, and is
 * compacted instead, if that would take more than this many bytes and this many times its own. */
enum { THIN_BYTES = 1 << 20, THIN_RATIO = 4 };

/* The bytes that hold an array's elements. */
typedef struct span {
  Py_ssize_t start; /* from the first element; negative if a stride is */
  Py_ssize_t size;
  bool thin;
} span;

/* `unit` is the bytes in a stride of 1. */
static bool measure(PyObject *shape, PyObject *strides, Py_ssize_t unit, Py_ssize_t itemsize,
                    span *out) {
  Py_ssize_t low = 0;
  Py_ssize_t high = itemsize;
  double own = (double)itemsize; /* a broadcast view can have more than fits an integer */
  for (Py_ssize_t i = 0; i < PyTuple_Size(shape) && PyErr_Occurred() == NULL; i++) {
    Py_ssize_t length = PyLong_AsSsize_t(PyTuple_GetItem(shape, i));
    Py_ssize_t stride = PyLong_AsSsize_t(PyTuple_GetItem(strides, i));
    own *= (double)length;
    if (own > 0) {
      *(stride < 0 ? &low : &high) += stride * unit * (length - 1);
    }
  }
  *out = own > 0 ? (span){low, high - low, false} : (span){0};
  out->thin = out->size > THIN_BYTES && (double)out->size > THIN_RATIO * own;
  return PyErr_Occurred() == NULL;
}

static PyObject *span_of(PyObject *Py_UNUSED(module), PyObject *arguments) {
  PyObject *shape = NULL;
  PyObject *strides = NULL;
  Py_ssize_t itemsize = 0;
  span found;
  if (!PyArg_ParseTuple(arguments, "O!O!n", &PyTuple_Type, &shape, &PyTuple_Type, &strides,
                        &itemsize) ||
      !measure(shape, strides, itemsize, itemsize, &found)) {
    return NULL;
  }
  return Py_BuildValue("nnN", found.start, found.size, PyBool_FromLong(found.thin));
}

/* NumPy's limit. */
enum { MAX_DIMENSIONS = 64 };

// NOLINTNEXTLINE(misc-no-recursion): `count` bounds it.
static char *copy_elements(char *out, const char *in, const Py_ssize_t *lengths,
                           const Py_ssize_t *steps, Py_ssize_t count, size_t run) {
  if (count == 0) {
    return mempcpy(out, in, run);
  }
  for (Py_ssize_t i = 0; i < lengths[0]; i++) {
    out = copy_elements(out, in + (i * steps[0]), lengths + 1, steps + 1, count - 1, run);
  }
  return out;
}

/* Returns a copy of a thin view's elements in row-major order, and replaces `*strides` with its
 * own. `first` is the address of the first element, and the rest is as for `measure`. */
static PyObject *compact(const char *first, PyObject *shape, PyObject **strides, Py_ssize_t unit,
                         Py_ssize_t itemsize) {
  Py_ssize_t count = PyTuple_Size(shape);
  if (count > MAX_DIMENSIONS) {
    return PyErr_Format(PyExc_ValueError, "a view has %zd dimensions: make it contiguous", count);
  }
  Py_ssize_t lengths[MAX_DIMENSIONS];
  Py_ssize_t steps[MAX_DIMENSIONS];
  Py_ssize_t size = itemsize;
  /* The dimensions after the outer ones are contiguous, and are copied as one run. */
  Py_ssize_t outer = count;
  Py_ssize_t run = itemsize;
  PyObject *dense = PyTuple_New(count);
  for (Py_ssize_t i = count - 1; dense != NULL && i >= 0; i--) {
    lengths[i] = PyLong_AsSsize_t(PyTuple_GetItem(shape, i));
    steps[i] = PyLong_AsSsize_t(PyTuple_GetItem(*strides, i)) * unit;
    PyTuple_SetItem(dense, i, PyLong_FromSsize_t(size / unit));
    size *= lengths[i];
    if (outer == i + 1 && steps[i] == run) {
      outer = i;
      run = size;
    }
  }
  char *out = NULL;
  PyObject *memory = PyErr_Occurred() != NULL ? NULL : py_memory_allocate((size_t)size, &out);
  if (memory == NULL) {
    Py_XDECREF(dense);
    return NULL;
  }
  copy_elements(out, first, lengths, steps, outer, (size_t)run);
  Py_DECREF(*strides);
  *strides = dense;
  return memory;
}

/* Wraps `memory` in a PickleBuffer, and takes its reference. It may be NULL. */
static PyObject *out_of_band(PyObject *memory) {
  return PyObject_CallFunction(py_hooks.PickleBuffer, "(N)", memory);
}

static PyObject *reduce_with_fields(PyObject *array, PyObject *fields) {
  int has_objects = 0;
  int builtin = 0;
  PyObject *code = NULL;
  PyObject *dtype = NULL;
  Py_ssize_t itemsize = 0;
  PyObject *shape = NULL;
  PyObject *strides = NULL;
  span found;
  if (!PyArg_ParseTuple(fields, "piOOnOO", &has_objects, &builtin, &code, &dtype, &itemsize, &shape,
                        &strides) ||
      !measure(shape, strides, 1, itemsize, &found)) {
    return NULL;
  }
  if (has_objects || itemsize == 0) {
    return Py_NewRef(Py_NotImplemented);
  }
  Py_buffer view;
  if (PyObject_GetBuffer(array, &view, PyBUF_STRIDES) != 0) {
    return NULL;
  }
  Py_INCREF(strides);
  PyObject *memory = found.thin ? compact(view.buf, shape, &strides, 1, itemsize)
                                : py_memory_new((char *)view.buf + found.start, found.size, array);
  PyBuffer_Release(&view);
  /* A dtype takes longer to pickle than all the rest, so a built-in one goes as its code. */
  return Py_BuildValue("O(NnOON)", py_hooks.rebuild_array, out_of_band(memory),
                       found.thin ? 0 : -found.start, builtin == 1 ? code : dtype, shape, strides);
}

static PyObject *reduce_array(PyObject *Py_UNUSED(module), PyObject *array) {
  PyObject *fields = PyObject_CallFunctionObjArgs(py_hooks.array_fields, array, NULL);
  PyObject *reduction = fields == NULL ? NULL : reduce_with_fields(array, fields);
  Py_XDECREF(fields);
  return reduction;
}

/* A state_dict is an OrderedDict, whose own __reduce__ runs bytecode. */
static PyObject *reduce_ordered_dict(PyObject *Py_UNUSED(module), PyObject *dict) {
  PyObject *items = py_call_method(dict, py_names.items);
  PyObject *reduction =
      items == NULL ? NULL
                    : Py_BuildValue("O()NON", Py_TYPE(dict), PyObject_GenericGetDict(dict, NULL),
                                    Py_None, PyObject_GetIter(items));
  Py_XDECREF(items);
  return reduction;
}

/* The arguments of reduce_tensor. */
enum { STRIDED, FLAGS_OF, IS_PARAMETER, TENSOR, TENSOR_ARGUMENTS };

/* Returns the tensor's bytes as a `Memory`. A thin view is compacted, with new `*strides`. */
static PyObject *tensor_memory(PyObject *tensor, PyObject *shape, PyObject **strides,
                               Py_ssize_t itemsize) {
  span found;
  PyObject *offset = measure(shape, *strides, itemsize, itemsize, &found)
                         ? py_call_method(tensor, py_names.storage_offset)
                         : NULL;
  PyObject *storage = offset == NULL ? NULL : py_call_method(tensor, py_names.untyped_storage);
  PyObject *memory =
      storage == NULL
          ? NULL
          : py_memory_in_storage(storage, PyLong_AsSsize_t(offset) * itemsize, found.size);
  Py_XDECREF(offset);
  Py_XDECREF(storage);
  if (memory == NULL || !found.thin) {
    return memory;
  }
  Py_buffer view;
  PyObject *copy = NULL;
  if (PyObject_GetBuffer(memory, &view, PyBUF_SIMPLE) == 0) {
    copy = compact(view.buf, shape, strides, itemsize, itemsize);
    PyBuffer_Release(&view);
  }
  Py_DECREF(memory);
  return copy;
}

/* NULL, with or without an exception, for a tensor of any other kind. */
static PyObject *reduce_dense(PyObject *const *given, PyObject *fields) {
  PyObject *tensor = given[TENSOR];
  PyObject *layout = NULL;
  int on_cpu = 0;
  int quantized = 0;
  PyObject *dtype = NULL;
  Py_ssize_t itemsize = 0;
  PyObject *shape = NULL;
  PyObject *requires_grad = NULL;
  PyObject *attributes = NULL;
  if (!PyArg_ParseTuple(fields, "OppOnOOO", &layout, &on_cpu, &quantized, &dtype, &itemsize, &shape,
                        &requires_grad, &attributes) ||
      layout != given[STRIDED] || !on_cpu || quantized) {
    return NULL;
  }
  PyObject *strides = py_call_method(tensor, py_names.stride);
  PyObject *flags =
      strides == NULL ? NULL : PyObject_CallFunctionObjArgs(given[FLAGS_OF], tensor, NULL);
  PyObject *memory =
      flags == NULL ? NULL : out_of_band(tensor_memory(tensor, shape, &strides, itemsize));
  /* A dtype is quicker to pickle as its name. The attributes are the state, since one of them may
   * refer to the tensor. */
  PyObject *reduction =
      memory == NULL
          ? NULL
          : Py_BuildValue("O(NNNOOOO)OOOO", py_hooks.rebuild_dense, memory, PyObject_Str(dtype),
                          PyTuple_GetSlice(shape, 0, PY_SSIZE_T_MAX), strides, flags,
                          given[IS_PARAMETER], requires_grad,
                          PyDict_Size(attributes) > 0 ? attributes : Py_None, Py_None, Py_None,
                          py_hooks.set_attributes);
  Py_XDECREF(strides);
  Py_XDECREF(flags);
  return reduction;
}

static PyObject *reduce_tensor(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                               Py_ssize_t count) {
  if (!py_check_count(count, TENSOR_ARGUMENTS)) {
    return NULL;
  }
  PyObject *fields = PyObject_CallFunctionObjArgs(py_hooks.tensor_fields, arguments[TENSOR], NULL);
  PyObject *reduction = fields == NULL ? NULL : reduce_dense(arguments, fields);
  Py_XDECREF(fields);
  if (reduction != NULL || (PyErr_Occurred() != NULL && !PyErr_ExceptionMatches(PyExc_Exception))) {
    return reduction;
  }
  PyErr_Clear(); /* A nested tensor, for one, has no shape. */
  return PyObject_CallFunctionObjArgs(py_hooks.reduce_other, arguments[TENSOR], NULL);
}

/* The start of PyTorch's c10::StorageImpl. */
typedef struct storage_impl {
  void *base_classes[2];
  void *address;
  void (*deleter)(void *context);
  void *context;
  int8_t device_type;
  int8_t device_index;
  int64_t size;
} storage_impl;

static void release_buffer(void *buffer) { rw_buffer_unref(buffer); }

static PyObject *knows_storage(PyObject *Py_UNUSED(module), PyObject *arguments) {
  void *pointer = NULL;
  void *address = NULL;
  long long size = 0;
  if (!PyArg_ParseTuple(arguments, "O&O&L", py_to_pointer, &pointer, py_to_pointer, &address,
                        &size)) {
    return NULL;
  }
  /* The CPU's allocator makes the address its deleter's context. */
  const storage_impl *storage = pointer;
  return PyBool_FromLong(storage->address == address && storage->context == address &&
                         storage->deleter != NULL && storage->device_type == 0 &&
                         storage->device_index == -1 && storage->size == size);
}

/* PyTorch has no function that makes a resizable storage from existing memory, and to copy a large
 * tensor into fresh pages takes several times as long as its call. */
static PyObject *fill_storage(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                              Py_ssize_t count) {
  void *pointer = NULL;
  if (!py_check_count(count, 2) || !py_to_pointer(arguments[0], &pointer)) {
    return NULL;
  }
  storage_impl *storage = pointer;
  rw_buffer *buffer = py_lasting_buffer(arguments[1]);
  if (buffer == NULL) {
    return NULL;
  }
  rw_bytes bytes = rw_buffer_segment(buffer, 0);
  storage->deleter(storage->context);
  storage->address = (void *)bytes.data;
  storage->deleter = release_buffer;
  storage->context = buffer;
  storage->size = (int64_t)bytes.size;
  Py_RETURN_NONE;
}

bool py_arrays_init(PyObject *module) {
  static PyMethodDef functions[] = {
      METHOD("span", span_of, METH_VARARGS),
      METHOD("reduce_array", reduce_array, METH_O),
      METHOD("reduce_ordered_dict", reduce_ordered_dict, METH_O),
      METHOD("reduce_tensor", reduce_tensor, METH_FASTCALL),
      METHOD("knows_storage", knows_storage, METH_VARARGS),
      METHOD("fill_storage", fill_storage, METH_FASTCALL),
      {0},
  };
  return PyModule_AddFunctions(module, functions) == 0;
}
