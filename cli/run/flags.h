/* The flags of `rankwire run`, as text, and the steps that make the launcher's options of them. */
#pragma once

#include "common/config/setting_text.h"
#include "launcher/launcher.h"

/* X(id, name, takes a value). Each may be spelt with underscores too. */
#define RW_RUN_OWN_FLAGS(X)               \
  X(ELASTIC, "elastic", false)            \
  X(MASTER, "master", true)               \
  X(GROUP, "group", true)                 \
  X(SPARES, "spares", true)               \
  X(COORDINATOR, "coordinator", true)     \
  X(STALL_TIMEOUT, "stall-timeout", true) \
  X(EVICT_STALLED, "evict-stalled", false)

/* For these, torchrun also reads the variable PET_<id>. */
#define RW_RUN_TORCHRUN_FLAGS(X)                                \
  X(NNODES, "nnodes", true)                                     \
  X(NODE_RANK, "node-rank", true)                               \
  X(MAX_RESTARTS, "max-restarts", true)                         \
  X(LOG_DIR, "log-dir", true)                                   \
  X(SHUTDOWN_TIMEOUT, "shutdown-timeout", true)                 \
  X(NPROC_PER_NODE, "nproc-per-node", true)                     \
  X(MASTER_ADDR, "master-addr", true)                           \
  X(MASTER_PORT, "master-port", true)                           \
  X(LOCAL_ADDR, "local-addr", true)                             \
  X(RDZV_BACKEND, "rdzv-backend", true)                         \
  X(RDZV_ENDPOINT, "rdzv-endpoint", true)                       \
  X(RDZV_ID, "rdzv-id", true)                                   \
  X(RDZV_CONF, "rdzv-conf", true)                               \
  X(STANDALONE, "standalone", false)                            \
  X(MODULE, "module", false)                                    \
  X(NO_PYTHON, "no-python", false)                              \
  X(RUN_PATH, "run-path", false)                                \
  X(ROLE, "role", true)                                         \
  X(REDIRECTS, "redirects", true)                               \
  X(TEE, "tee", true)                                           \
  X(LOCAL_RANKS_FILTER, "local-ranks-filter", true)             \
  X(SIGNALS_TO_HANDLE, "signals-to-handle", true)               \
  X(MONITOR_INTERVAL, "monitor-interval", true)                 \
  X(EXIT_BARRIER_TIMEOUT, "exit-barrier-timeout", true)         \
  X(START_METHOD, "start-method", true)                         \
  X(EVENT_LOG_HANDLER, "event-log-handler", true)               \
  X(LOG_LINE_PREFIX_TEMPLATE, "log-line-prefix-template", true) \
  X(DUPLICATE_STDOUT_FILTERS, "duplicate-stdout-filters", true) \
  X(DUPLICATE_STDERR_FILTERS, "duplicate-stderr-filters", true) \
  X(LOGS_SPECS, "logs-specs", true)                             \
  X(NUMA_BINDING, "numa-binding", true)                         \
  X(VIRTUAL_LOCAL_RANK, "virtual-local-rank", false)            \
  X(PRINT_COMPLETION, "print-completion", true)

#define RW_RUN_ID(id, ...) RW_RUN_##id,
typedef enum rw_run_flag {
  RW_RUN_OWN_FLAGS(RW_RUN_ID) RW_RUN_TORCHRUN_FLAGS(RW_RUN_ID) RW_RUN_FLAG_COUNT
} rw_run_flag;

typedef struct rw_run_flags {
  rw_value given[RW_RUN_FLAG_COUNT]; /* terminated; "1" for a flag that takes no value */
  bool as_torchrun; /* there is neither -n nor --group, so torchrun's variables and defaults hold */
} rw_run_flags;

/* All these functions exit for wrong usage. */

/* Fills in the shared flags, -n and --group of `options`. The program starts at `optind`. */
rw_run_flags rw_run_flags_read(int argc, char **argv, const char *help, rw_run_options *options);

/* Each returns `fallback` if the value is not set. */
int32_t rw_run_number(rw_value value, long min, long max, int32_t fallback);
double rw_run_seconds(rw_value value, bool may_be_zero, double fallback);
_Noreturn void rw_run_refuse(rw_value value, const char *advice);

/* Applies the flags that only torchrun has. The caller frees `options->hidden_streams`. */
void rw_run_apply_torchrun(const rw_run_flags *flags, rw_run_options *options);

/* `words`, after a Python interpreter if they name a script or a module. Release it with free(). */
char **rw_run_program(const rw_run_flags *flags, char **words, size_t count);
