/* What a layer above the agent, such as gpu/, may read of it, and how it follows the agent's life
 * without the agent depending on it. */
#pragma once

#include <rankwire/agent.h>

#include "common/runtime/runtime.h"

rw_runtime *rw_agent_runtime(const rw_agent *agent);
const rw_placement *rw_agent_placement(const rw_agent *agent);
/* Whether it has begun to start, and has not finished stopping. */
bool rw_agent_is_active(const rw_agent *agent);

/* Embedded in the layer's own state. */
typedef struct rw_extension rw_extension;
struct rw_extension {
  /* Handles a call of RW_RING_HEALTH_FUNCTION. */
  void (*ring_health)(rw_extension *extension, rw_call *call);
  /* A worker has become LOST or COMPLETED. Runs under the library's locks, and must not block. */
  void (*worker_gone)(rw_extension *extension, const rw_worker_row *row);
  /* This worker is about to leave its job, and can still make calls. */
  void (*leaving)(rw_extension *extension);
  /* The agent has stopped, and its threads are about to be joined. */
  void (*stopped)(rw_extension *extension);
  /* They have been joined. */
  void (*destroy)(rw_extension *extension);
};

/* Gives `extension` to the agent, unless that has one already. Returns the one that it has. */
rw_extension *rw_agent_extend(rw_agent *agent, rw_extension *extension);
