/* The waves in which the workers find out that all of them are idle. */
#include "agent/quiescence.h"

#include "client/client.h"
#include "common/base/memory.h"

static const rw_time max_pause = 8 * RW_MILLISECOND;

/* The call that the heartbeats report this worker to be waiting for. */
typedef struct awaited_call {
  rw_future *future; /* NULL while there is none */
  rw_activity *activity;
  rw_wait wait;
  char worker[RW_MAX_NAME + 1];
} awaited_call;

static void end_wait(awaited_call *call) {
  if (call->future != NULL) {
    rw_wait_end(call->activity, &call->wait);
    rw_future_release(call->future);
    call->future = NULL;
  }
}

static void await_oldest(awaited_call *call, rw_client *client) {
  if (client != NULL && (call->future == NULL || rw_future_wait(call->future, 0))) {
    end_wait(call);
    call->future = rw_client_sent_call(client);
    if (call->future != NULL) {
      call->activity = rw_future_describe_wait(call->future, call->worker, &call->wait);
      rw_wait_begin(call->activity, &call->wait);
    }
  }
}

/* Counting is cheap, and polling here keeps any signalling off the path of a call. */
static rw_status wait_until_idle(rw_agent *agent, const rw_quiescence *work, rw_time deadline,
                                 awaited_call *call, uint64_t *total, rw_error *error) {
  rw_runtime *runtime = rw_agent_runtime(agent);
  for (rw_time pause = max_pause / 32;; pause = RW_MIN(2 * pause, max_pause)) {
    rw_error busy;
    if (work->check_idle(work->context, total, &busy) == RW_OK) {
      return RW_OK;
    }
    RW_TRY(rw_control_check(rw_agent_control(agent), error));
    RW_TRY(rw_worker_table_check_losses(runtime->workers, work->round != rankwire_v1_Arrival_SETTLE,
                                        error));
    if (rw_overdue(deadline)) {
      return rw_fail_with(error, &busy);
    }
    await_oldest(call, work->client);
    rw_pool_sleep(runtime->pool, rw_after(pause));
  }
}

/* `*had_calls` is this worker's on entry, and anybody's on return. */
static rw_status report(rw_agent *agent, const rw_quiescence *work, bool *had_calls,
                        rw_time deadline, rw_error *error) {
  rw_request request;
  rankwire_v1_Arrival *arrival = rw_agent_arrival(agent, &request, work->round, work->name);
  if (work->generation != 0) {
    rankwire_v1_Arrival_set_generation(arrival, work->generation);
  }
  rankwire_v1_Arrival_set_had_calls(arrival, *had_calls);
  rw_request_send(&request, rw_agent_control(agent));
  /* From a table, this may be the first time that we need rank 0. */
  rw_time join_deadline = rw_after(rw_agent_runtime(agent)->settings.join_timeout);
  if (!rw_request_wait(&request, RW_MIN(join_deadline, deadline)) &&
      (rw_interrupted() || !rw_control_has_joined(rw_agent_control(agent)))) {
    deadline = 0;
  }
  rw_status status = rw_request_finish(&request, deadline, error);
  *had_calls = status == RW_OK && rankwire_v1_Response_flag(request.response);
  rw_request_free(&request);
  return status;
}

rw_status rw_quiescence_await(rw_agent *agent, const rw_quiescence *work, rw_time deadline,
                              rw_error *error) {
  uint64_t reported = UINT64_MAX;
  for (bool had_calls = true; had_calls;) {
    uint64_t total = 0;
    awaited_call call = {0};
    rw_status idle = wait_until_idle(agent, work, deadline, &call, &total, error);
    end_wait(&call);
    RW_TRY(idle);
    had_calls = total != reported;
    reported = total;
    RW_TRY(report(agent, work, &had_calls, deadline, error));
  }
  return RW_OK;
}
