/* Finding the moment at which the whole job is quiet.
 *
 * In each wave a worker waits until it has no call under way, and reports whether it has made or
 * received any since its last report. When nobody has, all were idle at the instant that the last
 * wave ended, so nothing was in flight and nothing can start. */
#include "agent/state.h"
#include "client/client.h"
#include "common/base/error.h"
#include "common/base/memory.h"
#include "server/server.h"

static const rw_time max_pause = 8 * RW_MILLISECOND;

/* Counting is cheap, and polling here keeps any signalling off the path of a call. */
static rw_status wait_until_idle(rw_agent *agent, rw_time deadline, uint64_t *total,
                                 rw_error *error) {
  for (rw_time pause = max_pause / 32;; pause = RW_MIN(2 * pause, max_pause)) {
    /* A handler may start a call and end, and a callback may end a kept call. So the counts, taken
     * one after the other, are believed only if no call has begun meanwhile. */
    uint64_t before = 0;
    rw_client_activity(agent->client, &before);
    rw_server_activity(agent->server, &before);
    *total = 0;
    size_t serving = rw_server_activity(agent->server, total);
    size_t calling = rw_client_activity(agent->client, total);
    if (serving + calling == 0 && before == *total) {
      return RW_OK;
    }
    RW_TRY(rw_control_check(agent->control, error));
    RW_TRY(rw_worker_table_check_losses(agent->runtime->workers, error));
    if (rw_overdue(deadline)) {
      return rw_fail(error, RW_DEADLINE_EXCEEDED,
                     "this worker is still handling %zu calls, and waiting for %zu of its own",
                     serving, calling);
    }
    rw_pool_sleep(agent->runtime->pool, rw_after(pause));
  }
}

static rw_status report(rw_agent *agent, bool *restless, rw_time deadline, rw_error *error) {
  rw_request pending;
  rankwire_v1_Arrival *arrival = rw_agent_arrival(agent, &pending, rankwire_v1_Arrival_SETTLE);
  rankwire_v1_Arrival_set_had_calls(arrival, *restless);
  rw_request_post(&pending, agent->control);
  /* From a table, this may be the first time that we need rank 0. */
  rw_time patience = rw_after(agent->runtime->settings.join_timeout);
  if (!rw_request_wait(&pending, RW_MIN(patience, deadline)) &&
      (rw_interrupted() || !rw_control_has_joined(agent->control))) {
    deadline = 0;
  }
  rw_status status = rw_request_settle(&pending, deadline, error);
  *restless = status == RW_OK && rankwire_v1_Response_flag(pending.response);
  rw_request_free(&pending);
  return status;
}

rw_status rw_agent_settle(rw_agent *agent, rw_time timeout, rw_error *error) {
  rw_time deadline = rw_after(timeout);
  uint64_t reported = UINT64_MAX;
  for (bool restless = true; restless;) {
    uint64_t total = 0;
    RW_TRY(wait_until_idle(agent, deadline, &total, error));
    restless = total != reported;
    reported = total;
    RW_TRY(report(agent, &restless, deadline, error));
  }
  return RW_OK;
}
