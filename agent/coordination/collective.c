/* Barrier, all-gather and broadcast. */
#include "agent/coordination/collective.h"

#include <rankwire/collective.h>

#include "agent/agent.h"
#include "common/base/buffer.h"
#include "common/base/error.h"
#include "common/base/protobuf.h"
#include "common/base/text.h"
#include "common/membership/proto_conversions.h"
#include "common/runtime/grpc_lifetime.h"

typedef struct collective {
  const char *operation;
  rankwire_v1_Arrival_Round round;
  const char *name;
  rw_rank root;
  const rw_buffer *value;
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
  rankwire_v1_CollectiveAbort_set_name(message, rw_view(name == NULL ? "" : name));
  rw_error_to_wire(cause, rankwire_v1_CollectiveAbort_mutable_failure(message, arena), arena);
  rw_request_send(&request, rw_agent_control(agent));
  /* Our next arrival may take the bulk stream, and must not overtake this. */
  rw_request_await_answer(&request, 0);
  rw_request_free(&request);
}

/* Checks the value. If it is not all in its first segment, `*joined` gets a copy that is. */
static rw_status prepare(rw_agent *agent, const rw_buffer *value, rw_buffer **joined,
                         rw_error *error) {
  size_t size = rw_buffer_size(value);
  RW_TRY(rw_control_check_value(rw_agent_control(agent), size, error));
  if (rw_buffer_segment(value, 0).size == size) {
    return RW_OK;
  }
  *joined = rw_buffer_allocate(&size, 1);
  if (*joined == NULL) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED, "no memory for a value of %zu bytes", size);
  }
  rw_buffer_flatten(value, rw_buffer_writable(*joined, 0));
  return RW_OK;
}

static rw_status send_arrival(rw_agent *agent, collective call, rw_time span, rw_buffer **result,
                              rw_error *error) {
  rw_bytes value = rw_buffer_segment(call.value, 0);
  rw_request request;
  rankwire_v1_Arrival *arrival = rw_agent_arrival(agent, &request, call.round, call.name);
  rankwire_v1_Arrival_set_root(arrival, call.root);
  rankwire_v1_Arrival_set_value(arrival, (upb_StringView){value.data, value.size});
  rw_request_send(&request, rw_agent_control(agent));
  rw_error failure;
  rw_status status = rw_request_finish(&request, rw_after(span), &failure);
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

static rw_status run(rw_agent *agent, collective call, double timeout, rw_buffer **result,
                     rw_error *error) {
  rw_time span = rw_agent_runtime(agent)->settings.join_timeout;
  RW_TRY(rw_check_not_forked(error));
  if (call.name != NULL) {
    RW_TRY(rw_name_check_string("collective", call.name, error));
  }
  rw_buffer *joined = NULL;
  rw_error cause;
  if (rw_timeout_resolve(timeout, &span, &cause) != RW_OK ||
      prepare(agent, call.value, &joined, &cause) != RW_OK) {
    rw_agent_abort_collective(agent, call.name, &cause);
    return rw_fail_with(error, &cause);
  }
  call.value = joined != NULL ? joined : call.value;
  rw_status status = send_arrival(agent, call, span, result, error);
  rw_buffer_unref(joined);
  return rw_agent_explain(status, error, span, call.name == NULL ? "in %s" : "in %s \"%s\"",
                          call.operation, call.name);
}

rw_status rw_agent_barrier(rw_agent *agent, const char *name, double timeout, rw_error *error) {
  collective call = {"barrier", rankwire_v1_Arrival_BARRIER, name, 0, NULL};
  return run(agent, call, timeout, NULL, error);
}

rw_status rw_agent_all_gather(rw_agent *agent, const char *name, rw_buffer *value, double timeout,
                              rw_buffer **values, rw_error *error) {
  collective call = {"all_gather", rankwire_v1_Arrival_ALL_GATHER, name, 0, value};
  return run(agent, call, timeout, values, error);
}

rw_status rw_agent_broadcast(rw_agent *agent, const char *name, rw_rank root, rw_buffer *value,
                             double timeout, rw_buffer **result, rw_error *error) {
  rw_worker_info me;
  bool is_root =
      rw_worker_table_current(rw_agent_workers(agent), &me, NULL) == RW_OK && me.rank == root;
  collective call = {"broadcast", rankwire_v1_Arrival_BROADCAST, name, root,
                     is_root ? value : NULL};
  return run(agent, call, timeout, result, error);
}
