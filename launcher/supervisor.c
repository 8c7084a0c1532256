/* Starts, signals and reaps this node's workers. */
#include "launcher/supervisor.h"

#include <signal.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "launcher/process.h"
#include "launcher/spares.h"

/* How long the workers have to learn of a loss, report it and exit, before SIGTERM. */
#define EXIT_GRACE (2 * RW_SECOND)
/* Time from our SIGTERM to SIGKILL. */
#define TERM_GRACE (5 * RW_SECOND)
/* Time from the user's or the scheduler's signal to SIGKILL: enough for a checkpoint. */
#define STOP_GRACE (30 * RW_SECOND)

struct rw_supervisor {
  rw_supervision job;
  int32_t count;
  int32_t running;
  bool childless;

  bool stopping;
  bool idle_reported;
  bool interrupted;
  int relayed;     /* a signal that came through another node, and may yet come to us as well */
  int next_signal; /* what the children get at `deadline`; 0 while the job runs undisturbed */
  rw_time deadline;

  bool has_outcome;
  rw_outcome outcome;
  const rw_output_source *excerpt_wanted; /* by node 0, once the relay has made it */
  rw_spares spares;
  rw_worker_process workers[]; /* the latest of each local rank */
};

static rw_rank first_rank(const rw_supervisor *self) {
  return self->job.environment.options->plan.node_rank * self->count;
}

static rw_time grace(const rw_supervisor *self, rw_time fallback) {
  double given = self->job.environment.options->shutdown_timeout;
  return given < 0 ? fallback : rw_span(given);
}

static void schedule(rw_supervisor *self, int signal_number, rw_time span) {
  self->next_signal = signal_number;
  self->deadline = rw_after(span);
}

static void signal_workers(const rw_supervisor *self, int signal_number) {
  for (int32_t local = 0; local < self->count; local++) {
    if (self->workers[local].running) {
      (void)rw_process_signal(self->workers[local].pid, signal_number);
    }
  }
}

static void report_exit(rw_supervisor *self, int32_t local, int exit_status, const char *how) {
  rw_launcher_message exit = rw_launcher_format(RW_REPORT_EXITED, "%s", how);
  exit.rank = first_rank(self) + local;
  exit.exit_status = exit_status;
  rw_mailbox_put(self->job.mailbox, exit);
}

static void on_worker_exit(rw_supervisor *self, int32_t local, int wait_status) {
  rw_process_end end = rw_process_describe(wait_status);
  rw_worker_process_ended(&self->workers[local]);
  report_exit(self, local, end.exit_status, end.how);
  if (--self->running == 0 && self->next_signal != 0) {
    /* What the workers left behind may be about to end by itself, as a `tee` is. */
    schedule(self, SIGTERM, EXIT_GRACE);
  }
}

/* Reaps the child `which`, or any if that is -1, if it has ended. */
static bool reap(rw_supervisor *self, pid_t which) {
  int wait_status = 0;
  pid_t pid = waitpid(which, &wait_status, WNOHANG);
  self->childless = which == -1 && pid < 0;
  for (int32_t local = 0; pid > 0 && local < self->count; local++) {
    if (self->workers[local].running && self->workers[local].pid == pid) {
      on_worker_exit(self, local, wait_status);
    }
  }
  rw_spares_reaped(&self->spares, pid, wait_status);
  return pid > 0;
}

static bool asks_to_stop(int signal_number) {
  return signal_number == SIGHUP || signal_number == SIGINT || signal_number == SIGQUIT ||
         signal_number == SIGTERM;
}

static void forward_stop_signal(rw_supervisor *self, int signal_number) {
  rw_spares_end(&self->spares);
  signal_workers(self, signal_number);
  if (self->next_signal == 0) {
    schedule(self, SIGKILL, grace(self, STOP_GRACE));
  }
  self->outcome.told_to_stop = true;
}

static void on_stop_signal(rw_supervisor *self, int signal_number) {
  rw_launcher_message report = {.kind = RW_REPORT_SIGNALLED, .signal = signal_number};
  if (signal_number == SIGINT && self->interrupted) {
    schedule(self, SIGKILL, 0);
    report.signal = SIGKILL;
  } else if (signal_number != self->relayed) {
    forward_stop_signal(self, signal_number);
  }
  self->relayed = 0;
  self->interrupted |= signal_number == SIGINT;
  rw_mailbox_put(self->job.mailbox, report);
}

/* The coordinator stops with the workers, or it would find them silent. */
static void suspend(rw_supervisor *self) {
  signal_workers(self, SIGSTOP);
  rw_spares_signal(&self->spares, SIGSTOP);
  rw_time since = rw_now();
  (void)raise(SIGSTOP);
  if (self->next_signal != 0 && self->deadline != RW_NEVER) {
    self->deadline += rw_now() - since;
  }
}

