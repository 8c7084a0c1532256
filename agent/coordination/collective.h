/* For a layer above the public collectives, in which a call can fail before it reaches them. */
#pragma once

#include <rankwire/agent.h>

/* Stands for this worker's next barrier, all-gather or broadcast under `name`, and has the matching
 * call of every other worker fail with `cause`. It waits for the coordinator alone. */
void rw_agent_abort_collective(rw_agent *agent, const char *name, const rw_error *cause);
