/* Finds a vendor's shared library, and the functions in it. */
#include "gpu/dynamic_loader.h"

#include <dlfcn.h>
#include <link.h>
#include <string.h>

void *rw_library_open(const char *soname, const char *symbol) {
  Dl_info where;
  struct link_map *owner = NULL;
  void *present = dlsym(RTLD_DEFAULT, symbol);
  if (present != NULL && dladdr1(present, &where, (void **)&owner, RTLD_DL_LINKMAP) != 0) {
    return dlopen(owner->l_name[0] == '\0' ? NULL : owner->l_name, RTLD_NOW);
  }
  /* The loader itself prefers a copy that was opened privately under this soname, as PyTorch's. */
  return dlopen(soname, RTLD_NOW);
}

bool rw_library_bind(void *library, const char *name, void *pointer) {
  void *address = dlsym(library, name);
  memcpy(pointer, (void *)&address, sizeof address);
  return address != NULL;
}

const char *rw_library_path(void *library) {
  struct link_map *map = NULL;
  bool named = dlinfo(library, RTLD_DI_LINKMAP, (void *)&map) == 0 && map->l_name[0] != '\0';
  return named ? map->l_name : "the program itself";
}
