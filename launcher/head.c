/* The role of node 0: it hosts the coordinator and the restart policy, and admits the others. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/protobuf.h"
#include "common/base/random.h"
#include "common/base/rank_list.h"
#include "common/base/text.h"
#include "launcher/node_role.h"
#include "launcher/restart_policy.h"

/* What a launcher has sent before its death may take this long to arrive. */
#define IN_FLIGHT (RW_SECOND / 2)

typedef struct node_slot {
  bool joined;
  rw_launcher_link *link; /* NULL for our own, and once it has closed */
  /* A second launcher with this node rank, which waits until the first is lost or is heard. */
  rw_launcher_link *successor;
  rw_time successor_since;
} node_slot;

typedef struct head {
  rw_node_role role;
  rw_launcher launcher;
  const rw_plan *plan;
  char launch[RW_MAX_NAME + 1];      /* of the workers */
  char master_host[RW_MAX_NAME + 1]; /* for MASTER_ADDR, if --master will not do */
  rw_coordinator *coordinator;
  rw_policy *policy;
  node_slot *nodes; /* by node */
  int32_t missing;
  rw_time remind_at;
} head;

static void send_order(void *context, int32_t node, const rw_launcher_message *order) {
  head *self = context;
  rw_launcher_message addressed = *order;
  if (order->kind == RW_ORDER_START || order->kind == RW_ORDER_REPLACE) {
    rw_text_copy(addressed.master_host, sizeof addressed.master_host, self->master_host);
    addressed.rank = order->kind == RW_ORDER_START ? node : order->rank;
  }
  if (node == 0) {
    rw_mailbox_put(self->launcher.mailbox, addressed);
  } else if (self->nodes[node].link != NULL) {
    rw_launcher_link_send(self->nodes[node].link, &addressed);
  }
}

static rw_status check_flag(const char *flag, int32_t theirs, int32_t ours, rw_error *error) {
  if (theirs == ours) {
    return RW_OK;
  }
  return rw_fail(error, RW_FAILED_PRECONDITION,
                 "this launcher has %s %d, but node 0 has %s %d: give every node the same", flag,
                 theirs, flag, ours);
}

static rw_status check_hello(const head *self, const rw_launcher_event *hello, rw_error *error) {
  const rw_plan *theirs = &hello->message.plan;
  const rw_plan *ours = self->plan;
  RW_TRY(rw_access_check_job(rw_view(hello->message.text),
                             rw_credentials_self(self->launcher.runtime->credentials), error));
  RW_TRY(rw_launcher_check_version(&hello->message, theirs->node_rank, 0, error));
  if (theirs->outer_launch[0] != '\0' && ours->outer_launch[0] != '\0' &&
      strcmp(theirs->outer_launch, ours->outer_launch) != 0) {
    return rw_fail(error, RW_FAILED_PRECONDITION,
                   "this launcher is of the launch %s, but node 0 is of %s: give each job its own "
                   "--master; or, if they are one job, give every node one RANKWIRE_LAUNCH",
                   theirs->outer_launch, ours->outer_launch);
  }
  RW_TRY(check_flag("--nnodes", theirs->nodes, ours->nodes, error));
  if (self->launcher.options->group_count > 0 && theirs->workers != ours->workers) {
    return rw_fail(error, RW_FAILED_PRECONDITION,
                   "this launcher has %d workers, but node 0 has %d: give every node groups that "
                   "add up to the same",
                   theirs->workers, ours->workers);
  }
  RW_TRY(check_flag("-n", theirs->workers, ours->workers, error));
  if (theirs->elastic != ours->elastic) {
    return rw_fail(error, RW_FAILED_PRECONDITION,
                   "%s has --elastic, but %s does not: give every node the same",
                   ours->elastic ? "node 0" : "this launcher",
                   ours->elastic ? "this launcher" : "node 0");
  }
  RW_TRY(check_flag("--max-restarts", theirs->max_restarts, ours->max_restarts, error));
  if (theirs->any_rank && self->missing == 0) {
    return rw_fail(error, RW_FAILED_PRECONDITION,
                   "the job already has its %d nodes: raise --nnodes on each, or give another job "
                   "its own --rdzv-endpoint",
                   ours->nodes);
  }
  if (theirs->node_rank < 1 || theirs->node_rank >= ours->nodes) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "--node-rank %d is not from 1 to %d",
                   theirs->node_rank, ours->nodes - 1);
  }
  return RW_OK;
}

