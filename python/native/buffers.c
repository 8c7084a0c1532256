/* The type `Memory`, which shows C memory to Python, and the pins that do the reverse. */
#include "python/native/buffers.h"

#include <stdatomic.h>

#include "python/native/hooks.h"
#include "python/native/module.h"

/* Writable bytes that belong to `buffer` or to `owner`. */
typedef struct memory {
  PyObject ob_base;
  void *data;
  Py_ssize_t size;
  rw_buffer *buffer;
  PyObject *owner;
  /* Unless it is -1, `owner` is a PyTorch storage and the bytes lie this far into it. A storage can
   * be moved or freed at any time, so their address is looked up for each use. */
  Py_ssize_t storage_offset;
  bool of_tensor;
} memory;

static PyTypeObject *memory_type;

static PyObject *memory_new(void *data, Py_ssize_t size, rw_buffer *buffer, PyObject *owner,
                            bool of_tensor) {
  memory *self = (memory *)PyType_GenericAlloc(memory_type, 0);
  if (self != NULL) {
    self->data = size == 0 ? (void *)"" : data;
    self->size = size;
    self->buffer = rw_buffer_ref(buffer);
    self->owner = Py_XNewRef(owner);
    self->storage_offset = -1;
    self->of_tensor = of_tensor;
  }
  return (PyObject *)self;
}

PyObject *py_memory_new(void *data, Py_ssize_t size, PyObject *owner) {
  return memory_new(data, size, NULL, owner, false);
}

/* Takes `buffer`, which has one segment, or is NULL if memory ran out. */
static PyObject *memory_of(rw_buffer *buffer) {
  PyObject *made = buffer == NULL ? PyErr_NoMemory() : py_segment(buffer, 0);
  rw_buffer_unref(buffer);
  return made;
}

bool py_is_tensor_memory(PyObject *exporter) {
  return Py_IS_TYPE(exporter, memory_type) && ((memory *)exporter)->of_tensor;
}

PyObject *py_memory_copy(const void *data, size_t size) {
  return memory_of(rw_buffer_copy(data, size));
}

PyObject *py_memory_allocate(size_t size, char **data) {
  rw_buffer *buffer = rw_buffer_allocate(&size, 1);
  *data = buffer == NULL ? NULL : (char *)rw_buffer_writable(buffer, 0);
  return memory_of(buffer);
}

PyObject *py_memory_in_storage(PyObject *storage, Py_ssize_t offset, Py_ssize_t size) {
  memory *self = (memory *)memory_new(NULL, size, NULL, storage, true);
  if (self != NULL && size > 0) {
    self->storage_offset = offset;
  }
  return (PyObject *)self;
}

static bool find_in_storage(memory *self) {
  void *start = NULL;
  Py_ssize_t capacity = 0;
  PyObject *address = py_call_method(self->owner, py_names.data_ptr);
  PyObject *size = address == NULL ? NULL : py_call_method(self->owner, py_names.nbytes);
  bool found = size != NULL && py_to_pointer(address, &start) && PyArg_Parse(size, "n", &capacity);
  Py_XDECREF(address);
  Py_XDECREF(size);
  if (found && (start == NULL || self->storage_offset + self->size > capacity)) {
    PyErr_SetString(PyExc_ValueError, "a tensor's storage has been freed or cut short");
    return false;
  }
  self->data = found ? (char *)start + self->storage_offset : NULL;
  return found;
}

static void memory_free(memory *self) {
  rw_buffer_unref(self->buffer);
  Py_XDECREF(self->owner);
  py_free_object((PyObject *)self);
}

static int memory_view(memory *self, Py_buffer *view, int flags) {
  if (self->storage_offset >= 0 && !find_in_storage(self)) {
    view->obj = NULL;
    return -1;
  }
  return PyBuffer_FillInfo(view, (PyObject *)self, self->data, self->size, 0, flags);
}

static Py_ssize_t memory_length(const memory *self) { return self->size; }

static PyObject *memory_owner(memory *self, void *Py_UNUSED(unused)) {
  return Py_NewRef(self->owner == NULL ? Py_None : self->owner);
}

