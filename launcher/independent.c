/* The role of every node whose job is on a standalone coordinator. It knows no other launcher: it
 * tells the coordinator of its own workers' exits, and replaces them while the job runs. */
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/base/text.h"
#include "launcher/check_in.h"
#include "launcher/environment.h"
#include "launcher/restart_policy.h"

/* Between check-ins when nothing happens. Each is a new connection, so a large job's are rarer. */
#define PERIOD RW_SECOND
#define PERIOD_WHILE_FORMING (RW_SECOND / 4)
#define PERIOD_PER_NODE (10 * RW_MILLISECOND)

enum { NOBODY = -1 };

typedef enum slot_state { RUNS, KILLED, EXIT_UNREPORTED, DONE } slot_state;

/* A local rank, and the latest process to have it. */
typedef struct slot {
  slot_state state;
  int32_t replacements;
  /* Until this process joins, the coordinator describes the one before it, of this incarnation. */
  uint64_t predecessor;
  bool joined;
  bool left;         /* it has shut down or left */
  rw_time out_since; /* when it was found to be out of the job, or RW_NEVER */
  int exit_status;
  bool after_stop;     /* it ended after a signal, so its traceback explains nothing */
  int64_t exit_number; /* orders the exits */
  char how[256];
} slot;

typedef enum node_phase { STARTING, RUNNING, STOPPING, IDLE, ENDED } node_phase;

typedef struct independent {
  rw_node_role role;
  rw_launcher launcher;
  const rw_plan *plan;
  uint64_t id;
  char launch[RW_MAX_NAME + 1];
  uint16_t master_port;

  rw_time now;
  rw_check_in check_in;
  int32_t reporting; /* the local rank whose exit that carries, or NOBODY */
  rw_time check_in_at;
  rw_time unanswered_since; /* or RW_NEVER */
  rw_time taken_since;      /* since when we wait for an earlier launcher's workers; or RW_NEVER */
  rw_time remind_at;
  int32_t job; /* a NodeStatus.Phase, as last heard */

  node_phase phase;
  int32_t replacements;
  int64_t exits;
  rw_launcher_message aborted; /* if it has a text, the outcome, through no worker's fault */
  slot slots[];
} independent;

static void order(const independent *self, rw_launcher_message message) {
  rw_mailbox_put(self->launcher.mailbox, message);
}

static rw_rank rank_of(const independent *self, int32_t local) {
  return (self->plan->node_rank * self->plan->workers) + local;
}

static bool job_has_ended(const independent *self) {
  return self->job == rankwire_v1_NodeStatus_FAILED ||
         self->job == rankwire_v1_NodeStatus_COMPLETED;
}

static void stop(independent *self, int signal_number) {
  self->phase = RW_MAX(self->phase, STOPPING);
  order(self, (rw_launcher_message){.kind = RW_ORDER_STOP, .signal = signal_number});
}

static void abort_node(independent *self, int exit_status, const char *reason) {
  if (self->aborted.text[0] == '\0') {
    self->aborted = rw_launcher_format(RW_ORDER_OUTCOME, "%s", reason);
    self->aborted.exit_status = exit_status;
  }
  stop(self, SIGKILL);
}

static rw_launcher_message outcome(const independent *self) {
  const slot *first = NULL;
  for (const slot *each = self->slots; each < self->slots + self->plan->workers; each++) {
    bool counts =
        each->exit_status != 0 && (each->left || self->job != rankwire_v1_NodeStatus_COMPLETED);
    first = counts && (first == NULL || each->exit_number < first->exit_number) ? each : first;
  }
  if (self->aborted.text[0] != '\0' || first == NULL) {
    return self->aborted;
  }
  rw_launcher_message result =
      rw_launcher_format(RW_ORDER_OUTCOME, "rank %d failed first on this node: it %s",
                         rank_of(self, (int32_t)(first - self->slots)), first->how);
  result.exit_status = first->exit_status;
  result.rank = rank_of(self, (int32_t)(first - self->slots));
  result.restart_count = first->replacements;
  result.with_excerpt = !first->after_stop;
  return result;
}

static void order_start(const independent *self, rw_launcher_message_kind kind, int32_t local) {
  rw_launcher_message start = rw_launcher_format(kind, "%s", self->launch);
  start.rank = rank_of(self, local);
  start.restart_count = self->slots[local].replacements;
  start.master_port = self->master_port;
  order(self, start);
}

