/* The coordinator's core under small quotas, with workers that say anything at all. The input is a
 * byte that shapes the job, and then steps: a byte with an action and a stream, a byte N, and for
 * the actions that take one, a FromWorker of N bytes. */
#include <stdio.h>
#include <string.h>

#include "common/base/buffer.h"
#include "common/base/log.h"
#include "common/membership/rows.h"
#include "coordinator/core/persistence.h"
#include "tests/fuzz/support.h"

enum { STREAMS = 8, MAX_UNREAD = 16, MAX_STEPS = 200, LARGE_VALUE = 66 * 1024 };

typedef enum action {
  RECEIVE,
  RECEIVE_LARGE, /* with a value added that sends its answers to the bulk stream */
  DECLINE,
  DISCONNECT,
  TICK,
  PROBE,
  EXIT,
  ANNOUNCE_REMOVAL,
  ACTIONS,
} action;

/* The job's first byte. Its lowest two bits give the world size. */
enum { ELASTIC = 4, REUSABLE = 8, IN_RANK_ZERO = 16, FROM_TABLE = 32, ROOMY = 64, DURABLE = 128 };

typedef struct host {
  rw_job *job;
  rw_usage *usage;
  rw_job_stream *streams[STREAMS];
  rw_buffer *unread[MAX_UNREAD]; /* the latest that were sent, as a stream's queue holds them */
  size_t sent;
  rw_time now;
  uint64_t generation;
  uint64_t ids_asked; /* a bit for each, modulo 64 */
  bool got_refusal;
  rw_job *standby; /* of a durable job: it restores each save */
} host;

static void require_printable(upb_StringView view) {
  char *text = fuzz_string(view.size == 0 ? rw_view("") : view);
  REQUIRE(strlen(text) == view.size && fuzz_is_printable(text));
  free(text);
}

static void check_failure(const rankwire_v1_Failure *failure) {
  if (failure != NULL) {
    REQUIRE(rankwire_v1_Failure_code(failure) != RW_OK);
    REQUIRE(rankwire_v1_Failure_message(failure).size > 0);
    require_printable(rankwire_v1_Failure_message(failure));
  }
}

static void check_table(const rankwire_v1_Table *table) {
  rw_worker_table *seen = rw_worker_table_create();
  rw_row_reader reader = {.table = table};
  rw_error error;
  bool own_group = rankwire_v1_Table_own_group(table);
  bool past_members = false;
  for (const rw_worker_row *row = NULL; (row = rw_rows_read(&reader, &error)) != NULL;) {
    bool is_member = row->info.rank != RW_NO_RANK && !row->inherited;
    past_members |= !is_member;
    REQUIRE(is_member ? !past_members && row->info.rank == (rw_rank)rw_worker_table_size(seen)
                      : !own_group && row->group[0] != '\0');
    REQUIRE(!own_group || (row->group[0] != '\0' && row->group_rank == row->info.rank));
    require_printable(rw_view(row->info.name));
    rw_worker_row former;
    REQUIRE(row->inherited
                ? rw_worker_table_find(seen, row->info.name, 0, &former, NULL) == RW_OK &&
                      former.info.rank == row->info.rank && rw_worker_is_gone(former.info.state)
                : rw_worker_table_insert(seen, row, NULL) == RW_OK);
  }
  REQUIRE(error.code == RW_OK);
  rw_worker_table_destroy(seen);
}

static void check_sources(const rankwire_v1_SnapshotVersion *version) {
  size_t count = 0;
  const rankwire_v1_SnapshotSource *const *sources =
      rankwire_v1_SnapshotVersion_sources(version, &count);
  for (size_t i = 0; i < count; i++) {
    upb_StringView name = rankwire_v1_SnapshotSource_worker(sources[i]);
    REQUIRE(name.size > 0);
    require_printable(name);
  }
}

static void check_version(const rankwire_v1_SnapshotVersion *version) {
  check_sources(version);
  size_t count = 0;
  const rankwire_v1_SnapshotVersion *const *shards =
      rankwire_v1_SnapshotVersion_shards(version, &count);
  for (size_t i = 0; i < count; i++) {
    REQUIRE(rankwire_v1_SnapshotVersion_number(shards[i]) ==
            rankwire_v1_SnapshotVersion_number(version));
    check_sources(shards[i]);
  }
}

