/* The entry point of the extension `rankwire._native`, which _native.pyi describes for Python. */
#include "python/native/module.h"

#include "common/base/log.h"
#include "python/native/hooks.h"

static PyObject *warn(PyObject *Py_UNUSED(module), PyObject *message) {
  const char *text = NULL;
  if (!PyArg_Parse(message, "s", &text)) {
    return NULL;
  }
  rw_log(RW_LOG_WARNING, "%s", text);
  Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"set_hooks", py_set_hooks, METH_O, NULL},
    {"warn", warn, METH_O, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "rankwire._native", .m_size = -1,
                                 .m_methods = functions};

// NOLINTNEXTLINE(bugprone-reserved-identifier,misc-use-internal-linkage): Python looks for it.
RW_API PyObject *PyInit__native(void);

PyObject *PyInit__native(void) {
  PyObject *module = PyModule_Create(&definition);
  /* The type `Agent` comes first, since other files add methods to it. */
  if (module != NULL &&
      !(py_agent_init(module) && py_arrays_init(module) && py_calls_init() &&
        py_comm_init(module) && py_coordination_init() && py_future_init(module) &&
        py_gil_init(module) && py_gpu_init(module) && py_memory_init(module) &&
        py_pickles_init(module) && py_serving_init(module) && py_stacks_init(module) &&
        py_debugger_init(module) && py_waits_init(module))) {
    Py_CLEAR(module);
  }
  return module;
}
