/* Names the wait for each kind of request. */
#include "coordinator/client/request_wait.h"

#include "common/base/protobuf.h"

static const char *const rounds[] = {
    [rankwire_v1_Arrival_BARRIER] = "barrier",
    [rankwire_v1_Arrival_ALL_GATHER] = "all_gather",
    [rankwire_v1_Arrival_BROADCAST] = "broadcast",
    [rankwire_v1_Arrival_PUBLISH] = "publish",
    [rankwire_v1_Arrival_SERVICE_ADD] = "the adding of service",
    [rankwire_v1_Arrival_SERVICE_SETTLE] = "the removal of service",
    [rankwire_v1_Arrival_READY] = "regroup",
    [rankwire_v1_Arrival_SETTLE] = "shutdown"};

static const char *store_operation(const rankwire_v1_StoreRequest *store) {
  switch (rankwire_v1_StoreRequest_operation(store)) {
    case rankwire_v1_StoreRequest_GET:
      return "store.get";
    case rankwire_v1_StoreRequest_WAIT:
      return "store.wait";
    case rankwire_v1_StoreRequest_QUEUE_POP:
      return "store.queue_pop";
    default:
      return "store";
  }
}

static const char *snapshot_operation(const rankwire_v1_SnapshotRequest *snapshot) {
  switch (rankwire_v1_SnapshotRequest_operation(snapshot)) {
    case rankwire_v1_SnapshotRequest_PUBLISH:
      return "publish";
    case rankwire_v1_SnapshotRequest_UNPUBLISH:
      return "unpublish";
    default:
      return "fetch";
  }
}

void rw_request_name_wait(rw_request *pending) {
  const rankwire_v1_Arrival *arrival = rankwire_v1_Request_arrival(pending->request);
  const rankwire_v1_StoreRequest *store = rankwire_v1_Request_store(pending->request);
  const rankwire_v1_SnapshotRequest *snapshot = rankwire_v1_Request_snapshot(pending->request);
  const rankwire_v1_Regroup *regroup = rankwire_v1_Request_regroup(pending->request);
  rw_wait *wait = &pending->wait;
  upb_StringView subject = rw_view("");
  if (arrival != NULL) {
    wait->operation = rounds[rankwire_v1_Arrival_round(arrival)];
    subject = rankwire_v1_Arrival_name(arrival);
  } else if (store != NULL) {
    size_t count = 0;
    const upb_StringView *keys = rankwire_v1_StoreRequest_keys(store, &count);
    wait->operation = store_operation(store);
    subject = count == 1 ? keys[0] : subject;
  } else if (snapshot != NULL) {
    wait->operation = snapshot_operation(snapshot);
    subject = rankwire_v1_SnapshotRequest_name(snapshot);
  } else if (regroup != NULL) {
    wait->operation = rankwire_v1_Regroup_join(regroup) ? "init" : "regroup";
  }
  rw_view_to_string(pending->subject, sizeof pending->subject, subject);
  wait->kind = rankwire_v1_Wait_REQUEST;
  wait->subject = pending->subject;
  wait->request = pending->id;
}
