/* Builds a worker's environment, and finds a free MASTER_PORT. */
#include "launcher/environment.h"

#include <argz.h>
#include <envz.h>
#include <errno.h>
#include <fnmatch.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/config/spare.h"
#include "common/config/unknown_variables.h"
#include "common/tls/files.h"

/* These would give a worker another coordinator, place or port. Slurm's and MPI's stay: ours win
 * over them, and programs need them for other things. */
static const char *const misleading[] = {
    "RANKWIRE_MASTER=*",     "TORCHELASTIC_*",      "PADDLE_MASTER=*",
    "PADDLE_*_ENDPOINT=*",   "PADDLE_TRAINER_ID=*", "PADDLE_TRAINERS_NUM=*",
    "PADDLE_RANK_IN_NODE=*", "PADDLE_LOCAL_RANK=*", "RANKWIRE_JOIN_RUNNING=*",
    "RANKWIRE_TERMINAL=*",   "RANKWIRE_SPARE=*",    "RANKWIRE_PYTHON=*",
};

/* An envz vector. A failure is remembered, so that it is checked once. */
typedef struct variables {
  char *data;
  size_t size;
  bool failed;
} variables;

static void set(variables *all, const char *name, const char *value) {
  all->failed |= envz_add(&all->data, &all->size, name, value) != 0;
}

static void set_number(variables *all, const char *name, int value) {
  char text[16];
  (void)snprintf(text, sizeof text, "%d", value);
  set(all, name, text);
}

static void inherit(variables *all) {
  for (char **entry = environ; *entry != NULL; entry++) {
    bool keep = true;
    for (size_t i = 0; i < RW_COUNT(misleading); i++) {
      keep &= fnmatch(misleading[i], *entry, 0) != 0;
    }
    all->failed |= keep && argz_add(&all->data, &all->size, *entry) != 0;
  }
}

/* A flag wins over the other sources' variables, in the workers as it does here. */
static void set_credentials(variables *all, const rw_options *flags) {
  if (flags->insecure) {
    envz_remove(&all->data, &all->size, "RANKWIRE_CERTS");
    envz_remove(&all->data, &all->size, "RANKWIRE_SECRET");
    set(all, "RANKWIRE_INSECURE", "1");
  } else if (flags->certs != NULL) {
    envz_remove(&all->data, &all->size, "RANKWIRE_INSECURE");
    /* A program may change its working directory before it joins. */
    rw_path folder = {""};
    all->failed |= rw_path_absolute(flags->certs, &folder, NULL) != RW_OK;
    set(all, "RANKWIRE_CERTS", folder.text);
  }
}

static void set_stall_handling(variables *all, const rw_options *flags) {
  if (flags->stall_timeout != RW_DEFAULT_TIMEOUT) {
    char text[32];
    (void)snprintf(text, sizeof text, "%.15g", flags->stall_timeout);
    set(all, "RANKWIRE_STALL_TIMEOUT", text);
  }
  if (flags->evict_stalled) {
    set(all, "RANKWIRE_EVICT_STALLED", "1");
  }
}

static void add_name(void *context, const char *name, const char *message) {
  (void)message;
  variables *names = context;
  names->failed |= argz_add(&names->data, &names->size, name) != 0;
}

/* The launcher has warned of the unknown variables, so each worker need not. */
static void set_warned(variables *all) {
  variables names = {0};
  rw_unknown_variables_find(add_name, &names);
  if (names.size > 0) {
    argz_stringify(names.data, names.size, ',');
    set(all, RW_WARNED_VARIABLE, names.data);
  }
  free(names.data);
}

static void set_torchrun(variables *all, const rw_environment *environment) {
  const rw_plan *plan = &environment->options->plan;
  set_number(all, "GROUP_RANK", plan->node_rank);
  set_number(all, "WORLD_SIZE", rw_plan_world_size(plan));
  set_number(all, "LOCAL_WORLD_SIZE", plan->workers);
  set_number(all, "ROLE_WORLD_SIZE", rw_plan_world_size(plan));
  set_number(all, "GROUP_WORLD_SIZE", plan->nodes);
  set(all, "ROLE_NAME", environment->options->role);
  if (environment->master_port != 0) {
    const char *host = environment->master_host;
    set(all, "MASTER_ADDR", host[0] != '\0' ? host : environment->coordinator->host);
    uint16_t given = environment->options->master_port;
    set_number(all, "MASTER_PORT", given != 0 ? given : environment->master_port);
  }
  set(all, "TORCHELASTIC_RUN_ID", environment->job);
  set_number(all, "TORCHELASTIC_MAX_RESTARTS", plan->max_restarts);
}

