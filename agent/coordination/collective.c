/* Barrier, all-gather and broadcast. In place of a large value a worker sends the name of a
 * snapshot. All fetch those, and then meet once more, so that no publisher leaves too early. */
#include "agent/coordination/collective.h"

#include <inttypes.h>
#include <rankwire/collective.h>
#include <stdio.h>
#include <string.h>

#include "agent/agent.h"
#include "agent/coordination/snapshot.h"
#include "agent/regroup.h"
#include "common/base/buffer.h"
#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/protobuf.h"
#include "common/base/random.h"
#include "common/base/text.h"
#include "common/membership/proto_conversions.h"
#include "common/runtime/grpc_lifetime.h"

/* A value that starts like this is sent as a snapshot however small it is, so none is mistaken for
 * a name. */
#define SNAPSHOT_PREFIX "rankwire.collective."

/* A snapshot for each rank costs the coordinator a few requests for each pair of ranks. */
enum { MAX_WORLD_TO_PREFER_SNAPSHOTS = 64 };

typedef struct collective {
  const char *operation;
  rankwire_v1_Arrival_Round round;
  const char *name;
  rw_rank root;
  rw_buffer *value;
} collective;

void rw_agent_abort_collective(rw_agent *agent, const char *name, const rw_error *cause) {
  if (name != NULL && rw_name_check_string("collective", name, NULL) != RW_OK) {
    return;
  }
  rw_request request;
  rw_request_init(&request);
  upb_Arena *arena = request.arena;
  rankwire_v1_CollectiveAbort *message =
      rankwire_v1_Request_mutable_collective_abort(request.request, arena);
  rankwire_v1_CollectiveAbort_set_generation(message, rw_agent_generation(agent));
  rankwire_v1_CollectiveAbort_set_own_group(message, rw_agent_is_group(agent));
  rankwire_v1_CollectiveAbort_set_name(message, rw_view(name == NULL ? "" : name));
  rw_error_to_wire(cause, rankwire_v1_CollectiveAbort_mutable_failure(message, arena), arena);
  rw_request_send(&request, rw_agent_control(agent));
  /* Our next arrival may take the bulk stream, and must not overtake this. */
  rw_request_await_answer(&request, 0);
  rw_request_free(&request);
}

uint64_t rw_agent_small_value_limit(rw_agent *agent, bool all_gather) {
  size_t world = RW_MAX(rw_worker_table_size(rw_agent_workers(agent)), 1);
  uint64_t limit =
      all_gather && world > MAX_WORLD_TO_PREFER_SNAPSHOTS ? RW_MAX_RESPONSE / world : RW_MIB;
  return RW_MIN(limit, rw_control_max_value(rw_agent_control(agent)));
}

static bool names_snapshot(rw_bytes value) {
  return value.size >= strlen(SNAPSHOT_PREFIX) &&
         memcmp(value.data, SNAPSHOT_PREFIX, strlen(SNAPSHOT_PREFIX)) == 0;
}

/* Publishes the value if it is large. `snapshot` then gets the name, and is otherwise left empty.
 */
static rw_status publish_if_large(rw_agent *agent, const collective *call,
                                  char snapshot[RW_MAX_NAME + 1], rw_error *error) {
  rw_bytes first = rw_buffer_segment(call->value, 0);
  bool all_gather = call->round == rankwire_v1_Arrival_ALL_GATHER;
  if (rw_buffer_count(call->value) <= 1 && !names_snapshot(first) &&
      (first.size == 0 || first.size <= rw_agent_small_value_limit(agent, all_gather))) {
    return RW_OK;
  }
  int length = snprintf(snapshot, RW_MAX_NAME + 1, SNAPSHOT_PREFIX "%016" PRIx64, rw_random_id());
  RW_TRY(rw_control_check_value(rw_agent_control(agent), (uint64_t)length, error));
  return rw_transient_publish(agent, snapshot, call->value, error);
}

static rw_status send_arrival(rw_agent *agent, collective call, rw_bytes value, rw_time deadline,
                              rw_buffer **result, rw_error *error) {
  rw_request request;
  rankwire_v1_Arrival *arrival = rw_agent_arrival(agent, &request, call.round, call.name);
  rankwire_v1_Arrival_set_root(arrival, call.root);
  rankwire_v1_Arrival_set_value(arrival, (upb_StringView){value.data, value.size});
  rw_request_send(&request, rw_agent_control(agent));
  rw_error failure;
  rw_status status = rw_request_finish(&request, deadline, &failure);
  /* The request was never sent, or the coordinator rejected it unread, so the other workers have
   * not been told. A failure that they have been told of names a rank. */
  if (status == RW_RESOURCE_EXHAUSTED && failure.rank_count == 0) {
    rw_agent_abort_collective(agent, call.name, &failure);
  }
  status = status == RW_OK ? rw_values_from_wire(request.response, result, error)
                           : rw_fail_with(error, &failure);
  rw_request_free(&request);
  return status;
}

