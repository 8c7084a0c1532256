/* What the files of the extension `rankwire._native` share. _native.pyi describes it for Python.
 * A function needs the GIL unless it says otherwise, and sets an exception if it fails. */
#pragma once

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <rankwire/rankwire.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/buffer.h"
#include "common/threads/interrupt.h"

/* The functions of these names know that None is immortal from 3.12 on. The macros of 3.11 would
 * carry its count past the mark that says so. */
#undef Py_NewRef
#undef Py_XNewRef

#define METHOD(name, function, flags) {name, (PyCFunction)(void (*)(void))(function), flags, NULL}

/* The function that runs pickled calls. */
#define PY_PICKLE_FUNCTION "rankwire.python"

/* Up to here the library copies a payload anyway, and too quickly for the GIL to be worth
 * releasing.
 */
enum { PY_SMALL_PAYLOAD = 64 * 1024 };

/* module.c */

/* What calls use of Python's code. Much of that imports this module, so the first agent finds it.
 */
extern struct py_hooks {
  PyObject *plain_dumps, *plain_loads, *pack, *loads, *raise_unpickling_error, *raise_failure;
  PyObject *bytes_io, *pickle_buffer, *pickler, *dump_with_code, *nest, *reference_type,
      *add_reference;
  PyObject *reducer_for, *lent_begin, *lent_end, *array_fields, *rebuild_array;
  PyObject *tensor_fields, *rebuild_dense, *reduce_other, *set_attributes;
  PyObject *own_memory, *context, *run_in_context, *running_call;
  PyObject *locate, *seconds, *by_name, *future, *base_future;
} py_hooks;
bool py_find_imports(void);

/* Attribute names. Only an interned string is found in a type's cache. */
extern struct py_names {
  PyObject *append, *data_ptr, *dump, *getvalue, *items, *nbytes, *reducer_override,
      *storage_offset, *stride, *untyped_storage;
} py_names;

static inline PyObject *py_call_method(PyObject *self, PyObject *name) {
  return PyObject_CallMethodObjArgs(self, name, NULL);
}

/* These return NULL. The second puts `label`, if any, in the place of PY_PICKLE_FUNCTION. */
PyObject *py_raise(const rw_error *error);
PyObject *py_raise_about(const rw_error *error, PyObject *label);
/* Clears the exception that is set, and returns it. */
PyObject *py_take_exception(void);
/* For METH_FASTCALL. */
bool py_check_count(Py_ssize_t count, Py_ssize_t expected);
/* Makes the type that `spec` describes, and adds it to the module. */
bool py_add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **type);
/* The end of a tp_dealloc. */
void py_free_object(PyObject *self);

/* gil.c */

void py_gil_init(void);
/* Without the GIL: takes it on one of the library's threads. False if the interpreter is exiting.
 */
bool py_enter(PyGILState_STATE *state);
void py_leave(PyGILState_STATE state);
/* The same at the end of a pool's task, which leaves the GIL to the next on this thread. */
void py_leave_task(PyGILState_STATE state);
PyObject *py_stop_callbacks(PyObject *module, PyObject *unused);
PyObject *py_run_blocking(PyObject *module, PyObject *wait);

typedef struct py_agent py_agent;

/* A stretch without the GIL, which Ctrl-C ends. */
typedef struct py_wait {
  rw_interrupt interrupt;
  PyThreadState *thread; /* NULL while it has the GIL */
  py_agent *agent;
  const atomic_bool *stop;
  bool checks_signals;
  bool raised;
  rw_error error;
} py_wait;

/* `agent` may be NULL. It is not closed meanwhile, and this fails if it has been. */
bool py_wait_begin(py_wait *wait, py_agent *agent);
/* For brief work that seldom waits: the GIL is released only if it does. */
bool py_wait_begin_lazily(py_wait *wait, py_agent *agent);
/* The wait also ends, as at its deadline, once `stop` is set. That may be NULL. */
void py_wait_begin_until(py_wait *wait, const atomic_bool *stop);
/* Without the GIL. Fails unless `status` is RW_OK and no signal handler has raised. */
bool py_wait_end(py_wait *wait, rw_status status);

/* memory.c */

bool py_memory_init(PyObject *module);
PyObject *py_memory_at(PyObject *module, PyObject *arguments);
PyObject *py_memory_in(PyObject *module, PyObject *arguments);
PyObject *py_address_of(PyObject *module, PyObject *exporter);
/* An object's bytes as a buffer that does not need the object: those of a segment that has arrived,
 * or else a copy. The second gives that as a `Memory`. */
rw_buffer *py_lasting_buffer(PyObject *exporter);
PyObject *py_lasting_memory(PyObject *module, PyObject *exporter);
/* These make a `Memory`: of bytes that `owner` keeps valid, of a copy, of new bytes, and of a
 * PyTorch storage. */
PyObject *py_memory_new(void *data, Py_ssize_t size, PyObject *owner);
PyObject *py_memory_copy(const void *data, size_t size);
PyObject *py_memory_allocate(size_t size, char **data);
PyObject *py_memory_in_storage(PyObject *storage, Py_ssize_t offset, Py_ssize_t size);
/* Whether it is from py_memory_in_storage or py_memory_at. */
bool py_is_tensor_memory(PyObject *exporter);
/* A list of writable objects, one for each segment, that share the buffer's memory. */
PyObject *py_segments(rw_buffer *buffer);
PyObject *py_segment(rw_buffer *buffer, size_t index);
/* As py_segments, but any after the first can be kept without the rest. */
PyObject *py_segments_apart(rw_buffer *buffer);
/* A list of bytes, one for each segment. */
PyObject *py_copies(const rw_buffer *buffer);
/* A buffer over a list of objects with contiguous memory, which it keeps alive unless it copies. */
rw_buffer *py_buffer(PyObject *list, bool copy);
/* The same without a copy, where objects other than `bytes` stay unchanged for `lifetime`. */
rw_buffer *py_borrow(PyObject *list, rw_lifetime lifetime);
rw_buffer *py_buffer_of_bytes(PyObject *bytes);
/* Lets go of the objects that the library has finished with. */
void py_release_pins(void);