/* Frees `all`. */
static char **to_array(const variables *all) {
  size_t slots = argz_count(all->data, all->size) + 1;
  char **array = all->failed ? NULL : (char **)malloc((slots * sizeof *array) + all->size);
  if (array != NULL) {
    argz_extract(memcpy((char *)(array + slots), all->data, all->size), all->size, array);
  }
  free(all->data);
  return array;
}

static void set_group(variables *all, const rw_run_options *options, rw_rank local_rank) {
  if (local_rank == RW_NO_RANK && options->group_count > 0) {
    set(all, "RANKWIRE_GROUP", RW_UNASSIGNED);
  }
  for (size_t i = 0; i < options->group_count && local_rank >= 0; i++) {
    if (local_rank < options->groups[i].count) {
      set(all, "RANKWIRE_GROUP", options->groups[i].name);
    }
    local_rank -= options->groups[i].count;
  }
}

/* What differs between the workers of a node, and so is not known to a spare. */
static void set_place(variables *all, const rw_environment *environment, rw_rank local_rank) {
  const rw_plan *plan = &environment->options->plan;
  rw_rank rank = (plan->node_rank * plan->workers) + local_rank;
  const struct {
    const char *name;
    int value;
  } numbers[] = {{"RANKWIRE_RANK", rank},
                 {"RANK", rank},
                 {"ROLE_RANK", rank},
                 {"RANKWIRE_LOCAL_RANK", local_rank},
                 {"LOCAL_RANK", local_rank},
                 {"RANKWIRE_RESTART_COUNT", environment->restart_count},
                 {"TORCHELASTIC_RESTART_COUNT", environment->restart_count}};
  for (size_t i = 0; i < RW_COUNT(numbers); i++) {
    if (local_rank == RW_NO_RANK) {
      set(all, numbers[i].name, RW_UNASSIGNED);
    } else {
      set_number(all, numbers[i].name, numbers[i].value);
    }
  }
  set_group(all, environment->options, local_rank);
}

/* A `local_rank` of RW_NO_RANK is a spare's. */
static variables variables_of(const rw_environment *environment, rw_rank local_rank) {
  const rw_plan *plan = &environment->options->plan;
  variables all = {0};
  inherit(&all);
  const char *standalone = environment->options->coordinator;
  rw_address_text hosted = rw_endpoint_format(environment->coordinator);
  set(&all, "RANKWIRE_COORDINATOR", standalone != NULL ? standalone : hosted.text);
  set(&all, "RANKWIRE_JOB", environment->job);
  set(&all, "RANKWIRE_LAUNCH", environment->launch);
  set_number(&all, "RANKWIRE_WORLD_SIZE", rw_plan_world_size(plan));
  if (environment->replacement || local_rank == RW_NO_RANK) {
    set(&all, "RANKWIRE_JOIN_RUNNING", "1");
  }
  set_place(&all, environment, local_rank);
  set_credentials(&all, &environment->options->job);
  set_stall_handling(&all, &environment->options->job);
  set_warned(&all);
  set_torchrun(&all, environment);
  if (isatty(STDERR_FILENO)) {
    set(&all, "RANKWIRE_TERMINAL", "1");
  }
  /* Python would hold its output back, since it goes to a pipe. */
  if (getenv("PYTHONUNBUFFERED") == NULL) {
    set(&all, "PYTHONUNBUFFERED", "1");
  }
  /* As torchrun does: each worker would else start a compute thread for every core. */
  if (getenv("OMP_NUM_THREADS") == NULL && plan->workers > 1) {
    set(&all, "OMP_NUM_THREADS", "1");
  }
  return all;
}

char **rw_environment_for_worker(const rw_environment *environment, rw_rank local_rank) {
  variables all = variables_of(environment, local_rank);
  return to_array(&all);
}

char **rw_environment_for_spare(const rw_environment *environment, int assignment) {
  char path[48];
  (void)snprintf(path, sizeof path, "/proc/%d/fd/%d", getpid(), assignment);
  variables all = variables_of(environment, RW_NO_RANK);
  set(&all, RW_SPARE_VARIABLE, path);
  return to_array(&all);
}

static rw_status find_free_port(uint16_t *port, rw_error *error) {
  struct sockaddr_in any = {.sin_family = AF_INET};
  socklen_t size = sizeof any;
  int probe = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  rw_status status = RW_OK;
  if (probe < 0 || bind(probe, (struct sockaddr *)&any, size) != 0 ||
      getsockname(probe, (struct sockaddr *)&any, &size) != 0) {
    status = rw_fail(error, RW_UNAVAILABLE, "cannot find a free port for MASTER_PORT: %s",
                     strerror(errno));
  }
  if (probe >= 0) {
    close(probe);
  }
  *port = ntohs(any.sin_port);
  return status;
}

rw_status rw_environment_choose_port(uint16_t *port, rw_error *error) {
  for (uint16_t previous = *port; *port == previous;) {
    RW_TRY(find_free_port(port, error));
  }
  return RW_OK;
}
