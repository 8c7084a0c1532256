/* The launcher's main loop, which runs this node's supervisor and its role. */
#include "launcher/launcher.h"

#include <poll.h>
#include <signal.h>
#include <string.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/membership/heartbeat.h"
#include "launcher/node_role.h"
#include "launcher/supervisor.h"

#define TICK (50 * RW_MILLISECOND)

static void dispatch(rw_supervisor *supervisor, rw_launcher_links *links, rw_node_role *role,
                     const rw_launcher_event *event) {
  if (event->from == NULL && rw_launcher_message_is_order(&event->message)) {
    rw_supervisor_execute(supervisor, &event->message);
    return;
  }
  if (event->message.kind == RW_REPORT_SIGNALLED && event->message.signal == SIGKILL) {
    rw_launcher_links_hurry(links);
  }
  role->take(role, event);
  if (event->closed) {
    rw_launcher_link_release(event->from);
  }
}

static rw_status supervise(const rw_supervision *job, rw_launcher_links *links, rw_node_role *role,
                           rw_outcome *outcome, rw_error *error) {
  rw_supervisor *supervisor = NULL;
  RW_TRY(rw_supervisor_create(job, &supervisor, error));
  struct pollfd sources[] = {{.fd = job->reaper->signals, .events = POLLIN},
                             {.fd = rw_mailbox_fd(job->mailbox), .events = POLLIN}};
  rw_detector clock;
  rw_detector_init(&clock, TICK);
  for (rw_time tick_at = 0; !rw_supervisor_finished(supervisor, outcome);) {
    rw_detector_tick(&clock, rw_now());
    if (clock.awake >= tick_at) {
      tick_at = clock.awake + TICK;
      role->tick(role, clock.awake);
    }
    poll(sources, RW_COUNT(sources), TICK / RW_MILLISECOND);
    /* One event at a time, so that a signal is seen before the order to restart. */
    rw_launcher_event event;
    if (rw_mailbox_take(job->mailbox, &event)) {
      dispatch(supervisor, links, role, &event);
    }
    rw_supervisor_advance(supervisor);
  }
  rw_supervisor_destroy(supervisor);
  return RW_OK;
}

/* Node 0 stays, through an outage too, until every launcher has the outcome or is lost. */
static void finish_links(const rw_launcher *launcher, const rw_reaper *reaper,
                         rw_outcome *outcome) {
  rw_launcher_links_finish(launcher->links);
  while (launcher->options->plan.node_rank == 0 &&
         !rw_launcher_links_wait(launcher->links, rw_after(TICK))) {
    if (rw_supervisor_stop_signal(reaper) != 0) {
      outcome->told_to_stop = true;
      break;
    }
  }
  rw_launcher_links_drain(launcher->links);
}

/* A scheduler may publish the master's name after our start. A signal's status goes to `outcome`.
 */
static rw_status await_master(const rw_launcher *launcher, const rw_reaper *reaper,
                              rw_master_choice *master, rw_outcome *outcome, rw_error *error) {
  const rw_settings *settings = &launcher->runtime->settings;
  const rw_plan *plan = &launcher->options->plan;
  rw_master_request request = {&launcher->options->master, settings->ifname, plan->nodes > 1,
                               settings->insecure};
  rw_time deadline = rw_after(settings->join_timeout);
  for (rw_time remind_at = 0;;) {
    rw_status status = rw_master_choose(&request, master, error);
    if (status != RW_UNAVAILABLE) {
      /* A launcher that may be any node just follows a master on another host. */
      return plan->any_rank && master->foreign ? RW_OK : status;
    }
    if (rw_now() >= deadline) {
      rw_error_prefix(error, "timed out after %g s", rw_seconds(settings->join_timeout));
      return status;
    }
    if (rw_now() >= remind_at) {
      remind_at = rw_after(RW_WAIT_REMINDER);
      rw_say("waiting for the master's name: %s", error->message);
    }
    poll(&(struct pollfd){.fd = reaper->signals, .events = POLLIN}, 1, 4 * TICK / RW_MILLISECOND);
    int number = rw_supervisor_stop_signal(reaper);
    if (number != 0) {
      outcome->order.exit_status = 128 + number;
      outcome->told_to_stop = true;
      return rw_fail(error, RW_CANCELLED, "got signal %d (%s) before the workers started", number,
                     strsignal(number));
    }
  }
}

static rw_status create_role(const rw_launcher *launcher, const rw_reaper *reaper,
                             rw_node_role **role, rw_outcome *outcome, rw_error *error) {
  rw_plan *plan = &launcher->options->plan;
  if (launcher->options->coordinator != NULL) {
    return rw_independent_create(launcher, role, error);
  }
  int32_t wanted = plan->node_rank;
  bool may_lead = wanted == 0 || plan->any_rank;
  rw_master_choice master = {0};
  if (may_lead && launcher->options->master.host[0] != '\0') {
    RW_TRY(await_master(launcher, reaper, &master, outcome, error));
  }
  if (may_lead && !(plan->any_rank && master.foreign)) {
    plan->node_rank = 0;
    /* It hosts the coordinator. The workers have the ports from the given one up. */
    RW_TRY(rw_runtime_start_telemetry(launcher->runtime, -1, error));
    rw_status status = rw_head_create(launcher, &master, role, error);
    /* Of several launchers on the master's host, the first to take the port is node 0. */
    if (status != RW_ALREADY_EXISTS || !plan->any_rank) {
      return status;
    }
  }
  plan->node_rank = RW_MAX(wanted, 1);
  *role = rw_follower_create(launcher);
  return RW_OK;
}

