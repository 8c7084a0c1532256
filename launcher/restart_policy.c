/* Decides, after each exit or loss, whether the job stops, restarts or replaces a worker. */
#include "launcher/restart_policy.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "common/base/assert.h"
#include "common/base/memory.h"
#include "launcher/environment.h"

/* RW_ELASTIC_LINGER without --elastic, where killing it fails a job that might have succeeded. */
#define LINGER (10 * RW_SECOND)

/* How long the job's end waits for the failed worker's traceback, which a slow reader may hold up.
 */
#define EXCERPT_WAIT (2 * RW_SECOND)

typedef struct worker_end {
  rw_rank rank;
  int32_t restart_count;
  bool after_signal; /* the user had stopped the job, so its traceback explains nothing */
  int exit_status;
  char how[256];
} worker_end;

/* A rank as it was started, and the latest process to have it. */
typedef struct slot {
  bool running;
  bool killed;
  bool left; /* it ended after it had shut down or left; a successor's doing so does not count */
  /* Until a replacement joins, the loss that the coordinator reports is its predecessor's. */
  bool joining;
  int32_t replacements;
  rw_time out_since; /* when it was found to be out of the job, or RW_NEVER */
  worker_end end;
} slot;

typedef enum node_state { NODE_BUSY, NODE_IDLE, NODE_LOST } node_state;
typedef enum job_phase { GATHERING, RUNNING, STOPPING, ENDED } job_phase;

struct rw_policy {
  const rw_plan *plan;
  const char *launch;
  rw_coordinator *coordinator;
  rw_order_fn send;
  void *context;
  slot *slots;
  node_state *nodes;
  rw_time now;

  job_phase phase;
  int32_t running;
  int32_t restarts; /* with --elastic, replacements */
  uint16_t master_port;
  int signal; /* the first that the user sent */
  /* If it has a text, the outcome of a job that ended through no worker's fault. */
  rw_launcher_message aborted;
  worker_end first_failure; /* none yet if its status is 0 */
  rw_rank lost_before_it;   /* the first that was LOST by then, until its process exits */
  /* Once it is decided, the outcome. With several nodes it then waits for its excerpt. */
  rw_launcher_message outcome;
  rw_time excerpt_deadline; /* 0 unless it waits */
};

static void tell_all(rw_policy *self, rw_launcher_message order) {
  for (int32_t node = 0; node < self->plan->nodes; node++) {
    self->send(self->context, node, &order);
  }
}

static void tell_node_of(rw_policy *self, rw_launcher_message order) {
  self->send(self->context, order.rank / self->plan->workers, &order);
}

static void stop(rw_policy *self, int signal_number) {
  self->phase = self->phase == GATHERING ? GATHERING : STOPPING;
  tell_all(self, (rw_launcher_message){.kind = RW_ORDER_STOP, .signal = signal_number});
}

static rw_launcher_message outcome_of(const rw_policy *self, const worker_end *end) {
  char node[32] = "";
  if (self->plan->nodes > 1) {
    (void)snprintf(node, sizeof node, " on node %d", end->rank / self->plan->workers);
  }
  rw_launcher_message outcome = rw_launcher_format(
      RW_ORDER_OUTCOME, "rank %d%s failed first: it %s", end->rank, node, end->how);
  outcome.exit_status = end->exit_status;
  outcome.rank = end->rank;
  outcome.restart_count = end->restart_count;
  outcome.with_excerpt = !end->after_signal;
  return outcome;
}

/* The failure that decides the job's exit status, or NULL if it succeeded. */
static const worker_end *deciding_failure(const rw_policy *self) {
  bool completed = self->plan->elastic && rw_coordinator_has_completed(self->coordinator);
  const worker_end *failed = NULL;
  for (rw_rank rank = 0; failed == NULL && rank < rw_plan_world_size(self->plan); rank++) {
    if (self->slots[rank].end.exit_status != 0 && (!completed || self->slots[rank].left)) {
      failed = &self->slots[rank].end;
    }
  }
  return failed == NULL || completed || self->first_failure.exit_status == 0 ? failed
                                                                             : &self->first_failure;
}

