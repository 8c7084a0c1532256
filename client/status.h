/* Asking a coordinator about its job, from outside. */
#ifndef RW_CLIENT_STATUS_H
#define RW_CLIENT_STATUS_H

#include "common/rpc/node.h"
#include "proto/coordinator.upb.h"

/* Blocks, for the connect timeout at most; RW_UNAVAILABLE at once if nothing listens. `*status`
 * lives in `arena`. */
RW_MUST_USE rw_status rw_status_fetch(rw_node *node, const rw_endpoint *coordinator,
                                      upb_Arena *arena, const rankwire_v1_JobStatus **status,
                                      rw_error *error);

#endif
