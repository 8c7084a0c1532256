#include "python/native/module.h"

bool py_debugger_init(PyObject *module) { return module != NULL; }
