#include "cli/run/supervisor.h"

#include <poll.h>
#include <signal.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/cli.h"
#include "common/base/memory.h"

/* Time to notice a loss, report it and exit, before SIGTERM. */
#define NOTICE_GRACE (2 * RW_SECOND)
/* Time from our SIGTERM to SIGKILL. */
#define TERM_GRACE (5 * RW_SECOND)
/* Time from the user's or the scheduler's signal to SIGKILL: enough for a checkpoint. */
#define STOP_GRACE (30 * RW_SECOND)

typedef struct worker {
  pid_t pid; /* 0 unless it runs */
  int wait_status;
} worker;

typedef struct supervisor {
  const rw_supervision *job;
  rw_outcome *outcome;
  worker *workers; /* by rank */
  int32_t count;
  int32_t running;
  rw_rank first_to_exit; /* with a failure */
  rw_rank first_lost;    /* by then */
  bool childless;
  bool interrupted;
  int next_signal; /* what the children get at `deadline`; 0 while the job runs undisturbed */
  rw_time deadline;
} supervisor;

static void schedule(supervisor *self, int signal_number, rw_time span) {
  self->next_signal = signal_number;
  self->deadline = rw_after(span);
}

static void signal_workers(const supervisor *self, int signal_number) {
  for (rw_rank rank = 0; rank < self->count; rank++) {
    if (self->workers[rank].pid != 0) {
      (void)rw_process_signal(self->workers[rank].pid, signal_number);
    }
  }
}

static void on_worker_exit(supervisor *self, rw_rank rank, int wait_status) {
  rw_process_end end = rw_process_describe(wait_status);
  self->workers[rank] = (worker){.wait_status = wait_status};
  self->running--;
  if (end.exit_status != 0 && self->first_to_exit == RW_NO_RANK) {
    self->first_to_exit = rank;
    self->first_lost = rw_coordinator_first_lost(self->job->coordinator);
  }
  rw_coordinator_exited(self->job->coordinator, rank, end.how);
  if (self->running == 0) {
    /* What the workers left behind may be about to end by itself, as a `tee` is. */
    schedule(self, SIGTERM, NOTICE_GRACE);
  } else if (end.exit_status != 0 && self->next_signal == 0) {
    rw_cli_say("rank %d %s; stopping the job", rank, end.how);
    schedule(self, SIGTERM, NOTICE_GRACE);
  }
}

/* Reaps the child `which`, or any if that is -1, if it has ended. */
static bool reap(supervisor *self, pid_t which) {
  int wait_status = 0;
  pid_t pid = waitpid(which, &wait_status, WNOHANG);
  self->childless = which == -1 && pid < 0;
  for (rw_rank rank = 0; pid > 0 && rank < self->count; rank++) {
    if (self->workers[rank].pid == pid) {
      on_worker_exit(self, rank, wait_status);
    }
  }
  return pid > 0;
}

static bool asks_to_stop(int signal_number) {
  return signal_number == SIGHUP || signal_number == SIGINT || signal_number == SIGQUIT ||
         signal_number == SIGTERM;
}

static void on_stop_signal(supervisor *self, int signal_number) {
  if (signal_number == SIGINT && self->interrupted) {
    schedule(self, SIGKILL, 0);
    return;
  }
  signal_workers(self, signal_number);
  if (self->next_signal == 0) {
    schedule(self, SIGKILL, STOP_GRACE);
  }
  self->interrupted |= signal_number == SIGINT;
  self->outcome->told_to_stop = true;
}

/* The coordinator stops with the workers, or it would find them silent. */
static void suspend(supervisor *self) {
  signal_workers(self, SIGSTOP);
  rw_time since = rw_now();
  (void)raise(SIGSTOP);
  if (self->next_signal != 0) {
    self->deadline += rw_now() - since;
  }
}

static void handle_signals(supervisor *self) {
  struct signalfd_siginfo info;
  while (read(self->job->guard->signals, &info, sizeof info) == sizeof info) {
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
    }
  }
}

