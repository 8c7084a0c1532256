/* Takes the hooks from _hooks.py, so that the extension imports none of the modules that use it. */
#include "python/native/hooks.h"

struct py_hooks py_hooks;
struct py_names py_names;

#define FIND(name) ((py_hooks.name = PyObject_GetAttrString(source, #name)) != NULL)
#define INTERN_AS(name, text) ((py_names.name = PyUnicode_InternFromString(text)) != NULL)
#define INTERN(name) INTERN_AS(name, #name)

PyObject *py_set_hooks(PyObject *Py_UNUSED(module), PyObject *source) {
  bool found = FIND(BEGIN) && FIND(END) && FIND(BaseFuture) && FIND(BytesIO) && FIND(Context) &&
               FIND(Future) && FIND(PickleBuffer) && FIND(Pickler) && FIND(RRef) &&
               FIND(add_reference) && FIND(array_fields) && FIND(by_name) && FIND(dump_with_code) &&
               FIND(from_status) && FIND(loads) && FIND(locate) && FIND(main_is_interactive) &&
               FIND(nest) && FIND(own_memory) && FIND(pack) && FIND(partial) && FIND(plain_dumps) &&
               FIND(plain_loads) && FIND(raise_failure) && FIND(raise_unreadable) &&
               FIND(rebuild_array) && FIND(rebuild_dense) && FIND(reduce_other) &&
               FIND(reducer_for) && FIND(run_in_context) && FIND(running_call) && FIND(seconds) &&
               FIND(set_attributes) && FIND(tensor_fields);
  bool interned = found && INTERN(append) && INTERN(data_ptr) && INTERN(dump) && INTERN(func) &&
                  INTERN(getvalue) && INTERN(items) && INTERN(nbytes) && INTERN(reducer_override) &&
                  INTERN(storage_offset) && INTERN(stride) && INTERN(untyped_storage) &&
                  INTERN_AS(module, "__module__") && INTERN_AS(qualname, "__qualname__");
  return interned ? Py_NewRef(Py_None) : NULL;
}