void rw_collective_values_free(rw_collective_values *values) {
  for (size_t i = 0; values->large != NULL && i < rw_buffer_count(values->small); i++) {
    rw_buffer_unref(values->large[i]);
  }
  free((void *)values->large);
  rw_buffer_unref(values->small);
  *values = (rw_collective_values){0};
}

static bool find_snapshot(const rw_collective_values *values, size_t index,
                          char name[RW_MAX_NAME + 1]) {
  rw_bytes value = rw_buffer_segment(values->small, index);
  if (names_snapshot(value)) {
    rw_view_to_string(name, RW_MAX_NAME + 1, (upb_StringView){value.data, value.size});
  }
  return names_snapshot(value);
}

/* Each rank begins with its own, so that all links are busy at once. */
static rw_status fetch_all(rw_agent *agent, rw_collective_values *values, rw_time deadline,
                           rw_error *error) {
  size_t count = rw_buffer_count(values->small);
  rw_worker_info me;
  RW_TRY(rw_worker_table_current(rw_agent_workers(agent), &me, error));
  values->large = (rw_buffer **)gpr_zalloc((count + 1) * sizeof(rw_buffer *));
  for (size_t step = 0; step < count; step++) {
    size_t index = ((size_t)me.rank + step) % count;
    char name[RW_MAX_NAME + 1];
    if (find_snapshot(values, index, name)) {
      RW_TRY(rw_transient_fetch(agent, name, deadline, &values->large[index], error));
    }
  }
  return RW_OK;
}

/* The second round is a barrier under the name of the first snapshot, so no other call can take its
 * place. It succeeds on every worker or on none. */
static rw_status fetch_large_values(rw_agent *agent, rw_collective_values *values, rw_time deadline,
                                    rw_error *error) {
  char round[RW_MAX_NAME + 1] = "";
  for (size_t i = 0; i < rw_buffer_count(values->small) && !find_snapshot(values, i, round); i++) {
  }
  if (round[0] == '\0') {
    return RW_OK;
  }
  rw_error failure;
  rw_status status = fetch_all(agent, values, deadline, &failure);
  bool unannounced = status != RW_OK && status != RW_ABORTED;
  if (!unannounced) {
    /* If a snapshot was unpublished, the round has failed, and says why. */
    collective barrier = {"barrier", rankwire_v1_Arrival_BARRIER, .name = round};
    rw_status met = send_arrival(agent, barrier, (rw_bytes){0}, deadline, NULL, &failure);
    status = met != RW_OK ? met : status;
    unannounced = met == RW_DEADLINE_EXCEEDED;
  }
  /* Another worker's timeout travels as RW_CANCELLED, since only our own must be announced. */
  if (unannounced) {
    failure.code = status == RW_DEADLINE_EXCEEDED ? RW_CANCELLED : status;
    rw_agent_abort_collective(agent, round, &failure);
  }
  failure.code = status == RW_CANCELLED ? RW_DEADLINE_EXCEEDED : status;
  return status == RW_OK ? RW_OK : rw_fail_with(error, &failure);
}

static rw_status explain(const rw_agent *agent, const collective *call, rw_status status,
                         rw_time span, rw_error *error) {
  if (status == RW_OK) {
    return RW_OK;
  }
  const char *quote = call->name == NULL ? "" : "\"";
  return rw_agent_explain(status, error, span, "in %s%s%s%s%s%s", call->operation,
                          *quote ? " " : "", quote, *quote ? call->name : "", quote,
                          rw_agent_scope(agent).text);
}

rw_status rw_agent_await_membership(rw_agent *agent, double timeout, rw_error *error) {
  rw_time span = rw_agent_runtime(agent)->settings.join_timeout;
  RW_TRY(rw_check_not_forked(error));
  if (rw_timeout_resolve(timeout, &span, NULL) != RW_OK) {
    return RW_OK; /* the collective fails for that, on every worker */
  }
  rw_status status = rw_agent_become_member(agent, rw_after(span), error);
  return status == RW_OK ? RW_OK
                         : rw_agent_explain(status, error, span, "waiting for a regroup%s",
                                            rw_agent_scope(agent).text);
}

