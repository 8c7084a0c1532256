/* A job as the diagnosis sees it, made up by a test. */
#pragma once

#include "coordinator/diagnosis/diagnosis.h"

#define NOW (1000 * RW_SECOND)

/* A request's number says what it is. Those with one number wait for the same thing. */
enum { BARRIER = 1, OTHER_BARRIER, SHUTDOWN, STORE_GET, ANSWERED };

typedef struct scene {
  rw_diagnosis_input input;
  rw_report **reports;
  rw_diagnosis diagnosis;
} scene;

/* Workers with steps of 0.1 s that wait for nothing, and have been idle for a minute. */
scene *scene_create(int32_t size);
void scene_destroy(scene *job);

/* Each adds a wait of the main thread, which the test may then change. */
rw_reported_wait *in_request(scene *job, int32_t worker, uint64_t request, double seconds);
rw_reported_wait *in_call(scene *job, int32_t worker, int32_t callee, double seconds);
/* It has joined the group, and entered that many collectives. */
rw_reported_wait *in_collective(scene *job, int32_t worker, uint64_t group, uint64_t sequence,
                                double seconds);
void has_entered(scene *job, int32_t worker, uint64_t group, uint64_t count);

/* Diagnoses the job afresh, and returns the first verdict or "". */
const char *verdict(scene *job);
/* As in "1 2", of the last diagnosis. */
const char *blocking(const scene *job);
const char *evicted(const scene *job);
const char *slow(const scene *job);
