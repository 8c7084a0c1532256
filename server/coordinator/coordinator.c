#include "server/coordinator/coordinator.h"

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/membership/wire.h"
#include "common/rpc/parcel.h"
#include "common/rpc/slices.h"
#include "common/rpc/stream.h"
#include "server/coordinator/job.h"
#include "server/listener.h"

struct rw_coordinator {
  rw_node *node;
  rw_listener *listener; /* NULL if it shares a worker's */
  rw_prober *prober;
  rw_timer ticker;

  pthread_mutex_t lock;
  pthread_cond_t stream_closed;
  rw_job_config config;
  rw_job *job;
  LIST_HEAD(, attendee) attendees;
  bool stopping;
};

/* A control stream, or a call of GetStatus. */
typedef struct attendee {
  rw_line line;
  rw_coordinator *coordinator;
  rw_stream *stream;
  rw_parcel parcel;
  LIST_ENTRY(attendee) attendees;
} attendee;

static void send_message(void *context, rw_line *line, rw_buffer *message) {
  (void)context;
  rw_parcel_send(RW_CONTAINER(line, attendee, line)->stream, message);
}

static void hang_up(void *context, rw_line *line) {
  (void)context;
  rw_stream_finish(RW_CONTAINER(line, attendee, line)->stream, NULL);
}

static void probe(void *context, const rw_address *address, bool suspect, uint64_t incarnation) {
  rw_coordinator *coordinator = context;
  if (!coordinator->stopping) {
    rw_prober_start(coordinator->prober, address, suspect, incarnation);
  }
}

static void on_probed(void *context, uint64_t incarnation, rw_probe_result result) {
  rw_coordinator *coordinator = context;
  pthread_mutex_lock(&coordinator->lock);
  rw_job_probed(coordinator->job, incarnation, result);
  pthread_mutex_unlock(&coordinator->lock);
}

static void tick(rw_timer *ticker) {
  rw_coordinator *coordinator = RW_CONTAINER(ticker, rw_coordinator, ticker);
  pthread_mutex_lock(&coordinator->lock);
  rw_time period = rw_job_tick(coordinator->job, rw_now());
  pthread_mutex_unlock(&coordinator->lock);
  rw_timer_start(coordinator->node->heartbeats, ticker, rw_after(period));
}

static void start_job(rw_coordinator *coordinator) {
  if (coordinator->job != NULL) {
    rw_job_destroy(coordinator->job);
  }
  if (coordinator->config.workers == NULL) {
    coordinator->config.instance = rw_random_id();
  }
  rw_job_output output = {send_message, hang_up, probe, coordinator};
  coordinator->job = rw_job_create(&coordinator->config, &output);
}

static rw_status receive(attendee *from, const rankwire_v1_FromWorker *message, size_t size,
                         rw_error *error) {
  rw_coordinator *coordinator = from->coordinator;
  if (message == NULL) {
    return rw_fail(
        error, RW_INVALID_ARGUMENT,
        "the message is no rankwire.v1.FromWorker, or is past the coordinator's max_value");
  }
  const rankwire_v1_Hello *hello = rankwire_v1_FromWorker_hello(message);
  if (hello != NULL) {
    RW_TRY(rw_access_check_job(rankwire_v1_Hello_job(hello),
                               rw_credentials_self(coordinator->node->credentials), error));
    if (rankwire_v1_Hello_instance(hello) == 0 && !rankwire_v1_Hello_join_running(hello) &&
        !coordinator->config.in_rank_zero && rw_job_has_ended(coordinator->job)) {
      start_job(coordinator);
    }
  }
  rw_job_receive(coordinator->job, &from->line, message, size);
  return RW_OK;
}

static bool on_control_message(void *context, const grpc_byte_buffer *slices) {
  attendee *from = context;
  if (slices == NULL) {
    rw_stream_finish(from->stream, NULL);
    return false;
  }
  rw_coordinator *coordinator = from->coordinator;
  rw_parcel *parcel = &from->parcel;
  rw_parcel_state state =
      rw_parcel_add(parcel, slices, rw_max_request_size(coordinator->config.max_value));
  if (state == RW_PARCEL_PARTIAL) {
    return true;
  }
  upb_StringView bytes = parcel->bytes;
  const rankwire_v1_FromWorker *message =
      state == RW_PARCEL_REFUSED
          ? NULL
          : rankwire_v1_FromWorker_parse_ex(bytes.data, bytes.size, NULL,
                                            kUpb_DecodeOption_AliasString, parcel->arena);
  rw_error error;
  pthread_mutex_lock(&coordinator->lock);
  if (!from->line.hung_up && receive(from, message, bytes.size, &error) != RW_OK) {
    rw_job_refuse(coordinator->job, &from->line, &error);
  }
  bool read_on = !from->line.hung_up;
  pthread_mutex_unlock(&coordinator->lock);
  rw_parcel_clear(parcel);
  return read_on;
}

