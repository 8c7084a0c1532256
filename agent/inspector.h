/* Serves rankwire.v1.Inspector on a worker's port, and logs the stack of a worker that the job is
 * stuck on. */
#pragma once

#include "server/listener.h"

typedef struct rw_inspector rw_inspector;

/* The stacks of this process's threads as lines of text, to be freed; or NULL. The main thread is
 * last and whole, and the others get `limit` bytes. It blocks for a second or two at most. */
typedef char *(*rw_stack_fn)(size_t limit);
/* For the whole process, from the binding of a language that has stacks. */
void rw_inspector_set_stack_source(rw_stack_fn source);

/* Before the listener starts. Stop it before `runtime` is destroyed, and free() it afterwards. */
rw_inspector *rw_inspector_create(rw_runtime *runtime, rw_listener *listener);
/* Waits for a stack that is being taken. */
void rw_inspector_stop(rw_inspector *inspector);

/* Has `text` logged as a warning, followed by the stack. It does not block. */
void rw_inspector_log_stack(rw_inspector *inspector, const char *text);
