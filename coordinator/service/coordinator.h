/* The coordinator of one job or of many: a gRPC service around the state machine of core/job.h. */
#pragma once

#include "common/membership/silence.h"
#include "common/runtime/runtime.h"
#include "server/quota.h"

typedef struct rw_coordinator rw_coordinator;
typedef struct rw_listener rw_listener;

typedef struct rw_coordinator_options {
  int32_t world_size;
  /* Rank 0 hosts it, so it ends with the job. Otherwise a job that has ended can start again. */
  bool in_rank_zero;
  const char *host_name; /* with that, rank 0's name */
  /* The workers, if the job starts from a table; else NULL. */
  const rw_worker_table *workers;
  /* A worker that is lost before the first generation will be replaced, so the join goes on. */
  bool elastic;
  /* The job goes on without a lost worker, so a host that does not answer gets only the heartbeat
   * timeout. */
  bool launcher_is_elastic;
  bool in_launcher; /* which a scheduler would suspend together with the workers */
  /* Workers that name another launch are refused. NULL or empty if it is not known. */
  const char *launch;
} rw_coordinator_options;

/* Serves the job of `runtime`, which must outlive it. Free it with rw_coordinator_destroy. */
RW_MUST_USE rw_status rw_coordinator_create(rw_runtime *runtime,
                                            const rw_coordinator_options *options,
                                            rw_coordinator **coordinator, rw_error *error);

typedef struct rw_tenant_quotas {
  char name[RW_MAX_NAME + 1];
  rw_quotas quotas;
} rw_tenant_quotas;

typedef struct rw_tenancy {
  rw_quotas defaults; /* for a tenant that is not listed */
  rw_tenant_quotas *tenants;
  size_t tenant_count;
  int connections;     /* 0 for as many as there are descriptors */
  rw_time keep_ended;  /* how long the status of a job that has ended is kept */
  uint64_t etcd_quota; /* the limit on etcd's database, for a durable coordinator */
} rw_tenancy;

/* Serves any job of any tenant, from its first worker's arrival. `runtime` and `tenancy` must
 * outlive it. Of the functions below it takes only listen, stop and destroy. */
rw_coordinator *rw_coordinator_create_shared(rw_runtime *runtime, const rw_tenancy *tenancy);

/* Listens on a port of its own. Port 0 takes any, and `address` then gets it. RW_ALREADY_EXISTS
 * if the port is taken; another may then be tried. */
RW_MUST_USE rw_status rw_coordinator_listen(rw_coordinator *coordinator, rw_address *address,
                                            rw_error *error);

/* Its own listener, for a service that shares the port. Route it before rw_coordinator_listen. */
rw_listener *rw_coordinator_listener(rw_coordinator *coordinator);

/* Instead shares a worker's listener, which must not have started, and must stop before this
 * coordinator is destroyed. */
void rw_coordinator_attach(rw_coordinator *coordinator, rw_listener *listener);

/* The launcher's proof that the process it started as `rank` has ended; `how` is "exited with
 * status 3" or the like. That worker is LOST, unless it had COMPLETED. It is
 * found by the name that it joined with, whatever its rank is by now, and so is its replacement. */
void rw_coordinator_exited(rw_coordinator *coordinator, rw_rank rank, const char *how);

/* The launcher has no process of this rank left, and will start none. A regroup or a join that
 * needs one then fails. Repeat this call, since workers can begin another run of the job. */
void rw_coordinator_abandon(rw_coordinator *coordinator, rw_rank rank);

/* Starts the job afresh, with a new instance and an empty store. Workers of the old one are
 * refused. */
void rw_coordinator_restart(rw_coordinator *coordinator);

/* Whether the job has formed, and every member of its latest generation is COMPLETED or LOST. No
 * replacement can then be let in. */
bool rw_coordinator_has_ended(rw_coordinator *coordinator);
/* Whether it has ended, and the last member to go is COMPLETED. */
bool rw_coordinator_has_completed(rw_coordinator *coordinator);

/* True from that worker's loss until a replacement has joined. */
bool rw_coordinator_is_lost(rw_coordinator *coordinator, rw_rank started_as);
/* Whether that worker is COMPLETED. False for a replacement that gave up before it got a rank. */
bool rw_coordinator_is_completed(rw_coordinator *coordinator, rw_rank started_as);

/* Turns `elastic` off, so that the next loss fails a join that is still under way. */
void rw_coordinator_expect_no_replacement(rw_coordinator *coordinator);

/* The rank that the first worker to be LOST was started as, or RW_NO_RANK. Others often fail
 * because of it, and exit before it does. */
rw_rank rw_coordinator_first_lost(rw_coordinator *coordinator);
/* The job's timeouts, which are 0 until a worker has joined. */
rw_silence_limits rw_coordinator_limits(rw_coordinator *coordinator);

/* Waits, for the close wait at most, until the workers have read what they were sent. */
void rw_coordinator_drain(rw_coordinator *coordinator);

/* Ends the streams, so that a listener that it shares need not wait for them. */
void rw_coordinator_stop(rw_coordinator *coordinator);

void rw_coordinator_destroy(rw_coordinator *coordinator);
