/* The coordinator's end of each gRPC call: reads and decodes messages, hands them to their job, and
 * sends the answers. */
#include "common/grpc/slices.h"
#include "common/membership/proto_conversions.h"
#include "coordinator/service/coordinator_internal.h"

/* Until a first message is whole, gRPC holds its start, and no byte quota counts that. */
static const rw_time first_message_timeout = 10 * RW_SECOND;
/* A caller that has been hung up on gets this long to read what it was sent. */
static const rw_time linger_time = 5 * RW_SECOND;

static const rw_time priority_beat_period = 250 * RW_MILLISECOND;

/* The memory that a shared coordinator gives to decode one request: enough for 65,536 keys. */
#define DECODING_ROOM (8 * RW_MIB)

static rw_telemetry *telemetry_of(const rw_worker_stream *from) {
  return from->coordinator->runtime->telemetry;
}

void rw_worker_stream_send_now(rw_worker_stream *to, rw_buffer *message) {
  RW_ASSERT_HELD(&to->coordinator->lock);
  rw_telemetry_bytes(telemetry_of(to), to->tenant->name, 0, rw_buffer_size(message));
  if (to->method == RW_METHOD_ATTEND) {
    rw_fragments_send(to->stream, message);
  } else {
    rw_stream_send(to->stream, message);
  }
}

void rw_worker_stream_send(rw_worker_stream *to, rw_buffer *message) {
  if (!rw_commit_queue_hold(to, message, NULL)) {
    rw_worker_stream_send_now(to, message);
  }
}

static bool is_reading(const rw_worker_stream *from) {
  return !from->job_stream.hung_up && !from->deferred && !from->awaiting_leader;
}

void rw_worker_stream_resume(rw_worker_stream *from) {
  rw_worker_stream_handle(from);
  if (is_reading(from)) {
    rw_stream_read_on(from->stream);
  }
}

static void clear_first_message_deadline(rw_worker_stream *from) {
  if (from->awaiting_first_message) {
    from->awaiting_first_message = false;
    from->cancel_at = 0;
    LIST_REMOVE(from, with_deadline);
  }
}

void rw_worker_stream_finish(rw_worker_stream *to, const rw_error *failure) {
  RW_ASSERT_HELD(&to->coordinator->lock);
  clear_first_message_deadline(to);
  to->job_stream.hung_up = true;
  if (!rw_commit_queue_hold(to, NULL, failure)) {
    rw_stream_finish(to->stream, failure);
  }
  if (to->cancel_at == 0 && to->coordinator->tenancy != NULL) {
    to->cancel_at = rw_after(linger_time);
    LIST_INSERT_HEAD(&to->coordinator->with_deadline, to, with_deadline);
  }
}

void rw_worker_streams_tick(rw_coordinator *coordinator, rw_time now) {
  RW_ASSERT_HELD(&coordinator->lock);
  LIST_EACH_SAFE (each, &coordinator->with_deadline, with_deadline) {
    if (each->cancel_at <= now && each->awaiting_first_message) {
      rw_error error =
          rw_error_of(RW_DEADLINE_EXCEEDED, "the call's first message did not come within %g s",
                      rw_seconds(first_message_timeout));
      rw_worker_stream_record_refusal(each, &error);
      rw_worker_stream_finish(each, &error);
    } else if (each->cancel_at <= now) {
      each->cancel_at = RW_NEVER;
      rw_stream_cancel(each->stream);
    }
  }
}

void rw_worker_stream_record_refusal(const rw_worker_stream *from, const rw_error *reason) {
  const rw_address *origin = &from->job_stream.origin;
  rw_log(RW_LOG_DEBUG, "coordinator: refused a caller at %s: %s", origin->ip, reason->message);
  /* UNAVAILABLE only asks the worker to try again. */
  if (reason->code != RW_UNAVAILABLE) {
    rw_telemetry_refusal(telemetry_of(from), &from->caller, &from->job_stream.certificate,
                         origin->ip[0] == '\0' ? NULL : origin, rw_method_path(from->method),
                         reason);
  }
}

