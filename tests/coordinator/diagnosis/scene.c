#include "tests/coordinator/diagnosis/scene.h"

#include <criterion/criterion.h>
#include <stdio.h>

#include "common/base/memory.h"

static rw_request_need find_request(const void *context RW_UNUSED, int32_t worker RW_UNUSED,
                                    uint64_t request, uintptr_t *key) {
  static const rw_request_need needs[] = {[BARRIER] = RW_NEEDS_ALL_NOW,
                                          [OTHER_BARRIER] = RW_NEEDS_ALL_NOW,
                                          [SHUTDOWN] = RW_NEEDS_ALL_LATER,
                                          [STORE_GET] = RW_NEEDS_ANYONE,
                                          [ANSWERED] = RW_REQUEST_IS_OVER};
  *key = request;
  return needs[request];
}

static bool lacks(const void *context, uintptr_t key, int32_t worker) {
  const rw_report *report = ((const scene *)context)->reports[worker];
  bool arrived = false;
  for (size_t i = 0; i < report->wait_count; i++) {
    arrived |= report->waits[i].request == key;
  }
  return !arrived;
}

scene *scene_create(int32_t size) {
  scene *job = RW_NEW(scene);
  job->input = (rw_diagnosis_input){gpr_zalloc((size_t)size * sizeof(rw_diagnosed_worker)),
                                    size,
                                    NOW,
                                    .stall_timeout = RW_NEVER,
                                    .find_request = find_request,
                                    .lacks = lacks,
                                    .context = job};
  job->reports = (rw_report **)gpr_zalloc((size_t)size * sizeof(rw_report *));
  for (int32_t i = 0; i < size; i++) {
    rw_report *report =
        gpr_zalloc(sizeof(rw_report) + (RW_MAX_REPORTED_WAITS * sizeof(rw_reported_wait)));
    *report = (rw_report){NOW, 60 * RW_SECOND, 60 * RW_SECOND, RW_SECOND / 10,
                          .groups = gpr_zalloc(4 * sizeof(rw_reported_group))};
    job->reports[i] = report;
    job->input.workers[i] = (rw_diagnosed_worker){report, "guest", i, .progress_age = -1};
  }
  return job;
}

void scene_destroy(scene *job) {
  for (int32_t i = 0; i < job->input.count; i++) {
    free(job->reports[i]->groups);
    free(job->reports[i]);
  }
  free((void *)job->reports);
  free(job->input.workers);
  free(job);
}

static rw_reported_wait *add_wait(scene *job, int32_t worker, rankwire_v1_Wait_Kind kind,
                                  const char *operation, double seconds) {
  rw_report *report = job->reports[worker];
  cr_assert_lt(report->wait_count, RW_MAX_REPORTED_WAITS);
  rw_reported_wait *wait = &report->waits[report->wait_count++];
  *wait = (rw_reported_wait){kind, rankwire_v1_Wait_MAIN, .since = NOW - rw_span(seconds),
                             .deadline = RW_NEVER};
  rw_text_copy(wait->operation, sizeof wait->operation, operation);
  return wait;
}

rw_reported_wait *in_request(scene *job, int32_t worker, uint64_t request, double seconds) {
  static const char *const names[] = {"",         "barrier",   "all_gather",
                                      "shutdown", "store.get", "store"};
  rw_reported_wait *wait = add_wait(job, worker, rankwire_v1_Wait_REQUEST, names[request], seconds);
  wait->request = request;
  return wait;
}

rw_reported_wait *in_call(scene *job, int32_t worker, int32_t callee, double seconds) {
  rw_reported_wait *wait = add_wait(job, worker, rankwire_v1_Wait_CALL, "call", seconds);
  rw_text_copy(wait->subject, sizeof wait->subject, "f");
  wait->peer = callee;
  return wait;
}

void has_entered(scene *job, int32_t worker, uint64_t group, uint64_t count) {
  rw_report *report = job->reports[worker];
  cr_assert_lt(report->group_count, 4);
  report->groups[report->group_count++] = (rw_reported_group){group, worker, count};
}

rw_reported_wait *in_collective(scene *job, int32_t worker, uint64_t group, uint64_t sequence,
                                double seconds) {
  rw_reported_wait *wait =
      add_wait(job, worker, rankwire_v1_Wait_COLLECTIVE, "all_reduce", seconds);
  has_entered(job, worker, group, sequence);
  wait->group = group;
  wait->sequence = sequence;
  return wait;
}

const char *verdict(scene *job) {
  for (int32_t i = 0; i < job->input.count; i++) {
    rw_diagnosed_worker *worker = &job->input.workers[i];
    *worker = (rw_diagnosed_worker){worker->report,
                                    worker->name,
                                    worker->rank,
                                    worker->cohort,
                                    .progress_age = worker->progress_age,
                                    .held_up_at = worker->held_up_at};
  }
  job->diagnosis = (rw_diagnosis){0};
  rw_find_culprits(&job->input, &job->diagnosis);
  rw_find_stragglers(&job->input, &job->diagnosis);
  return job->diagnosis.verdicts[0].text;
}

static const char *list(const scene *job, size_t flag) {
  static char text[256];
  size_t used = 0;
  text[0] = '\0';
  for (int32_t i = 0; i < job->input.count && used < sizeof text - 16; i++) {
    if (*(const bool *)((const char *)&job->input.workers[i] + flag)) {
      used += (size_t)snprintf(text + used, sizeof text - used, "%s%d", used > 0 ? " " : "", i);
    }
  }
  return text;
}

const char *blocking(const scene *job) {
  return list(job, offsetof(rw_diagnosed_worker, blocking));
}

const char *evicted(const scene *job) { return list(job, offsetof(rw_diagnosed_worker, to_evict)); }

const char *slow(const scene *job) { return list(job, offsetof(rw_diagnosed_worker, slow)); }
