/* What a running handler tells the calls that it makes. */
#pragma once

#include <stdbool.h>

/* As rw_nesting_call_depth, for the current context. It cannot fail. */
unsigned py_call_depth(bool blocking);
