/* Loading a vendor's library at run time, so that one build runs with or without it. */
#pragma once

#include <stdbool.h>

#include "common/base/error.h"

/* For lists of functions. Both expand `name` first, since cuda.h renames some by macros. */
#define RW_FUNCTION_POINTER(name) __typeof__(name) *(name);
#define RW_QUOTE(name) #name

/* The library that defines `symbol` in this process, or else `soname`. NULL, with dlerror() set, if
 * there is none. It is never closed. */
void *rw_library_open(const char *soname, const char *symbol);

/* Stores the function's address, or NULL, in `*pointer`, and returns whether it has one. */
bool rw_library_bind(void *library, const char *name, void *pointer);

const char *rw_library_path(void *library);
