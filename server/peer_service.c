/* rankwire.v1.Peer: the server's end of the stream on which a worker's calls arrive as frames. */
#include "common/base/log.h"
#include "common/grpc/methods.h"
#include "common/link/link.h"
#include "common/membership/features.h"
#include "common/membership/worker_table.h"
#include "common/transport/shm/shm_transport.h"
#include "common/transport/stream/session_transport.h"
#include "common/transport/stream/stream_transport.h"
#include "proto/peer.upb.h"
#include "server/serial_queue.h"
#include "server/services.h"

/* Above a page of frames, the longest envelope and a chunk together. */
static const size_t max_frames_message = 2 * RW_MIB;

/* One caller's stream. It is always read, so that a cancellation gets through. What holds a caller
 * back is credit: a request uses some, which returns when the request leaves the queue. */
typedef struct caller {
  rw_link link;
  rw_origin origin;
  uint64_t session_id;   /* 0 unless it can go on over a new stream */
  rw_transport *session; /* likewise NULL; is or lies under the link's transport */
  rw_id_table calls;     /* by id, while the caller waits for them */
  int64_t window;
  rw_call_queue queues[RW_QUEUES];
  int64_t credit[RW_QUEUES]; /* what the caller has been given, less what it has used */
  int64_t owed[RW_QUEUES];
  bool pong_due;
} caller;

static caller *of_link(rw_link *link) { return RW_CONTAINER(link, caller, link); }
static caller *of_origin(rw_origin *origin) { return RW_CONTAINER(origin, caller, origin); }

static const char *describe(const caller *from) {
  return from->origin.worker[0] != '\0' ? from->origin.worker : "a caller outside the job";
}

static rw_call *find_call(const caller *from, uint64_t id) {
  rw_id_entry *found = rw_id_table_find(&from->calls, id);
  return found == NULL ? NULL : RW_CONTAINER(found, rw_call, entry);
}

static void queue_answer(caller *to, uint64_t id, rw_status code, rw_buffer *payload) {
  rw_envelope envelope = {.kind = RW_FRAME_REPLY, .id = id, .code = code, .function = ""};
  rw_writer_message(&to->link.writer, &envelope, payload);
}

static void dequeued(rw_origin *origin, const rw_call *call) {
  of_origin(origin)->owed[call->queue] += call->cost;
}

static void forget(rw_origin *origin, const rw_call *call) {
  rw_id_table_remove(&of_origin(origin)->calls, &call->entry);
}

static bool congested(const rw_origin *origin) {
  const caller *to = RW_CONTAINER(origin, caller, origin);
  return rw_writer_backlog(&to->link.writer) > RW_BACKLOG_WINDOWS * (size_t)to->window;
}

static void answer(rw_origin *origin, const rw_call *call, rw_status code, rw_buffer *payload) {
  queue_answer(of_origin(origin), call->entry.id, code, payload);
}

static void flush_and_unlock(rw_origin *origin) {
  rw_link_flush_soon_and_unlock(&of_origin(origin)->link, false);
}

static void close_stream(rw_origin *origin, const rw_error *reason) {
  rw_link_finish(&of_origin(origin)->link, reason);
}

static rw_buffer *stage(rw_origin *origin, rw_buffer *reply) {
  return rw_link_stage(&of_origin(origin)->link, reply);
}

static void ref(rw_origin *origin) { rw_link_ref(&of_origin(origin)->link); }
static void unref(rw_origin *origin) { rw_link_unref(&of_origin(origin)->link); }

