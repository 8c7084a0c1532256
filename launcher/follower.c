/* The role of every node but 0: it connects to node 0, and relays reports and orders. */
#include <string.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/grpc/stream.h"
#include "launcher/node_role.h"

#define RETRY_PAUSE (200 * RW_MILLISECOND)

typedef struct follower {
  rw_node_role role;
  rw_launcher launcher;
  rw_launcher_link *head; /* NULL between attempts */
  rw_listener *listener;
  rw_address address; /* the listener's, or with port 0 */
  bool ended;
  rw_time dial_at;
  rw_time remind_at;
  char last_failure[RW_ERROR_SIZE];
} follower;

/* Node 0 will send no more orders, so this gives the last two itself. */
static void give_up(follower *self, int exit_status, rw_launcher_message outcome) {
  self->ended = true;
  outcome.exit_status = exit_status;
  rw_mailbox_put(self->launcher.mailbox, (rw_launcher_message){.kind = RW_ORDER_STOP});
  rw_mailbox_put(self->launcher.mailbox, outcome);
}

static bool is_connected(const follower *self) { return self->head != NULL && self->head->heard; }

static void on_closed(follower *self, const rw_launcher_event *event) {
  rw_address_text where = rw_endpoint_format(&self->role.coordinator);
  const rw_credentials *credentials = self->launcher.runtime->credentials;
  const char *details = event->message.text;
  rw_error error;
  if (rw_stream_was_rejected(event->code)) {
    give_up(self, EXIT_FAILURE,
            rw_launcher_format(RW_ORDER_OUTCOME, "refused at %s: %s", where.text, details));
  } else if (is_connected(self)) {
    give_up(self, EXIT_FAILURE,
            rw_launcher_format(RW_ORDER_OUTCOME, "lost the launcher of node 0 (%s): %s", where.text,
                               details));
  } else if (rw_credentials_explain(credentials, where.text, details, &error) ||
             rw_credentials_probe(credentials, where.text, details, &error)) {
    give_up(self, EXIT_FAILURE, rw_launcher_format(RW_ORDER_OUTCOME, "%s", error.message));
  } else {
    rw_text_copy(self->last_failure, sizeof self->last_failure,
                 event->code == RW_OK ? "it hung up" : rw_stream_failure_cause(details));
  }
  self->head = NULL;
}

static void forward_report(follower *self, const rw_launcher_message *report) {
  if (self->head != NULL) {
    rw_launcher_link_send(self->head, report);
  }
  if (report->kind == RW_REPORT_SIGNALLED && !is_connected(self)) {
    give_up(self, 128 + report->signal,
            rw_launcher_format(RW_ORDER_OUTCOME, "got signal %d (%s) before the workers started",
                               report->signal, strsignal(report->signal)));
  }
}

static void take_order(follower *self, const rw_launcher_message *order) {
  rw_plan *plan = &self->launcher.options->plan;
  rw_endpoint *coordinator = &self->role.coordinator;
  if (order->kind == RW_ORDER_START && plan->any_rank && order->rank > 0 &&
      order->rank < plan->nodes) {
    plan->node_rank = order->rank;
  }
  /* Workers that dialled loopback would listen there too, out of the other hosts' reach. */
  if (order->master_host[0] != '\0' && rw_endpoint_is_local(coordinator)) {
    rw_text_copy(coordinator->host, sizeof coordinator->host, order->master_host);
  }
  self->ended = order->kind == RW_ORDER_OUTCOME;
  rw_mailbox_put(self->launcher.mailbox, *order);
}

static void take(rw_node_role *role, const rw_launcher_event *event) {
  follower *self = RW_CONTAINER(role, follower, role);
  rw_error error;
  if (self->ended) {
    return;
  }
  if (event->from == NULL) {
    forward_report(self, &event->message);
  } else if (event->closed) {
    on_closed(self, event);
  } else if (event->message.kind == RW_ORDER_START &&
             rw_launcher_check_version(&event->message, 0, self->launcher.options->plan.node_rank,
                                       &error) != RW_OK) {
    /* An older node 0 has admitted us without a check. This has it stop the job, and say why. */
    rw_launcher_message report = rw_launcher_format(RW_REPORT_CANNOT_START, "%s", error.message);
    forward_report(self, &report);
  } else if (rw_launcher_message_is_order(&event->message)) {
    take_order(self, &event->message);
  }
}

/* Node 0 probes this port to tell our death from an outage. Without it that only takes longer. */
static void open_port(follower *self, const rw_address *head) {
  const rw_settings *settings = &self->launcher.runtime->settings;
  rw_endpoint unset = {0};
  rw_endpoint advertise = settings->advertise;
  advertise.port = 0;
  rw_endpoint towards = {.port = head->port};
  rw_text_copy(towards.host, sizeof towards.host, head->ip);
  rw_host_choice choice;
  rw_error error;
  self->listener = rw_listener_create(self->launcher.runtime);
  if (rw_host_choose(&(rw_host_request){&unset, &advertise, settings->ifname, &towards}, &choice,
                     &error) == RW_OK &&
      rw_listener_start(self->listener, &choice.listen, &error) == RW_OK) {
    self->address = choice.advertise;
    self->address.port = choice.listen.port;
  } else {
    rw_log(RW_LOG_INFO, "node 0 cannot probe this launcher: %s", error.message);
  }
}

/* The name is resolved each time: a scheduler may publish it only once that host is up. */
static void dial(follower *self) {
  rw_address address;
  rw_error error;
  if (rw_endpoint_resolve(&self->role.coordinator, &address, &error) != RW_OK) {
    rw_text_copy(self->last_failure, sizeof self->last_failure, error.message);
    return;
  }
  rw_launcher_message hello = rw_launcher_format(
      RW_REPORT_HELLO, "%s", rw_credentials_self(self->launcher.runtime->credentials)->job);
  hello.plan = self->launcher.options->plan;
  if (self->listener == NULL) {
    open_port(self, &address);
  }
  self->head = rw_launcher_links_dial(self->launcher.links, &address, &self->address, &hello);
}

static void tick(rw_node_role *role, rw_time awake) {
  follower *self = RW_CONTAINER(role, follower, role);
  if (self->ended || is_connected(self)) {
    return;
  }
  rw_time timeout = self->launcher.runtime->settings.join_timeout;
  if (awake > timeout) {
    give_up(self, EXIT_FAILURE,
            rw_launcher_format(RW_ORDER_OUTCOME,
                               "timed out after %g s waiting for the launcher of node 0 at %s: %s",
                               rw_seconds(timeout), rw_endpoint_format(&role->coordinator).text,
                               self->last_failure));
    return;
  }
  if (awake >= self->remind_at) {
    self->remind_at = awake + RW_WAIT_REMINDER;
    rw_say(
        "waiting for the launcher of node 0 at %s (%s); if it runs, check --master, and that both "
        "have the same credentials",
        rw_endpoint_format(&role->coordinator).text, self->last_failure);
  }
  if (self->head == NULL && awake >= self->dial_at) {
    self->dial_at = awake + RETRY_PAUSE;
    dial(self);
  }
}

static void destroy(rw_node_role *role) {
  follower *self = RW_CONTAINER(role, follower, role);
  if (self->listener != NULL) {
    rw_listener_destroy(self->listener, rw_now());
  }
  free(self);
}

rw_node_role *rw_follower_create(const rw_launcher *launcher) {
  follower *self = RW_NEW(follower);
  *self = (follower){.role = {launcher->options->master, take, tick, destroy},
                     .launcher = *launcher,
                     .remind_at = RW_WAIT_REMINDER,
                     .last_failure = "it has not answered"};
  return &self->role;
}
