/* Feeds a job's state machine with messages and time, and records what it sends. */
#include "tests/coordinator/core/fixture.h"

#include <criterion/criterion.h>
#include <stdio.h>
#include <upb/message/copy.h>

#include "common/base/buffer.h"
#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/membership/proto_conversions.h"
#include "common/membership/rows.h"
#include "coordinator/core/persistence.h"

static void take_answer(fixture *on, fake_worker *to, const rankwire_v1_Response *response) {
  const rankwire_v1_Failure *failure = rankwire_v1_Response_failure(response);
  to->answers++;
  to->outcome = (rw_error){0};
  if (failure != NULL) {
    rw_error_from_wire(failure, &to->outcome);
    to->failure = rankwire_v1_Failure_code(failure);
    to->losses_at_failure = to->losses_heard;
  }
  if (rankwire_v1_Response_has_snapshot(response)) {
    to->version = (const rankwire_v1_SnapshotVersion *)upb_Message_DeepClone(
        (const upb_Message *)rankwire_v1_Response_snapshot(response),
        &rankwire__v1__SnapshotVersion_msg_init, on->arena);
  }
}

static void take(fixture *on, fake_worker *to, const rankwire_v1_ToWorker *message) {
  rw_error error;
  if (rankwire_v1_ToWorker_has_table_update(message)) {
    rw_row_reader reader = {.table = rankwire_v1_ToWorker_table_update(message)};
    for (const rw_worker_row *row = NULL; (row = rw_rows_read(&reader, &error)) != NULL;) {
      to->losses_heard += row->info.state == RW_LOST;
    }
  }
  const rankwire_v1_Table *table = rankwire_v1_ToWorker_table(message);
  if (table != NULL && rankwire_v1_Table_own_group(table)) {
    to->group_generation = rankwire_v1_Table_generation(table);
  } else if (table != NULL && to->group != NULL) {
    rw_row_reader reader = {.table = table};
    for (const rw_worker_row *row = NULL; (row = rw_rows_read(&reader, &error)) != NULL;) {
      to->row = row->incarnation == (uint64_t)(to - on->workers) + 1 ? *row : to->row;
    }
  }
  if (rankwire_v1_ToWorker_has_response(message)) {
    take_answer(on, to, rankwire_v1_ToWorker_response(message));
  }
  if (rankwire_v1_ToWorker_has_release(message)) {
    size_t used = strlen(to->released);
    snprintf(to->released + used, sizeof to->released - used, "%d ",
             (int)rankwire_v1_Release_id(rankwire_v1_ToWorker_release(message)));
  }
}

static void on_send(void *context, rw_job_stream *stream, rw_buffer *encoded) {
  fixture *on = context;
  fake_worker *to = RW_CONTAINER(stream, fake_worker, stream);
  upb_Arena *arena = rw_arena_create();
  size_t size = rw_buffer_size(encoded);
  uint8_t *bytes = upb_Arena_Malloc(arena, size + 1);
  rw_buffer_flatten(encoded, bytes);
  const rankwire_v1_ToWorker *message = rankwire_v1_ToWorker_parse((char *)bytes, size, arena);
  if (message == NULL || (rankwire_v1_ToWorker_has_refusal(message) && !to->may_be_refused)) {
    cr_assert_fail("the job sent a refusal, or nonsense");
  }
  if (rankwire_v1_ToWorker_has_welcome(message)) {
    const rankwire_v1_Pace *pace = rankwire_v1_Welcome_pace(rankwire_v1_ToWorker_welcome(message));
    to->timeout = rankwire_v1_Pace_heartbeat_timeout(pace);
    to->spacing = rankwire_v1_Pace_heartbeat_spacing(pace);
  } else if (rankwire_v1_ToWorker_has_refusal(message)) {
    rw_error_from_wire(rankwire_v1_ToWorker_refusal(message), &to->refusal);
  } else if (rankwire_v1_ToWorker_has_beat(message)) {
    to->beats++;
  } else {
    on->deliveries++;
    to->counted++;
    for (size_t i = 0; i < size; i++) {
      to->digest = (to->digest ^ bytes[i]) * 0x100000001b3U;
    }
    take(on, to, message);
  }
  upb_Arena_Free(arena);
}