static rw_status send_status(attendee *to, const grpc_byte_buffer *slices, upb_Arena *arena,
                             rw_error *error) {
  rw_coordinator *coordinator = to->coordinator;
  const rw_identity *self = rw_credentials_self(coordinator->node->credentials);
  upb_StringView bytes = slices == NULL ? rw_view("") : rw_slices_flatten(slices, arena);
  const rankwire_v1_StatusRequest *request =
      rankwire_v1_StatusRequest_parse(bytes.data, bytes.size, arena);
  if (request == NULL) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "the message is no rankwire.v1.StatusRequest");
  }
  RW_TRY(rw_access_check_job(rankwire_v1_StatusRequest_job(request), self, error));
  upb_Arena *reply_arena = rw_arena_create();
  rankwire_v1_JobStatus *status = rankwire_v1_JobStatus_new(reply_arena);
  rankwire_v1_JobStatus_set_tenant(status, rw_view(self->tenant));
  rankwire_v1_JobStatus_set_job(status, rw_view(self->job));
  pthread_mutex_lock(&coordinator->lock);
  rw_job_describe(coordinator->job, status, reply_arena);
  pthread_mutex_unlock(&coordinator->lock);
  rw_buffer *reply = rw_message_encode(status, &rankwire__v1__JobStatus_msg_init, reply_arena);
  rw_stream_send(to->stream, reply);
  rw_buffer_unref(reply);
  return RW_OK;
}

static bool on_status_request(void *context, const grpc_byte_buffer *slices) {
  attendee *from = context;
  upb_Arena *arena = rw_arena_create();
  rw_error error;
  rw_stream_finish(from->stream, send_status(from, slices, arena, &error) == RW_OK ? NULL : &error);
  upb_Arena_Free(arena);
  return false;
}

static void on_closed(void *context, rw_status code, const char *details) {
  (void)code;
  (void)details;
  attendee *from = context;
  rw_coordinator *coordinator = from->coordinator;
  pthread_mutex_lock(&coordinator->lock);
  rw_job_disconnected(coordinator->job, &from->line);
  LIST_REMOVE(from, attendees);
  pthread_cond_broadcast(&coordinator->stream_closed);
  pthread_mutex_unlock(&coordinator->lock);
  rw_parcel_clear(&from->parcel);
  rw_stream_release(from->stream);
  free(from);
}

static void serve(void *context, const rw_incoming *incoming) {
  static const rw_stream_events control = {.received = on_control_message, .closed = on_closed};
  static const rw_stream_events status = {.received = on_status_request, .closed = on_closed};
  rw_coordinator *coordinator = context;
  attendee *from = RW_NEW(attendee);
  from->coordinator = coordinator;
  if (!rw_incoming_origin(incoming, &from->line.origin)) {
    from->line.origin = (rw_address){0};
  }
  from->stream = rw_stream_adopt(incoming->call);
  rw_stream_start(from->stream, incoming->method == RW_METHOD_ATTEND ? &control : &status, from);
  pthread_mutex_lock(&coordinator->lock);
  LIST_INSERT_HEAD(&coordinator->attendees, from, attendees);
  if (coordinator->stopping) {
    from->line.hung_up = true;
    rw_stream_finish(from->stream, NULL);
  }
  pthread_mutex_unlock(&coordinator->lock);
}

rw_status rw_coordinator_create(rw_node *node, const rw_coordinator_options *options,
                                rw_coordinator **coordinator, rw_error *error) {
  rw_job_config config = {.world_size = options->world_size,
                          .in_rank_zero = options->in_rank_zero,
                          .elastic = options->elastic,
                          .max_value = node->settings.max_value,
                          .workers = options->workers,
                          .join_timeout = node->settings.join_timeout};
  if (options->world_size < 1 || options->world_size > RW_MAX_WORLD) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "a job has 1 to %d workers, not %d", RW_MAX_WORLD,
                   options->world_size);
  }
  if (options->workers != NULL) {
    RW_TRY(rw_worker_table_digest(options->workers, &config.instance, error));
  }
  rw_coordinator *created = RW_NEW(rw_coordinator);
  created->node = node;
  created->config = config;
  created->prober = rw_prober_create(node->heartbeats, on_probed, created);
  created->ticker.fire = tick;
  pthread_mutex_init(&created->lock, NULL);
  pthread_cond_init(&created->stream_closed, NULL);
  start_job(created);
  tick(&created->ticker);
  *coordinator = created;
  return RW_OK;
}