static void check_sent(host *on, const rankwire_v1_ToWorker *message) {
  REQUIRE(message != NULL && rankwire_v1_ToWorker_kind_case(message) != 0);
  check_failure(rankwire_v1_ToWorker_refusal(message));
  on->got_refusal |= rankwire_v1_ToWorker_has_refusal(message);
  if (rankwire_v1_ToWorker_has_table(message)) {
    check_table(rankwire_v1_ToWorker_table(message));
  }
  const rankwire_v1_Response *response = rankwire_v1_ToWorker_response(message);
  if (response != NULL) {
    REQUIRE((on->ids_asked >> (rankwire_v1_Response_id(response) % 64)) & 1U);
    check_failure(rankwire_v1_Response_failure(response));
  }
  if (response != NULL && rankwire_v1_Response_has_snapshot(response)) {
    check_version(rankwire_v1_Response_snapshot(response));
  }
  if (rankwire_v1_ToWorker_has_release(message)) {
    require_printable(rankwire_v1_Release_name(rankwire_v1_ToWorker_release(message)));
  }
}

static void on_send(void *context, rw_job_stream *stream, rw_buffer *message) {
  host *on = context;
  REQUIRE(stream->origin.port != 0);
  upb_Arena *arena = rw_arena_create();
  char *bytes = upb_Arena_Malloc(arena, rw_buffer_size(message));
  (void)rw_buffer_flatten(message, (uint8_t *)bytes);
  check_sent(on, rankwire_v1_ToWorker_parse_ex(bytes, rw_buffer_size(message), NULL,
                                               kUpb_DecodeOption_AliasString, arena));
  upb_Arena_Free(arena);
  rw_buffer **slot = &on->unread[on->sent++ % MAX_UNREAD];
  rw_buffer_unref(*slot);
  *slot = rw_buffer_ref(message);
}

/* A port of 0 marks a stream as closed. */
static void on_hang_up(void *context, rw_job_stream *stream) {
  (void)context;
  REQUIRE(stream->origin.port != 0);
  stream->origin.port = 0;
}

static void on_probe(void *context, const rw_address *address, bool suspect, uint64_t incarnation) {
  (void)context;
  (void)suspect;
  (void)incarnation;
  rw_address again;
  REQUIRE(address->port != 0 && rw_address_from_ip(address->ip, strlen(address->ip), 0, &again));
}

static void enlarge(rankwire_v1_Request *request, upb_Arena *arena) {
  static const char zeros[LARGE_VALUE];
  upb_StringView value = {zeros, sizeof zeros};
  if (rankwire_v1_Request_has_arrival(request)) {
    rankwire_v1_Arrival_set_value(rankwire_v1_Request_mutable_arrival(request, arena), value);
  } else if (rankwire_v1_Request_has_store(request)) {
    rankwire_v1_StoreRequest_add_values(rankwire_v1_Request_mutable_store(request, arena), value,
                                        arena);
  } else if (rankwire_v1_Request_has_snapshot(request)) {
    rankwire_v1_SnapshotRequest_set_source(rankwire_v1_Request_mutable_snapshot(request, arena),
                                           value);
  }
}

/* In an arena of its own, so that the sanitizer sees a pointer that the core keeps. */
static void receive(host *on, rw_job_stream *stream, upb_StringView bytes, bool large) {
  upb_Arena *arena = rw_arena_create();
  rankwire_v1_FromWorker *message = rankwire_v1_FromWorker_parse(bytes.data, bytes.size, arena);
  if (message != NULL && rankwire_v1_FromWorker_has_request(message)) {
    rankwire_v1_Request *request = rankwire_v1_FromWorker_mutable_request(message, arena);
    on->ids_asked |= (uint64_t)1 << (rankwire_v1_Request_id(request) % 64);
    if (large) {
      enlarge(request, arena);
    }
  }
  if (message != NULL) {
    rw_job_receive(on->job, stream, message, bytes.size + (large ? LARGE_VALUE : 0));
  }
  upb_Arena_Free(arena);
}

static void tick(host *on, unsigned times) {
  for (; times > 0; times--) {
    rw_time wait = rw_job_tick(on->job, on->now);
    REQUIRE(wait > 0);
    on->now += RW_MIN(wait, RW_SECOND);
  }
}

static void act(host *on, action what, rw_job_stream *stream, upb_StringView *input) {
  static const rw_error reason = {.code = RW_RESOURCE_EXHAUSTED, .message = "no room"};
  uint8_t number = fuzz_take_byte(input);
  if (what == RECEIVE || what == RECEIVE_LARGE) {
    receive(on, stream, fuzz_take(input, number), what == RECEIVE_LARGE);
  } else if (what == DECLINE && stream->member != NULL) {
    on->ids_asked |= (uint64_t)1 << (number % 64U);
    rw_job_decline(on->job, stream, number, LARGE_VALUE, &reason);
  } else if (what == DISCONNECT) {
    stream->origin.port = 0;
    rw_job_disconnected(on->job, stream);
  } else if (what == TICK) {
    tick(on, number % 64U);
  } else if (what == PROBE) {
    rw_job_probed(on->job, number / 4U, (rw_probe_result)(number % 4U % 3));
  } else if (what == EXIT) {
    rw_job_exited(on->job, number % 8, "was killed by SIGKILL");
    if (number >= 128) {
      rw_job_abandon(on->job, number / 8 % 8);
    }
  } else if (what == ANNOUNCE_REMOVAL) {
    rw_job_announce_removal(on->job, &reason);
  }
}

