#include "common/rpc/nesting.h"

_Thread_local rw_nesting rw_this_nesting;
