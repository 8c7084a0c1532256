/* How a layer above the agent, such as gpu/, follows its life without the agent knowing of it. */
#pragma once

#include <rankwire/agent.h>

#include "common/membership/worker_table.h"

/* Embedded in the layer's own state. */
typedef struct rw_extension rw_extension;
struct rw_extension {
  /* A worker has become LOST or COMPLETED. Runs under the library's locks, and must not block. */
  void (*worker_gone)(rw_extension *extension, const rw_worker_row *row);
  /* This worker is about to leave its job, and can still make calls. */
  void (*leaving)(rw_extension *extension);
  /* The agent has stopped, and its threads are about to be joined. */
  void (*stopped)(rw_extension *extension);
  /* They have been. */
  void (*destroy)(rw_extension *extension);
};

/* An agent has at most one, which it destroys. NULL until rw_agent_extend. */
rw_extension *rw_agent_extension(const rw_agent *agent);
void rw_agent_extend(rw_agent *agent, rw_extension *extension);