static void handle_signals(rw_supervisor *self) {
  struct signalfd_siginfo info;
  while (read(self->job.reaper->signals, &info, sizeof info) == sizeof info) {
    int number = (int)info.ssi_signo;
    if (number == SIGCHLD) {
      /* Of several exits the signal names the earliest, while waitpid goes by age. */
      (void)reap(self, (pid_t)info.ssi_pid);
      while (reap(self, -1)) {
      }
    } else if (number == SIGTSTP) {
      suspend(self);
    } else if (asks_to_stop(number)) {
      on_stop_signal(self, number);
    } else {
      signal_workers(self, number);
      if (number == SIGCONT) {
        rw_spares_signal(&self->spares, number);
      }
    }
  }
}

static rw_status start_worker(rw_supervisor *self, int32_t local, rw_error *error) {
  rw_worker_process *worker = &self->workers[local];
  if (worker->source != NULL) {
    rw_output_supersede(worker->source);
  }
  if (!rw_spares_promote(&self->spares, local, worker)) {
    RW_TRY(rw_worker_process_start(&self->job.environment, self->job.output, local, worker, error));
  }
  self->running++;
  self->childless = false;
  return RW_OK;
}

static void adopt_variables(rw_supervisor *self, const rw_launcher_message *order) {
  rw_environment *environment = &self->job.environment;
  rw_text_copy(environment->launch, sizeof environment->launch, order->text);
  rw_text_copy(environment->master_host, sizeof environment->master_host, order->master_host);
  environment->master_port = order->master_port;
  environment->restart_count = order->restart_count;
  environment->replacement = order->kind == RW_ORDER_REPLACE;
}

static void start_workers(rw_supervisor *self, const rw_launcher_message *order) {
  self->stopping = false;
  self->idle_reported = false;
  if (self->outcome.told_to_stop || self->running > 0) {
    return;
  }
  self->next_signal = 0;
  adopt_variables(self, order);
  rw_error error;
  for (int32_t local = 0; local < self->count; local++) {
    if (start_worker(self, local, &error) != RW_OK) {
      rw_mailbox_put(self->job.mailbox,
                     rw_launcher_format(RW_REPORT_CANNOT_START, "%s", error.message));
      return;
    }
  }
  rw_spares_begin(&self->spares);
}

static void replace_worker(rw_supervisor *self, int32_t local, const rw_launcher_message *order) {
  rw_worker_process *place = &self->workers[local];
  if (self->outcome.told_to_stop || place->running) {
    return;
  }
  /* Its children, such as a data loader's, would keep the memory and the device. */
  if (place->pid != 0) {
    (void)kill(-place->pid, SIGKILL);
    place->pid = 0;
  }
  adopt_variables(self, order);
  rw_error error;
  if (start_worker(self, local, &error) != RW_OK) {
    rw_error_prefix(&error, "did not start");
    report_exit(self, local, EXIT_FAILURE, error.message);
  }
  rw_spares_begin(&self->spares); /* a node that comes back has had no START */
}

static void stop_workers(rw_supervisor *self, int signal_number) {
  rw_spares_end(&self->spares);
  if (asks_to_stop(signal_number) && !self->outcome.told_to_stop) {
    forward_stop_signal(self, signal_number);
    self->relayed = signal_number;
  }
  if (signal_number == SIGKILL) {
    schedule(self, SIGKILL, 0);
  } else if (self->next_signal == 0 || (self->running == 0 && !self->stopping)) {
    schedule(self, SIGTERM, EXIT_GRACE);
  }
  self->stopping = true;
}

static void send_excerpt(rw_supervisor *self) {
  rw_mailbox *mailbox = self->job.mailbox;
  if (self->excerpt_wanted != NULL) {
    const rw_excerpt *excerpt = rw_output_excerpt(self->excerpt_wanted);
    if (excerpt == NULL) {
      return;
    }
    for (const char *line = NULL; (line = rw_excerpt_next(excerpt, line)) != NULL;) {
      rw_mailbox_put(mailbox, rw_launcher_format(RW_REPORT_EXCERPT_LINE, "%s", line));
    }
  }
  self->excerpt_wanted = NULL;
  rw_mailbox_put(mailbox, (rw_launcher_message){.kind = RW_REPORT_EXCERPT_END});
}

