/* Getting one version of a snapshot from other workers, on the thread that fetches. */
#pragma once

#include "agent/snapshots/holder.h"
#include "client/client.h"
#include "coordinator/client/request.h"

/* A name, and the parts of the agent that fetching it needs. */
typedef struct rw_snapshot_access {
  const char *name;
  rw_holder *holder;
  rw_holding *holding;
  rw_client *client;
  rw_control *control;
  const rw_worker_table *needed; /* for a collective, or NULL: a download ends once any is lost */
} rw_snapshot_access;

/* Initializes `request` for an operation on that name. */
rankwire_v1_SnapshotRequest *rw_snapshot_request(const rw_snapshot_access *access,
                                                 rw_request *request, int32_t operation);

/* Gets the version with which the coordinator has answered a FETCH, between rw_holding_begin_fetch
 * and rw_holding_end_fetch. Once it has added an image to the holding, `*image` is a reference to
 * that, even if it then fails. RW_ABORTED if the version is gone, and is no longer the newest. */
RW_MUST_USE rw_status rw_download(const rw_snapshot_access *access,
                                  const rankwire_v1_SnapshotVersion *version, rw_time deadline,
                                  rw_image **image, rw_error *error);
