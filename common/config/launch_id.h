/* For each launcher, what all the processes of one launch have in common and other launches do not.
 * Each function returns a digest of that, or 0 if the launcher has given nothing to go by. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* `any_host` is that of rw_launcher_find_launch. */
uint64_t rw_launch_id_paddle(bool any_host);
uint64_t rw_launch_id_torchrun(bool any_host);
uint64_t rw_launch_id_torch_master(bool any_host);
uint64_t rw_launch_id_open_mpi(void);
uint64_t rw_launch_id_pmi(void);
uint64_t rw_launch_id_slurm_job(void);