/* agent.c */

struct py_agent {
  PyObject ob_base;
  rw_agent *agent;
  PyObject *callbacks; /* a list of those that the library holds for the agent's life */
  size_t waits;        /* and communicators */
  bool closed;
};

bool py_agent_init(PyObject *module);
bool py_agent_check(const py_agent *self);

/* arrays.c */

PyObject *py_span(PyObject *module, PyObject *arguments);
PyObject *py_reduce_array(PyObject *module, PyObject *array);
PyObject *py_reduce_ordered_dict(PyObject *module, PyObject *dict);
PyObject *py_reduce_tensor(PyObject *module, PyObject *const *arguments, Py_ssize_t count);
PyObject *py_knows_storage(PyObject *module, PyObject *arguments);
PyObject *py_fill_storage(PyObject *module, PyObject *const *arguments, Py_ssize_t count);

/* segments.c */

/* A list of the message's segments, which share the buffers' memory. Unless `lent` is NULL, it is
 * set if some of the buffers are lent, and the others are then copied. */
PyObject *py_message_segments(PyObject *pickle, PyObject *buffers, bool *lent);

/* pickles.c */

bool py_pickles_init(void);
PyObject *py_dump(PyObject *module, PyObject *arguments);
/* `*label` gets what errors should call the function, and is the caller's to release. */
PyObject *py_request(PyObject *function, PyObject *args, PyObject *kwargs, PyObject *number,
                     PyObject **label);
/* If it has remote references, `*pins` gets what must be kept until the call completes. */
rw_buffer *py_dump_request(PyObject *request, rw_lifetime lifetime, PyObject **pins);
/* Returns (function, args, kwargs or None). `*number` gets the call's. */
PyObject *py_load_request(rw_buffer *request, long long *number);
/* `outcome` is (True, result), for the `Call` that it answers. `arguments` is the tuple that the
 * function was given, or NULL. */
rw_buffer *py_dump_outcome(PyObject *outcome, PyObject *arguments, PyObject *call);
/* Returns the remote function's result, or raises its exception. */
PyObject *py_load_result(rw_buffer *reply);

/* calls.c */

/* How to read a call's reply. */
typedef struct py_reply_reader {
  PyObject *decode; /* takes its segments; NULL for a pickle */
  PyObject *label;  /* NULL unless it is a pickle */
  PyObject *number; /* likewise. It is in AWAITED until this is cleared */
  PyObject *pins;   /* the remote references in the request, or NULL */
} py_reply_reader;

bool py_calls_init(PyObject *module);
void py_reply_reader_clear(py_reply_reader *reader);
/* `error` is NULL if there is a reply. */
PyObject *py_read_reply(const py_reply_reader *reader, rw_buffer *reply, const rw_error *error);
PyObject *py_agent_call(py_agent *self, PyObject *const *arguments, Py_ssize_t count);
PyObject *py_agent_start_call(py_agent *self, PyObject *const *arguments, Py_ssize_t count);

/* future.c */

bool py_future_init(PyObject *module);
/* A `rankwire.Future`. It takes `future`, and the contents of `reader`. */
PyObject *py_future_new(rw_future *future, py_reply_reader *reader);
PyObject *py_read_replies(PyObject *module, PyObject *arguments);

/* serving.c */

bool py_serving_init(PyObject *module);
/* The depth of the calls that the current context starts, as in rw_nesting. It cannot fail. */
unsigned py_call_depth(void);
PyObject *py_become_event_loop(PyObject *module, PyObject *unused);
PyObject *py_agent_register(py_agent *self, PyObject *arguments);

/* coordination.c */

PyObject *py_agent_barrier(py_agent *self, PyObject *arguments);
PyObject *py_agent_all_gather(py_agent *self, PyObject *arguments);
PyObject *py_agent_broadcast(py_agent *self, PyObject *arguments);
PyObject *py_agent_abstain(py_agent *self, PyObject *arguments);
PyObject *py_agent_store(py_agent *self, PyObject *arguments);

/* gpu.c */

/* Converters for "O&". The rw_ring borrows from its tuple. */
int py_to_ring(PyObject *tuple, void *address);
int py_to_pointer(PyObject *number, void *address);
PyObject *py_agent_unique_ids(py_agent *self, PyObject *arguments);
PyObject *py_agent_share_ids(py_agent *self, PyObject *arguments);
PyObject *py_agent_cuda_device(py_agent *self, PyObject *unused);
PyObject *py_agent_interface(py_agent *self, PyObject *unused);
PyObject *py_cuda_download(PyObject *module, PyObject *arguments);
PyObject *py_cuda_upload(PyObject *module, PyObject *arguments);
PyObject *py_cuda_upload_stream(PyObject *module, PyObject *arguments);

/* comm.c */

bool py_comm_init(PyObject *module);
PyObject *py_agent_comm(py_agent *agent, PyObject *arguments);