static void add_node(head *self, int32_t node, rw_launcher_link *link) {
  const rw_plan *plan = self->plan;
  bool returns = self->nodes[node].joined;
  RW_ASSERT(self->nodes[node].link == NULL && (returns || self->missing > 0));
  self->nodes[node] = (node_slot){.joined = true, .link = link};
  int32_t world_size = rw_plan_world_size(plan);
  const char *job = rw_credentials_self(self->launcher.runtime->credentials)->job;
  rw_address_text where = rw_endpoint_format(&self->role.coordinator);
  rw_launcher_message greeting =
      plan->nodes == 1
          ? rw_launcher_format(RW_ORDER_SAY, "job \"%s\": %d worker%s, coordinator at %s", job,
                               world_size, world_size == 1 ? "" : "s", where.text)
          : rw_launcher_format(RW_ORDER_SAY,
                               "job \"%s\": %d workers, node %d of %d, coordinator at %s", job,
                               world_size, node, plan->nodes, where.text);
  send_order(self, node, &greeting);
  if (returns) {
    rw_policy_return_node(self->policy, node);
  } else if (--self->missing == 0) {
    rw_policy_begin(self->policy);
  }
}

static void refuse(const head *self, rw_launcher_link *link, const rw_error *reason) {
  rw_launcher_link_refuse(link, reason);
  rw_mailbox_put(self->launcher.mailbox,
                 rw_launcher_format(RW_ORDER_SAY, "refused a launcher at %s, and told it: %s",
                                    link->origin.ip, reason->message));
}

static void refuse_twin(const head *self, int32_t node, rw_launcher_link *link) {
  rw_error error = rw_error_of(
      RW_FAILED_PRECONDITION,
      "this launcher (%s) has --node-rank %d, and so has the one at %s: give each node its own",
      link->origin.ip, node, self->nodes[node].link->origin.ip);
  refuse(self, link, &error);
}

static void admit(head *self, int32_t node, rw_launcher_link *link) {
  node_slot *wanted = &self->nodes[node];
  rw_error error;
  if (wanted->link != NULL && self->plan->elastic && wanted->successor == NULL) {
    wanted->successor = link;
    wanted->successor_since = rw_now();
    rw_launcher_message notice = rw_launcher_format(
        RW_ORDER_SAY, "node %d has a launcher at %s; waiting to see whether that one is lost", node,
        wanted->link->origin.ip);
    rw_launcher_link_send(link, &notice);
  } else if (wanted->link != NULL) {
    refuse_twin(self, node, link);
  } else if (wanted->joined && rw_policy_check_return(self->policy, node, &error) != RW_OK) {
    refuse(self, link, &error);
  } else {
    link->node = node;
    rw_log(RW_LOG_DEBUG, "admitted the launcher at %s as node %d", link->origin.ip, node);
    add_node(self, node, link);
  }
}

static int32_t choose_node(const head *self, const rw_plan *theirs) {
  bool moves = theirs->any_rank && self->nodes[theirs->node_rank].joined;
  for (int32_t node = 1; moves && node < self->plan->nodes; node++) {
    if (!self->nodes[node].joined) {
      return node;
    }
  }
  return theirs->node_rank;
}

