/* A durable job's state machine, whose workers are only what it has sent to each. */
#pragma once

#include "common/base/message.h"
#include "coordinator/core/job.h"

typedef struct actor {
  rw_job_stream line;
  uint64_t counted; /* messages */
  uint64_t digest;  /* of their bytes */
  int32_t losses_heard;
  int32_t losses_at_failure; /* when its last request failed */
  int32_t failure;
  double timeout;
  double spacing;
} actor;

typedef struct stage {
  rw_job *job;
  rw_job_config config;
  actor *actors;
  rw_time now;
  uint64_t deliveries;
  upb_Arena *arena;
  upb_StringView log[4096];
  size_t saves;
} stage;

/* With its first generation formed. Free it with stage_destroy. */
stage *stage_create(int32_t size);
void stage_destroy(stage *on);

rankwire_v1_FromWorker *stage_message(stage *on);
void stage_send(stage *on, rw_rank from, const rankwire_v1_FromWorker *message);
/* For that long, with every worker's heartbeats. The counter stands at `step`. */
void stage_run(stage *on, rw_time span, uint64_t step);

/* Returns the bytes that it took. */
size_t stage_save(stage *on, bool whole);
/* Saves, and goes on with a job that is made from the log. Every worker that is not lost resumes.
 */
void stage_take_over(stage *on);