static void review(host *on) {
  for (rw_quota quota = RW_QUOTA_JOBS; quota < RW_QUOTAS; quota++) {
    uint64_t used = rw_usage_used(on->usage, quota);
    uint64_t limit = rw_usage_limit(on->usage, quota);
    /* Answers that nobody confirms pile up until the service, which is not here, ends the job. */
    REQUIRE(used <= (quota == RW_QUOTA_BYTES_IN_FLIGHT ? INT32_MAX : limit));
  }
  REQUIRE(rw_job_generation(on->job) >= on->generation);
  on->generation = rw_job_generation(on->job);
  for (size_t i = 0; i < STREAMS; i++) {
    if (on->streams[i] != NULL && on->streams[i]->origin.port == 0) {
      REQUIRE(on->streams[i]->member == NULL);
      free(on->streams[i]);
      on->streams[i] = NULL;
    }
  }
}

static void check_ranks(const int32_t *ranks, size_t count, size_t size) {
  for (size_t i = 0; i < count; i++) {
    REQUIRE(ranks[i] > (i == 0 ? -1 : ranks[i - 1]) && (size_t)ranks[i] < size);
  }
}

static void check_snapshots(const rankwire_v1_JobStatus *status) {
  size_t size = 0;
  size_t count = 0;
  rankwire_v1_JobStatus_workers(status, &size);
  const rankwire_v1_SnapshotStatus *const *snapshots =
      rankwire_v1_JobStatus_snapshots(status, &count);
  for (size_t i = 0; i < count; i++) {
    size_t workers = 0;
    const int32_t *ranks = rankwire_v1_SnapshotStatus_holders(snapshots[i], &workers);
    check_ranks(ranks, workers, size);
    ranks = rankwire_v1_SnapshotStatus_fetchers(snapshots[i], &workers);
    check_ranks(ranks, workers, size);
    REQUIRE(rankwire_v1_SnapshotStatus_version(snapshots[i]) > 0);
  }
}

/* Whatever the workers have said, another coordinator must be able to read what is saved. */
static void save(const host *on) {
  if (on->standby == NULL || !rw_job_has_changed(on->job)) {
    return;
  }
  upb_Arena *arena = rw_arena_create();
  rankwire_storage_Job *saved = rankwire_storage_Job_new(arena);
  rw_job_save(on->job, false, saved, arena);
  rw_job_committed(on->job);
  rw_error error;
  REQUIRE(rw_job_restore(on->standby, saved, &error) == RW_OK);
  upb_Arena_Free(arena);
}

static upb_StringView encode_groups(const rw_job *job, upb_Arena *arena) {
  rankwire_v1_JobStatus *status = rankwire_v1_JobStatus_new(arena);
  rw_job_describe(job, status, arena);
  rankwire_v1_JobStatus *kept = rankwire_v1_JobStatus_new(arena);
  size_t count = 0;
  rankwire_v1_GroupStatus **groups = rankwire_v1_JobStatus_mutable_groups(status, &count);
  for (size_t i = 0; i < count; i++) {
    rankwire_v1_JobStatus_resize_groups(kept, count, arena)[i] = groups[i];
  }
  rankwire_v1_WorkerStatus **workers = rankwire_v1_JobStatus_mutable_workers(status, &count);
  for (size_t i = 0; i < count; i++) {
    rankwire_v1_WorkerStatus_set_worker(rankwire_v1_JobStatus_add_workers(kept, arena),
                                        rankwire_v1_WorkerStatus_mutable_worker(workers[i], arena));
  }
  upb_StringView bytes;
  bytes.data = rankwire_v1_JobStatus_serialize(kept, arena, &bytes.size);
  return bytes;
}

/* The standby must show the same groups, and the same workers with the same names and ranks. */
static void take_over(const host *on) {
  rw_error error;
  save(on);
  REQUIRE(rw_job_resume(on->standby, &error) == RW_OK);
  upb_Arena *arena = rw_arena_create();
  REQUIRE(upb_StringView_IsEqual(encode_groups(on->job, arena), encode_groups(on->standby, arena)));
  REQUIRE(rw_job_has_ended(on->job) == rw_job_has_ended(on->standby));
  upb_Arena_Free(arena);
}

