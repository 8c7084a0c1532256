/* A worker's rank, job, launch and master, from the variables of other projects' launchers. */
#pragma once

#include "common/config/setting_text.h"

typedef struct rw_launcher_place {
  rw_value rank;
  rw_value world_size;
  rw_value local_rank;
} rw_launcher_place;

/* All from the innermost launcher that gives both a rank and a world size. Where none does, a rank
 * or a world size may be set alone. */
rw_launcher_place rw_launcher_find_place(void);

/* That launcher's id of the job, as a valid job name, or empty. */
void rw_launcher_find_job(char job[RW_MAX_NAME + 1]);

/* Identifies the workers that were started together, whatever their job is called. */
typedef struct rw_launch {
  char id[RW_MAX_NAME + 1]; /* empty if it is unknown */
  bool given;               /* `id` is RANKWIRE_LAUNCH */
  bool by_hand; /* no launcher started the job: `id` is from the allocation and MASTER_ADDR */
} rw_launch;

/* RANKWIRE_LAUNCH, or the launch of the innermost launcher of a job of `world_size` workers.
 * With `any_host`, the host of the launcher's master does not count: nodes may spell it
 * differently, and it says nothing new where the workers meet on that host. */
RW_MUST_USE rw_status rw_launcher_find_launch(int32_t world_size, bool any_host, rw_launch *launch,
                                              rw_error *error);

/* An address for the coordinator, derived from a framework's own or from Slurm's nodes. `master`
 * is left alone if there is none. */
RW_MUST_USE rw_status rw_launcher_find_master(rw_endpoint *master, rw_error *error);

/* Whether the launcher or the cluster's operator shows that the job has workers on other hosts. */
bool rw_launcher_spans_hosts(int32_t world_size);

/* The first host of a compressed list such as "gpu[07-09,12],login". */
RW_MUST_USE rw_status rw_slurm_first_node(rw_value nodes, char host[RW_MAX_NAME + 1],
                                          rw_error *error);