void rw_supervisor_execute(rw_supervisor *supervisor, const rw_launcher_message *order) {
  int64_t local = (int64_t)order->rank - first_rank(supervisor);
  bool ours = local >= 0 && local < supervisor->count;
  if (order->kind == RW_ORDER_START) {
    start_workers(supervisor, order);
  } else if (order->kind == RW_ORDER_REPLACE && ours) {
    replace_worker(supervisor, (int32_t)local, order);
  } else if (order->kind == RW_ORDER_KILL && ours && supervisor->workers[local].running) {
    (void)rw_process_signal(supervisor->workers[local].pid, SIGKILL);
  } else if (order->kind == RW_ORDER_STOP) {
    stop_workers(supervisor, order->signal);
  } else if (order->kind == RW_ORDER_SAY) {
    rw_say("%s", order->text);
  } else if (order->kind == RW_ORDER_SEND_EXCERPT && ours) {
    supervisor->excerpt_wanted =
        rw_output_find(supervisor->job.output, order->rank, order->restart_count);
    send_excerpt(supervisor);
  } else if (order->kind == RW_ORDER_KEEP_LINE) {
    rw_excerpt_add(&supervisor->outcome.excerpt, order->text);
  } else if (order->kind == RW_ORDER_OUTCOME) {
    supervisor->has_outcome = true;
    supervisor->outcome.order = *order;
  }
}

static void kill_all(rw_supervisor *self) {
  signal_workers(self, SIGKILL);
  for (int32_t local = 0; local < self->count; local++) {
    int wait_status = 0;
    if (self->workers[local].running && waitpid(self->workers[local].pid, &wait_status, 0) > 0) {
      on_worker_exit(self, local, wait_status);
    }
  }
  rw_process_kill_descendants();
  self->childless = true;
}

static void escalate(rw_supervisor *self) {
  int number = self->next_signal;
  /* Not when the job could not start: that has a message of its own. */
  if (self->running > 0 && self->workers[self->count - 1].pid != 0) {
    rw_say("sending %s to %d worker%s still running", number == SIGKILL ? "SIGKILL" : "SIGTERM",
           self->running, self->running == 1 ? "" : "s");
  }
  if (number == SIGTERM) {
    (void)rw_process_signal_children(SIGTERM);
    schedule(self, SIGKILL, grace(self, TERM_GRACE));
  } else {
    kill_all(self);
  }
}

void rw_supervisor_advance(rw_supervisor *supervisor) {
  handle_signals(supervisor);
  if (!rw_reaper_alive(supervisor->job.reaper)) {
    rw_spares_end(&supervisor->spares);
    schedule(supervisor, SIGKILL, 0);
    supervisor->has_outcome = true;
    supervisor->outcome.order = (rw_launcher_message){.exit_status = EXIT_FAILURE};
    supervisor->outcome.told_to_stop = true;
  }
  if (supervisor->excerpt_wanted != NULL) {
    send_excerpt(supervisor);
  }
  rw_spares_advance(&supervisor->spares);
  supervisor->childless &= supervisor->spares.count == 0;
  if (!supervisor->childless && supervisor->next_signal != 0 && rw_now() >= supervisor->deadline) {
    escalate(supervisor);
  }
  if (supervisor->stopping && supervisor->childless && !supervisor->idle_reported) {
    supervisor->idle_reported = true;
    rw_mailbox_put(supervisor->job.mailbox, (rw_launcher_message){.kind = RW_REPORT_IDLE});
  }
}

bool rw_supervisor_finished(const rw_supervisor *supervisor, rw_outcome *outcome) {
  *outcome = supervisor->outcome;
  return supervisor->has_outcome && supervisor->childless;
}

rw_status rw_supervisor_create(const rw_supervision *job, rw_supervisor **supervisor,
                               rw_error *error) {
  const rw_plan *plan = &job->environment.options->plan;
  *supervisor =
      calloc(1, sizeof(rw_supervisor) + ((size_t)plan->workers * sizeof(rw_worker_process)));
  if (*supervisor == NULL) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED, "no memory for %d workers", plan->workers);
  }
  **supervisor = (rw_supervisor){.job = *job,
                                 .count = plan->workers,
                                 .childless = true,
                                 .spares = {&(*supervisor)->job.environment, job->output}};
  return RW_OK;
}

void rw_supervisor_destroy(rw_supervisor *supervisor) { free(supervisor); }

int rw_supervisor_stop_signal(const rw_reaper *reaper) {
  int number = rw_reaper_alive(reaper) ? 0 : SIGKILL;
  struct signalfd_siginfo info;
  while (read(reaper->signals, &info, sizeof info) == sizeof info) {
    number = asks_to_stop((int)info.ssi_signo) ? (int)info.ssi_signo : number;
  }
  return number;
}