static void refuse(rw_worker_stream *from, const rw_error *reason, bool removal) {
  if (from->job_stream.member != NULL) {
    rw_job_refuse(from->driver->job, &from->job_stream, reason);
    return;
  }
  rw_buffer *message = rw_job_encode_refusal(reason, removal);
  rw_worker_stream_record_refusal(from, reason);
  rw_worker_stream_send(from, message);
  rw_worker_stream_finish(from, NULL);
  rw_buffer_unref(message);
}

static void handle_hello(rw_worker_stream *from, const rankwire_v1_Hello *hello) {
  rw_log(RW_LOG_DEBUG, "coordinator: a Hello from %s for job \"%.*s\", with the version \"%.*s\"",
         from->job_stream.origin.ip, RW_VIEW(rankwire_v1_Hello_job(hello)),
         RW_VIEW(rankwire_v1_Hello_version(hello)));
  rw_error error;
  const rw_error *removal = rw_jobs_removal(from, rankwire_v1_Hello_instance(hello));
  const rw_error *standby_reason = rw_standby_reason(from->coordinator);
  if (standby_reason != NULL) {
    if (!rw_standby_defer(from, hello)) {
      refuse(from, standby_reason, false);
    }
  } else if (removal != NULL) {
    refuse(from, removal, true);
  } else if (rw_jobs_find(from, hello, &from->driver, &error) != RW_OK) {
    refuse(from, &error, false);
  } else {
    rw_job_receive(from->driver->job, &from->job_stream, from->message, from->fragments.bytes.size);
  }
}

static void take_control_message(rw_worker_stream *from) {
  bool admitted = from->job_stream.member != NULL;
  rw_error error;
  if (admitted && from->declined != NULL && from->declined_id != 0) {
    rw_job_decline(from->driver->job, &from->job_stream, from->declined_id,
                   from->fragments.bytes.size, from->declined);
  } else if (admitted && from->message != NULL) {
    rw_job_receive(from->driver->job, &from->job_stream, from->message, from->fragments.bytes.size);
  } else if (from->message != NULL && rankwire_v1_FromWorker_has_hello(from->message)) {
    handle_hello(from, rankwire_v1_FromWorker_hello(from->message));
  } else {
    rw_fail(
        &error, RW_INVALID_ARGUMENT,
        from->message != NULL
            ? "the control stream broke its protocol"
            : "the message is no rankwire.v1.FromWorker, or is past the coordinator's max_value");
    refuse(from, &error, false);
  }
}

static const char *label_of(const rankwire_v1_FromWorker *message) {
  const rankwire_v1_Request *request = rankwire_v1_FromWorker_request(message);
  if (request == NULL) {
    return rankwire_v1_FromWorker_has_hello(message) ? "coordinator.join" : NULL;
  }
  if (rankwire_v1_Request_has_store(request)) {
    return "coordinator.store";
  }
  return rankwire_v1_Request_has_arrival(request) ? "coordinator.collective" : "coordinator.other";
}

static void clear_message(rw_worker_stream *from) {
  rw_usage_add(from->tenant->usage, RW_QUOTA_BYTES_IN_FLIGHT, -from->charged);
  rw_fragments_clear(&from->fragments);
  free(from->declined);
  from->declined = NULL;
  from->message = NULL;
  from->charged = 0;
}

static void decline(rw_worker_stream *from, const rw_error *reason, upb_StringView start) {
  from->declined = RW_NEW(rw_error);
  *from->declined = *reason;
  from->declined_id = rw_request_id_from_start(start);
}

static void decline_for_memory(void *context, upb_StringView start) {
  rw_error error;
  rw_job_fail_for_memory(&error);
  decline(context, &error, start);
}

static bool has_room_for(void *context, size_t size, upb_StringView start) {
  rw_worker_stream *from = context;
  rw_error error;
  if (rw_usage_check(from->tenant->usage, RW_QUOTA_BYTES_IN_FLIGHT, size, &error) != RW_OK) {
    decline(from, &error, start);
    return false;
  }
  from->charged = (int64_t)size;
  rw_usage_add(from->tenant->usage, RW_QUOTA_BYTES_IN_FLIGHT, from->charged);
  return true;
}