static rw_status begin_request(caller *from, const rw_envelope *envelope, uint64_t size,
                               size_t segments, bool *wanted, rw_error *error) {
  unsigned queue =
      rw_queue_of(RW_MIN((unsigned)envelope->code, (unsigned)RW_MAX_DEPTH), rw_lane_of(size));
  if (envelope->kind != RW_FRAME_REQUEST || find_call(from, envelope->id) != NULL) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "malformed frame: it is no request, or its id is in use");
  }
  if (from->credit[queue] <= 0) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "malformed frame: a request came without credit");
  }
  if (from->link.ending != NULL) {
    *wanted = false;
    return RW_OK;
  }
  int64_t cost = rw_request_cost(size, segments);
  from->credit[queue] -= cost;
  /* Labels take room in the metrics, so only the job's own workers may choose them. */
  char label[RW_MAX_LABEL + 1];
  const rw_server *server = from->origin.server;
  bool labelled = (server->runtime->telemetry != NULL || rw_trace_is_recording(server->trace)) &&
                  from->origin.identity.role == RW_ROLE_WORKER;
  rw_view_to_string(label, sizeof label,
                    (upb_StringView){envelope->label.data, labelled ? envelope->label.size : 0});
  rw_function *function = NULL;
  rw_error refusal;
  *wanted = rw_dispatch_admit(&from->origin, rw_view(envelope->function), label, size, &function,
                              &refusal) == RW_OK;
  if (!*wanted) {
    rw_buffer *message = rw_error_payload(&refusal);
    queue_answer(from, envelope->id, refusal.code, message);
    rw_buffer_unref(message);
    from->owed[queue] += cost;
    return RW_OK;
  }
  rw_time span = envelope->timeout_us == 0 ? RW_NEVER : rw_span((double)envelope->timeout_us / 1e6);
  rw_call *call = rw_dispatch_begin(&from->origin, function, label, rw_after(span));
  call->entry.id = envelope->id;
  call->generation = envelope->generation;
  call->cost = cost;
  call->queue = queue;
  rw_id_table_insert(&from->calls, &call->entry);
  if (envelope->serial_key != 0 && from->origin.worker[0] != '\0') {
    rw_serial_join(call, envelope->serial_key);
  }
  return RW_OK;
}

static rw_status on_announced(void *context, const rw_envelope *envelope, uint64_t size,
                              size_t segments, bool *wanted, rw_error *error) {
  rw_link *link = context;
  rw_lock(link->lock);
  rw_status status = begin_request(of_link(link), envelope, size, segments, wanted, error);
  rw_unlock(link->lock);
  return status;
}

static void on_arrived(void *context, uint64_t id, rw_status code RW_UNUSED, rw_buffer *payload) {
  rw_link *link = context;
  rw_lock(link->lock);
  rw_call *call = find_call(of_link(link), id);
  if (call != NULL && call->request == NULL) {
    rw_dispatch_submit(call, payload);
  } else {
    rw_buffer_unref(payload);
  }
  rw_unlock(link->lock);
}

static rw_status on_signalled(void *context, rw_frame_kind kind, uint8_t code RW_UNUSED,
                              uint64_t id, rw_error *error) {
  if (kind != RW_FRAME_PING && kind != RW_FRAME_CANCEL && kind != RW_FRAME_ABANDON) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "malformed frame: a caller sends no kind %d", kind);
  }
  rw_link *link = context;
  rw_lock(link->lock);
  rw_call *call = find_call(of_link(link), id);
  if (kind == RW_FRAME_PING) {
    of_link(link)->pong_due = true;
  } else if (call != NULL) {
    rw_dispatch_cancel(call, NULL);
  } else {
    rw_writer_abandon(&link->writer, id);
  }
  rw_unlock(link->lock);
  return RW_OK;
}

/* Credit returns in large steps. But calls that wait for a turn may keep the rest of a step for
 * long, so then a caller that has run out gets what there is. */
static bool is_credit_due(const caller *to, unsigned queue) {
  bool takes_turns = to->origin.server->serial_queues.count + to->origin.serial_chains.count > 0;
  return to->owed[queue] > to->window / 4 ||
         (takes_turns && to->credit[queue] <= 0 && to->credit[queue] + to->owed[queue] > 0);
}

