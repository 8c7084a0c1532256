/* Publishing, fetching and unpublishing: the requests to the coordinator around a worker's images.
 */
#include "agent/coordination/snapshot.h"

#include <inttypes.h>
#include <rankwire/snapshot.h>
#include <string.h>

#include "agent/agent.h"
#include "agent/coordination/collective.h"
#include "agent/snapshots/download.h"
#include "common/base/memory.h"
#include "common/base/protobuf.h"
#include "common/base/random.h"
#include "common/base/text.h"
#include "common/membership/proto_conversions.h"
#include "common/runtime/grpc_lifetime.h"

#define REQUEST(access, request, operation) \
  rw_snapshot_request(access, request, rankwire_v1_SnapshotRequest_##operation)

/* So that a program that polls with a short timeout still gets anywhere. */
static const rw_time least_transfer_time = RW_SECOND;

static rw_status check_name(const char *name, rw_error *error) {
  RW_TRY(rw_check_not_forked(error));
  RW_TRY(rw_name_check_string("snapshot", name, error));
  if (strncmp(name, "rankwire.", strlen("rankwire.")) == 0) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "names that start with \"rankwire.\" are reserved: choose another than \"%s\"",
                   name);
  }
  return RW_OK;
}

/* End it with rw_holding_close. */
static rw_snapshot_access open_name(rw_agent *agent, const char *name) {
  rw_holder *holder = rw_agent_holder(agent);
  return (rw_snapshot_access){name, holder, rw_holding_open(holder, name), rw_agent_client(agent),
                              .control = rw_agent_control(agent)};
}

/* Sends a request and waits for its response. The caller frees it. */
static rw_status ask(const rw_snapshot_access *access, rw_request *request, rw_time deadline,
                     rw_error *error) {
  rw_request_send(request, access->control);
  RW_TRY(rw_request_finish(request, deadline, error));
  if (!rankwire_v1_Response_has_snapshot(request->response)) {
    return rw_fail(error, RW_INTERNAL, "the coordinator's answer names no version");
  }
  return RW_OK;
}

/* Sends a request that has no fields of its own. It takes effect even if nobody waits for it. */
static void tell(const rw_snapshot_access *access, int32_t operation, rw_time deadline) {
  rw_request request;
  rw_snapshot_request(access, &request, operation);
  rw_request_send(&request, access->control);
  if (deadline > 0) {
    rw_request_wait(&request, deadline);
  }
  rw_request_free(&request);
}

static rw_status copy_value(const rw_snapshot_access *access, const rw_buffer *value, uint64_t id,
                            rw_error *error) {
  rw_manifest *manifest = NULL;
  RW_TRY(rw_manifest_create(id, value, &manifest, error));
  rw_image *base = rw_holding_find(access->holding, 0);
  if (base != NULL) {
    rw_image_find_unchanged(base, value, manifest);
    rw_holding_unref(access->holding, base);
  }
  rw_image *image = NULL;
  RW_TRY(rw_holding_make_image(access->holding, manifest, &image, error));
  rw_status status = rw_image_fill(image, value, error);
  if (status == RW_OK) {
    rw_holding_add(access->holding, image);
  }
  rw_holding_unref(access->holding, image);
  return status;
}

static rw_status announce(const rw_snapshot_access *access, uint64_t id, uint64_t size,
                          bool transient, uint64_t *version, rw_error *error) {
  rw_request request;
  rankwire_v1_SnapshotRequest *message = REQUEST(access, &request, PUBLISH);
  rankwire_v1_SnapshotRequest_set_id(message, id);
  rankwire_v1_SnapshotRequest_set_size(message, size);
  rankwire_v1_SnapshotRequest_set_transient(message, transient);
  rw_status status =
      ask(access, &request, rw_after(access->holder->runtime->settings.call_timeout), error);
  if (status == RW_OK && version != NULL) {
    *version = rankwire_v1_SnapshotVersion_number(rankwire_v1_Response_snapshot(request.response));
  }
  /* After a timeout the request may still take effect, and the coordinator then releases it. */
  if (status != RW_OK && status != RW_DEADLINE_EXCEEDED) {
    rw_holder_release(access->holder, rw_view(access->name), id);
  }
  rw_request_free(&request);
  return status;
}

static rw_status publish(rw_agent *agent, const char *name, const rw_buffer *value, bool transient,
                         uint64_t *version, rw_error *error) {
  RW_TRY(rw_control_check(rw_agent_control(agent), error));
  rw_snapshot_access access = open_name(agent, name);
  uint64_t id = rw_random_id();
  rw_status status = copy_value(&access, value, id, error);
  if (status == RW_OK) {
    status = announce(&access, id, rw_buffer_size(value), transient, version, error);
  }
  rw_holding_close(access.holding);
  return status;
}