static rw_launcher_message outcome(const rw_policy *self) {
  if (self->aborted.text[0] != '\0') {
    return self->aborted;
  }
  const worker_end *end = deciding_failure(self);
  if (end != NULL) {
    return outcome_of(self, end);
  }
  rw_launcher_message result = {.kind = RW_ORDER_OUTCOME};
  if (self->signal != 0 && (self->phase == GATHERING || self->running > 0)) {
    result = rw_launcher_format(RW_ORDER_OUTCOME, "got signal %d (%s) before the workers started",
                                self->signal, strsignal(self->signal));
    result.exit_status = 128 + self->signal;
  }
  return result;
}

static void announce_outcome(rw_policy *self) {
  tell_all(self, self->outcome);
  self->excerpt_deadline = 0;
}

static void finish(rw_policy *self) {
  self->outcome = outcome(self);
  self->phase = ENDED;
  if (self->outcome.with_excerpt && self->plan->nodes > 1 &&
      self->nodes[self->outcome.rank / self->plan->workers] != NODE_LOST) {
    self->excerpt_deadline = self->now + EXCERPT_WAIT;
    tell_node_of(self, (rw_launcher_message){.kind = RW_ORDER_SEND_EXCERPT,
                                             .rank = self->outcome.rank,
                                             .restart_count = self->outcome.restart_count});
  } else {
    announce_outcome(self);
  }
}

static void pass_excerpt_on(rw_policy *self, int32_t node, const rw_launcher_message *report) {
  if (self->excerpt_deadline == 0 || node != self->outcome.rank / self->plan->workers) {
    return;
  }
  if (report->kind == RW_REPORT_EXCERPT_LINE) {
    tell_all(self, rw_launcher_format(RW_ORDER_KEEP_LINE, "%s", report->text));
  } else if (report->kind == RW_REPORT_EXCERPT_END) {
    announce_outcome(self);
  }
}

static void record_abort(rw_policy *self, const char *message) {
  if (self->aborted.text[0] == '\0') {
    self->aborted = rw_launcher_format(RW_ORDER_OUTCOME, "%s", message);
    self->aborted.exit_status = EXIT_FAILURE;
  }
}

static rw_launcher_message start_order(const rw_policy *self, rw_launcher_message_kind kind,
                                       int32_t restart_count) {
  rw_launcher_message order = rw_launcher_format(kind, "%s", self->launch);
  order.restart_count = restart_count;
  order.master_port = self->master_port;
  return order;
}

static void start(rw_policy *self) {
  rw_error error;
  if (rw_environment_choose_port(&self->master_port, &error) != RW_OK) {
    record_abort(self, error.message);
    finish(self);
    return;
  }
  self->phase = RUNNING;
  self->running = rw_plan_world_size(self->plan);
  self->first_failure.exit_status = 0;
  self->lost_before_it = RW_NO_RANK;
  for (rw_rank rank = 0; rank < self->running; rank++) {
    self->slots[rank] = (slot){.running = true, .out_since = RW_NEVER};
  }
  for (int32_t node = 0; node < self->plan->nodes; node++) {
    self->nodes[node] = NODE_BUSY;
  }
  tell_all(self, start_order(self, RW_ORDER_START, self->restarts));
}

/* Once no process is left anywhere, the job starts again or is over. */
static void settle(rw_policy *self) {
  bool whole = true;
  for (int32_t node = 0; node < self->plan->nodes; node++) {
    if (self->phase == STOPPING && self->nodes[node] == NODE_BUSY) {
      return;
    }
    whole &= self->nodes[node] != NODE_LOST;
  }
  bool may_restart = whole && self->phase == STOPPING && !self->plan->elastic &&
                     self->signal == 0 && self->aborted.text[0] == '\0' &&
                     self->restarts < self->plan->max_restarts;
  const worker_end *end = may_restart ? deciding_failure(self) : NULL;
  if (end == NULL) {
    finish(self);
    return;
  }
  self->restarts++;
  tell_all(self, rw_launcher_format(RW_ORDER_SAY, "%s; restarting the job (%d of %d)",
                                    outcome_of(self, end).text, self->restarts,
                                    self->plan->max_restarts));
  rw_coordinator_restart(self->coordinator);
  start(self);
}

