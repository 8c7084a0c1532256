/* Snapshots that carry a collective's large value. Each has one version, ends with its publisher,
 * and has a name that no program may use. */
#pragma once

#include <rankwire/agent.h>

#include "common/base/clock.h"

RW_MUST_USE rw_status rw_transient_publish(rw_agent *agent, const char *name, rw_buffer *value,
                                           rw_error *error);
/* RW_ABORTED if it has been unpublished. */
RW_MUST_USE rw_status rw_transient_fetch(rw_agent *agent, const char *name, rw_time deadline,
                                         rw_buffer **value, rw_error *error);
/* It does not wait for the coordinator. */
void rw_transient_unpublish(rw_agent *agent, const char *name);
