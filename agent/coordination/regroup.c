/* Getting into the next generation. */
#include "agent/state.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/runtime/grpc_lifetime.h"

static const rw_time first_notice = 2 * RW_SECOND;
static const rw_time max_notice_interval = 60 * RW_SECOND;

rw_notices rw_notices_begin(const char *doing) {
  return (rw_notices){doing, rw_after(first_notice), first_notice};
}

void rw_notices_give(rw_notices *notices, const char *news) {
  if (rw_now() >= notices->next) {
    rw_log(RW_LOG_WARNING, "%s: %s", notices->doing, news);
    notices->interval = RW_MIN(4 * notices->interval, max_notice_interval);
    notices->next = rw_after(notices->interval);
  }
}

/* Frees the question. */
static rw_status ask(rw_agent *agent, rw_question *question, rw_time deadline, rw_notices *notices,
                     rw_error *error) {
  rw_question_post(question, agent->control);
  rw_error news;
  while (notices->next < deadline && !rw_question_wait(question, notices->next) &&
         !rw_interrupted() && rw_question_explain(question, &news)) {
    rw_notices_give(notices, news.message);
  }
  rw_status status = rw_question_settle(question, rw_interrupted() ? 0 : deadline, error);
  rw_question_free(question);
  return status;
}

rw_status rw_agent_form(rw_agent *agent, int32_t min_workers, rw_time deadline, rw_notices *notices,
                        rw_error *error) {
  for (;;) {
    rw_question question;
    rw_question_init(&question);
    rankwire_v1_Regroup *regroup =
        rankwire_v1_Request_mutable_regroup(question.request, question.arena);
    rankwire_v1_Regroup_set_min_workers(regroup, min_workers);
    rankwire_v1_Regroup_set_generation(regroup, rw_agent_generation(agent));
    rankwire_v1_Regroup_set_main_thread(regroup, rw_agent_in_main_thread(agent));
    RW_TRY(ask(agent, &question, deadline, notices, error));

    /* Nobody calls until everybody has the table, so a handler can rely on it. The others count on
     * us by now, however late it is. */
    rw_agent_arrival(agent, &question, rankwire_v1_Arrival_READY);
    rw_time grace = rw_after(2 * agent->node->patience);
    rw_status status = ask(agent, &question, RW_MAX(deadline, grace), notices, error);
    bool changed_again =
        status == RW_WORKER_LOST || status == RW_UNAVAILABLE || status == RW_ABORTED;
    if (!changed_again || rw_interrupted() || rw_agent_generation(agent) == 1) {
      return status;
    }
  }
}

uint64_t rw_agent_generation(const rw_agent *agent) {
  return rw_worker_table_generation(agent->node->workers);
}

rw_status rw_agent_regroup(rw_agent *agent, int32_t min_workers, double timeout,
                           uint64_t *generation, rw_error *error) {
  rw_time span = agent->node->settings.join_timeout;
  RW_TRY(rw_runtime_check(error));
  RW_TRY(rw_timeout_resolve(timeout, &span, error));
  if (min_workers < 0 || min_workers > RW_MAX_WORLD) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "min_workers is %d: use 0 to %d", min_workers,
                   RW_MAX_WORLD);
  }
  rw_notices notices = rw_notices_begin("waiting to regroup");
  rw_error failure;
  rw_desk_set_regrouping(agent->desk, rw_agent_generation(agent));
  rw_time deadline = rw_after(span);
  rw_status status = rw_agent_form(agent, min_workers, deadline, &notices, &failure);
  rw_desk_set_regrouping(agent->desk, 0);
  if (status != RW_OK) {
    /* The coordinator ends a wait early if no replacement can come. */
    rw_agent_explain(&failure, "regrouping", rw_now() >= deadline ? span : RW_NEVER);
    return rw_fail_with(error, &failure);
  }
  if (generation != NULL) {
    *generation = rw_agent_generation(agent);
  }
  return RW_OK;
}