static rw_status run_role(rw_supervision job, rw_runtime *runtime, rw_outcome *outcome,
                          rw_error *error) {
  RW_TRY(rw_runtime_check_role(runtime, RW_ROLE_WORKER, error));
  rw_run_options options = *job.environment.options;
  job.environment.options = &options;
  rw_launcher launcher = {&options, runtime, job.mailbox,
                          rw_launcher_links_create(runtime, job.mailbox)};
  if (options.plan.elastic) {
    rw_launcher_links_hurry(launcher.links);
  }
  rw_node_role *role = NULL;
  rw_status status = create_role(&launcher, job.reaper, &role, outcome, error);
  if (status == RW_OK) {
    job.environment.job = rw_credentials_self(runtime->credentials)->job;
    job.environment.coordinator = &role->coordinator;
    status = supervise(&job, launcher.links, role, outcome, error);
    finish_links(&launcher, job.reaper, outcome);
    role->destroy(role);
  }
  rw_launcher_links_destroy(launcher.links);
  return status;
}

static rw_status run_job(rw_supervision job, rw_outcome *outcome, rw_error *error) {
  RW_TRY(rw_mailbox_create(&job.mailbox, error));
  rw_runtime *runtime = NULL;
  rw_status status =
      rw_runtime_create(&job.environment.options->job, RW_ROLE_WORKER, &runtime, error);
  if (status == RW_OK) {
    status = run_role(job, runtime, outcome, error);
    rw_runtime_destroy(runtime);
  }
  rw_mailbox_destroy(job.mailbox);
  return status;
}

/* Waits for a slow reader for as long as it takes, unless we are told to stop. */
static bool finish_output(const rw_supervision *job, bool told_to_stop) {
  rw_output_close(job->output);
  while (!told_to_stop) {
    if (rw_output_finish(job->output, 100 * RW_MILLISECOND)) {
      return true;
    }
    told_to_stop = rw_supervisor_stop_signal(job->reaper) != 0;
  }
  return rw_output_finish(job->output, RW_SECOND);
}

static int failed(const rw_error *error) {
  rw_say("%s", error->message);
  return EXIT_FAILURE;
}

static bool is_crash(int exit_status) {
  int number = exit_status - 128;
  return number == SIGSEGV || number == SIGBUS || number == SIGILL || number == SIGFPE;
}

/* Prints the failed worker's traceback again, below what the others have said about its loss. */
static void print_excerpt(const rw_output *output, const rw_outcome *outcome) {
  const rw_launcher_message *order = &outcome->order;
  const rw_output_source *source = rw_output_find(output, order->rank, order->restart_count);
  const rw_excerpt *own = source == NULL ? NULL : rw_output_excerpt(source);
  if (own == NULL) {
    rw_excerpt_print(&outcome->excerpt);
    return;
  }
  if (!rw_output_ends_with(output, source)) {
    rw_excerpt_print(own);
  }
  if (!own->is_traceback && is_crash(order->exit_status)) {
    rw_say("rank %d left no traceback; a Python program prints one with PYTHONFAULTHANDLER=1",
           order->rank);
  }
}

static int launch(const rw_run_options *options, const rw_log_folder *logs,
                  const rw_reaper *reaper) {
  rw_supervision job = {.reaper = reaper, .environment.options = options};
  rw_error error;
  if (rw_output_create(options, logs, &job.output, &error) != RW_OK) {
    return failed(&error);
  }
  rw_outcome outcome = {0};
  rw_status status = run_job(job, &outcome, &error);
  int exit_status =
      status == RW_OK || outcome.told_to_stop ? outcome.order.exit_status : EXIT_FAILURE;
  /* If nobody reads, a last message might block as well. */
  bool lost = !finish_output(&job, outcome.told_to_stop);
  if (!lost) {
    if (outcome.order.with_excerpt) {
      print_excerpt(job.output, &outcome);
    }
    const char *last_line = status == RW_OK ? outcome.order.text : error.message;
    if (last_line[0] != '\0') {
      rw_say("%s", last_line);
    }
    lost = rw_output_was_lost(job.output);
    rw_output_destroy(job.output);
  }
  rw_excerpt_clear(&outcome.excerpt);
  return exit_status == EXIT_SUCCESS && lost ? EXIT_FAILURE : exit_status;
}

int rw_launcher_run(rw_run_options options) {
  rw_launch outer;
  rw_error error;
  rw_log_folder logs;
  if (rw_launcher_find_launch(options.plan.nodes, true, &outer, &error) != RW_OK ||
      rw_log_folder_open(options.log_dir, options.plan.node_rank, &logs, &error) != RW_OK) {
    return failed(&error);
  }
  /* Launchers that were started one by one may be in different allocations. */
  rw_text_copy(options.plan.outer_launch, sizeof options.plan.outer_launch,
               outer.by_hand ? "" : outer.id);
  rw_reaper reaper;
  int exit_status = EXIT_FAILURE;
  return rw_reaper_fork(&reaper, &exit_status) ? launch(&options, &logs, &reaper) : exit_status;
}
