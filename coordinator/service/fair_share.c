/* Limits a tenant's requests to half of the coordinator's time while other tenants have jobs. One
 * thread reads all streams, so costly requests would otherwise delay the others' heartbeats. */
#include "coordinator/service/coordinator_internal.h"

/* How far a tenant may be ahead of its share. */
static const rw_time allowance = 50 * RW_MILLISECOND;

static bool is_due(const rw_tenant *tenant) { return tenant->paid_until - allowance <= rw_now(); }

static bool is_alone(const rw_coordinator *coordinator, const rw_tenant *tenant) {
  return coordinator->job_count == rw_usage_used(tenant->usage, RW_QUOTA_JOBS);
}

/* Time that nobody else wanted is not held against a tenant. */
void rw_fair_share_charge(const rw_coordinator *coordinator, rw_tenant *tenant, rw_time start) {
  RW_ASSERT_HELD(&coordinator->lock);
  tenant->paid_until = is_alone(coordinator, tenant)
                           ? 0
                           : RW_MAX(tenant->paid_until, start) + (2 * (rw_now() - start));
}

bool rw_fair_share_defer(rw_worker_stream *from) {
  RW_ASSERT_HELD(&from->coordinator->lock);
  rw_coordinator *coordinator = from->coordinator;
  rw_tenant *tenant = from->tenant;
  if (TAILQ_EMPTY(&tenant->backlog) && (coordinator->stopping || is_due(tenant))) {
    return false;
  }
  from->deferred = true;
  TAILQ_INSERT_TAIL(&tenant->backlog, from, backlog);
  if (!coordinator->serving_backlog) {
    coordinator->serving_backlog = true;
    rw_timer_start(coordinator->runtime->timers, &coordinator->backlog_timer, 0);
  }
  return true;
}

void rw_fair_share_forget(rw_worker_stream *from) {
  RW_ASSERT_HELD(&from->coordinator->lock);
  if (from->deferred) {
    from->deferred = false;
    TAILQ_REMOVE(&from->tenant->backlog, from, backlog);
  }
}

/* Handles messages while the tenant is within its share, and releases the lock between them. */
static void serve_backlog(rw_coordinator *coordinator, rw_tenant *tenant) {
  RW_ASSERT_HELD(&coordinator->lock);
  rw_time end = rw_after(allowance / 10);
  rw_worker_stream *next = NULL;
  while ((next = TAILQ_FIRST(&tenant->backlog)) != NULL && is_due(tenant) && rw_now() < end) {
    rw_time start = rw_now();
    rw_fair_share_forget(next);
    rw_worker_stream_resume(next);
    rw_fair_share_charge(coordinator, tenant, start);
    rw_unlock(&coordinator->lock);
    rw_lock(&coordinator->lock);
  }
}

static void run(rw_task *task) {
  rw_coordinator *coordinator = RW_CONTAINER(task, rw_coordinator, backlog_task);
  rw_lock(&coordinator->lock);
  TAILQ_EACH (tenant, &coordinator->tenants, tenants) {
    serve_backlog(coordinator, tenant);
  }
  coordinator->serving_backlog = false;
  TAILQ_EACH (tenant, &coordinator->tenants, tenants) {
    coordinator->serving_backlog |= !TAILQ_EMPTY(&tenant->backlog);
  }
  if (coordinator->serving_backlog) {
    rw_timer_start(coordinator->runtime->timers, &coordinator->backlog_timer,
                   rw_after(RW_MILLISECOND));
  }
  pthread_cond_broadcast(&coordinator->idle);
  rw_unlock(&coordinator->lock);
}

static void fire(rw_timer *timer) {
  rw_coordinator *coordinator = RW_CONTAINER(timer, rw_coordinator, backlog_timer);
  rw_pool_submit(coordinator->runtime->pool, RW_TASK_CALLBACK, &coordinator->backlog_task);
}

void rw_fair_share_init(rw_coordinator *coordinator) {
  coordinator->backlog_timer.fire = fire;
  coordinator->backlog_task.run = run;
}