/* Records the end of a process, and tells the coordinator. */
static void record_exit(rw_policy *self, rw_rank rank, int exit_status, const char *how) {
  slot *place = &self->slots[rank];
  RW_ASSERT(place->running && self->running > 0);
  bool lingered = exit_status > 128 && self->now - RW_ELASTIC_LINGER / 2 > place->out_since;
  place->running = false;
  place->left = rw_coordinator_is_completed(self->coordinator, rank);
  self->running--;
  place->end =
      (worker_end){.rank = rank,
                   .restart_count = self->plan->elastic ? place->replacements : self->restarts,
                   .after_signal = self->signal != 0,
                   .exit_status = exit_status};
  (void)snprintf(place->end.how, sizeof place->end.how, "%s%.200s",
                 lingered ? "was lost while it still ran, and then " : "", how);
  if (exit_status != 0 && self->first_failure.exit_status == 0) {
    self->first_failure = place->end;
    self->lost_before_it = rw_coordinator_first_lost(self->coordinator);
  }
  /* Workers that fail because of a loss can exit before the lost one does. */
  if (rank == self->lost_before_it) {
    self->first_failure = exit_status != 0 ? place->end : self->first_failure;
    self->lost_before_it = RW_NO_RANK;
  }
  rw_coordinator_exited(self->coordinator, rank, how);
}

static void replace(rw_policy *self, rw_rank rank) {
  slot *place = &self->slots[rank];
  self->restarts++;
  tell_all(self, rw_launcher_format(RW_ORDER_SAY, "rank %d %s; replacing it (%d of %d)", rank,
                                    place->end.how, self->restarts, self->plan->max_restarts));
  *place = (slot){.running = true,
                  .joining = true,
                  .replacements = place->replacements + 1,
                  .out_since = RW_NEVER};
  self->running++;
  rw_launcher_message order = start_order(self, RW_ORDER_REPLACE, place->replacements);
  order.rank = rank;
  tell_node_of(self, order);
}

static void on_elastic_exit(rw_policy *self, const rw_launcher_message *exit) {
  rw_coordinator *coordinator = self->coordinator;
  bool needed = exit->exit_status != 0 && !rw_coordinator_is_completed(coordinator, exit->rank);
  bool allowed = self->restarts < self->plan->max_restarts;
  if (!needed || !allowed) {
    rw_coordinator_expect_no_replacement(coordinator);
  }
  record_exit(self, exit->rank, exit->exit_status, exit->text);
  if (!needed || rw_coordinator_has_ended(coordinator)) {
    return;
  }
  if (allowed) {
    replace(self, exit->rank);
  } else if (self->running > 0) {
    tell_all(self, rw_launcher_format(RW_ORDER_SAY,
                                      "rank %d %s; no replacement is left, so the rest go on",
                                      exit->rank, self->slots[exit->rank].end.how));
  }
}

static void on_exited(rw_policy *self, int32_t node, const rw_launcher_message *exit) {
  if (exit->rank < 0 || exit->rank / self->plan->workers != node ||
      !self->slots[exit->rank].running) {
    return;
  }
  if (self->plan->elastic && self->phase == RUNNING) {
    on_elastic_exit(self, exit);
  } else {
    record_exit(self, exit->rank, exit->exit_status, exit->text);
  }
  if (self->phase == RUNNING && self->running == 0) {
    stop(self, 0);
  } else if (self->phase == RUNNING && !self->plan->elastic && exit->exit_status != 0) {
    tell_all(self, rw_launcher_format(RW_ORDER_SAY, "rank %d %s; stopping the job", exit->rank,
                                      self->slots[exit->rank].end.how));
    stop(self, 0);
  }
}