/* Credit is given only as it leaves, so a caller that reads no replies soon has none. */
static void fill(rw_link *link) {
  caller *to = of_link(link);
  rw_origin_resume(&to->origin);
  if (!rw_writer_has_room(&link->writer, RW_LANE_SMALL)) {
    return;
  }
  for (unsigned queue = 0; queue < RW_QUEUES; queue++) {
    if (is_credit_due(to, queue)) {
      rw_writer_signal(&link->writer, RW_FRAME_CREDIT, (uint8_t)queue, (uint64_t)to->owed[queue]);
      to->credit[queue] += to->owed[queue];
      to->owed[queue] = 0;
    }
  }
  if (to->pong_due) {
    rw_writer_signal(&link->writer, RW_FRAME_PONG, 0, 0);
    to->pong_due = false;
  }
}

void rw_peer_close_if_left(rw_origin *origin) {
  rw_worker_row row;
  if (of_origin(origin)->link.interrupted &&
      (rw_worker_table_find(origin->server->runtime->workers, origin->worker, RW_NO_RANK, &row,
                            NULL) != RW_OK ||
       rw_worker_is_gone(row.info.state))) {
    rw_link_abort(&of_origin(origin)->link);
  }
}

/* Its calls go on, and their replies are kept, for as long as the caller tries to come back. */
static void on_interrupted(rw_link *link, rw_status code RW_UNUSED, const char *details RW_UNUSED) {
  caller *from = of_link(link);
  const rw_runtime *runtime = from->origin.server->runtime;
  rw_log(RW_LOG_DEBUG, "the connection from %s has broken", describe(from));
  rw_session_transport_expire(from->session, rw_after(rw_runtime_peer_timeout(runtime)));
  rw_peer_close_if_left(&from->origin);
}

static void on_closed(rw_link *link, rw_status code, const char *details) {
  rw_log(code == RW_INVALID_ARGUMENT ? RW_LOG_INFO : RW_LOG_DEBUG,
         "the connection from %s has closed: %s", describe(of_link(link)), details);
  rw_origin_closed(&of_link(link)->origin);
}

static void destroy(rw_link *link) {
  caller *from = of_link(link);
  rw_id_table_free(&from->calls);
  rw_id_table_free(&from->origin.serial_chains);
  rw_server_unref(from->origin.server);
  free(from);
}

static bool differ(uint64_t known, uint64_t claimed) {
  return known != 0 && claimed != 0 && known != claimed;
}

rw_status rw_peer_check_member(const rw_worker_table *workers, const char *name,
                               uint64_t incarnation, rw_error *error) {
  rw_worker_row row;
  if (rw_worker_table_find(workers, name, RW_NO_RANK, &row, NULL) != RW_OK ||
      differ(row.incarnation, incarnation) || row.info.state == RW_LOST) {
    return rw_fail(error, RW_FAILED_PRECONDITION,
                   "this process of \"%s\" is no longer a member of the job: it was declared lost, "
                   "or is left over from an earlier run; restart it",
                   name);
  }
  return RW_OK;
}

/* Whoever shares memory with us could change a request after it has been checked, so only a worker
 * of our job, who may run code here anyway, gets to. */
static rw_transport *choose_transport(rw_runtime *runtime, const rw_incoming *incoming,
                                      const rankwire_v1_PeerHello *hello, caller *from) {
  rw_transport *stream = rw_stream_transport_create(incoming->stream);
  if (from->origin.worker[0] != '\0' && rankwire_v1_PeerHello_session(hello) != 0) {
    from->session_id = rankwire_v1_PeerHello_session(hello);
    stream = from->session = rw_session_transport_create(stream, runtime->timers, true);
  }
  if (runtime->settings.grpc_only || incoming->caller.role != RW_ROLE_WORKER ||
      !rankwire_v1_PeerHello_has_segment(hello) || !rankwire_v1_PeerHello_has_doorbell(hello)) {
    return stream;
  }
  rw_shm_offer offer = {rw_region_from_wire(rankwire_v1_PeerHello_segment(hello)),
                        rw_region_from_wire(rankwire_v1_PeerHello_doorbell(hello))};
  return rw_shm_transport_accept(runtime->shm_poller, &offer, stream);
}

