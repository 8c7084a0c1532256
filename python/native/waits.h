/* The type `Wait`, for a wait that happens in Python. */
#pragma once

#include "common/telemetry/activity.h"
#include "python/native/cpython.h"

/* Begins a copy of `wait`, which ends at the end of a `with` block or when the object is freed.
 * With a NULL `activity` the object does nothing. */
PyObject *py_wait_object(rw_activity *activity, const rw_wait *wait);