static void on_signalled(rw_policy *self, int signal_number) {
  if (self->signal == 0 && self->plan->elastic) {
    /* The job had recovered from its earlier failures, so they do not decide its status. */
    self->first_failure.exit_status = 0;
  }
  self->signal = self->signal != 0 ? self->signal : signal_number;
  stop(self, signal_number);
  settle(self);
}

void rw_policy_abort(rw_policy *policy, const char *message) {
  if (policy->phase != ENDED) {
    record_abort(policy, message);
    stop(policy, 0);
    settle(policy);
  }
}

void rw_policy_report(rw_policy *policy, int32_t node, const rw_launcher_message *report) {
  if (policy->phase == ENDED) {
    pass_excerpt_on(policy, node, report);
    return;
  }
  if (report->kind == RW_REPORT_EXITED) {
    on_exited(policy, node, report);
  } else if (report->kind == RW_REPORT_SIGNALLED) {
    on_signalled(policy, report->signal);
  } else if (report->kind == RW_REPORT_CANNOT_START) {
    rw_launcher_message placed =
        rw_launcher_format(RW_ORDER_SAY, "node %d: %s", node, report->text);
    rw_policy_abort(policy, policy->plan->nodes > 1 ? placed.text : report->text);
    stop(policy, SIGKILL);
  } else if (report->kind == RW_REPORT_IDLE && policy->phase == STOPPING) {
    policy->nodes[node] = NODE_IDLE;
    settle(policy);
  }
}

void rw_policy_lose_node(rw_policy *policy, int32_t node, const char *message) {
  if (policy->phase == ENDED) {
    return;
  }
  policy->nodes[node] = NODE_LOST;
  bool goes_on = policy->plan->elastic && policy->phase == RUNNING;
  bool had_workers = false;
  if (!goes_on || policy->plan->max_restarts - policy->restarts < policy->plan->workers) {
    rw_coordinator_expect_no_replacement(policy->coordinator);
  }
  for (int32_t local = 0; local < policy->plan->workers; local++) {
    rw_rank rank = (node * policy->plan->workers) + local;
    if (policy->slots[rank].running) {
      had_workers = true;
      record_exit(policy, rank, EXIT_FAILURE, "was lost with its launcher");
    }
  }
  if (policy->phase == GATHERING || (had_workers && !goes_on)) {
    rw_policy_abort(policy, message);
    return;
  }
  tell_all(policy, rw_launcher_format(RW_ORDER_SAY, "%s; the rest go on", message));
  if (policy->phase == STOPPING) {
    settle(policy);
  } else if (policy->running == 0) {
    stop(policy, 0);
  }
}

/* Not one that had finished, or that somebody has started again by hand. */
static bool is_vacant(const rw_policy *self, rw_rank rank) {
  return self->slots[rank].end.exit_status != 0 && rw_coordinator_is_lost(self->coordinator, rank);
}

rw_status rw_policy_check_return(const rw_policy *policy, int32_t node, rw_error *error) {
  const rw_plan *plan = policy->plan;
  bool any_vacant = false;
  for (int32_t local = 0; local < plan->workers; local++) {
    any_vacant |= is_vacant(policy, (node * plan->workers) + local);
  }
  const char *obstacle = NULL;
  if (!plan->elastic) {
    obstacle = "a launcher can come back only to a job with --elastic";
  } else if (policy->phase != RUNNING || rw_coordinator_has_ended(policy->coordinator)) {
    obstacle = "the job is ending";
  } else if (policy->restarts >= plan->max_restarts) {
    obstacle = "no replacement is left: start the job with a higher --max-restarts";
  } else if (!any_vacant) {
    obstacle = "each of its workers has finished, or has been replaced by hand";
  }
  return obstacle == NULL
             ? RW_OK
             : rw_fail(error, RW_FAILED_PRECONDITION, "node %d was lost, and %s", node, obstacle);
}