rw_status rw_agent_publish(rw_agent *agent, const char *name, rw_buffer *value, uint64_t *version,
                           rw_error *error) {
  RW_TRY(check_name(name, error));
  return rw_agent_explain(publish(agent, name, value, false, version, error), error, RW_NEVER,
                          "publishing \"%s\"", name);
}

/* Arrives at the group's round with the request that would publish the shard. */
static rw_status arrive(rw_agent *group, const char *name, const rw_snapshot_access *shard,
                        uint64_t id, uint64_t size, rw_time span, uint64_t *version,
                        rw_error *error) {
  rw_request own;
  rankwire_v1_SnapshotRequest *message = REQUEST(shard, &own, PUBLISH);
  rankwire_v1_SnapshotRequest_set_id(message, id);
  rankwire_v1_SnapshotRequest_set_size(message, size);
  upb_StringView value;
  value.data = rankwire_v1_SnapshotRequest_serialize(message, own.arena, &value.size);
  rw_request request;
  rankwire_v1_Arrival_set_value(
      rw_agent_arrival(group, &request, rankwire_v1_Arrival_PUBLISH, name), value);
  rw_request_send(&request, shard->control);
  rw_request_free(&own);
  rw_status status = rw_request_finish(&request, rw_after(span), error);
  if (status == RW_OK && version != NULL) {
    *version = (uint64_t)rankwire_v1_Response_number(request.response);
  }
  /* Without an answer it may still take effect, and the coordinator then releases it. */
  if (status != RW_OK && (request.has_response || status != RW_DEADLINE_EXCEEDED)) {
    rw_holder_release(shard->holder, rw_view(shard->name), id);
  }
  rw_request_free(&request);
  return status;
}

rw_status rw_agent_publish_shard(rw_agent *group, const char *name, rw_buffer *shard,
                                 double timeout, uint64_t *version, rw_error *error) {
  RW_TRY(check_name(name, error));
  RW_TRY(rw_agent_await_membership(group, timeout, error));
  rw_worker_info me;
  RW_TRY(rw_worker_table_current(rw_agent_workers(group), &me, error));
  rw_shard_name shard_name = rw_name_shard(name, me.rank);
  rw_snapshot_access access = open_name(group, shard_name.text);
  rw_time span = rw_agent_runtime(group)->settings.join_timeout;
  uint64_t id = rw_random_id();
  rw_error cause;
  rw_status status = RW_OK;
  if (rw_timeout_resolve(timeout, &span, &cause) != RW_OK ||
      copy_value(&access, shard, id, &cause) != RW_OK) {
    rw_agent_abort_collective(group, name, &cause);
    status = rw_fail_with(error, &cause);
  } else {
    status = arrive(group, name, &access, id, rw_buffer_size(shard), span, version, error);
  }
  rw_holding_close(access.holding);
  return rw_agent_explain(status, error, span, "publishing \"%s\"%s", name,
                          rw_agent_scope(group).text);
}

rw_status rw_transient_publish(rw_agent *agent, const char *name, rw_buffer *value,
                               rw_error *error) {
  return publish(agent, name, value, true, NULL, error);
}

typedef struct fetch {
  uint64_t newer_than;
  rw_time deadline;
  bool resumable;
  rw_fetched *result;
} fetch;

static rw_status await_version(rw_agent *agent, const rw_snapshot_access *access, const fetch *call,
                               rw_time span, rw_error *error) {
  rw_request request;
  rankwire_v1_SnapshotRequest *message = REQUEST(access, &request, AWAIT);
  rankwire_v1_SnapshotRequest_set_newer_than(message, call->newer_than);
  rankwire_v1_SnapshotRequest_set_main_thread(message, rw_agent_in_main_thread(agent));
  rankwire_v1_SnapshotRequest_set_no_timeout(message, span == RW_NEVER);
  rankwire_v1_SnapshotRequest_set_timeout(message, span == RW_NEVER ? 0 : rw_seconds(span));
  rw_request_send(&request, access->control);
  rw_status status = rw_request_finish(&request, call->deadline, error);
  rw_request_free(&request);
  return status;
}

/* Sets `*image` to a reference as rw_download does, or to the image that this worker has already.
 */
