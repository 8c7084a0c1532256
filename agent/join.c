/* Finds or hosts the coordinator, starts the server, and waits for the job to form. */
#include "agent/join.h"

#include <stdio.h>

#include "agent/regroup.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "server/server.h"

typedef struct joining {
  rw_agent *agent;
  rw_runtime *runtime;
  const rw_placement *placement;
  rw_join_result *result;
  rw_endpoints coordinators; /* as given, for messages */
  rw_master_choice hosted;   /* in rank 0 */
  rw_endpoints dialled;
  size_t known; /* one of them whose name has resolved */
  rw_hello self;
  rw_time deadline;
  rw_wait_log wait_log;
} joining;

/* Returns whether to try again: a scheduler may publish the coordinator's name after our start. */
static bool await_name(joining *join, rw_status status, const rw_error *error) {
  if (status != RW_UNAVAILABLE || rw_overdue(join->deadline)) {
    return false;
  }
  rw_wait_log_write(&join->wait_log, error->message);
  rw_pool_sleep(join->runtime->pool, RW_MIN(rw_after(RW_SECOND / 4), join->deadline));
  return true;
}

static rw_status resolve_coordinator(joining *join, rw_error *error) {
  join->result->endpoint_list = rw_endpoint_list_create(join->runtime->pool, &join->dialled);
  rw_status status = RW_OK;
  do {
    status = rw_endpoint_list_resolve(join->result->endpoint_list, &join->known, error);
  } while (await_name(join, status, error));
  if (status == RW_OK) {
    join->self.coordinator = rw_endpoint_list_next(join->result->endpoint_list);
  }
  return status;
}

static rw_status create_coordinator(joining *join, const rw_worker_table *workers,
                                    rw_error *error) {
  rw_coordinator_options options = {.world_size = join->placement->world_size,
                                    .in_rank_zero = true,
                                    .host_name = workers == NULL ? join->placement->name : NULL,
                                    .workers = workers,
                                    .launch = join->placement->launch.id};
  return rw_coordinator_create(join->runtime, &options, &join->result->coordinator, error);
}

static rw_status host_coordinator(joining *join, const rw_master_request *request,
                                  rw_error *error) {
  rw_master_choice *choice = &join->hosted;
  rw_status status = RW_OK;
  do {
    status = rw_master_choose(request, choice, error);
  } while (await_name(join, status, error));
  RW_TRY(status);
  RW_TRY(create_coordinator(join, NULL, error));
  RW_TRY(rw_coordinator_listen(join->result->coordinator, &choice->listen, error));
  rw_log(RW_LOG_DEBUG, "%s hosts the coordinator at %s, since it is rank 0", join->placement->name,
         rw_address_format(&choice->listen).text);
  if (choice->foreign) {
    rw_log(RW_LOG_WARNING, RW_FOREIGN_MASTER, request->master->host);
  }
  /* A host often cannot reach itself through a Service or NAT. */
  join->dialled.each[0] = choice->direct;
  join->dialled.each[0].port = join->coordinators.each[0].port = choice->listen.port;
  return RW_OK;
}

static void start_control(joining *join, const rw_address *address) {
  rw_worker_row *worker = &join->self.worker;
  rw_text_copy(worker->info.ip, sizeof worker->info.ip, address->ip);
  worker->info.port = address->port;
  rw_log(RW_LOG_DEBUG, "%s joins as rank %d of %d, through the coordinator at %s",
         worker->info.name, worker->info.rank, join->self.world_size,
         rw_address_format(&join->self.coordinator).text);
  rw_control_start(rw_agent_control(join->agent), &join->self, join->result->endpoint_list);
}

