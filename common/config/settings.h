/* The checked result of merging rw_options, RANKWIRE_ and launchers' variables, and defaults. */
#pragma once

#include <limits.h>
#include <net/if.h>
#include <rankwire/options.h>

#include "common/base/clock.h"
#include "common/config/launcher_variables.h"
#include "common/config/option_table.h"
#include "common/config/trust_domains.h"
#include "common/net/address.h"

/* The loopback port that `rankwire run` takes when it is free. */
enum { RW_DEFAULT_PORT = 29777, RW_MIN_SECRET = 32, RW_MAX_SECRET = 1024 };

#define RW_SETTING_FIELD(field, variable, type, ...) type field;

/* Plain data. An empty string or host means "not set". */
typedef struct rw_settings {
  char job[RW_MAX_NAME + 1];          /* from the option or RANKWIRE_JOB */
  char launcher_job[RW_MAX_NAME + 1]; /* the launcher's job and step id, made a valid job name */

  rw_endpoint listen;
  rw_endpoint advertise;
  char ifname[IF_NAMESIZE];
  bool grpc_only;

  /* Of these three, the one given as an option wins over the others' variables. */
  char secret[RW_MAX_SECRET + 1];
  char certs[PATH_MAX];
  bool insecure;

  rw_trust_domains trust_domains; /* accepted besides that of our own certificate */

  char progress_name[RW_MAX_NAME + 1];
  bool evict_stalled;
  rw_endpoint metrics;
  char audit_log[PATH_MAX];

  RW_NUMERIC_OPTIONS(RW_SETTING_FIELD)
  bool connect_timeout_given;
  /* How long to wait for a host that does not answer: `heartbeat_timeout` if the user has set that,
   * and else 30 s. An elastic job waits only for the heartbeat timeout, whatever this says. */
  rw_time outage_timeout;
} rw_settings;

typedef enum rw_discovery {
  RW_DISCOVER_ALONE,       /* a world of one, with no address given */
  RW_DISCOVER_MASTER,      /* rank 0 hosts the coordinator at `coordinators` */
  RW_DISCOVER_COORDINATOR, /* `coordinators` already run */
  RW_DISCOVER_TABLE,       /* `workers` */
} rw_discovery;

/* What only an agent needs: its name and rank in its job, and how it finds the others. */
typedef struct rw_placement {
  char name[RW_MAX_NAME + 1];
  char group[RW_MAX_GROUP_NAME + 1]; /* or empty */
  bool unnamed; /* `name` is provisional, and the coordinator chooses one after the group */
  rw_rank rank; /* RW_NO_RANK for a newcomer to a named group that was given none */
  int32_t world_size;
  rw_rank local_rank; /* RW_NO_RANK if it is not set */
  rw_rank gpu;        /* the same, unless Paddle's launcher has named one */
  bool join_running;
  bool spans_hosts; /* known only where rank 0 hosts the coordinator */
  rw_launch launch; /* none with a table */
  rw_discovery discovery;
  rw_endpoints coordinators;      /* one, unless there are standbys; none with a table */
  const rw_worker_table *workers; /* borrowed from the options */
} rw_placement;

/* A copy of `options`, which may be NULL or from an older header, with every field of today's. */
RW_MUST_USE rw_status rw_options_complete(const rw_options *options, rw_options *complete,
                                          rw_error *error);

/* Also applies RANKWIRE_LOG, and warns of unknown variables. Reads no file and resolves no name. */
RW_MUST_USE rw_status rw_settings_resolve(const rw_options *options, rw_settings *settings,
                                          rw_error *error);

/* Fails if a worker with these complete options would have `evict_stalled` and no stall timeout.
 * Only a worker needs both: a launcher may have the one, and its program set the other. */
RW_MUST_USE rw_status rw_options_check_eviction(const rw_options *options, rw_error *error);

/* Wipes the secret from a copy of the settings that is no longer needed. */
void rw_settings_cleanse(rw_settings *settings);

/* Trims, checks and copies a secret from `source`. NULL or blank text gives an empty one. */
RW_MUST_USE rw_status rw_secret_accept(const char *source, const char *text,
                                       char secret[RW_MAX_SECRET + 1], rw_error *error);

/* With `options->workers`, the table gives the world size, and the name or the rank gives the
 * other. */
RW_MUST_USE rw_status rw_placement_resolve(const rw_options *options, rw_placement *placement,
                                           rw_error *error);
