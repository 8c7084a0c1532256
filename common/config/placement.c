/* Resolves an agent's name, rank and world size, and how it finds its coordinator. */
#include <stdio.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/text.h"
#include "common/config/settings.h"
#include "common/config/unknown_variables.h"

typedef struct number {
  int32_t value;
  const char *source; /* NULL if it is not set */
} number;

static rw_status number_from_value(rw_value value, int32_t low, number *out, rw_error *error) {
  if (out->source == NULL && value.size > 0) {
    int64_t parsed = 0;
    RW_TRY(rw_value_integer(value, low, RW_MAX_WORLD - 1 + low, &parsed, error));
    *out = (number){(int32_t)parsed, value.source};
  }
  return RW_OK;
}

/* Reads an option or its variable. `low` is 0 for a rank and 1 for a size; one less means unset. */
static rw_status own_number(const char *source, int32_t option, const char *variable, int32_t low,
                            number *out, rw_error *error) {
  char text[16];
  (void)snprintf(text, sizeof text, "%d", option);
  *out = (number){.value = low - 1};
  return number_from_value(
      option == low - 1 ? rw_value_from_variable(variable) : rw_value_of(source, text), low, out,
      error);
}

#define OWN_NUMBER(options, field, ...) \
  own_number("the option " #field, (options)->field, rw_variables.field, __VA_ARGS__)

static rw_status check_place(number rank, number size, rw_error *error) {
  if (rank.source == NULL && size.value > 1) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "%s is %d, but this worker has no rank: set RANKWIRE_RANK or the option rank",
                   size.source, size.value);
  }
  if (size.source == NULL && rank.value > 0) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "%s is %d, but the world size is not known: set RANKWIRE_WORLD_SIZE or the "
                   "option world_size",
                   rank.source, rank.value);
  }
  if (size.source != NULL && rank.value >= size.value) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "%s is %d, but %s is %d: ranks go from 0 to %d",
                   rank.source, rank.value, size.source, size.value, size.value - 1);
  }
  return RW_OK;
}

/* Completes `rank` and `size` from the launcher, and checks them against each other. */
static rw_status resolve_rank_and_size(number rank, number size, rw_placement *placement,
                                       rw_error *error) {
  rw_launcher_place launcher = rw_launcher_find_place();
  /* A lone RANK or WORLD_SIZE counts only if the user has set the other. Else it is a leftover. */
  bool whole = launcher.rank.size > 0 && launcher.world_size.size > 0;
  if ((whole || rank.source != NULL || size.source != NULL) && size.value != 1) {
    RW_TRY(number_from_value(launcher.rank, 0, &rank, error));
    RW_TRY(number_from_value(launcher.world_size, 1, &size, error));
  }
  RW_TRY(check_place(rank, size, error));
  bool newcomer = rank.value == RW_NO_RANK && size.value == 0 && placement->group[0] != '\0';
  placement->rank = rank.source != NULL || newcomer ? rank.value : 0;
  placement->world_size = size.source != NULL ? size.value : 1;
  return RW_OK;
}

static rw_status check_table(const rw_options *options, int32_t size, rw_error *error) {
  if (size == 0) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "the worker table is empty: add every worker to it");
  }
  if (options->world_size != 0 && options->world_size != size) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "the option world_size is %d, but the worker table has %d workers",
                   options->world_size, size);
  }
  rw_worker_info row;
  for (rw_rank rank = 0; rank < size; rank++) {
    if (rw_worker_table_by_rank(options->workers, rank, &row, NULL) != RW_OK) {
      return rw_fail(error, RW_INVALID_ARGUMENT,
                     "the worker table has %d workers but no rank %d: it needs the ranks 0 to %d",
                     size, rank, size - 1);
    }
  }
  return RW_OK;
}

static rw_status place_in_table(const rw_options *options, rw_placement *placement,
                                rw_error *error) {
  number size = {(int32_t)rw_worker_table_size(options->workers), "the size of the worker table"};
  RW_TRY(check_table(options, size.value, error));
  rw_worker_info row;
  if (placement->name[0] == '\0') {
    number rank;
    RW_TRY(OWN_NUMBER(options, rank, 0, &rank, error));
    RW_TRY(resolve_rank_and_size(rank, size, placement, error));
    RW_TRY(rw_worker_table_by_rank(options->workers, placement->rank, &row, error));
  } else if (rw_worker_table_by_name(options->workers, placement->name, &row, NULL) != RW_OK) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "the option name is \"%s\", but the worker table has no such worker",
                   placement->name);
  } else if (options->rank != RW_NO_RANK && options->rank != row.rank) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "the option rank is %d, but the worker table gives \"%s\" rank %d",
                   options->rank, row.name, row.rank);
  }
  rw_text_copy(placement->name, sizeof placement->name, row.name);
  placement->rank = row.rank;
  placement->world_size = size.value;
  placement->discovery = RW_DISCOVER_TABLE;
  placement->workers = options->workers;
  return RW_OK;
}

