/* Each of these adds the types and functions of its file to the module, or methods to `Agent`. */
#pragma once

#include "python/native/cpython.h"

bool py_agent_init(PyObject *module);
bool py_arrays_init(PyObject *module);
bool py_calls_init(void);
bool py_comm_init(PyObject *module);
bool py_coordination_init(void);
bool py_debugger_init(PyObject *module);
bool py_future_init(PyObject *module);
bool py_gil_init(PyObject *module);
bool py_gpu_init(PyObject *module);
bool py_memory_init(PyObject *module);
bool py_pickles_init(PyObject *module);
bool py_serving_init(PyObject *module);
bool py_stacks_init(PyObject *module);
bool py_waits_init(PyObject *module);