static void on_hang_up(void *context, rw_job_stream *stream) {
  (void)context;
  (void)stream;
}

static void on_probe(void *context, const rw_address *address, bool suspect, uint64_t incarnation) {
  (void)address;
  (void)suspect;
  ((fixture *)context)->workers[incarnation - 1].probed = true;
}

static bool has_unread(void *context, const rw_job_stream *stream) {
  (void)context;
  return RW_CONTAINER(stream, const fake_worker, stream)->unread;
}

static void create_job(fixture *on) {
  on->job =
      rw_job_create(&on->config, &(rw_job_output){on_send, on_hang_up, on_probe, on,
                                                  .send_now = on_send, .has_unread = has_unread});
}

rankwire_v1_FromWorker *fixture_message(fixture *on) {
  return rankwire_v1_FromWorker_new(on->arena);
}

void fixture_send(fixture *on, rw_rank from, const rankwire_v1_FromWorker *message) {
  rw_job_receive(on->job, &on->workers[from].stream, message, 1);
}

void fixture_connect(fixture *on, int32_t worker) {
  fake_worker *self = &on->workers[worker];
  char name[32];
  snprintf(name, sizeof name, "worker%d", self->rank);
  rankwire_v1_FromWorker *message = fixture_message(on);
  rankwire_v1_Hello *hello = rankwire_v1_FromWorker_mutable_hello(message, on->arena);
  rankwire_v1_Worker *row = rankwire_v1_Hello_mutable_worker(hello, on->arena);
  rankwire_v1_Worker_set_name(row, rw_view(self->name != NULL ? self->name : name));
  rankwire_v1_Worker_set_group(row, rw_view(self->group != NULL ? self->group : ""));
  rankwire_v1_Hello_set_unnamed(hello, self->group != NULL && self->name == NULL);
  rankwire_v1_Hello_set_join_running(hello, self->join_running);
  rankwire_v1_Worker_set_rank(row, self->rank);
  rankwire_v1_Worker_set_ip(row, rw_view("192.0.2.1"));
  rankwire_v1_Worker_set_port(row, 9000);
  rankwire_v1_Worker_set_incarnation(row, (uint64_t)worker + 1);
  rankwire_v1_Hello_set_world_size(hello, on->config.world_size);
  rankwire_v1_Hello_set_received(hello, self->counted);
  rankwire_v1_Hello_set_heartbeat_timeout(
      hello, self->heartbeat_timeout > 0 ? self->heartbeat_timeout : 2);
  rankwire_v1_Hello_set_outage_timeout(hello, 10);
  rankwire_v1_Hello_set_join_timeout(hello, 20);
  rankwire_v1_Hello_set_stall_timeout(hello, 3);
  self->stream = (rw_job_stream){.origin.ip = "192.0.2.1"};
  fixture_send(on, worker, message);
}

int32_t fixture_start(fixture *on, fake_worker process) {
  int32_t worker = on->count++;
  on->workers[worker] = process;
  fixture_connect(on, worker);
  rankwire_v1_FromWorker *join = fixture_message(on);
  rankwire_v1_Request *request = rankwire_v1_FromWorker_mutable_request(join, on->arena);
  rankwire_v1_Request_set_id(request, 1);
  rankwire_v1_Regroup_set_join(rankwire_v1_Request_mutable_regroup(request, on->arena), true);
  fixture_send(on, worker, join);
  return worker;
}

fixture *fixture_create_empty(int32_t size, int32_t processes, bool elastic) {
  fixture *on = RW_NEW(fixture);
  rw_quotas quotas = rw_quotas_default();
  on->config = (rw_job_config){.instance = 1,
                               .world_size = size,
                               .elastic = elastic,
                               .launcher_is_elastic = elastic,
                               .durable = true,
                               .max_value = RW_MIB,
                               .usage = rw_usage_create("tenant", &quotas)};
  on->workers = calloc((size_t)processes, sizeof(fake_worker));
  on->arena = rw_arena_create();
  create_job(on);
  return on;
}