static PyObject *memory_at(PyObject *Py_UNUSED(module), PyObject *arguments) {
  void *data = NULL;
  Py_ssize_t size = 0;
  PyObject *owner = NULL;
  return PyArg_ParseTuple(arguments, "O&nO", py_to_pointer, &data, &size, &owner)
             ? memory_new(data, size, NULL, owner, true)
             : NULL;
}

rw_buffer *py_lasting_buffer(PyObject *exporter) {
  rw_buffer *buffer = Py_IS_TYPE(exporter, memory_type) ? ((memory *)exporter)->buffer : NULL;
  if (rw_buffer_count(buffer) == 1) {
    return rw_buffer_ref(buffer);
  }
  Py_buffer view;
  if (PyObject_GetBuffer(exporter, &view, PyBUF_SIMPLE) != 0) {
    return NULL;
  }
  buffer = rw_buffer_copy(view.buf, (size_t)view.len);
  PyBuffer_Release(&view);
  if (buffer == NULL) {
    PyErr_NoMemory();
  }
  return buffer;
}

static PyObject *lasting_memory(PyObject *Py_UNUSED(module), PyObject *exporter) {
  rw_buffer *buffer = py_lasting_buffer(exporter);
  return buffer == NULL ? NULL : memory_of(buffer);
}

static PyObject *memory_in(PyObject *Py_UNUSED(module), PyObject *arguments) {
  PyObject *storage = NULL;
  Py_ssize_t offset = 0;
  Py_ssize_t size = 0;
  return PyArg_ParseTuple(arguments, "Onn", &storage, &offset, &size)
             ? py_memory_in_storage(storage, offset, size)
             : NULL;
}

static PyObject *address_of(PyObject *Py_UNUSED(module), PyObject *exporter) {
  Py_buffer view;
  if (PyObject_GetBuffer(exporter, &view, PyBUF_SIMPLE) != 0) {
    return NULL;
  }
  PyObject *address = PyLong_FromVoidPtr(view.buf);
  PyBuffer_Release(&view);
  return address;
}

PyObject *py_segment(rw_buffer *buffer, size_t index) {
  rw_bytes bytes = rw_buffer_segment(buffer, index);
  return memory_new((void *)bytes.data, (Py_ssize_t)bytes.size, buffer, NULL, false);
}

static PyObject *segment_apart(rw_buffer *buffer, size_t index) {
  return index == 0 ? py_segment(buffer, index) : memory_of(rw_buffer_extract(buffer, index));
}

static PyObject *segment_copy(rw_buffer *buffer, size_t index) {
  rw_bytes bytes = rw_buffer_segment(buffer, index);
  return PyBytes_FromStringAndSize(bytes.data, (Py_ssize_t)bytes.size);
}

static PyObject *to_list(rw_buffer *buffer, PyObject *(*convert)(rw_buffer *, size_t)) {
  PyObject *list = PyList_New((Py_ssize_t)rw_buffer_count(buffer));
  for (size_t i = 0; list != NULL && i < rw_buffer_count(buffer); i++) {
    PyObject *item = convert(buffer, i);
    if (item == NULL || PyList_SetItem(list, (Py_ssize_t)i, item) != 0) {
      Py_CLEAR(list);
    }
  }
  return list;
}

PyObject *py_segments(rw_buffer *buffer) { return to_list(buffer, py_segment); }

PyObject *py_segments_apart(rw_buffer *buffer) { return to_list(buffer, segment_apart); }

PyObject *py_copies(rw_buffer *buffer) { return to_list(buffer, segment_copy); }

/* Views that keep their objects' memory in place. */
typedef struct pin {
  struct pin *next;
  size_t count;
  Py_buffer views[];
} pin;

/* The library finishes with memory on any thread and under its locks, where the GIL cannot be had.
 * So pins wait here for the next thread that calls py_release_pins. */
static _Atomic(pin *) finished_pins;

static void finish_pin(void *context) {
  pin *finished = context;
  finished->next = finished_pins;
  while (!atomic_compare_exchange_weak(&finished_pins, &finished->next, finished)) {
  }
}