/* upb allows an arena without an allocator, but calls that all the same once the arena is full. */
// NOLINTNEXTLINE(readability-non-const-parameter): upb's signature.
static void *always_fail(upb_alloc *self RW_UNUSED, void *old RW_UNUSED, size_t old_size RW_UNUSED,
                         size_t size RW_UNUSED, size_t *given RW_UNUSED) {
  return NULL;
}

/* Two bytes on the wire can take sixteen decoded, so a large message gets an arena of fixed size.
 */
static void decode(rw_worker_stream *from) {
  rw_fragments *fragments = &from->fragments;
  bool confined = from->coordinator->tenancy != NULL && fragments->bytes.size > RW_MAX_PART_MESSAGE;
  upb_Arena *arena = fragments->arena;
  if (confined) {
    static upb_alloc no_more = {always_fail};
    size_t room = RW_MIN(DECODING_ROOM, 32 * fragments->bytes.size);
    void *memory = rw_arena_try_malloc(fragments->arena, room);
    if (memory == NULL) {
      decline_for_memory(from, fragments->bytes);
      return;
    }
    arena = upb_Arena_Init(memory, room, &no_more);
  }
  rankwire_v1_FromWorker *message = rankwire_v1_FromWorker_new(arena);
  rw_status status =
      rw_message_try_decode(fragments->bytes, message, &rankwire__v1__FromWorker_msg_init, arena);
  from->message = status == RW_OK ? message : NULL;
  if (status == RW_RESOURCE_EXHAUSTED && !confined) {
    decline_for_memory(from, fragments->bytes);
  } else if (status != RW_OK && confined) {
    rw_error error =
        rw_error_of(RW_RESOURCE_EXHAUSTED,
                    "a shared coordinator takes 65,536 keys in one request: use fewer at once");
    decline(from, &error, fragments->bytes);
  }
}

void rw_worker_stream_handle(rw_worker_stream *from) {
  RW_ASSERT_HELD(&from->coordinator->lock);
  /* Its contents are about to be charged to whatever keeps them. */
  rw_usage_add(from->tenant->usage, RW_QUOTA_BYTES_IN_FLIGHT, -from->charged);
  from->charged = 0;
  if (!from->job_stream.hung_up && from->method != RW_METHOD_ATTEND) {
    rw_query_answer(from);
  } else if (!from->job_stream.hung_up) {
    from->job_stream.outcome = RW_OK;
    if (from->state == RW_FRAGMENTS_WHOLE) {
      decode(from);
    }
    take_control_message(from);
    if (from->awaiting_leader) {
      return;
    }
    const char *label = from->message == NULL ? NULL : label_of(from->message);
    if (label != NULL) {
      rw_telemetry_call(telemetry_of(from), from->tenant->name, label, from->job_stream.outcome,
                        rw_now() - from->arrived_at);
    }
  }
  clear_message(from);
  if (rw_standby_reason(from->coordinator) == NULL) {
    rw_tenant_enforce(from->tenant);
  }
}

/* Returns whether there is a whole message to act on. */
static bool add_fragment(rw_worker_stream *from, const grpc_byte_buffer *slices) {
  rw_fragments *fragments = &from->fragments;
  if (from->method != RW_METHOD_ATTEND) {
    fragments->arena = rw_arena_create();
    fragments->bytes = slices == NULL ? rw_view("") : rw_slices_flatten(slices, fragments->arena);
    return true;
  }
  rw_fragments_options options = {rw_max_request_size(from->coordinator->config.max_value),
                                  has_room_for, from, decline_for_memory};
  from->state = rw_fragments_add(fragments, slices, &options);
  if (from->state == RW_FRAGMENTS_REJECTED) {
    from->declined_id = 0;
  }
  return from->state != RW_FRAGMENTS_PARTIAL;
}

/* Tells a Beat of up to 4 KiB by its first bytes, since a message in the backlog is not decoded
 * yet. They are its tag, and its length as a varint of one byte or two. */