/* Returns whether `link` was waiting to succeed another. */
static bool drop_successor(head *self, const rw_launcher_link *link) {
  for (int32_t node = 1; node < self->plan->nodes; node++) {
    if (self->nodes[node].successor == link) {
      self->nodes[node].successor = NULL;
      return true;
    }
  }
  return false;
}

/* A launcher that has not been admitted. Whatever follows its HELLO ends its wait. */
static void take_from_stranger(head *self, const rw_launcher_event *event) {
  rw_error error;
  if (drop_successor(self, event->from)) {
    error = rw_error_of(RW_FAILED_PRECONDITION, "this launcher was stopped before it was let in");
    rw_launcher_link_refuse(event->from, &error);
  } else if (event->message.kind != RW_REPORT_HELLO) {
    return;
  } else if (check_hello(self, event, &error) == RW_OK) {
    admit(self, choose_node(self, &event->message.plan), event->from);
  } else {
    refuse(self, event->from, &error);
  }
}

static void lose_node(head *self, int32_t node, const rw_launcher_event *closed) {
  node_slot *lost = &self->nodes[node];
  rw_launcher_link *successor = lost->successor;
  lost->link = lost->successor = NULL;
  rw_error loss = rw_error_of(RW_UNAVAILABLE, "lost the launcher of node %d (%s): %s", node,
                              closed->from->origin.ip, closed->message.text);
  if (self->plan->elastic && self->missing > 0) {
    lost->joined = false;
    self->missing++;
    rw_say("%s; waiting for another", loss.message);
  } else {
    rw_policy_lose_node(self->policy, node, loss.message);
  }
  if (successor != NULL) {
    admit(self, node, successor);
  }
}

static void take(rw_node_role *role, const rw_launcher_event *event) {
  head *self = RW_CONTAINER(role, head, role);
  int32_t node = event->from == NULL ? 0 : event->from->node;
  if (event->from != NULL && node == 0) {
    take_from_stranger(self, event);
  } else if (event->closed) {
    lose_node(self, node, event);
  } else {
    rw_policy_report(self->policy, node, &event->message);
  }
}

static void watch_node(head *self, int32_t node) {
  node_slot *slot = &self->nodes[node];
  slot->link->suspected = rw_policy_has_lost_workers(self->policy, node);
  if (slot->successor != NULL && slot->link->heard_at > slot->successor_since + IN_FLIGHT) {
    refuse_twin(self, node, slot->successor);
    slot->successor = NULL;
  }
}

static rw_rank_text missing_nodes(const head *self) {
  rw_rank_list ranks = {0};
  for (int32_t node = 0; node < self->plan->nodes; node++) {
    if (!self->nodes[node].joined) {
      rw_rank_list_add(&ranks, node);
    }
  }
  return rw_rank_list_format(&ranks);
}

/* The program may have set longer ones than ours. The links pass them on to the other nodes. */
static void adopt_job_timeouts(const head *self) {
  rw_runtime *runtime = self->launcher.runtime;
  rw_silence_limits limits = rw_coordinator_limits(self->coordinator);
  runtime->outage_timeout = RW_MAX(runtime->outage_timeout, limits.outage_timeout);
  runtime->job_timeout = RW_MAX(runtime->job_timeout, limits.heartbeat_timeout);
}

static void tick(rw_node_role *role, rw_time awake) {
  head *self = RW_CONTAINER(role, head, role);
  adopt_job_timeouts(self);
  rw_policy_tick(self->policy, awake);
  for (int32_t node = 1; node < self->plan->nodes; node++) {
    if (self->nodes[node].link != NULL) {
      watch_node(self, node);
    }
  }
  rw_time timeout = self->launcher.runtime->settings.join_timeout;
  if (self->missing > 0 && awake > timeout) {
    rw_error error = rw_error_of(RW_DEADLINE_EXCEEDED,
                                 "timed out after %g s waiting for launchers: missing node %s",
                                 rw_seconds(timeout), missing_nodes(self).text);
    rw_policy_abort(self->policy, error.message);
  } else if (self->missing > 0 && awake >= self->remind_at) {
    self->remind_at = awake + RW_WAIT_REMINDER;
    rw_launcher_message reminder = rw_launcher_format(
        RW_ORDER_SAY, "waiting for launchers: missing node %s", missing_nodes(self).text);
    for (int32_t node = 0; node < self->plan->nodes; node++) {
      send_order(self, node, &reminder);
    }
  }
}