static void release(pin *held) {
  for (size_t i = 0; i < held->count; i++) {
    PyBuffer_Release(&held->views[i]);
  }
  free(held);
}

void py_release_pins(void) {
  for (pin *held = finished_pins == NULL ? NULL : atomic_exchange(&finished_pins, NULL);
       held != NULL;) {
    pin *following = held->next;
    release(held);
    held = following;
  }
}

static rw_buffer *from_views(pin *held, bool copy) {
  rw_bytes *segments = calloc(held->count + 1, sizeof *segments);
  if (segments == NULL) {
    return NULL;
  }
  for (size_t i = 0; i < held->count; i++) {
    segments[i] = (rw_bytes){held->views[i].buf, (size_t)held->views[i].len};
  }
  rw_buffer *buffer = copy ? rw_buffer_copy_segments(segments, held->count)
                           : rw_buffer_wrap(segments, held->count, finish_pin, held);
  free(segments);
  return buffer;
}

rw_buffer *py_buffer(PyObject *list, bool copy) {
  Py_ssize_t count = PyList_Size(list);
  if (count < 0) {
    return NULL;
  }
  pin *held = malloc(sizeof *held + ((size_t)count * sizeof(Py_buffer)));
  if (held == NULL) {
    PyErr_NoMemory();
    return NULL;
  }
  Py_ssize_t total = 0;
  for (held->count = 0; held->count < (size_t)count; held->count++) {
    Py_buffer *view = &held->views[held->count];
    PyObject *item = PyList_GetItem(list, (Py_ssize_t)held->count);
    if (item == NULL || PyObject_GetBuffer(item, view, PyBUF_ANY_CONTIGUOUS) != 0) {
      release(held);
      return NULL;
    }
    total += view->len;
  }
  copy = copy || total <= PY_SMALL_PAYLOAD;
  rw_buffer *buffer = from_views(held, copy);
  if (copy || buffer == NULL) {
    release(held);
  }
  if (buffer == NULL) {
    PyErr_NoMemory();
  }
  return buffer;
}

rw_buffer *py_borrow(PyObject *list, rw_lifetime lifetime) {
  rw_buffer *buffer = py_buffer(list, false);
  const pin *held = rw_buffer_context(buffer, finish_pin);
  for (size_t i = 0; held != NULL && i < held->count; i++) {
    if (!PyBytes_CheckExact(PyList_GetItem(list, (Py_ssize_t)i))) {
      rw_buffer_set_lifetime(buffer, lifetime);
    }
  }
  return buffer;
}

rw_buffer *py_buffer_of_bytes(PyObject *bytes) {
  rw_buffer *buffer = NULL;
  if (PyBytes_Size(bytes) > PY_SMALL_PAYLOAD) {
    PyObject *list = Py_BuildValue("[O]", bytes);
    buffer = list == NULL ? NULL : py_buffer(list, false);
    Py_XDECREF(list);
    return buffer;
  }
  buffer = rw_buffer_copy(PyBytes_AsString(bytes), (size_t)PyBytes_Size(bytes));
  if (buffer == NULL) {
    PyErr_NoMemory();
  }
  return buffer;
}

bool py_memory_init(PyObject *module) {
  static PyGetSetDef attributes[] = {{.name = "owner", .get = (getter)memory_owner}, {0}};
  static PyType_Slot slots[] = {{Py_tp_dealloc, memory_free},
                                {Py_tp_getset, attributes},
                                {Py_bf_getbuffer, memory_view},
                                {Py_sq_length, memory_length},
                                {0}};
  static PyType_Spec spec = {"rankwire._native.Memory", sizeof(memory), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  static PyMethodDef functions[] = {
      METHOD("memory_at", memory_at, METH_VARARGS),
      METHOD("memory_in", memory_in, METH_VARARGS),
      METHOD("address_of", address_of, METH_O),
      METHOD("lasting_memory", lasting_memory, METH_O),
      {0},
  };
  return py_add_type(module, &spec, &memory_type) && PyModule_AddFunctions(module, functions) == 0;
}
