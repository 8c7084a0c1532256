/* Runs a coordinator as a standby, and as the leader whenever it wins the election in etcd. */
#pragma once

#include "coordinator/failover/etcd.h"
#include "coordinator/service/leader.h"

typedef struct rw_election {
  rw_coordinator *coordinator; /* a durable one */
  rw_etcd *etcd;
  const char *prefix;
  const char *name; /* of this coordinator, for the others' messages */
  uint64_t quota;   /* of etcd's database */
  /* Waits that long at most, and returns whether the process is to stop. */
  bool (*stops_within)(rw_time span);
} rw_election;

/* Returns once the process is to stop, as a standby. It fails only if the stored jobs cannot be
 * read. */
RW_MUST_USE rw_status rw_election_run(const rw_election *self, rw_error *error);