static rw_status start_worker(supervisor *self, rw_rank rank, rw_error *error) {
  const rw_supervision *job = self->job;
  rw_process_plan plan = {.program = job->environment->options->program,
                          .environment = rw_environment_for_rank(job->environment, rank),
                          .shares_input = rank == 0};
  if (plan.environment == NULL) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED, "no memory for the variables of rank %d", rank);
  }
  rw_status status = rw_output_add(job->output, rank, STDOUT_FILENO, &plan.output, error);
  if (status == RW_OK) {
    status = rw_output_add(job->output, rank, STDERR_FILENO, &plan.errors, error);
    if (status == RW_OK) {
      status = rw_process_start(&plan, &self->workers[rank].pid, error);
      close(plan.errors);
    }
    close(plan.output);
  }
  free((void *)plan.environment);
  return status;
}

static rw_status start_workers(supervisor *self, rw_error *error) {
  for (; self->running < self->count; self->running++) {
    RW_TRY(start_worker(self, self->running, error));
  }
  return RW_OK;
}

static void wait_for_signal(const supervisor *self) {
  struct pollfd signals = {.fd = self->job->guard->signals, .events = POLLIN};
  rw_time left = RW_MAX(self->deadline - rw_now(), 0);
  poll(&signals, 1, self->next_signal == 0 ? -1 : (int)(left / RW_MILLISECOND) + 1);
}

static void escalate(supervisor *self) {
  int number = self->next_signal;
  if (self->running > 0) {
    rw_cli_say("sending %s to %d worker%s still running", number == SIGKILL ? "SIGKILL" : "SIGTERM",
               self->running, self->running == 1 ? "" : "s");
  }
  if (number == SIGTERM) {
    (void)rw_process_signal_children(SIGTERM);
    schedule(self, SIGKILL, TERM_GRACE);
    return;
  }
  signal_workers(self, SIGKILL);
  for (rw_rank rank = 0; rank < self->count; rank++) {
    int wait_status = 0;
    if (self->workers[rank].pid != 0 && waitpid(self->workers[rank].pid, &wait_status, 0) > 0) {
      on_worker_exit(self, rank, wait_status);
    }
  }
  rw_process_kill_descendants();
  self->childless = true;
}

static void watch(supervisor *self) {
  while (!self->childless) {
    wait_for_signal(self);
    handle_signals(self);
    if (!rw_guard_alive(self->job->guard)) {
      schedule(self, SIGKILL, 0);
    }
    if (!self->childless && self->next_signal != 0 && rw_now() >= self->deadline) {
      escalate(self);
    }
  }
}

/* Workers that fail because of a loss can exit before the lost one does. */
static void blame(const supervisor *self) {
  bool lost_one_failed =
      self->first_lost != RW_NO_RANK && self->workers[self->first_lost].wait_status != 0;
  rw_rank rank = lost_one_failed ? self->first_lost : self->first_to_exit;
  if (rank != RW_NO_RANK) {
    self->outcome->failed_first = rank;
    self->outcome->end = rw_process_describe(self->workers[rank].wait_status);
  }
}

rw_status rw_supervise(const rw_supervision *job, rw_outcome *outcome, rw_error *error) {
  supervisor self = {.job = job,
                     .outcome = outcome,
                     .count = job->environment->options->workers,
                     .first_to_exit = RW_NO_RANK,
                     .first_lost = RW_NO_RANK};
  *outcome = (rw_outcome){.failed_first = RW_NO_RANK};
  self.workers = calloc((size_t)self.count, sizeof *self.workers);
  if (self.workers == NULL) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED, "no memory for %d workers", self.count);
  }
  rw_status status = start_workers(&self, error);
  if (status == RW_OK) {
    watch(&self);
    blame(&self);
  } else {
    signal_workers(&self, SIGKILL);
    rw_process_kill_descendants();
  }
  free(self.workers);
  return status;
}

bool rw_supervisor_told_to_stop(const rw_guard *guard) {
  bool told = !rw_guard_alive(guard);
  struct signalfd_siginfo info;
  while (read(guard->signals, &info, sizeof info) == sizeof info) {
    told |= asks_to_stop((int)info.ssi_signo);
  }
  return told;
}