static void check_status(const host *on) {
  upb_Arena *arena = rw_arena_create();
  rankwire_v1_JobStatus *status = rankwire_v1_JobStatus_new(arena);
  rw_job_describe(on->job, status, arena);
  size_t size = 0;
  const char *bytes = rankwire_v1_JobStatus_serialize(status, arena, &size);
  REQUIRE(rankwire_v1_JobStatus_parse(bytes, size, arena) != NULL);
  check_snapshots(status);
  upb_Arena_Free(arena);
  uint32_t counts[RW_LOST + 1];
  rw_job_count_states(on->job, counts);
  uint32_t live = counts[RW_RUNNING] + counts[RW_STALLED];
  REQUIRE(live == 0 || !rw_job_is_empty(on->job));
  REQUIRE(rw_job_has_ended(on->job) == (on->generation > 0 && live + counts[RW_UNINITED] == 0));
}

static rw_worker_table *make_table(int32_t size) {
  rw_worker_table *table = rw_worker_table_create();
  for (rw_rank rank = 0; rank < size; rank++) {
    const char name[] = {'w', (char)('0' + rank), '\0'};
    char address[32];
    (void)snprintf(address, sizeof address, "127.0.0.1:%d", rank + 1);
    REQUIRE(rw_worker_table_add(table, name, rank, address, NULL) == RW_OK);
  }
  return table;
}

static rw_job_config configure(unsigned shape, rw_usage **tenant) {
  bool roomy = (shape & ROOMY) != 0;
  bool durable = (shape & DURABLE) != 0 && (shape & (IN_RANK_ZERO | FROM_TABLE)) == 0;
  rw_quotas quotas = {{[RW_QUOTA_WORKERS] = 5,
                       [RW_QUOTA_STORE_BYTES] = roomy ? 200 * RW_KIB : 3 * RW_KIB,
                       [RW_QUOTA_WAITING_REQUESTS] = 4,
                       [RW_QUOTA_BYTES_IN_FLIGHT] = roomy ? 512 * RW_KIB : 64 * RW_KIB}};
  *tenant = rw_usage_create("tenant", &quotas);
  int32_t size = 1 + (int32_t)(shape % 4);
  return (rw_job_config){.instance = 7,
                         .launch = "ours",
                         .world_size = size,
                         .in_rank_zero = (shape & IN_RANK_ZERO) != 0,
                         .reusable = (shape & REUSABLE) != 0,
                         .elastic = (shape & ELASTIC) != 0,
                         .launcher_is_elastic = (shape & (ELASTIC | REUSABLE)) == ELASTIC,
                         .durable = durable,
                         .max_value = roomy ? 100 * RW_KIB : 100,
                         .usage = rw_usage_create_child(*tenant),
                         .workers = (shape & FROM_TABLE) != 0 ? make_table(size) : NULL,
                         .join_timeout = 5 * RW_SECOND};
}

static void tear_down(host *on) {
  rw_job_destroy(on->job);
  for (size_t i = 0; i < STREAMS; i++) {
    REQUIRE(on->streams[i] == NULL || on->streams[i]->member == NULL);
    free(on->streams[i]);
  }
  for (size_t i = 0; i < MAX_UNREAD; i++) {
    rw_buffer_unref(on->unread[i]);
  }
  for (rw_quota quota = RW_QUOTA_JOBS; quota < RW_QUOTAS; quota++) {
    REQUIRE(rw_usage_used(on->usage, quota) == 0);
  }
  rw_usage_unref(on->usage);
}

bool fuzz_one(upb_StringView input) {
  REQUIRE(rw_log_set_level("error", NULL) == RW_OK);
  host on = {.now = RW_SECOND};
  rw_job_config config = configure(fuzz_take_byte(&input), &on.usage);
  rw_job_output output = {on_send, on_hang_up, on_probe, .context = &on, .send_now = on_send};
  on.job = rw_job_create(&config, &output);
  rw_quotas quotas = rw_quotas_default();
  rw_job_config standby = config;
  standby.usage = rw_usage_create("tenant", &quotas);
  on.standby = config.durable ? rw_job_create(&standby, &output) : NULL;
  tick(&on, 1);
  for (int steps = 0; steps < MAX_STEPS && input.size > 0; steps++) {
    unsigned first = fuzz_take_byte(&input);
    rw_job_stream **stream = &on.streams[first % STREAMS];
    if (*stream == NULL) {
      *stream = RW_NEW(rw_job_stream);
      (*stream)->origin = (rw_address){"127.0.0.1", 1};
    }
    act(&on, (action)(first / STREAMS % ACTIONS), *stream, &input);
    review(&on);
    if (steps % 3 == 0) {
      save(&on);
    }
  }
  check_status(&on);
  if (on.standby != NULL) {
    take_over(&on);
    rw_job_destroy(on.standby);
  }
  rw_usage_unref(standby.usage);
  tear_down(&on);
  rw_usage_unref(config.usage);
  rw_worker_table_destroy((rw_worker_table *)config.workers);
  return !on.got_refusal;
}