static void destroy(rw_node_role *role) {
  head *self = RW_CONTAINER(role, head, role);
  rw_policy_destroy(self->policy);
  rw_coordinator_destroy(self->coordinator);
  free(self->nodes);
  free(self);
}

static rw_status open_port(head *self, const rw_master_choice *master, rw_error *error) {
  rw_endpoint *endpoint = &self->role.coordinator;
  rw_address address = {.ip = "127.0.0.1", .port = RW_DEFAULT_PORT};
  if (endpoint->host[0] != '\0') {
    if (master->foreign) {
      rw_say(RW_FOREIGN_MASTER, endpoint->host);
    }
    if (strcmp(master->direct.host, endpoint->host) != 0) {
      /* Nothing forwards MASTER_PORT, and a host often cannot reach itself through a Service. */
      const char *advertised = self->launcher.runtime->settings.advertise.host;
      rw_text_copy(self->master_host, sizeof self->master_host,
                   advertised[0] != '\0' ? advertised : master->direct.host);
      *endpoint = master->direct;
    }
    address = master->listen;
    return rw_coordinator_listen(self->coordinator, &address, error);
  }
  rw_status status = rw_coordinator_listen(self->coordinator, &address, error);
  if (status == RW_ALREADY_EXISTS) {
    address.port = 0;
    status = rw_coordinator_listen(self->coordinator, &address, error);
  }
  rw_text_copy(endpoint->host, sizeof endpoint->host, address.ip);
  endpoint->port = address.port;
  return status;
}

static rw_status start(head *self, const rw_master_choice *master, rw_error *error) {
  const rw_plan *plan = self->plan;
  self->nodes = calloc((size_t)plan->nodes, sizeof *self->nodes);
  if (self->nodes == NULL) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED, "no memory for %d nodes", plan->nodes);
  }
  RW_TRY(rw_value_copy(rw_value_from_variable("RANKWIRE_LAUNCH"), self->launch, sizeof self->launch,
                       error));
  if (self->launch[0] == '\0') {
    (void)snprintf(self->launch, sizeof self->launch, "run-%016" PRIx64, rw_random_id());
  }
  rw_coordinator_options coordination = {.launch = self->launch,
                                         .world_size = rw_plan_world_size(plan),
                                         .elastic = plan->elastic && plan->max_restarts > 0,
                                         .launcher_is_elastic = plan->elastic,
                                         .in_launcher = true};
  RW_TRY(rw_coordinator_create(self->launcher.runtime, &coordination, &self->coordinator, error));
  RW_TRY(rw_policy_create(plan, self->launch, self->coordinator, send_order, self, &self->policy,
                          error));
  rw_launcher_links_serve(self->launcher.links, rw_coordinator_listener(self->coordinator));
  RW_TRY(open_port(self, master, error));
  add_node(self, 0, NULL);
  return RW_OK;
}

rw_status rw_head_create(const rw_launcher *launcher, const rw_master_choice *master,
                         rw_node_role **role, rw_error *error) {
  head *self = RW_NEW(head);
  *self = (head){.role = {launcher->options->master, take, tick, destroy},
                 .launcher = *launcher,
                 .plan = &launcher->options->plan,
                 .missing = launcher->options->plan.nodes,
                 .remind_at = RW_WAIT_REMINDER};
  rw_status status = start(self, master, error);
  if (status != RW_OK) {
    destroy(&self->role);
    return status;
  }
  *role = &self->role;
  return RW_OK;
}