static rw_status check_release(const rankwire_v1_PeerHello *hello, rw_error *error) {
  if (((rankwire_v1_PeerHello_features(hello) ^ RW_FEATURES) & RW_FEATURES_JOB_WIDE) == 0) {
    return RW_OK;
  }
  return rw_fail(error, RW_FAILED_PRECONDITION,
                 "the caller runs Rankwire %s and this worker " RW_VERSION
                 ": run one release on all the workers of a job",
                 rw_version_read(rankwire_v1_PeerHello_version(hello)).text);
}

static rw_status check_hello(const rw_runtime *runtime, const rw_incoming *incoming,
                             const rankwire_v1_PeerHello *hello, caller *from, rw_error *error) {
  if (hello == NULL) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "%s holds no rankwire.v1.PeerHello", RW_KEY_HELLO);
  }
  RW_TRY(rw_access_check_job(rankwire_v1_PeerHello_job(hello),
                             rw_credentials_self(runtime->credentials), error));
  /* Read before `self`, since the first table may rename this worker. */
  bool has_table = rw_worker_table_generation(runtime->workers) > 0;
  rw_worker_self self = rw_worker_table_self(runtime->workers);
  upb_StringView to = rankwire_v1_PeerHello_to_name(hello);
  if (self.name[0] == '\0') {
    return RW_OK; /* a server on its own has no members */
  }
  /* A worker that has just joined a named group calls, and is called, at once. */
  bool behind = rankwire_v1_PeerHello_joined(hello) > self.joined;
  if (rankwire_v1_PeerHello_joined(hello) > 0 && !has_table) {
    return rw_fail(error, RW_UNAVAILABLE, RW_TABLE_BEHIND " that it has joined");
  }
  if (differ(self.instance, rankwire_v1_PeerHello_instance(hello)) ||
      differ(self.incarnation, rankwire_v1_PeerHello_to_incarnation(hello)) ||
      (to.size > 0 && !rw_view_equals(to, self.name))) {
    return rw_fail(error, RW_FAILED_PRECONDITION,
                   "the address now belongs to another process (\"%s\"), or to another run of the "
                   "job: check that all workers have the same table",
                   self.name);
  }
  upb_StringView name = rankwire_v1_PeerHello_from_name(hello);
  if (name.size == 0 || incoming->caller.role != RW_ROLE_WORKER) {
    return RW_OK;
  }
  RW_TRY(check_release(hello, error));
  rw_view_to_string(from->origin.worker, sizeof from->origin.worker, name);
  from->origin.incarnation = rankwire_v1_PeerHello_from_incarnation(hello);
  rw_status status =
      rw_peer_check_member(runtime->workers, from->origin.worker, from->origin.incarnation, error);
  return status != RW_OK && behind
             ? rw_fail(error, RW_UNAVAILABLE, RW_TABLE_BEHIND " that the caller has joined")
             : status;
}

/* The connection of that worker which has this session; or NULL. */
static caller *find_session(const rw_server *server, const char *worker, uint64_t id) {
  if (id == 0 || worker[0] == '\0') {
    return NULL;
  }
  LIST_EACH (origin, &server->origins, origins) {
    if (strcmp(origin->worker, worker) == 0 && of_origin(origin)->session_id == id) {
      return of_origin(origin);
    }
  }
  return NULL;
}

/* Gives the stream to the session that it is to carry on. */
static rw_status resume(caller *from, rw_stream *stream, rw_error *error) {
  if (from == NULL) {
    return rw_fail(error, RW_NOT_FOUND, "it has ended the calls of the broken connection");
  }
  if (!rw_session_transport_prepare(from->session)) {
    return rw_fail(error, RW_UNAVAILABLE, "its last stream is still closing");
  }
  rw_log(RW_LOG_DEBUG, "resuming the connection from %s", describe(from));
  rw_session_transport_resume(from->session, rw_stream_transport_create(stream));
  return RW_OK;
}

