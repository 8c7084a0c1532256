/* Asks the coordinator for the next generation, and waits for it. */
#include "agent/regroup.h"

#include <inttypes.h>
#include <rankwire/group.h>

#include "agent/ring_member.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/runtime/grpc_lifetime.h"

static const rw_time first_interval = 2 * RW_SECOND;
static const rw_time max_interval = 60 * RW_SECOND;

rw_wait_log rw_wait_log_begin(const char *doing) {
  return (rw_wait_log){doing, rw_after(first_interval), first_interval};
}

void rw_wait_log_write(rw_wait_log *wait_log, const char *progress) {
  if (rw_now() >= wait_log->next) {
    rw_log(RW_LOG_WARNING, "%s: %s", wait_log->doing, progress);
    wait_log->interval = RW_MIN(4 * wait_log->interval, max_interval);
    wait_log->next = rw_after(wait_log->interval);
  }
}

/* Sends the request, waits for its response, and frees it. */
static rw_status ask(rw_agent *agent, rw_request *request, rw_time deadline, rw_wait_log *wait_log,
                     rw_error *error) {
  rw_request_send(request, rw_agent_control(agent));
  rw_error progress;
  while (wait_log->next < deadline && !rw_request_wait(request, wait_log->next) &&
         !rw_interrupted() && rw_request_explain(request, &progress)) {
    rw_wait_log_write(wait_log, progress.message);
  }
  rw_status status = rw_request_finish(request, rw_interrupted() ? 0 : deadline, error);
  rw_request_free(request);
  return status;
}

static bool is_member(const rw_agent *agent) {
  const rw_worker_table *workers = rw_agent_workers(agent);
  rw_worker_row me;
  return rw_worker_table_find(workers, rw_worker_table_self(workers).name, 0, &me, NULL) == RW_OK &&
         me.info.rank != RW_NO_RANK && !me.inherited;
}

rw_status rw_agent_form_generation(rw_agent *agent, int32_t min_workers, rw_time deadline,
                                   rw_wait_log *wait_log, rw_error *error) {
  for (;;) {
    rw_request request;
    rw_request_init(&request);
    rankwire_v1_Regroup *regroup =
        rankwire_v1_Request_mutable_regroup(request.request, request.arena);
    rankwire_v1_Regroup_set_min_workers(regroup, RW_MAX(min_workers, 0));
    rankwire_v1_Regroup_set_join(regroup, min_workers == RW_JOINING);
    rankwire_v1_Regroup_set_own_group(regroup, rw_agent_is_group(agent));
    rankwire_v1_Regroup_set_generation(regroup, rw_agent_generation(agent));
    rankwire_v1_Regroup_set_main_thread(regroup, rw_agent_in_main_thread(agent));
    RW_TRY(ask(agent, &request, deadline, wait_log, error));
    if (!is_member(agent)) {
      return RW_OK; /* it has joined a named group of a running job */
    }

    /* Nobody calls until everybody has the table, so a handler can rely on it. The others already
     * count this worker in, so it waits a little even past its deadline. */
    rw_log(RW_LOG_DEBUG,
           "%s is in generation %" PRIu64 ", and waits until all %zu members have its table",
           rw_worker_table_self(rw_agent_workers(agent)).name, rw_agent_generation(agent),
           rw_worker_table_size(rw_agent_workers(agent)));
    rw_agent_arrival(agent, &request, rankwire_v1_Arrival_READY, NULL);
    const rw_runtime *runtime = rw_agent_runtime(agent);
    rw_time grace = rw_after(runtime->outage_timeout + runtime->job_timeout);
    rw_status status = ask(agent, &request, RW_MAX(deadline, grace), wait_log, error);
    bool changed_again =
        status == RW_WORKER_LOST || status == RW_UNAVAILABLE || status == RW_ABORTED;
    if (!changed_again || rw_interrupted() ||
        (min_workers == RW_JOINING && rw_agent_generation(agent) == 1)) {
      return status;
    }
    min_workers = RW_MAX(min_workers, 0);
  }
}

rw_status rw_agent_become_member(rw_agent *agent, rw_time deadline, rw_error *error) {
  if (rw_agent_group(agent) == NULL || rw_agent_generation(rw_agent_job(agent)) == 0 ||
      is_member(agent)) {
    return RW_OK;
  }
  rw_wait_log wait_log = rw_wait_log_begin("waiting to take part in collectives");
  return rw_agent_form_generation(agent, 0, deadline, &wait_log, error);
}

uint64_t rw_agent_generation(const rw_agent *agent) {
  return rw_worker_table_generation(rw_agent_workers(agent));
}

rw_status rw_agent_regroup(rw_agent *agent, int32_t min_workers, double timeout,
                           uint64_t *generation, rw_error *error) {
  rw_time span = rw_agent_runtime(agent)->settings.join_timeout;
  RW_TRY(rw_check_not_forked(error));
  RW_TRY(rw_timeout_resolve(timeout, &span, error));
  if (min_workers < 0 || min_workers > RW_MAX_WORLD) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "min_workers is %d: use 0 to %d", min_workers,
                   RW_MAX_WORLD);
  }
  rw_wait_log wait_log = rw_wait_log_begin("waiting to regroup");
  rw_error failure;
  rw_ring_root *root = rw_agent_rings(agent)->root;
  rw_ring_root_set_regrouping(root, rw_agent_generation(agent));
  rw_time deadline = rw_after(span);
  rw_status status = rw_agent_form_generation(agent, min_workers, deadline, &wait_log, &failure);
  rw_ring_root_set_regrouping(root, 0);
  if (status != RW_OK) {
    /* The coordinator ends a wait early if no replacement can come. */
    rw_time waited = rw_now() >= deadline ? span : RW_NEVER;
    return rw_agent_explain(rw_fail_with(error, &failure), error, waited, "regrouping%s",
                            rw_agent_scope(agent).text);
  }
  if (generation != NULL) {
    *generation = rw_agent_generation(agent);
  }
  return RW_OK;
}
