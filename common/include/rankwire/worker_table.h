/* The workers of a job. */
#ifndef RANKWIRE_WORKER_TABLE_H
#define RANKWIRE_WORKER_TABLE_H

#include <rankwire/error.h>
#include <rankwire/identity.h>

enum { RW_MAX_WORLD = 1048576, RW_IP_SIZE = 46, RW_MAX_GROUP_NAME = 63 };

typedef enum rw_worker_state {
  RW_UNINITED = 0,  /* expected, and not joined yet */
  RW_RUNNING = 1,   /* joined, and its heartbeats arrive */
  RW_STALLED = 2,   /* alive, but its progress counter has stopped */
  RW_COMPLETED = 3, /* left in good order */
  RW_LOST = 4,      /* its process is gone, or it was silent for the heartbeat timeout */
} rw_worker_state;

/* A copy of one row: it does not follow later changes. */
typedef struct rw_worker_info {
  char name[RW_MAX_NAME + 1];
  rw_rank rank;
  char ip[RW_IP_SIZE];
  uint16_t port;
  rw_worker_state state;
} rw_worker_info;

/* Safe from any thread. Look-ups take constant time. */
typedef struct rw_worker_table rw_worker_table;

/* An empty table, for a job without a coordinator. Free it with rw_worker_table_destroy. */
RW_API RW_MUST_USE rw_worker_table *rw_worker_table_create(void);
RW_API void rw_worker_table_destroy(rw_worker_table *table);

/* Adds a worker that listens at `address`: "host:port" or "[v6]:port". A host name is resolved
 * now. Workers may be added in any order; a complete table has the ranks 0 to size - 1. */
RW_API RW_MUST_USE rw_status rw_worker_table_add(rw_worker_table *table, const char *name,
                                                 rw_rank rank, const char *address,
                                                 rw_error *error);

RW_API size_t rw_worker_table_size(const rw_worker_table *table);
RW_API RW_MUST_USE rw_status rw_worker_table_by_name(const rw_worker_table *table, const char *name,
                                                     rw_worker_info *info, rw_error *error);
RW_API RW_MUST_USE rw_status rw_worker_table_by_rank(const rw_worker_table *table, rw_rank rank,
                                                     rw_worker_info *info, rw_error *error);
/* The worker whose agent owns the table. */
RW_API RW_MUST_USE rw_status rw_worker_table_current(const rw_worker_table *table,
                                                     rw_worker_info *info, rw_error *error);
/* Copies the first `capacity` workers, in rank order and as of one instant. Returns how many the
 * table holds. */
RW_API size_t rw_worker_table_all(const rw_worker_table *table, rw_worker_info *infos,
                                  size_t capacity);

/* Copies the first `capacity` workers of a named group, and returns how many it has: those of its
 * generation in the order of their ranks there, each replaced by its replacement once that has
 * joined, and then those that have joined since. */
RW_API size_t rw_worker_table_group(const rw_worker_table *table, const char *group,
                                    rw_worker_info *infos, size_t capacity);
/* Copies the name of a worker's group, which is empty if it has none. */
RW_API RW_MUST_USE rw_status rw_worker_table_group_of(const rw_worker_table *table,
                                                      const char *worker,
                                                      char group[RW_MAX_GROUP_NAME + 1],
                                                      rw_error *error);

/* "RUNNING", "LOST" and so on. Never NULL. */
RW_API const char *rw_worker_state_name(rw_worker_state state);

#endif