static rw_status get_image(const rw_snapshot_access *access,
                           const rankwire_v1_SnapshotVersion *version, rw_time deadline,
                           rw_image **image, rw_error *error) {
  size_t sources = 0;
  rankwire_v1_SnapshotVersion_sources(version, &sources);
  if (sources > 0) {
    return rw_download(access, version, deadline, image, error);
  }
  *image = rw_holding_find(access->holding, rankwire_v1_SnapshotVersion_id(version));
  return *image != NULL ? RW_OK : rw_fail(error, RW_ABORTED, "it has been replaced or unpublished");
}

/* Gets the version or the shard that the coordinator has begun a replica of, and ends the fetch of
 * its holding. With a failure in `status` it only gives the replica up. */
static rw_status complete(const rw_snapshot_access *access,
                          const rankwire_v1_SnapshotVersion *version, const fetch *call,
                          rw_time deadline, rw_status status, rw_buffer **value, rw_error *error) {
  rw_image *image = NULL;
  size_t sources = 0;
  if (status == RW_OK) {
    rankwire_v1_SnapshotVersion_sources(version, &sources);
    status = get_image(access, version, deadline, &image, error);
  }
  if (status != RW_OK) {
    tell(access, rankwire_v1_SnapshotRequest_ABANDON, 0);
  } else if (sources > 0) {
    /* Once the fetch has returned, this worker must count as a holder. */
    tell(access, rankwire_v1_SnapshotRequest_FINISH,
         rw_after(access->holder->runtime->job_timeout));
  }
  rw_holding_end_fetch(access->holding, status == RW_OK ? NULL : image,
                       call->resumable && status == RW_DEADLINE_EXCEEDED);
  if (status == RW_OK) {
    *value = rw_image_value(image);
    status = *value != NULL
                 ? RW_OK
                 : rw_fail(error, RW_RESOURCE_EXHAUSTED,
                           "there is no memory for its %" PRIu64 " bytes", image->manifest->size);
  }
  rw_holding_unref(access->holding, image);
  return status;
}

/* Every fetcher takes the shards in the same order, so they relay as they would one large value.
 * The fetch of the whole keeps other threads from those of the shards. */
static rw_status complete_shards(const rw_snapshot_access *whole,
                                 const rankwire_v1_SnapshotVersion *const *versions,
                                 const fetch *call, rw_time deadline, rw_error *error) {
  struct shard {
    rw_shard_name name;
    rw_snapshot_access access;
  } *shards = gpr_zalloc(call->result->count * sizeof *shards);
  for (size_t i = 0; i < call->result->count; i++) {
    shards[i] = (struct shard){rw_name_shard(whole->name, (rw_rank)i), *whole};
    shards[i].access.name = shards[i].name.text;
    shards[i].access.holding = rw_holding_open(whole->holder, shards[i].name.text);
    (void)!rw_holding_begin_fetch(shards[i].access.holding, 0);
  }
  rw_status status = RW_OK;
  for (size_t i = 0; i < call->result->count; i++) {
    status = complete(&shards[i].access, versions[i], call, deadline, status,
                      &call->result->values[i], error);
    rw_holding_close(shards[i].access.holding);
  }
  free(shards);
  rw_holding_end_fetch(whole->holding, NULL, false);
  return status;
}

void rw_fetched_free(rw_fetched *fetched) {
  for (size_t i = 0; i < fetched->count; i++) {
    rw_buffer_unref(fetched->values[i]);
  }
  free((void *)fetched->values);
  *fetched = (rw_fetched){0};
}

/* RW_ABORTED if the version that it set out to get has been replaced or unpublished. */
static rw_status fetch_newest(const rw_snapshot_access *access, const fetch *call,
                              rw_error *error) {
  rw_time least = rw_after(least_transfer_time);
  rw_time deadline = RW_MAX(call->deadline, least);
  if (!rw_holding_begin_fetch(access->holding, deadline)) {
    return rw_fail(error, RW_DEADLINE_EXCEEDED, "another thread is still fetching it");
  }
  rw_request request;
  rankwire_v1_SnapshotRequest_set_newer_than(REQUEST(access, &request, FETCH), call->newer_than);
  rw_status status = ask(access, &request, deadline, error);
  const rankwire_v1_SnapshotVersion *version =
      status == RW_OK ? rankwire_v1_Response_snapshot(request.response) : NULL;
  size_t count = 0;
  const rankwire_v1_SnapshotVersion *const *shards =
      version == NULL ? NULL : rankwire_v1_SnapshotVersion_shards(version, &count);
  rw_fetched *result = call->result;
  *result = (rw_fetched){version == NULL ? 0 : rankwire_v1_SnapshotVersion_number(version),
                         count > 0, .count = RW_MAX(count, 1)};
  result->values = (rw_buffer **)gpr_zalloc(result->count * sizeof(rw_buffer *));
  status = count > 0 ? complete_shards(access, shards, call, deadline, error)
                     : complete(access, version, call, deadline, status, result->values, error);
  rw_request_free(&request);
  if (status != RW_OK) {
    rw_fetched_free(result);
  }
  return status;
}