void rw_policy_return_node(rw_policy *policy, int32_t node) {
  RW_ASSERT(policy->nodes[node] == NODE_LOST && policy->phase == RUNNING);
  policy->nodes[node] = NODE_BUSY;
  tell_all(policy, rw_launcher_format(RW_ORDER_SAY, "node %d is back", node));
  for (int32_t local = 0; local < policy->plan->workers; local++) {
    rw_rank rank = (node * policy->plan->workers) + local;
    if (is_vacant(policy, rank) && policy->restarts < policy->plan->max_restarts) {
      replace(policy, rank);
    }
  }
}

static void watch_slot(rw_policy *self, rw_rank rank, bool job_ended) {
  slot *place = &self->slots[rank];
  bool lost = rw_coordinator_is_lost(self->coordinator, rank);
  place->joining &= lost;
  bool out =
      job_ended ? !rw_coordinator_is_completed(self->coordinator, rank) : lost && !place->joining;
  place->out_since = out ? RW_MIN(place->out_since, self->now) : RW_NEVER;
  rw_time linger = self->plan->elastic ? RW_ELASTIC_LINGER : LINGER;
  if (self->phase == RUNNING && self->now - linger > place->out_since) {
    place->killed = true;
    tell_all(self, rw_launcher_format(RW_ORDER_SAY, "rank %d %s; killing it", rank,
                                      job_ended && place->replacements > 0
                                          ? "is a replacement for a job that has ended"
                                          : "is lost, but its process is still there"));
    tell_node_of(self, (rw_launcher_message){.kind = RW_ORDER_KILL, .rank = rank});
  }
}

/* While replacements are left, a lost node may come back, or its workers be started by hand. */
static bool is_abandoned(const rw_policy *self, rw_rank rank) {
  return !self->slots[rank].running && (self->nodes[rank / self->plan->workers] != NODE_LOST ||
                                        self->restarts >= self->plan->max_restarts);
}

void rw_policy_tick(rw_policy *policy, rw_time awake) {
  policy->now = awake;
  if (policy->excerpt_deadline != 0 && awake > policy->excerpt_deadline) {
    announce_outcome(policy);
  }
  bool job_ended = policy->plan->elastic && rw_coordinator_has_ended(policy->coordinator);
  for (rw_rank rank = 0; rank < rw_plan_world_size(policy->plan); rank++) {
    if (policy->slots[rank].running && !policy->slots[rank].killed) {
      watch_slot(policy, rank, job_ended);
    } else if (policy->phase == RUNNING && is_abandoned(policy, rank)) {
      rw_coordinator_abandon(policy->coordinator, rank);
    }
  }
}

bool rw_policy_has_lost_workers(const rw_policy *policy, int32_t node) {
  bool any = false;
  for (int32_t local = 0; local < policy->plan->workers; local++) {
    rw_rank rank = (node * policy->plan->workers) + local;
    const slot *place = &policy->slots[rank];
    if (place->running && (place->joining || !rw_coordinator_is_lost(policy->coordinator, rank))) {
      return false;
    }
    any |= place->running;
  }
  return any;
}

void rw_policy_begin(rw_policy *policy) {
  if (policy->phase == GATHERING) {
    start(policy);
  }
}

rw_status rw_policy_create(const rw_plan *plan, const char *launch, rw_coordinator *coordinator,
                           rw_order_fn send, void *context, rw_policy **policy, rw_error *error) {
  rw_policy *self = RW_NEW(rw_policy);
  *self = (rw_policy){.plan = plan,
                      .launch = launch,
                      .coordinator = coordinator,
                      .send = send,
                      .context = context,
                      .slots = calloc((size_t)rw_plan_world_size(plan), sizeof(slot)),
                      .nodes = calloc((size_t)plan->nodes, sizeof(node_state))};
  if (self->slots == NULL || self->nodes == NULL) {
    rw_policy_destroy(self);
    return rw_fail(error, RW_RESOURCE_EXHAUSTED, "no memory for %d workers",
                   rw_plan_world_size(plan));
  }
  *policy = self;
  return RW_OK;
}

void rw_policy_destroy(rw_policy *policy) {
  if (policy != NULL) {
    free(policy->slots);
    free(policy->nodes);
    free(policy);
  }
}