static void replace(independent *self, int32_t local) {
  slot *place = &self->slots[local];
  place->state = RUNS;
  place->replacements++;
  place->joined = false;
  place->out_since = RW_NEVER;
  order_start(self, RW_ORDER_REPLACE, local);
}

/* The latest process of a local rank to have joined. */
typedef struct joined_process {
  uint64_t incarnation; /* 0 if there is none */
  bool lost;
  bool left;
} joined_process;

static joined_process process_of(const rankwire_v1_NodeStatus *answer, int32_t local) {
  size_t count = 0;
  const rankwire_v1_NodeWorker *const *workers = rankwire_v1_NodeStatus_workers(answer, &count);
  if ((size_t)local >= count) {
    return (joined_process){0};
  }
  return (joined_process){rankwire_v1_NodeWorker_incarnation(workers[local]),
                          rankwire_v1_NodeWorker_lost(workers[local]),
                          rankwire_v1_NodeWorker_left(workers[local])};
}

/* Starts the workers: as replacements if the job has formed, since this node is then coming back.
 */
static void start(independent *self, const rankwire_v1_NodeStatus *answer) {
  const rw_plan *plan = self->plan;
  bool returns = self->job == rankwire_v1_NodeStatus_RUNNING;
  rw_say("job \"%s\": %d worker%s, node %d of %d, coordinator at %s",
         self->launcher.runtime->settings.job, rw_plan_world_size(plan),
         rw_plan_world_size(plan) == 1 ? "" : "s", plan->node_rank, plan->nodes,
         rw_endpoints_format(&self->launcher.options->standalone).text);
  self->phase = RUNNING;
  for (int32_t local = 0; local < plan->workers; local++) {
    self->slots[local] =
        (slot){.predecessor = process_of(answer, local).incarnation, .out_since = RW_NEVER};
    if (returns) {
      replace(self, local);
    }
  }
  if (returns) {
    rw_say("the job is running, so this node's workers join as replacements");
  } else {
    order_start(self, RW_ORDER_START, 0);
  }
}

static void await_earlier_workers(independent *self, const rankwire_v1_NodeStatus *answer) {
  if (self->taken_since == RW_NEVER) {
    self->taken_since = self->now;
    rw_say("node %d has workers in the job; waiting to see whether those are lost",
           self->plan->node_rank);
  }
  if (rw_seconds(self->now - self->taken_since) > 3 * rankwire_v1_NodeStatus_loss_timeout(answer)) {
    rw_error error = rw_error_of(
        RW_ALREADY_EXISTS,
        "another launcher of job \"%s\" has --node-rank %d, and its workers are running: give "
        "each node its own, and each job its own name",
        self->launcher.runtime->settings.job, self->plan->node_rank);
    abort_node(self, EXIT_FAILURE, error.message);
  }
}

/* Takes in what the coordinator knows of a process, and kills one that stays although it is out. */
static void watch_slot(independent *self, int32_t local, const rankwire_v1_NodeStatus *answer) {
  slot *place = &self->slots[local];
  joined_process latest = process_of(answer, local);
  bool known = latest.incarnation != 0 && latest.incarnation != place->predecessor;
  place->joined |= known;
  place->left = known ? latest.left : place->left;
  bool lost = known && latest.lost;
  bool too_late = job_has_ended(self) && place->replacements > 0 && !place->joined;
  place->out_since = lost || too_late ? RW_MIN(place->out_since, self->now) : RW_NEVER;
  if (place->state == RUNS && self->phase == RUNNING &&
      self->now - RW_ELASTIC_LINGER > place->out_since) {
    place->state = KILLED;
    rw_say("rank %d %s; killing it", rank_of(self, local),
           lost ? "is lost, but its process is still there"
                : "is a replacement for a job that has ended");
    order(self, (rw_launcher_message){.kind = RW_ORDER_KILL, .rank = rank_of(self, local)});
  }
}

static bool has_failed(const slot *place) { return place->exit_status != 0 && !place->left; }

static bool has_replacement_left(const independent *self) {
  return self->replacements < self->plan->max_restarts;
}

static void settle_exit(independent *self, int32_t local, const rankwire_v1_NodeStatus *answer) {
  slot *place = &self->slots[local];
  place->state = DONE;
  if (!has_failed(place) || self->phase != RUNNING || job_has_ended(self)) {
    return;
  }
  if (!has_replacement_left(self)) {
    rw_say("rank %d %s; no replacement is left, so the rest go on", rank_of(self, local),
           place->how);
    return;
  }
  rw_say("rank %d %s; replacing it (%d of %d)", rank_of(self, local), place->how,
         ++self->replacements, self->plan->max_restarts);
  place->predecessor = process_of(answer, local).incarnation;
  replace(self, local);
}