static rw_status find_coordinator(rw_value master, rw_value coordinator, rw_placement *placement,
                                  rw_error *error) {
  if (master.size == 0) {
    coordinator = rw_value_or(coordinator, RW_FROM_VARIABLE(coordinator));
  }
  if (coordinator.size > 0) {
    placement->discovery = RW_DISCOVER_COORDINATOR;
    return rw_endpoints_parse(coordinator.source, coordinator.text, "", &placement->coordinators,
                              error);
  }
  rw_endpoint *only = &placement->coordinators.each[0];
  placement->coordinators.count = 1;
  master = rw_value_or(master, RW_FROM_VARIABLE(master));
  master = rw_value_or(master, rw_value_from_variable("PADDLE_MASTER_ENDPOINT"));
  placement->discovery = placement->join_running ? RW_DISCOVER_COORDINATOR : RW_DISCOVER_MASTER;
  if (master.size > 0) {
    return rw_value_endpoint(master, RW_PORT_REQUIRED, only, error);
  }
  if (placement->join_running) {
    return rw_fail(
        error, RW_INVALID_ARGUMENT,
        "join_running needs the job's address: set RANKWIRE_MASTER or RANKWIRE_COORDINATOR");
  }
  if (placement->world_size == 1) {
    placement->discovery = RW_DISCOVER_ALONE;
    *only = (rw_endpoint){.host = "127.0.0.1"};
    return RW_OK;
  }
  RW_TRY(rw_launcher_find_master(only, error));
  if (only->host[0] == '\0') {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "a job of %d workers needs an address to meet at: set RANKWIRE_MASTER to a "
                   "host:port of rank 0's host, or start the job with `rankwire run`",
                   placement->world_size);
  }
  return RW_OK;
}

static rw_status place_by_number(const rw_options *options, rw_placement *placement,
                                 rw_error *error) {
  number rank;
  number size;
  RW_TRY(OWN_NUMBER(options, rank, 0, &rank, error));
  RW_TRY(OWN_NUMBER(options, world_size, 1, &size, error));
  RW_TRY(resolve_rank_and_size(rank, size, placement, error));
  if (placement->rank == RW_NO_RANK) {
    bool has_address =
        RW_FROM_EITHER(options, master).size + RW_FROM_EITHER(options, coordinator).size > 0;
    placement->join_running |= has_address;
    placement->rank = has_address ? RW_NO_RANK : 0;
  }
  placement->unnamed = placement->name[0] == '\0' && placement->group[0] != '\0';
  if (placement->name[0] == '\0' && placement->rank == RW_NO_RANK) {
    rw_text_copy(placement->name, sizeof placement->name, placement->group);
  } else if (placement->name[0] == '\0') {
    (void)snprintf(placement->name, sizeof placement->name, "worker%d", placement->rank);
  }
  return RW_OK;
}

static rw_status place_on_host(const rw_options *options, rw_placement *placement,
                               rw_error *error) {
  number local;
  RW_TRY(OWN_NUMBER(options, local_rank, 0, &local, error));
  /* Paddle's launcher leaves every device visible, and lists the worker's own. */
  number gpu = local;
  rw_value first_selected = rw_value_from_variable("FLAGS_selected_gpus");
  first_selected.size = strspn(first_selected.text, "0123456789");
  RW_TRY(number_from_value(first_selected, 0, &gpu, error));
  rw_value launcher_local = rw_launcher_find_place().local_rank;
  /* PyTorch scripts write -1 for "none". */
  if (!rw_value_is(launcher_local, "-1")) {
    RW_TRY(number_from_value(launcher_local, 0, &local, error));
  }
  placement->local_rank = local.value;
  placement->gpu = gpu.source != NULL ? gpu.value : local.value;
  return RW_OK;
}

rw_status rw_placement_resolve(const rw_options *options, rw_placement *placement,
                               rw_error *error) {
  /* First, since a misspelt variable may be why the rest fails. */
  rw_unknown_variables_warn();
  rw_options given;
  RW_TRY(rw_options_complete(options, &given, error));
  rw_value master = RW_FROM_OPTION(&given, master);
  rw_value coordinator = RW_FROM_OPTION(&given, coordinator);
  if ((master.size > 0) + (coordinator.size > 0) + (given.workers != NULL) > 1) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "give at most one of the options master, coordinator and workers");
  }
  *placement = (rw_placement){0};
  if (given.name != NULL && given.name[0] != '\0') {
    RW_TRY(rw_name_check_string("worker", given.name, error));
    rw_text_copy(placement->name, sizeof placement->name, given.name);
  }
  rw_value group = RW_FROM_EITHER(&given, group);
  if (group.size > 0 && given.workers != NULL) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "%s is set, and a job that starts from a table has no named groups: give it a "
                   "master or a coordinator instead",
                   group.source);
  }
  if (group.size > 0 && rw_group_name_check(group.text, group.size, error) != RW_OK) {
    rw_error_prefix(error, "%s", group.source);
    return RW_INVALID_ARGUMENT;
  }
  (void)snprintf(placement->group, sizeof placement->group, "%.*s", (int)group.size,
                 group.size > 0 ? group.text : "");
  RW_TRY(place_on_host(&given, placement, error));
  RW_TRY(rw_options_check_eviction(&given, error));
  int64_t join_running = 0;
  RW_TRY(rw_value_integer(RW_FROM_VARIABLE(join_running), 0, 1, &join_running, error));
  placement->join_running = given.join_running || join_running;
  if (given.workers != NULL && given.join_running) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "a job that starts from a table takes no further workers: drop join_running");
  }
  if (given.workers != NULL) {
    return place_in_table(&given, placement, error);
  }
  RW_TRY(place_by_number(&given, placement, error));
  RW_TRY(find_coordinator(master, coordinator, placement, error));
  placement->spans_hosts =
      placement->discovery == RW_DISCOVER_MASTER && rw_launcher_spans_hosts(placement->world_size);
  bool meets_at_launchers_master = placement->discovery == RW_DISCOVER_MASTER &&
                                   rw_value_or(master, RW_FROM_VARIABLE(master)).size == 0;
  return rw_launcher_find_launch(placement->world_size, meets_at_launchers_master,
                                 &placement->launch, error);
}
