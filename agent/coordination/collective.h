/* For a layer above the public collectives, where a call can fail before it reaches them. */
#pragma once

#include <rankwire/agent.h>

/* Counts as this worker's next barrier, all-gather or broadcast under `name`, and fails the
 * matching call of every other worker with `cause`. It waits only for the coordinator. */
void rw_agent_abort_collective(rw_agent *agent, const char *name, const rw_error *cause);
