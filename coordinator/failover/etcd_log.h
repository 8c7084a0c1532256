/* The log of the coordinator's batches in etcd, as one term reads and extends it. */
#pragma once

#include "coordinator/failover/term.h"
#include "coordinator/service/leader.h"

/* The value of the key "head": three decimal numbers. */
typedef struct rw_log_head {
  uint64_t first; /* the chunks from here to before `end` are committed */
  uint64_t end;
  uint64_t history; /* about the bytes that were written since etcd was last compacted */
} rw_log_head;

/* Start from {etcd, prefix, term, quota}. */
typedef struct rw_etcd_log {
  rw_etcd *etcd;
  const char *prefix;
  rw_term *term;
  uint64_t quota; /* of etcd's database */

  rw_log_head head;
  char stored_head[64]; /* empty while there is none */
  uint64_t first_size;  /* of the first batch, which has everything */
  uint64_t later_cost;  /* of those after it */
  size_t chunk_size;
  int64_t shared_at; /* for rw_compact_if_ours */
  bool warned;       /* that compaction has failed */
} rw_etcd_log;

/* Hands every committed batch to the coordinator. RW_DATA_LOSS if one is damaged. */
RW_MUST_USE rw_status rw_etcd_log_replay(rw_etcd_log *log, rw_coordinator *coordinator,
                                         rw_error *error);

/* Whether the next batch is to have everything, and so replace the log. */
bool rw_etcd_log_wants_whole(const rw_etcd_log *log);

/* Success also proves that the term still lasted, for an empty batch too. After a failure the batch
 * may or may not be committed, and the term must end. */
RW_MUST_USE rw_status rw_etcd_log_commit(rw_etcd_log *log, rw_bytes batch, bool whole,
                                         rw_error *error);