static void on_answer(independent *self, const rankwire_v1_NodeStatus *answer) {
  int32_t job = rankwire_v1_NodeStatus_phase(answer);
  self->unanswered_since = RW_NEVER;
  if (job != rankwire_v1_NodeStatus_ABSENT || self->phase == STARTING) {
    self->job = job;
  } else if (self->job == rankwire_v1_NodeStatus_RUNNING) {
    /* It was removed, or its coordinator has started anew. A replacement would begin another. */
    self->job = rankwire_v1_NodeStatus_FAILED;
  }
  bool taken = rankwire_v1_NodeStatus_taken(answer);
  if (self->phase == STARTING) {
    (taken ? await_earlier_workers : start)(self, answer);
    return;
  }
  if (taken) {
    abort_node(self, EXIT_FAILURE, "another launcher with this --node-rank has taken its place");
  }
  for (int32_t local = 0; local < self->plan->workers; local++) {
    watch_slot(self, local, answer);
  }
  if (self->reporting != NOBODY) {
    settle_exit(self, self->reporting, answer);
  }
}

/* The workers go on meanwhile. Only a decision to replace one needs the coordinator. */
static void on_no_answer(independent *self, const rw_error *failure) {
  const rw_runtime *runtime = self->launcher.runtime;
  self->unanswered_since = RW_MIN(self->unanswered_since, self->now);
  rw_time patience =
      self->phase == STARTING ? runtime->settings.join_timeout : runtime->outage_timeout;
  bool may_pass = failure->code == RW_UNAVAILABLE || failure->code == RW_RESOURCE_EXHAUSTED;
  bool gives_up = !may_pass || self->now - self->unanswered_since > patience;
  if (self->phase == STARTING && gives_up) {
    abort_node(self, EXIT_FAILURE, failure->message);
  } else if (self->phase == STARTING && self->now >= self->remind_at) {
    self->remind_at = self->now + RW_WAIT_REMINDER;
    rw_say("waiting: %s", failure->message);
  }
  for (int32_t local = 0; local < self->plan->workers; local++) {
    slot *place = &self->slots[local];
    bool needed = has_failed(place) && self->phase == RUNNING && !job_has_ended(self);
    if (place->state == EXIT_UNREPORTED && (gives_up || !needed)) {
      place->state = DONE;
      if (needed) {
        rw_say("rank %d %s, and is not replaced: %s", rank_of(self, local), place->how,
               failure->message);
      }
    }
  }
}

static void send_report(independent *self) {
  rankwire_v1_NodeReport *report = rw_check_in_begin(&self->check_in);
  rankwire_v1_NodeReport_set_launcher(report, self->id);
  rankwire_v1_NodeReport_set_first_rank(report, rank_of(self, 0));
  rankwire_v1_NodeReport_set_workers(report, self->plan->workers);
  rankwire_v1_NodeReport_set_world_size(report, rw_plan_world_size(self->plan));
  rankwire_v1_NodeReport_set_starting(report, self->phase == STARTING);
  if (self->reporting != NOBODY) {
    const slot *place = &self->slots[self->reporting];
    upb_Arena *arena = self->check_in.arena;
    rankwire_v1_NodeExit *exit = rankwire_v1_NodeReport_mutable_exit(report, arena);
    rankwire_v1_NodeExit_set_rank(exit, rank_of(self, self->reporting));
    rankwire_v1_NodeExit_set_how(exit, rw_view_copy(place->how, arena));
    rankwire_v1_NodeExit_set_failed(exit, has_failed(place));
    /* A host that is told to stop, as at a preemption, may well come back. */
    rankwire_v1_NodeExit_set_last(
        exit, self->phase == RUNNING && !(has_failed(place) && has_replacement_left(self)));
  }
  rw_check_in_send(&self->check_in);
}

static int32_t find_slot(const independent *self, slot_state state) {
  for (int32_t local = 0; local < self->plan->workers; local++) {
    if (self->slots[local].state == state) {
      return local;
    }
  }
  return NOBODY;
}

