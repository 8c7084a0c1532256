/* What the files of the extension `rankwire._native` share. _native.pyi describes it for Python.
 * A function needs the GIL unless it says otherwise, and sets an exception if it fails. */
#ifndef RW_PYTHON_NATIVE_NATIVE_H
#define RW_PYTHON_NATIVE_NATIVE_H

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <rankwire/rankwire.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "common/rpc/interrupt.h"

#define METHOD(name, function, flags) {name, (PyCFunction)(function), flags, NULL}

/* module.c */

/* Returns NULL. */
PyObject *py_raise(const rw_error *error);
/* Makes the type that `spec` describes, and adds it to the module. */
bool py_add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **type);
/* The end of a tp_dealloc. */
void py_free_object(PyObject *self);

/* gil.c */

/* Without the GIL: takes it on one of the library's threads. False if the interpreter is exiting.
 */
bool py_enter(PyGILState_STATE *state);
void py_leave(PyGILState_STATE state);
PyObject *py_retire(PyObject *module, PyObject *unused);

typedef struct py_agent py_agent;

/* A stretch without the GIL, which Ctrl-C ends. */
typedef struct py_wait {
  rw_interrupt interrupt;
  PyThreadState *thread;
  py_agent *agent;
  const atomic_bool *stop;
  bool hears_signals;
  bool raised;
  rw_error error;
} py_wait;

/* `agent` may be NULL. It is not closed meanwhile, and this fails if it has been. */
bool py_wait_begin(py_wait *wait, py_agent *agent);
/* The wait also ends, as at its deadline, once `stop` is set. That may be NULL. */
void py_wait_begin_until(py_wait *wait, const atomic_bool *stop);
/* Without the GIL. Fails unless `status` is RW_OK and no signal handler has raised. */
bool py_wait_end(py_wait *wait, rw_status status);

/* memory.c */

bool py_memory_init(PyObject *module);
PyObject *py_memory_at(PyObject *module, PyObject *arguments);
/* A list of writable objects, one for each segment, that share the buffer's memory. */
PyObject *py_segments(rw_buffer *buffer);
/* A list of bytes, one for each segment. */
PyObject *py_copies(const rw_buffer *buffer);
/* A buffer over a list of objects with contiguous memory, which it keeps alive unless it copies. */
rw_buffer *py_buffer(PyObject *list, bool copy);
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

/* calls.c */

bool py_calls_init(PyObject *module);
PyObject *py_agent_register(py_agent *self, PyObject *arguments);
PyObject *py_agent_call(py_agent *self, PyObject *arguments);
PyObject *py_agent_start_call(py_agent *self, PyObject *arguments);

/* coordination.c */

PyObject *py_agent_barrier(py_agent *self, PyObject *arguments);
PyObject *py_agent_all_gather(py_agent *self, PyObject *arguments);
PyObject *py_agent_broadcast(py_agent *self, PyObject *arguments);
PyObject *py_agent_store(py_agent *self, PyObject *arguments);

/* gpu.c */

/* Converters for "O&". The rw_ring borrows from its tuple. */
int py_to_ring(PyObject *tuple, void *address);
int py_to_pointer(PyObject *number, void *address);
PyObject *py_agent_unique_ids(py_agent *self, PyObject *arguments);
PyObject *py_agent_share_ids(py_agent *self, PyObject *arguments);
PyObject *py_agent_cuda_device(py_agent *self, PyObject *unused);
PyObject *py_cuda_download(PyObject *module, PyObject *arguments);
PyObject *py_cuda_upload(PyObject *module, PyObject *arguments);

/* comm.c */

bool py_comm_init(PyObject *module);
PyObject *py_agent_comm(py_agent *agent, PyObject *arguments);

#endif
