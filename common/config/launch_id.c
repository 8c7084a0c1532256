/* Hashes the variables that identify one launch of each launcher. */
#include "common/config/launch_id.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/config/setting_text.h"

/* FNV-1a, with a zero after each part. A part that is not set changes nothing. */
static uint64_t mix(uint64_t digest, rw_value part) {
  if (part.size == 0) {
    return digest;
  }
  digest = digest == 0 ? 0xcbf29ce484222325U : digest;
  for (size_t i = 0; i <= part.size; i++) {
    digest = (digest ^ (i < part.size ? (uint8_t)part.text[i] : 0U)) * 0x100000001b3U;
  }
  return digest;
}

static uint64_t mix_variable(uint64_t digest, const char *name) {
  return mix(digest, rw_value_from_variable(name));
}

/* Every host has the same loopback address, so the host's name stands in for that. */
static uint64_t mix_address(uint64_t digest, rw_value address, bool any_host) {
  rw_endpoint endpoint = {0};
  if (address.size == 0 || rw_value_endpoint(address, RW_PORT_OPTIONAL, &endpoint, NULL) != RW_OK) {
    return digest;
  }
  if (rw_endpoint_is_local(&endpoint)) {
    (void)gethostname(endpoint.host, sizeof endpoint.host - 1);
  }
  char port[8];
  (void)snprintf(port, sizeof port, "%d", endpoint.port);
  return mix(mix(digest, rw_value_of(NULL, any_host ? "" : endpoint.host)),
             rw_value_of(NULL, port));
}

uint64_t rw_launch_id_slurm_job(void) {
  uint64_t digest = mix_variable(0, "SLURM_JOB_ID");
  return digest == 0 ? 0 : mix_variable(digest, "SLURM_CLUSTER_NAME");
}

uint64_t rw_launch_id_paddle(bool any_host) {
  rw_value master = rw_value_or(rw_value_from_variable("PADDLE_MASTER_ENDPOINT"),
                                rw_value_from_variable("PADDLE_MASTER"));
  return mix_variable(mix_address(0, master, any_host), "PADDLE_JOB_ID");
}

/* torchrun makes a folder of a random name for each launch on a node, and in it one for each
 * restart: LOG_DIR/RUN_ID_RANDOM/attempt_N/LOCAL_RANK/error.json. */
static rw_value attempt_folder(void) {
  rw_value file = rw_value_from_variable("TORCHELASTIC_ERROR_FILE");
  const char *attempt = file.size == 0 ? NULL : strstr(file.text, "/attempt_");
  const char *end = attempt == NULL ? NULL : strchr(attempt + 1, '/');
  file.size = end == NULL ? 0 : (size_t)(end - file.text);
  return file;
}

static uint64_t mix_torch_master(uint64_t digest, bool any_host) {
  digest = mix_address(digest, rw_value_from_variable("MASTER_ADDR"), any_host);
  return mix_variable(digest, "MASTER_PORT");
}

/* With `any_host` the workers meet at this master, so it cannot tell two launches apart. */
uint64_t rw_launch_id_torch_master(bool any_host) {
  return any_host ? 0 : mix_torch_master(0, false);
}

uint64_t rw_launch_id_torchrun(bool any_host) {
  rw_value run_id = rw_value_from_variable("TORCHELASTIC_RUN_ID");
  rw_value local_size = rw_value_from_variable("LOCAL_WORLD_SIZE");
  bool one_node = rw_value_equals(local_size, rw_value_from_variable("WORLD_SIZE"));
  /* Nodes that share a run id, or meet at torchrun's master, may be in different allocations. */
  bool named = run_id.size > 0 && (any_host || !rw_value_is(run_id, "none"));
  uint64_t digest = one_node || !named ? rw_launch_id_slurm_job() : 0;
  digest = one_node ? mix(digest, attempt_folder()) : digest;
  return mix_torch_master(mix(digest, run_id), any_host);
}

uint64_t rw_launch_id_open_mpi(void) {
  return mix(0, rw_value_or(rw_value_from_variable("PMIX_NAMESPACE"),
                            rw_value_from_variable("OMPI_MCA_ess_base_jobid")));
}

/* MPICH's mpiexec puts no id in the environment. But its proxy on each host, which is at the other
 * end of PMI_FD, has mpiexec's address on its command line. */
static uint64_t mix_hydra_address(uint64_t digest) {
  static const char flag[] = "\0--control-port";
  int64_t descriptor = -1;
  struct ucred proxy;
  socklen_t size = sizeof proxy;
  if (rw_value_integer(rw_value_from_variable("PMI_FD"), 0, INT_MAX, &descriptor, NULL) != RW_OK ||
      getsockopt((int)descriptor, SOL_SOCKET, SO_PEERCRED, &proxy, &size) != 0) {
    return digest;
  }
  char path[32];
  (void)snprintf(path, sizeof path, "/proc/%d/cmdline", proxy.pid);
  char words[PATH_MAX + 1] = "";
  int file = open(path, O_RDONLY | O_CLOEXEC);
  ssize_t length = file < 0 ? -1 : read(file, words, sizeof words - 1);
  if (file >= 0) {
    close(file);
  }
  const char *found = length <= 0 ? NULL : memmem(words, (size_t)length, flag, sizeof flag);
  return found == NULL ? digest : mix_address(digest, rw_value_of("", found + sizeof flag), false);
}

uint64_t rw_launch_id_pmi(void) {
  uint64_t digest = mix_variable(rw_launch_id_slurm_job(), "PMI_JOBID");
  return mix_hydra_address(mix_variable(digest, "I_MPI_HYDRA_UUID"));
}
