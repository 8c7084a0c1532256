/* Reads the variables of Paddle's launcher, torchrun, Open MPI, PMI and Slurm. */
#include "common/config/launcher_variables.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/config/job_and_tenant_names.h"
#include "common/config/launch_id.h"

/* Innermost first: torchrun is often started by mpirun or srun, and mpirun starts its own daemons
 * with srun, whose variables then count those daemons. */
typedef enum launcher { PADDLE, TORCHRUN, OPEN_MPI, PMI, SLURM, NO_LAUNCHER } launcher;

static const struct {
  const char *name, *rank, *world_size, *local_rank, *job;
} variables[] = {
    [PADDLE] = {"paddle", "PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM", "PADDLE_RANK_IN_NODE",
                "PADDLE_JOB_ID"},
    [TORCHRUN] = {"torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "TORCHELASTIC_RUN_ID"},
    [OPEN_MPI] = {"mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                  "OMPI_COMM_WORLD_LOCAL_RANK", "PMIX_NAMESPACE"},
    [PMI] = {"mpiexec", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "PMI_JOBID"},
    [SLURM] = {"slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_JOB_ID"},
    [NO_LAUNCHER] = {.name = "slurm"}, /* such workers can only share an allocation */
};

enum {
  TORCH_DEFAULT_PORT = 29500,
  PORT_SHIFT = 1000,
  /* Below the frameworks' ports, and below those that the kernel hands to connections. */
  SLURM_FIRST_PORT = 20000,
  SLURM_PORTS = 9000,
};

/* The number of the step that srun started, or -1. A batch script has none, and the shell of salloc
 * has one of the numbers that Slurm reserves. */
static int64_t slurm_step(void) {
  const int64_t last_ordinary_step = 0xfffffff0;
  int64_t step = -1;
  rw_value value = rw_value_from_variable("SLURM_STEP_ID");
  return rw_value_integer(value, 0, last_ordinary_step, &step, NULL) == RW_OK ? step : -1;
}

static rw_launcher_place place_of(launcher which) {
  if (which == SLURM && slurm_step() < 0) {
    which = NO_LAUNCHER;
  }
  return (rw_launcher_place){
      .rank = rw_value_from_variable(variables[which].rank),
      .world_size = rw_value_from_variable(variables[which].world_size),
      .local_rank = rw_value_from_variable(variables[which].local_rank),
  };
}

static launcher find_launcher_from(launcher innermost) {
  for (launcher which = innermost; which < NO_LAUNCHER; which++) {
    rw_launcher_place place = place_of(which);
    if (place.rank.size == 0 || place.world_size.size == 0) {
      continue;
    }
    /* With --mpi=pmi2, srun repeats itself in PMI's variables, and its own say more. */
    rw_launcher_place slurm = place_of(SLURM);
    bool is_srun = which == PMI && place.local_rank.size == 0 &&
                   rw_value_equals(place.rank, slurm.rank) &&
                   rw_value_equals(place.world_size, slurm.world_size);
    return is_srun ? SLURM : which;
  }
  return NO_LAUNCHER;
}

static launcher find_launcher(void) { return find_launcher_from(PADDLE); }

rw_launcher_place rw_launcher_find_place(void) {
  launcher found = find_launcher();
  for (launcher which = PADDLE; found == NO_LAUNCHER && which < NO_LAUNCHER; which++) {
    rw_launcher_place place = place_of(which);
    if (place.rank.size > 0 || place.world_size.size > 0) {
      found = which;
    }
  }
  return place_of(found);
}

void rw_launcher_find_job(char job[RW_MAX_NAME + 1]) {
  launcher which = find_launcher();
  rw_value id = rw_value_from_variable(variables[which].job);
  job[0] = '\0';
  /* "none" is torchrun's word for no id. */
  if (id.size == 0 || (which == TORCHRUN && rw_value_is(id, "none"))) {
    return;
  }
  rw_scope_from_text(id.text, id.size, job);
  if (which == SLURM) {
    size_t used = strlen(job);
    (void)snprintf(job + used, RW_MAX_NAME + 1 - used, "-%" PRId64, slurm_step());
  }
}

static bool has_started(launcher which, int32_t world_size) {
  rw_launcher_place place = place_of(which);
  int64_t size = 0;
  return place.rank.size > 0 &&
         rw_value_integer(place.world_size, 1, INT32_MAX, &size, NULL) == RW_OK &&
         size == world_size;
}

/* The launcher that started all `world_size` workers. It may be an outer one, or none. */
static launcher find_job_launcher(int32_t world_size) {
  launcher which = find_launcher();
  /* Without a run id, torchrun's variables are often a script's copies of srun's or mpirun's. */
  bool copied = which == TORCHRUN && rw_value_from_variable(variables[which].job).size == 0;
  launcher outer = find_launcher_from(TORCHRUN + 1);
  if (copied && has_started(outer, world_size)) {
    return outer;
  }
  /* A launcher's processes may each spawn several workers. But a job may span several of srun's
   * steps, and a bare RANK proves no launcher. */
  return has_started(which, world_size) || !(copied || which == SLURM) ? which : NO_LAUNCHER;
}

static uint64_t launch_id(launcher which, bool any_host) {
  switch (which) {
    case PADDLE:
      return rw_launch_id_paddle(any_host);
    case TORCHRUN:
      return rw_launch_id_torchrun(any_host);
    case OPEN_MPI:
      return rw_launch_id_open_mpi();
    case PMI:
      return rw_launch_id_pmi();
    default:
      return rw_launch_id_slurm_job();
  }
}

rw_status rw_launcher_find_launch(int32_t world_size, bool any_host, rw_launch *launch,
                                  rw_error *error) {
  *launch = (rw_launch){0};
  rw_value given = rw_value_from_variable("RANKWIRE_LAUNCH");
  launch->given = given.size > 0;
  if (launch->given) {
    RW_TRY(rw_value_copy(given, launch->id, sizeof launch->id, error));
    return rw_scope_check("launch", launch->id, NULL) == RW_OK
               ? RW_OK
               : rw_value_refuse(given, "use only letters, digits, '.', '_' and '-'", error);
  }
  launcher which = find_job_launcher(world_size);
  uint64_t id = launch_id(which, any_host);
  launch->by_hand = which == NO_LAUNCHER;
  uint64_t master = launch->by_hand ? rw_launch_id_torch_master(any_host) : 0;
  /* The ids in one Slurm allocation share a prefix, by which a coordinator relates them. */
  char rest[24] = "";
  if (which == SLURM) {
    (void)snprintf(rest, sizeof rest, ".%" PRId64, slurm_step());
  } else if (master != 0) {
    (void)snprintf(rest, sizeof rest, "_%016" PRIx64, master);
  }
  if (id != 0) {
    (void)snprintf(launch->id, sizeof launch->id, "%s-%016" PRIx64 "%s", variables[which].name, id,
                   rest);
  } else if (master != 0) {
    (void)snprintf(launch->id, sizeof launch->id, "master-%016" PRIx64, master);
  }
  return RW_OK;
}

/* An operator puts the rank in a pod's environment. A program that spawns its own workers sets it
 * later, or passes it as an option. */
static bool was_started_with_rank(void) {
  FILE *initial = fopen("/proc/self/environ", "re");
  if (initial == NULL) {
    return false;
  }
  char *entry = NULL;
  size_t capacity = 0;
  bool found = false;
  while (!found && getdelim(&entry, &capacity, '\0', initial) > 0) {
    found = fnmatch("RANK=*", entry, 0) == 0 || fnmatch("RANKWIRE_RANK=*", entry, 0) == 0;
  }
  free(entry);
  (void)fclose(initial);
  return found;
}

bool rw_launcher_spans_hosts(int32_t world_size) {
  static const char *const local_sizes[] = {"PADDLE_LOCAL_SIZE", "LOCAL_WORLD_SIZE",
                                            "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"};
  launcher which = find_launcher();
  if (world_size == 1 || has_started(which, 1)) {
    return false;
  }
  int64_t count = 0;
  for (launcher each = which; each < SLURM; each++) {
    rw_value local_size = rw_value_from_variable(local_sizes[each]);
    if (has_started(each, world_size) &&
        rw_value_integer(local_size, 1, INT32_MAX, &count, NULL) == RW_OK && count > 0) {
      return count < world_size;
    }
  }
  if (has_started(SLURM, world_size)) {
    rw_value nodes = rw_value_from_variable("SLURM_STEP_NUM_NODES");
    return rw_value_integer(nodes, 1, INT32_MAX, &count, NULL) == RW_OK && count > 1;
  }
  return rw_value_from_variable("KUBERNETES_SERVICE_HOST").size > 0 && was_started_with_rank();
}

rw_status rw_slurm_first_node(rw_value nodes, char host[RW_MAX_NAME + 1], rw_error *error) {
  const char *end = nodes.text + nodes.size;
  size_t used = 0;
  for (const char *at = nodes.text; at < end && *at != ',';) {
    const char *piece = at;
    size_t size = 1;
    if (*at == '[') {
      size = strspn(++piece, "0123456789");
      at = piece + strspn(piece, "0123456789,-");
    }
    if (size == 0 || (piece != at && *at != ']') || *piece == ']' || used + size > RW_MAX_NAME) {
      used = 0;
      break;
    }
    memcpy(host + used, piece, size);
    used += size;
    at++;
  }
  host[used] = '\0';
  if (used == 0) {
    return rw_value_refuse(nodes, "expected a list such as node[01-04]; set RANKWIRE_MASTER",
                           error);
  }
  return RW_OK;
}

/* Under another launcher, only some ranks may be inside a step, so the step must not count. */
static rw_status master_from_slurm(bool in_step, rw_endpoint *master, rw_error *error) {
  rw_value nodes = rw_value_from_variable(in_step ? "SLURM_STEP_NODELIST" : "SLURM_JOB_NODELIST");
  if (nodes.size == 0) {
    return RW_OK;
  }
  char host[RW_MAX_NAME + 1];
  int64_t job = 0;
  RW_TRY(rw_slurm_first_node(nodes, host, error));
  RW_TRY(rw_endpoint_parse(nodes.source, host, RW_PORT_OPTIONAL, master, error));
  RW_TRY(rw_value_integer(rw_value_from_variable("SLURM_JOB_ID"), 0, UINT32_MAX, &job, error));
  /* Jobs and steps that share a node have numbers close together, and get different ports. */
  const int64_t ports_per_job = 37;
  int64_t offset = (job * ports_per_job) + (in_step ? slurm_step() : 0);
  master->port = (uint16_t)(SLURM_FIRST_PORT + (offset % SLURM_PORTS));
  return RW_OK;
}

rw_status rw_launcher_find_master(rw_endpoint *master, rw_error *error) {
  launcher which = find_launcher();
  rw_value torch = rw_value_from_variable("MASTER_ADDR");
  rw_value paddle = rw_value_from_variable("PADDLE_MASTER");
  int64_t port = 0;
  if (paddle.size > 0 && (which == PADDLE || torch.size == 0)) {
    RW_TRY(rw_value_endpoint(paddle, RW_PORT_REQUIRED, master, error));
    port = master->port;
  } else if (torch.size > 0) {
    RW_TRY(rw_value_endpoint(torch, RW_PORT_OPTIONAL, master, error));
    port = master->port != 0 ? master->port : TORCH_DEFAULT_PORT;
    RW_TRY(rw_value_integer(rw_value_from_variable("MASTER_PORT"), 1, UINT16_MAX, &port, error));
  } else {
    return master_from_slurm(which == SLURM, master, error);
  }
  /* The framework holds the port itself, and a second job often the next. */
  master->port =
      (uint16_t)(port + PORT_SHIFT <= UINT16_MAX ? port + PORT_SHIFT : port - PORT_SHIFT);
  return RW_OK;
}
