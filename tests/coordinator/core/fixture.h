/* A durable job's state machine on simulated time, with a record of what it sent to each worker. */
#pragma once

#include "common/base/protobuf.h"
#include "coordinator/core/job.h"

typedef struct fake_worker {
  rw_job_stream stream;
  bool silent;      /* fixture_run sends no heartbeat of its */
  bool unreachable; /* its port does not answer */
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
  fake_worker *workers;
  rw_time now;
  uint64_t deliveries;
  upb_Arena *arena;
  upb_StringView log[4096];
  size_t saves;
} fixture;

/* With its first generation formed. Free it with fixture_destroy. */
fixture *fixture_create(int32_t size);
void fixture_destroy(fixture *on);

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
/* Saves, and goes on with a job that is made from the log. Every worker that is not lost resumes.
 */
void fixture_take_over(fixture *on);