fixture *fixture_create_hosted(int32_t size, int32_t processes, const char *host_name) {
  fixture *on = fixture_create_empty(size, processes, false);
  rw_job_destroy(on->job);
  on->config.in_rank_zero = true;
  rw_text_copy(on->config.host_name, sizeof on->config.host_name, host_name);
  create_job(on);
  return on;
}

fixture *fixture_create(int32_t size) {
  fixture *on = fixture_create_empty(size, size, false);
  for (rw_rank rank = 0; rank < size; rank++) {
    fixture_start(on, (fake_worker){.rank = rank});
  }
  cr_assert_eq(rw_job_generation(on->job), 1);
  return on;
}

void fixture_destroy(fixture *on) {
  rw_job_destroy(on->job);
  rw_usage_unref(on->config.usage);
  upb_Arena_Free(on->arena);
  free(on->workers);
  free(on);
}

void fixture_tick(fixture *on) {
  on->now += rw_job_tick(on->job, on->now);
  for (rw_rank rank = 0; rank < on->count; rank++) {
    fake_worker *each = &on->workers[rank];
    if (each->probed) {
      each->probed = false;
      rw_job_probed(on->job, (uint64_t)rank + 1,
                    each->unreachable ? RW_PROBE_UNKNOWN : RW_PROBE_ANSWERED);
    }
  }
}

void fixture_run(fixture *on, rw_time span, uint64_t step) {
  rankwire_v1_FromWorker *message = fixture_message(on);
  rankwire_v1_Beat *beat = rankwire_v1_FromWorker_mutable_beat(message, on->arena);
  rankwire_v1_Counter *counter = rankwire_v1_Beat_add_counters(beat, on->arena);
  rankwire_v1_Counter_set_name(counter, rw_view("step"));
  rankwire_v1_Counter_set_value(counter, step);
  for (rw_time end = on->now + span; on->now < end;) {
    fixture_tick(on);
    for (rw_rank rank = 0; rank < on->count; rank++) {
      rankwire_v1_Beat_set_received(beat, on->workers[rank].counted);
      if (!on->workers[rank].silent) {
        fixture_send(on, rank, message);
      }
    }
  }
}

size_t fixture_save(fixture *on, bool whole) {
  if (!whole && !rw_job_has_changed(on->job)) {
    return 0;
  }
  on->saves = whole ? 0 : on->saves;
  cr_assert_lt(on->saves, RW_COUNT(on->log));
  upb_StringView *bytes = &on->log[on->saves++];
  rankwire_storage_Job *saved = rankwire_storage_Job_new(on->arena);
  rw_job_save(on->job, whole, saved, on->arena);
  bytes->data = rankwire_storage_Job_serialize(saved, on->arena, &bytes->size);
  rw_job_committed(on->job);
  return bytes->size;
}

rw_status fixture_restore(fixture *on, rw_error *error) {
  rw_job_destroy(on->job);
  create_job(on);
  for (size_t i = 0; i < on->saves; i++) {
    const rankwire_storage_Job *saved =
        rankwire_storage_Job_parse(on->log[i].data, on->log[i].size, on->arena);
    RW_TRY(rw_job_restore(on->job, saved, error));
  }
  return rw_job_resume(on->job, error);
}

void fixture_take_over(fixture *on) {
  fixture_save(on, false);
  bool *connected = upb_Arena_Malloc(on->arena, (size_t)on->count);
  for (int32_t worker = 0; worker < on->count; worker++) {
    connected[worker] = !on->workers[worker].stream.hung_up;
  }
  rw_error error;
  cr_assert_eq(fixture_restore(on, &error), RW_OK, "%s", error.message);
  for (int32_t worker = 0; worker < on->count; worker++) {
    if (connected[worker]) {
      fixture_connect(on, worker);
    }
  }
}
