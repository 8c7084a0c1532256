/* The Python objects and attribute names that the extension uses, each looked up once. */
#pragma once

#include "python/native/cpython.h"

/* What _hooks.py has under these names. */
extern struct py_hooks {
  PyObject *BEGIN, *END, *BaseFuture, *BytesIO, *Context, *Future, *PickleBuffer, *Pickler, *RRef,
      *add_reference, *array_fields, *by_name, *dump_with_code, *from_status, *loads, *locate,
      *main_is_interactive, *nest, *own_memory, *pack, *partial, *plain_dumps, *plain_loads,
      *raise_failure, *raise_unreadable, *rebuild_array, *rebuild_dense, *reduce_other,
      *reducer_for, *run_in_context, *running_call, *seconds, *set_attributes, *tensor_fields;
} py_hooks;

/* Interned, since no other string is found in a type's attribute cache. */
extern struct py_names {
  PyObject *append, *data_ptr, *dump, *func, *getvalue, *items, *nbytes, *reducer_override,
      *storage_offset, *stride, *untyped_storage, *module, *qualname;
} py_names;

PyObject *py_set_hooks(PyObject *module, PyObject *source);