rw_status rw_agent_fetch_shards(rw_agent *agent, const char *name, uint64_t newer_than,
                                double timeout, rw_fetched *fetched, rw_error *error) {
  rw_time span = rw_agent_runtime(agent)->settings.join_timeout;
  *fetched = (rw_fetched){0};
  RW_TRY(check_name(name, error));
  RW_TRY(rw_timeout_resolve(timeout, &span, error));
  fetch call = {newer_than, rw_after(span), true, fetched};
  rw_snapshot_access access = open_name(agent, name);
  rw_error failure;
  rw_status status = RW_OK;
  for (bool again = true; again;) {
    status = await_version(agent, &access, &call, span, &failure);
    again = status == RW_OK && (status = fetch_newest(&access, &call, &failure)) == RW_ABORTED;
  }
  rw_holding_close(access.holding);
  /* The coordinator ends a wait early if nobody is left to publish. */
  return status == RW_OK ? RW_OK
                         : rw_agent_explain(rw_fail_with(error, &failure), error,
                                            rw_now() >= call.deadline ? span : RW_NEVER,
                                            "fetching \"%s\"", name);
}

/* NULL if memory ran out. */
static rw_buffer *join_shards(const rw_fetched *fetched) {
  size_t count = 0;
  for (size_t i = 0; i < fetched->count; i++) {
    count += rw_buffer_count(fetched->values[i]);
  }
  rw_buffer **parts = (rw_buffer **)calloc(count + 1, sizeof(rw_buffer *));
  count = 0;
  for (size_t i = 0; parts != NULL && i < fetched->count; i++) {
    for (size_t segment = 0; segment < rw_buffer_count(fetched->values[i]); segment++) {
      parts[count++] = rw_buffer_extract(fetched->values[i], segment);
    }
  }
  rw_buffer *joined = parts == NULL ? NULL : rw_buffer_join(parts, count);
  free((void *)parts);
  return joined;
}

rw_status rw_agent_fetch(rw_agent *agent, const char *name, uint64_t newer_than, double timeout,
                         uint64_t *version, rw_buffer **value, rw_error *error) {
  rw_fetched fetched;
  RW_TRY(rw_agent_fetch_shards(agent, name, newer_than, timeout, &fetched, error));
  uint64_t number = fetched.number;
  rw_buffer *joined = value == NULL ? NULL : join_shards(&fetched);
  rw_fetched_free(&fetched);
  if (value != NULL && joined == NULL) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED, "fetching \"%s\": there is no memory", name);
  }
  if (value != NULL) {
    *value = joined;
  }
  if (version != NULL) {
    *version = number;
  }
  return RW_OK;
}

rw_status rw_transient_fetch(rw_agent *agent, const char *name, rw_time deadline, rw_buffer **value,
                             rw_error *error) {
  rw_snapshot_access access = open_name(agent, name);
  access.needed = rw_agent_workers(agent);
  rw_fetched fetched = {0};
  rw_status status =
      fetch_newest(&access, &(fetch){.deadline = deadline, .result = &fetched}, error);
  if (fetched.count > 0) {
    *value = rw_buffer_ref(fetched.values[0]);
  }
  rw_fetched_free(&fetched);
  rw_holding_close(access.holding);
  return status;
}

rw_status rw_agent_unpublish(rw_agent *agent, const char *name, rw_error *error) {
  RW_TRY(check_name(name, error));
  rw_snapshot_access access = open_name(agent, name);
  rw_request request;
  REQUEST(&access, &request, UNPUBLISH);
  rw_status status =
      ask(&access, &request, rw_after(rw_agent_runtime(agent)->settings.call_timeout), error);
  rw_request_free(&request);
  rw_holding_close(access.holding);
  return rw_agent_explain(status, error, RW_NEVER, "unpublishing \"%s\"", name);
}

void rw_transient_unpublish(rw_agent *agent, const char *name) {
  rw_snapshot_access access = open_name(agent, name);
  tell(&access, rankwire_v1_SnapshotRequest_UNPUBLISH, 0);
  rw_holding_close(access.holding);
}
