/* Which releases a job admits, in the cases that real workers cannot easily bring about. */
#include <criterion/criterion.h>

#include "common/base/memory.h"
#include "common/base/protobuf.h"
#include "common/membership/features.h"
#include "coordinator/core/persistence.h"

static const char *const names[] = {"w0", "w1"};

static upb_Arena *arena;
static rw_job_config config;
static rw_job *job;
static rw_job_stream streams[8];
static size_t stream_count;
static uint64_t group; /* that each Hello gives */

static void on_send(void *context, rw_job_stream *stream, rw_buffer *message) {
  (void)context;
  (void)stream;
  (void)message;
}

static void on_hang_up(void *context, rw_job_stream *stream) {
  (void)context;
  (void)stream;
}

static void create_job(void) {
  job = rw_job_create(&config, &(rw_job_output){on_send, .hang_up = on_hang_up});
}

static void set_up(void) {
  rw_quotas quotas = rw_quotas_default();
  arena = rw_arena_create();
  config = (rw_job_config){.world_size = 2, .usage = rw_usage_create("tenant", &quotas)};
}

static void tear_down(void) {
  rw_job_destroy(job);
  rw_usage_unref(config.usage);
  upb_Arena_Free(arena);
}

TestSuite(releases, .init = set_up, .fini = tear_down);

/* Sends a Hello on a new stream. RW_OK if it is welcomed. */
static rw_status say_hello(rw_rank rank, uint64_t incarnation, uint64_t features) {
  rankwire_v1_FromWorker *message = rankwire_v1_FromWorker_new(arena);
  rankwire_v1_Hello *hello = rankwire_v1_FromWorker_mutable_hello(message, arena);
  rankwire_v1_Worker *row = rankwire_v1_Hello_mutable_worker(hello, arena);
  rankwire_v1_Worker_set_name(row, rw_view(names[rank]));
  rankwire_v1_Worker_set_rank(row, rank);
  rankwire_v1_Worker_set_ip(row, rw_view("192.0.2.1"));
  rankwire_v1_Worker_set_port(row, 9000 + (uint32_t)rank);
  rankwire_v1_Worker_set_incarnation(row, incarnation);
  rankwire_v1_Hello_set_world_size(hello, config.world_size);
  rankwire_v1_Hello_set_heartbeat_timeout(hello, 2);
  rankwire_v1_Hello_set_features(hello, features);
  rankwire_v1_Hello_set_group(hello, group);
  rw_job_stream *stream = &streams[stream_count++];
  rw_job_receive(job, stream, message, 1);
  return stream->outcome;
}

/* The job, as a coordinator of today or of the first release saves it. */
static const rankwire_storage_Job *save(bool with_release) {
  rankwire_storage_Job *saved = rankwire_storage_Job_new(arena);
  rw_job_save(job, false, saved, arena);
  rw_job_committed(job);
  if (!with_release) {
    rankwire_storage_Job_clear_version(saved);
    rankwire_storage_Job_clear_features(saved);
  }
  size_t size = 0;
  const char *bytes = rankwire_storage_Job_serialize(saved, arena, &size);
  return rankwire_storage_Job_parse(bytes, size, arena);
}

static void take_over(const rankwire_storage_Job *const *saves, size_t count) {
  rw_job_destroy(job);
  create_job();
  rw_error error;
  for (size_t i = 0; i < count; i++) {
    cr_assert_eq(rw_job_restore(job, saves[i], &error), RW_OK, "%s", error.message);
  }
  cr_assert_eq(rw_job_resume(job, &error), RW_OK, "%s", error.message);
}

Test(releases, a_job_that_starts_from_a_table_takes_one_release) {
  rw_worker_table *table = rw_worker_table_create();
  cr_assert_eq(rw_worker_table_add(table, names[0], 0, "192.0.2.1:9000", NULL), RW_OK);
  cr_assert_eq(rw_worker_table_add(table, names[1], 1, "192.0.2.1:9001", NULL), RW_OK);
  config.workers = table;
  create_job();
  cr_assert_eq(say_hello(0, 1, RW_FEATURES), RW_OK);
  cr_assert_eq(say_hello(1, 2, 0), RW_INVALID_ARGUMENT);
  cr_assert_eq(say_hello(1, 3, RW_FEATURES_JOB_WIDE), RW_OK);
  rw_worker_table_destroy(table);
}

Test(releases, a_worker_that_is_gone_does_not_bind_those_that_come_after_it) {
  config.elastic = true;
  create_job();
  cr_assert_eq(say_hello(0, 1, 0), RW_OK);
  rw_job_exited(job, 0, "ended");
  cr_assert_eq(say_hello(0, 2, RW_FEATURES), RW_OK);
  cr_assert_eq(say_hello(1, 3, 0), RW_INVALID_ARGUMENT);
}

Test(releases, a_job_that_the_first_release_saved_is_of_that_release) {
  config.durable = true;
  create_job();
  cr_assert(say_hello(0, 1, RW_FEATURES) == RW_OK && say_hello(1, 2, RW_FEATURES) == RW_OK);
  const rankwire_storage_Job *saves[] = {save(false)};
  take_over(saves, RW_COUNT(saves));
  cr_assert_eq(say_hello(0, 1, RW_FEATURES), RW_INVALID_ARGUMENT);
  cr_assert_eq(say_hello(1, 2, 0), RW_OK);
}

Test(releases, workers_that_were_welcomed_outlive_a_snapshot_without_their_release) {
  config.durable = true;
  create_job();
  cr_assert(say_hello(0, 1, RW_FEATURES) == RW_OK && say_hello(1, 2, RW_FEATURES) == RW_OK);
  const rankwire_storage_Job *saves[] = {save(false)};
  take_over(saves, RW_COUNT(saves));
  group = 7;
  cr_assert_eq(say_hello(0, 1, RW_FEATURES), RW_OK);
  cr_assert_eq(say_hello(1, 2, 0), RW_INVALID_ARGUMENT);
  cr_assert_eq(say_hello(1, 2, RW_FEATURES), RW_OK);
}

Test(releases, a_later_save_without_a_release_keeps_the_earlier_one) {
  config.durable = true;
  create_job();
  cr_assert_eq(say_hello(0, 1, RW_FEATURES), RW_OK);
  const rankwire_storage_Job *saves[2] = {save(true)};
  saves[1] = save(false);
  take_over(saves, RW_COUNT(saves));
  cr_assert_eq(say_hello(1, 2, 0), RW_INVALID_ARGUMENT);
  cr_assert_eq(say_hello(0, 1, RW_FEATURES), RW_OK);
}