static rw_status run(rw_agent *agent, collective call, double timeout, rw_collective_values *values,
                     rw_error *error) {
  rw_time span = rw_agent_runtime(agent)->settings.join_timeout;
  *values = (rw_collective_values){0};
  RW_TRY(rw_check_not_forked(error));
  if (call.name != NULL) {
    RW_TRY(rw_name_check_string("collective", call.name, error));
  }
  char snapshot[RW_MAX_NAME + 1] = "";
  rw_error cause;
  if (rw_timeout_resolve(timeout, &span, &cause) != RW_OK ||
      publish_if_large(agent, &call, snapshot, &cause) != RW_OK) {
    rw_agent_abort_collective(agent, call.name, &cause);
    return rw_fail_with(error, &cause);
  }
  rw_time deadline = rw_after(span);
  bool published = snapshot[0] != '\0';
  rw_bytes value =
      published ? (rw_bytes){snapshot, strlen(snapshot)} : rw_buffer_segment(call.value, 0);
  rw_status status =
      send_arrival(agent, call, value, deadline,
                   call.round == rankwire_v1_Arrival_BARRIER ? NULL : &values->small, error);
  status = status == RW_OK ? fetch_large_values(agent, values, deadline, error) : status;
  if (published) {
    rw_transient_unpublish(agent, snapshot);
  }
  if (status != RW_OK) {
    rw_collective_values_free(values);
  }
  return explain(agent, &call, status, span, error);
}

rw_status rw_agent_barrier(rw_agent *agent, const char *name, double timeout, rw_error *error) {
  RW_TRY(rw_agent_await_membership(agent, timeout, error));
  collective call = {"barrier", rankwire_v1_Arrival_BARRIER, .name = name};
  return run(agent, call, timeout, &(rw_collective_values){0}, error);
}

static bool is_root(const rw_agent *agent, rw_rank root) {
  rw_worker_info me;
  return rw_worker_table_current(rw_agent_workers(agent), &me, NULL) == RW_OK && me.rank == root;
}

rw_status rw_agent_exchange(rw_agent *agent, const char *name, const rw_rank *root,
                            rw_buffer *value, double timeout, rw_collective_values *values,
                            rw_error *error) {
  collective call = root == NULL
                        ? (collective){"all_gather", rankwire_v1_Arrival_ALL_GATHER, name, 0, value}
                        : (collective){"broadcast", rankwire_v1_Arrival_BROADCAST, name, *root,
                                       is_root(agent, *root) ? value : NULL};
  return run(agent, call, timeout, values, error);
}

/* A reference to the bytes of `buffer` as one segment, or NULL if memory ran out. */
static rw_buffer *as_one_segment(rw_buffer *buffer) {
  size_t size = rw_buffer_size(buffer);
  if (rw_buffer_count(buffer) == 1) {
    return rw_buffer_ref(buffer);
  }
  rw_buffer *joined = rw_buffer_allocate(&size, 1);
  if (joined != NULL) {
    rw_buffer_flatten(buffer, rw_buffer_writable(joined, 0));
  }
  return joined;
}

static rw_buffer *join_values(const rw_collective_values *values) {
  size_t count = rw_buffer_count(values->small);
  if (values->large == NULL) {
    return rw_buffer_ref(values->small);
  }
  rw_buffer **parts = (rw_buffer **)gpr_zalloc((count + 1) * sizeof(rw_buffer *));
  for (size_t i = 0; i < count; i++) {
    parts[i] = values->large[i] != NULL ? as_one_segment(values->large[i])
                                        : rw_buffer_extract(values->small, i);
  }
  rw_buffer *joined = rw_buffer_join(parts, count);
  free((void *)parts);
  return joined;
}

/* To the public functions a value is its bytes, whatever its segments. */
static rw_status exchange_bytes(rw_agent *agent, const char *name, const rw_rank *root,
                                rw_buffer *value, double timeout, rw_buffer **result,
                                rw_error *error) {
  RW_TRY(rw_agent_await_membership(agent, timeout, error));
  bool sent = root == NULL || is_root(agent, *root);
  rw_buffer *joined = as_one_segment(sent ? value : NULL);
  if (joined == NULL) {
    rw_error cause = rw_error_of(RW_RESOURCE_EXHAUSTED, "no memory for a value of %zu bytes",
                                 rw_buffer_size(value));
    rw_agent_abort_collective(agent, name, &cause);
    return rw_fail_with(error, &cause);
  }
  rw_collective_values values;
  rw_status status = rw_agent_exchange(agent, name, root, joined, timeout, &values, error);
  rw_buffer_unref(joined);
  if (status == RW_OK && result != NULL) {
    *result = join_values(&values);
    status = *result != NULL
                 ? RW_OK
                 : rw_fail(error, RW_RESOURCE_EXHAUSTED, "there is no memory for the values");
  }
  rw_collective_values_free(&values);
  return status;
}

rw_status rw_agent_all_gather(rw_agent *agent, const char *name, rw_buffer *value, double timeout,
                              rw_buffer **values, rw_error *error) {
  return exchange_bytes(agent, name, NULL, value, timeout, values, error);
}

rw_status rw_agent_broadcast(rw_agent *agent, const char *name, rw_rank root, rw_buffer *value,
                             double timeout, rw_buffer **result, rw_error *error) {
  return exchange_bytes(agent, name, &root, value, timeout, result, error);
}