static bool is_beat(const rw_worker_stream *from) {
  enum { BEAT_TAG = (2 << 3) | 2, MORE = 0x80 };
  const uint8_t *bytes = (const uint8_t *)from->fragments.bytes.data;
  size_t size = from->fragments.bytes.size;
  if (from->state != RW_FRAGMENTS_WHOLE || size < 2 || size > 4 * RW_KIB || bytes[0] != BEAT_TAG) {
    return false;
  }
  return bytes[1] < MORE ? bytes[1] == size - 2
                         : size > 2 && bytes[1] - MORE + ((size_t)bytes[2] * MORE) == size - 3;
}

static bool on_message(void *context, const grpc_byte_buffer *slices) {
  rw_worker_stream *from = context;
  rw_coordinator *coordinator = from->coordinator;
  if (slices == NULL && from->method == RW_METHOD_ATTEND) {
    rw_lock(&coordinator->lock);
    if (from->job_stream.member != NULL) {
      rw_job_disconnected(from->driver->job, &from->job_stream);
    }
    rw_worker_stream_finish(from, NULL);
    rw_unlock(&coordinator->lock);
    return false;
  }
  from->arrived_at = rw_now();
  rw_telemetry_bytes(telemetry_of(from), from->tenant->name,
                     slices == NULL ? 0 : slices->data.raw.slice_buffer.length, 0);
  bool whole = add_fragment(from, slices);
  rw_time taken = rw_now() - from->arrived_at;
  bool skips_backlog = is_beat(from) && from->arrived_at >= from->next_priority_beat;
  if (skips_backlog) {
    from->next_priority_beat = from->arrived_at + priority_beat_period;
  }
  rw_lock(&coordinator->lock);
  rw_time start = rw_now() - taken; /* the wait for the lock was another tenant's time */
  if (whole) {
    clear_first_message_deadline(from);
  }
  if (whole && (skips_backlog || !rw_fair_share_defer(from))) {
    rw_worker_stream_handle(from);
  }
  rw_fair_share_charge(coordinator, from->tenant, start);
  bool read_on = is_reading(from);
  rw_unlock(&coordinator->lock);
  return read_on;
}

static void on_closed(void *context, rw_status code RW_UNUSED, const char *details RW_UNUSED) {
  rw_worker_stream *from = context;
  rw_coordinator *coordinator = from->coordinator;
  rw_lock(&coordinator->lock);
  if (from->job_stream.member != NULL) {
    rw_job_disconnected(from->driver->job, &from->job_stream);
  }
  rw_fair_share_forget(from);
  rw_standby_forget(from);
  rw_commit_queue_forget(from);
  clear_message(from);
  LIST_REMOVE(from, worker_streams);
  if (from->cancel_at != 0) {
    LIST_REMOVE(from, with_deadline);
  }
  pthread_cond_broadcast(&coordinator->idle);
  rw_unlock(&coordinator->lock);
  rw_stream_release(from->stream);
  free(from);
}

void rw_worker_streams_serve(void *context, const rw_incoming *incoming) {
  static const rw_stream_events events = {.received = on_message, .closed = on_closed};
  rw_coordinator *coordinator = context;
  rw_worker_stream *from = RW_NEW(rw_worker_stream);
  from->coordinator = coordinator;
  from->stream = incoming->stream;
  from->method = incoming->method;
  from->caller = incoming->caller;
  from->job_stream.certificate = incoming->certificate;
  STAILQ_INIT(&from->held);
  if (!rw_incoming_address(incoming, &from->job_stream.origin)) {
    from->job_stream.origin = (rw_address){0};
  }
  rw_stream_write_without_polling(from->stream, coordinator->runtime);
  rw_stream_start(from->stream, &events, from);
  rw_lock(&coordinator->lock);
  from->tenant = rw_tenant_of(coordinator, incoming->caller.tenant);
  LIST_INSERT_HEAD(&coordinator->worker_streams, from, worker_streams);
  if (coordinator->stopping) {
    rw_worker_stream_finish(from, NULL);
  } else if (coordinator->tenancy != NULL) {
    from->awaiting_first_message = true;
    from->cancel_at = rw_after(first_message_timeout);
    LIST_INSERT_HEAD(&coordinator->with_deadline, from, with_deadline);
  }
  rw_unlock(&coordinator->lock);
}
