/* One call to every live worker of a named group. */
#include <rankwire/group.h>
#include <string.h>

#include "agent/agent.h"
#include "client/client.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/membership/worker_table.h"
#include "common/runtime/grpc_lifetime.h"
#include "common/threads/nesting.h"

typedef struct outcome {
  rw_future *future; /* NULL if the call could not be started */
  rw_error error;
} outcome;

static void report(const rw_worker_info *worker, outcome *call, rw_group_reply_fn each,
                   void *context) {
  rw_buffer *reply = NULL;
  bool ok = call->future != NULL && rw_future_result(call->future, &reply, &call->error) == RW_OK;
  if (each != NULL) {
    each(worker, reply, ok ? NULL : &call->error, context);
  }
  rw_buffer_unref(reply);
  rw_future_release(call->future);
}

rw_status rw_agent_call_group(rw_agent *agent, const char *group, const char *function,
                              rw_buffer *request, double timeout, rw_group_reply_fn each,
                              void *context, rw_error *error) {
  RW_TRY(rw_check_not_forked(error));
  RW_TRY(rw_pool_check_waiters(error));
  RW_TRY(rw_group_name_check(group, group == NULL ? 0 : strlen(group), error));
  RW_TRY(rw_timeout_resolve(timeout, &(rw_time){0}, error));
  rw_call_options options = {
      .function = function, .depth = rw_nesting_call_depth(true), .timeout = timeout};
  size_t count = 0;
  rw_worker_info *workers = rw_worker_table_list(rw_agent_runtime(agent)->workers, group, &count);
  outcome *calls = workers == NULL ? NULL : calloc(count + 1, sizeof *calls);
  rw_status status = RW_OK;
  if (calls == NULL) {
    status = rw_fail(error, RW_RESOURCE_EXHAUSTED, "there is no memory for the calls");
    count = 0;
  } else if (count == 0) {
    status = rw_fail(error, RW_NOT_FOUND, "no worker is in the group \"%s\"", group);
  }
  for (size_t i = 0; i < count; i++) {
    if (rw_worker_is_live(workers[i].state)) {
      options.to = rw_to_name(workers[i].name);
      (void)!rw_client_start_call(rw_agent_client(agent), &options, request, &calls[i].future,
                                  &calls[i].error);
    }
  }
  for (size_t i = 0; i < count; i++) {
    if (rw_worker_is_live(workers[i].state)) {
      report(&workers[i], &calls[i], each, context);
    }
  }
  free(calls);
  free(workers);
  return status;
}