/* Takes the next step, whatever has just happened. */
static void advance(independent *self) {
  int32_t exited = find_slot(self, EXIT_UNREPORTED);
  bool any_runs = find_slot(self, RUNS) != NOBODY || find_slot(self, KILLED) != NOBODY;
  bool due = self->now >= self->check_in_at;
  if (exited == NOBODY && self->phase == RUNNING && !any_runs) {
    stop(self, 0);
  } else if (exited == NOBODY && self->phase == IDLE) {
    self->phase = ENDED;
    order(self, outcome(self));
  } else if (self->check_in.arena == NULL && self->phase != ENDED &&
             (due || (exited != NOBODY && self->unanswered_since == RW_NEVER))) {
    self->reporting = exited;
    send_report(self);
  }
}

static void finish_check_in(independent *self) {
  const rankwire_v1_NodeStatus *answer = rw_check_in_await(&self->check_in);
  if (answer != NULL) {
    on_answer(self, answer);
  } else {
    on_no_answer(self, &self->check_in.failure);
  }
  rw_check_in_end(&self->check_in);
  rw_time period = self->job < rankwire_v1_NodeStatus_RUNNING ? PERIOD_WHILE_FORMING : PERIOD;
  self->check_in_at = self->now + RW_MAX(period, self->plan->nodes * PERIOD_PER_NODE);
}

static void take(rw_node_role *role, const rw_launcher_event *event) {
  independent *self = RW_CONTAINER(role, independent, role);
  const rw_launcher_message *report = &event->message;
  if (report->kind == RW_LAUNCHER_BEAT) {
    finish_check_in(self);
  } else if (report->kind == RW_REPORT_EXITED) {
    slot *place = &self->slots[report->rank - rank_of(self, 0)];
    place->state = EXIT_UNREPORTED;
    place->exit_status = report->exit_status;
    place->after_stop = self->phase >= STOPPING;
    place->exit_number = self->exits++;
    rw_text_copy(place->how, sizeof place->how, report->text);
  } else if (report->kind == RW_REPORT_SIGNALLED && self->phase == STARTING) {
    rw_error error = rw_error_of(RW_CANCELLED, "got signal %d (%s) before the workers started",
                                 report->signal, strsignal(report->signal));
    abort_node(self, 128 + report->signal, error.message);
  } else if (report->kind == RW_REPORT_SIGNALLED) {
    stop(self, report->signal);
  } else if (report->kind == RW_REPORT_CANNOT_START) {
    abort_node(self, EXIT_FAILURE, report->text);
  } else if (report->kind == RW_REPORT_IDLE) {
    self->phase = RW_MAX(self->phase, IDLE);
  }
  advance(self);
}

static void tick(rw_node_role *role, rw_time awake) {
  independent *self = RW_CONTAINER(role, independent, role);
  self->now = awake;
  advance(self);
}

static void destroy(rw_node_role *role) {
  independent *self = RW_CONTAINER(role, independent, role);
  rw_check_in_end(&self->check_in);
  free(self);
}

rw_status rw_independent_create(const rw_launcher *launcher, rw_node_role **role, rw_error *error) {
  const rw_plan *plan = &launcher->options->plan;
  uint16_t master_port = 0;
  if (plan->nodes == 1) {
    RW_TRY(rw_environment_choose_port(&master_port, error));
  }
  /* Every launcher of the job must come to the same id, whenever it starts. */
  char launch[RW_MAX_NAME + 1] = "run-elastic";
  RW_TRY(rw_value_copy(rw_value_from_variable("RANKWIRE_LAUNCH"), launch, sizeof launch, error));
  independent *self = calloc(1, sizeof *self + ((size_t)plan->workers * sizeof(slot)));
  if (self == NULL) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED, "no memory for %d workers", plan->workers);
  }
  *self = (independent){.role = {{.host = "127.0.0.1"}, take, tick, destroy},
                        .launcher = *launcher,
                        .plan = plan,
                        .id = rw_random_id(),
                        .master_port = master_port,
                        .check_in = {&self->launcher, self->launch},
                        .unanswered_since = RW_NEVER,
                        .taken_since = RW_NEVER,
                        .aborted.kind = RW_ORDER_OUTCOME};
  rw_text_copy(self->launch, sizeof self->launch, launch);
  /* This bounds a check-in, and with it our exit. */
  rw_settings *settings = &launcher->runtime->settings;
  settings->connect_timeout = RW_MIN(settings->connect_timeout, 5 * RW_SECOND);
  *role = &self->role;
  return RW_OK;
}
