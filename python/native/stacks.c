#include "python/native/module.h"

bool py_stacks_init(PyObject *module) { return module != NULL; }