static rw_status join_through_coordinator(joining *join, rw_error *error) {
  rw_agent *agent = join->agent;
  const rw_settings *settings = &join->runtime->settings;
  rw_master_request master = {&join->coordinators.each[0], settings->ifname,
                              join->placement->spans_hosts, settings->insecure};
  if (join->placement->rank == 0 && join->placement->discovery != RW_DISCOVER_COORDINATOR) {
    RW_TRY(host_coordinator(join, &master, error));
  }
  RW_TRY(resolve_coordinator(join, error));
  rw_host_request request = {
      &settings->listen, &settings->advertise, settings->ifname,
      rw_master_is_stand_in(&master) ? NULL : &join->dialled.each[join->known]};
  rw_host_choice choice;
  RW_TRY(rw_host_choose(&request, &choice, error));
  RW_TRY(rw_server_listen(rw_agent_server(agent), &choice, error));
  rw_log(RW_LOG_INFO, "%s listens at %s: %s", join->placement->name,
         rw_server_address(rw_agent_server(agent)), choice.reason);
  if (rw_address_is_loopback(&choice.advertise) &&
      !rw_address_is_loopback(&join->self.coordinator)) {
    rw_log(RW_LOG_WARNING,
           "%s tells its peers a loopback address, which other hosts cannot reach: set "
           "RANKWIRE_IFNAME or RANKWIRE_ADVERTISE",
           join->placement->name);
  }
  start_control(join, &choice.advertise);
  rw_status status =
      rw_agent_form_generation(agent, RW_JOINING, join->deadline, &join->wait_log, error);
  if (status == RW_DEADLINE_EXCEEDED && rw_control_is_unanswered(rw_agent_control(agent)) &&
      join->placement->discovery == RW_DISCOVER_MASTER) {
    rw_error_append(error, "; missing rank 0, which hosts it");
    rw_error_blame(error, 0);
  } else if (status == RW_DEADLINE_EXCEEDED && error->rank_count > 0 &&
             join->placement->discovery == RW_DISCOVER_COORDINATOR &&
             !join->placement->launch.given) {
    rw_error_append(error, "; if they were started apart, give all workers one RANKWIRE_LAUNCH");
  } else if (status == RW_DEADLINE_EXCEEDED && join->hosted.foreign) {
    rw_error_append(error,
                    rw_error_of(status, "; " RW_FOREIGN_MASTER, master.master->host).message);
  } else if (status == RW_DEADLINE_EXCEEDED && join->placement->spans_hosts &&
             rw_address_is_loopback(&join->hosted.listen)) {
    rw_error_append(error, "; if they are on other hosts, give rank 0 its host's name or address");
  }
  return status;
}

/* Rank 0 hosts the coordinator on its server's port, and no worker waits for it to start. */
static rw_status start_from_table(joining *join, rw_error *error) {
  rw_server *server = rw_agent_server(join->agent);
  const rw_worker_table *workers = join->runtime->workers;
  const rw_endpoint *listen = &join->runtime->settings.listen;
  rw_worker_info me;
  rw_worker_info first;
  RW_TRY(rw_worker_table_current(workers, &me, error));
  RW_TRY(rw_worker_table_by_rank(workers, 0, &first, error));
  join->self.coordinator = rw_worker_address(&first);
  rw_host_choice choice = {rw_worker_address(&me), rw_worker_address(&me), NULL};
  if (listen->host[0] != '\0') {
    RW_TRY(rw_endpoint_resolve(listen, &choice.listen, error));
    choice.listen.port = listen->port == 0 ? me.port : listen->port;
  }
  if (me.rank == 0) {
    RW_TRY(create_coordinator(join, workers, error));
    rw_coordinator_attach(join->result->coordinator, rw_server_listener(server));
  }
  RW_TRY(rw_server_listen(server, &choice, error));
  start_control(join, &choice.advertise);
  return rw_control_await_attempt(rw_agent_control(join->agent), rw_after(RW_SECOND), error);
}

rw_status rw_agent_join(rw_agent *agent, rw_join_result *result, rw_error *error) {
  const rw_placement *placement = rw_agent_placement(agent);
  rw_runtime *runtime = rw_agent_runtime(agent);
  bool from_table = placement->discovery == RW_DISCOVER_TABLE;
  rw_worker_self self = rw_worker_table_self(runtime->workers);
  const char *job = rw_credentials_self(runtime->credentials)->job;
  char waiting[RW_ERROR_SIZE];
  (void)snprintf(waiting, sizeof waiting, "%s is waiting to join job \"%s\"", placement->name, job);
  joining join = {
      .agent = agent,
      .runtime = runtime,
      .placement = placement,
      .result = result,
      .coordinators = placement->coordinators,
      .dialled = placement->coordinators,
      .self = {.worker = {.info.rank = placement->rank, .incarnation = self.incarnation},
               .world_size = placement->world_size,
               .instance = self.instance,
               .from_table = from_table,
               .join_running = placement->join_running,
               .unnamed = placement->unnamed,
               .launch = placement->launch},
      .deadline = rw_after(runtime->settings.join_timeout),
      .wait_log = rw_wait_log_begin(waiting)};
  rw_text_copy(join.self.worker.info.name, sizeof join.self.worker.info.name, placement->name);
  rw_text_copy(join.self.worker.group, sizeof join.self.worker.group, placement->group);
  rw_status status = (from_table ? start_from_table : join_through_coordinator)(&join, error);
  /* The timeout may have been another worker's. */
  rw_time waited = rw_now() >= join.deadline ? runtime->settings.join_timeout : RW_NEVER;
  return rw_agent_explain(status, error, waited, "joining job \"%s\"%s%s", job,
                          from_table ? "" : " at ",
                          from_table ? "" : rw_endpoints_format(&join.coordinators).text);
}