static void open_and_unlock(rw_server *server, const rw_incoming *incoming,
                            const rankwire_v1_PeerHello *hello, caller *from) {
  static const rw_origin_methods methods = {
      dequeued, forget, congested, answer, flush_and_unlock, close_stream, stage, ref, unref};
  static const rw_link_events events = {.frames = {on_announced, on_arrived, on_signalled},
                                        .fill = fill,
                                        .interrupted = on_interrupted,
                                        .closed = on_closed,
                                        .destroy = destroy};
  rw_runtime *runtime = server->runtime;
  const rw_settings *settings = &runtime->settings;
  from->window = (int64_t)settings->queue_bytes;
  /* The first credit of each lane is for every depth, so only that of depth 0 is sent. */
  for (unsigned queue = 0; queue < RW_QUEUES; queue++) {
    (queue < RW_LANES ? from->owed : from->credit)[queue] = from->window;
  }
  rw_call_queues_init(from->queues, RW_QUEUES);
  from->origin.queues = from->queues;
  from->origin.max_request = incoming->caller.role == RW_ROLE_WORKER ? settings->max_payload
                                                                     : settings->max_client_payload;
  from->origin.max_reply = settings->max_payload;
  rw_origin_open(&from->origin, &methods, server, incoming);
  rw_link_start(&from->link, choose_transport(runtime, incoming, hello, from), &events,
                &server->lock, runtime->pool);
  uint64_t features =
      RW_FEATURES & ~(incoming->caller.role == RW_ROLE_WORKER ? 0 : RW_FEATURE_BULK);
  if (rankwire_v1_PeerHello_features(hello) != 0) {
    rw_writer_signal(&from->link.writer, RW_FRAME_FEATURES, 0, features);
  }
  if (rankwire_v1_PeerHello_features(hello) & features & RW_FEATURE_BULK) {
    rw_link_use_bulk(&from->link, rw_runtime_bulk_options(runtime, NULL));
  }
  rw_log(RW_LOG_DEBUG, "accepted a connection from %s, over %s", describe(from),
         from->link.transport->shared ? "shared memory" : "gRPC");
  rw_link_flush_and_unlock(&from->link);
}

static void serve(void *context, const rw_incoming *incoming) {
  rw_server *server = context;
  caller *from = RW_NEW(caller);
  upb_Arena *arena = rw_arena_create();
  upb_StringView bytes = rw_metadata_find(incoming->metadata, RW_KEY_HELLO);
  const rankwire_v1_PeerHello *hello = rankwire_v1_PeerHello_parse(bytes.data, bytes.size, arena);
  bool resumes = hello != NULL && rankwire_v1_PeerHello_resume(hello);
  rw_error error;
  rw_lock(&server->lock);
  bool checked = server->phase == RW_SERVING || resumes;
  rw_status status = checked ? check_hello(server->runtime, incoming, hello, from, &error)
                             : rw_fail(&error, RW_UNAVAILABLE, "the server is stopping");
  const char *worker = from->origin.worker;
  caller *ended = status != RW_OK
                      ? NULL
                      : find_session(server, worker, rankwire_v1_PeerHello_ended_session(hello));
  if (ended != NULL) {
    rw_link_abort(&ended->link);
  }
  if (status == RW_OK && resumes) {
    status = resume(find_session(server, worker, rankwire_v1_PeerHello_session(hello)),
                    incoming->stream, &error);
  }
  if (status == RW_OK && !resumes) {
    open_and_unlock(server, incoming, hello, from);
  } else {
    rw_unlock(&server->lock);
    free(from);
  }
  if ((status == RW_UNAVAILABLE && checked) || (resumes && status == RW_NOT_FOUND)) {
    rw_stream_dismiss(incoming->stream, &error); /* which is nothing for the audit log */
  } else if (status != RW_OK) {
    rw_incoming_refuse(server->runtime, incoming, &error);
  }
  upb_Arena_Free(arena);
}

void rw_peer_service_attach(rw_server *server) {
  rw_listener_route(server->listener, RW_METHOD_EXCHANGE, max_frames_message, serve, server);
}