void rw_coordinator_attach(rw_coordinator *coordinator, rw_listener *listener) {
  rw_listener_route(listener, RW_METHOD_ATTEND, RW_MAX_PART_MESSAGE, serve, coordinator);
  rw_listener_route(listener, RW_METHOD_GET_STATUS, RW_MAX_PART_MESSAGE, serve, coordinator);
}

rw_listener *rw_coordinator_listener(rw_coordinator *coordinator) {
  if (coordinator->listener == NULL) {
    coordinator->listener = rw_listener_create(coordinator->node);
    rw_coordinator_attach(coordinator, coordinator->listener);
  }
  return coordinator->listener;
}

rw_status rw_coordinator_listen(rw_coordinator *coordinator, rw_address *address, rw_error *error) {
  return rw_listener_start(rw_coordinator_listener(coordinator), address, error);
}

void rw_coordinator_restart(rw_coordinator *coordinator) {
  pthread_mutex_lock(&coordinator->lock);
  start_job(coordinator);
  pthread_mutex_unlock(&coordinator->lock);
}

static bool ask(rw_coordinator *coordinator, bool (*question)(const rw_job *)) {
  pthread_mutex_lock(&coordinator->lock);
  bool answer = question(coordinator->job);
  pthread_mutex_unlock(&coordinator->lock);
  return answer;
}

bool rw_coordinator_has_ended(rw_coordinator *coordinator) {
  return ask(coordinator, rw_job_has_ended);
}

bool rw_coordinator_has_completed(rw_coordinator *coordinator) {
  return ask(coordinator, rw_job_has_completed);
}

static rw_worker_state state_of(rw_coordinator *coordinator, rw_rank started_as) {
  pthread_mutex_lock(&coordinator->lock);
  rw_worker_state state = rw_job_state_of(coordinator->job, started_as);
  pthread_mutex_unlock(&coordinator->lock);
  return state;
}

bool rw_coordinator_is_lost(rw_coordinator *coordinator, rw_rank started_as) {
  return state_of(coordinator, started_as) == RW_LOST;
}

bool rw_coordinator_is_completed(rw_coordinator *coordinator, rw_rank started_as) {
  return state_of(coordinator, started_as) == RW_COMPLETED;
}

void rw_coordinator_expect_no_replacement(rw_coordinator *coordinator) {
  pthread_mutex_lock(&coordinator->lock);
  rw_job_expect_no_replacement(coordinator->job);
  pthread_mutex_unlock(&coordinator->lock);
}

void rw_coordinator_exited(rw_coordinator *coordinator, rw_rank rank, const char *how) {
  pthread_mutex_lock(&coordinator->lock);
  rw_job_exited(coordinator->job, rank, how);
  pthread_mutex_unlock(&coordinator->lock);
}

rw_rank rw_coordinator_first_lost(rw_coordinator *coordinator) {
  pthread_mutex_lock(&coordinator->lock);
  rw_rank rank = rw_job_first_lost(coordinator->job);
  pthread_mutex_unlock(&coordinator->lock);
  return rank;
}

static void wait_for_streams(rw_coordinator *coordinator, rw_time deadline) {
  pthread_mutex_lock(&coordinator->lock);
  while (!LIST_EMPTY(&coordinator->attendees) &&
         rw_pool_wait(coordinator->node->pool, &coordinator->stream_closed, &coordinator->lock,
                      deadline)) {
  }
  pthread_mutex_unlock(&coordinator->lock);
}

void rw_coordinator_drain(rw_coordinator *coordinator) {
  wait_for_streams(coordinator, rw_after(coordinator->node->settings.close_wait));
}

void rw_coordinator_stop(rw_coordinator *coordinator) {
  pthread_mutex_lock(&coordinator->lock);
  coordinator->stopping = true;
  attendee *each = NULL;
  LIST_FOREACH (each, &coordinator->attendees, attendees) {
    rw_stream_finish(each->stream, NULL);
  }
  pthread_mutex_unlock(&coordinator->lock);
}

void rw_coordinator_destroy(rw_coordinator *coordinator) {
  if (coordinator == NULL) {
    return;
  }
  rw_timer_finish(coordinator->node->heartbeats, &coordinator->ticker);
  rw_coordinator_stop(coordinator);
  rw_listener_destroy(coordinator->listener, rw_after(RW_LISTENER_FAREWELL));
  wait_for_streams(coordinator, RW_NEVER);
  rw_prober_destroy(coordinator->prober);
  rw_job_destroy(coordinator->job);
  free(coordinator);
}
