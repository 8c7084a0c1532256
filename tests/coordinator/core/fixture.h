/* A durable job's state machine on simulated time, with a record of what it sent to each worker. */
#pragma once

#include "common/base/protobuf.h"
#include "coordinator/core/job.h"

typedef struct fake_worker {
  rw_job_stream stream;
  /* For its Hello. With a group and no name it is unnamed; with neither, named after its rank. */
  const char *group;
  const char *name;
  rw_rank rank;
  bool join_running;
  double heartbeat_timeout; /* 2 s if it is 0 */
  bool may_be_refused;
  rw_error refusal;
  rw_worker_row row;         /* its own, in the last table of the whole job */
  uint64_t group_generation; /* of the last table of its named group */
  bool silent;               /* fixture_run sends no heartbeat of its */
  bool unreachable;          /* its port does not answer */
  bool unread;
  bool probed;
  uint64_t beats;
  uint64_t counted; /* messages */
  uint64_t digest;  /* of their bytes */
  int32_t losses_heard;
  int32_t losses_at_failure; /* when its last request failed */
  int32_t failure;
  rw_error outcome; /* of its last request that was answered */
  uint64_t answers;
  const rankwire_v1_SnapshotVersion *version; /* the last that an answer had */
  char released[64];                          /* the ids in its Releases, as many as fit: "1 2 " */
  double timeout;
  double spacing;
} fake_worker;

typedef struct fixture {
  rw_job *job;
  rw_job_config config;
  fake_worker *workers; /* in the order of their Hellos, and so at first by rank */
  int32_t count;
  rw_time now;
  uint64_t deliveries;
  upb_Arena *arena;
  upb_StringView log[4096];
  size_t saves;
} fixture;

/* With its first generation formed. Free it with fixture_destroy. */
fixture *fixture_create(int32_t size);
/* One that nobody has joined, with room for `processes`. `elastic` is for its launcher too. */
fixture *fixture_create_empty(int32_t size, int32_t processes, bool elastic);
/* Likewise, in a rank 0 of that name. */
fixture *fixture_create_hosted(int32_t size, int32_t processes, const char *host_name);
void fixture_destroy(fixture *on);

/* Starts a process, which says Hello and asks to join. Returns its place in `workers`. */
int32_t fixture_start(fixture *on, fake_worker process);
/* Its Hello, on a new stream. */
void fixture_connect(fixture *on, int32_t worker);

rankwire_v1_FromWorker *fixture_message(fixture *on);
void fixture_send(fixture *on, rw_rank from, const rankwire_v1_FromWorker *message);
/* One tick, after which the probes under way end. */
void fixture_tick(fixture *on);
/* For that long, with every worker's heartbeats. The counter stands at `step`. */
void fixture_run(fixture *on, rw_time span, uint64_t step);

/* Returns the bytes that it took. */
size_t fixture_save(fixture *on, bool whole);
/* Replaces the job with one that is made from the log. */
rw_status fixture_restore(fixture *on, rw_error *error);
/* Saves, and goes on with a job that is made from the log. Every worker that had a stream resumes.
 */
void fixture_take_over(fixture *on);
