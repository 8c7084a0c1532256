/* Keeps a table of a port's connections, and decides which to close and which calls to refuse. */
#include "server/connection_limits.h"

#include <inttypes.h>

#include "common/base/list.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/mutex.h"
#include "common/base/text.h"
#include "common/net/socket_handle.h"
#include "common/telemetry/metric_registry.h"

/* A large job behind one address may have this many handshakes under way at once. */
enum { MAX_IDLE_OF_SOURCE = 16384 };
enum { MAX_REPORT_RECORDS = 1024, SIZE_CLASSES = 32 };

static const rw_time log_period = 60 * RW_SECOND;
static const rw_time sweep_period = 250 * RW_MILLISECOND;

/* gRPC's polling thread does nothing else, and frees nothing, until it has accepted all that wait.
 * So after this many useless connections in one period, the port is paused until they stop. */
enum { MAX_USELESS = 1024 };
static const rw_time useless_period = 250 * RW_MILLISECOND;
static const rw_time pause_time = 10 * RW_MILLISECOND;

/* An idle connection moves to the second when it is about to be closed, if it has sent anything. */
typedef enum queue { UNCHECKED, HEARD_FROM, QUEUES } queue;

/* An address that has idle connections. */
typedef struct source {
  int count, heard_from;
  TAILQ_HEAD(, connection) idle[QUEUES]; /* the longest idle first */
  TAILQ_ENTRY(source) in_class;
} source;

typedef struct connection {
  rw_stream_observer observer; /* of each of its calls */
  rw_connection_limits *limits;
  rw_socket_handle socket;
  rw_address peer;
  int calls;
  queue queue; /* while it is idle */
  bool has_called;
  bool closed;     /* it is in neither map, and stays only until its calls end */
  rw_usage *usage; /* its tenant's, from the first call to a shared port */
  TAILQ_ENTRY(connection) in_source;
  LIST_ENTRY(connection) in_table;
} connection;

/* By tenant and source address, either of which may be unknown. */
typedef struct report_record {
  rw_record key;
  uint64_t count;
  rw_time next_log;
} report_record;

struct rw_connection_limits {
  rw_accept_hook hook;
  int capacity;

  rw_mutex lock;
  rw_telemetry *telemetry;
  rw_timers *timers; /* both are NULL after the close */
  LIST_HEAD(, connection) table;
  int idle, busy; /* gRPC does not report a close, so `idle` can be too high until a sweep */
  rw_map by_descriptor, by_peer, sources;
  TAILQ_HEAD(, source) classes[SIZE_CLASSES]; /* by the base 2 logarithm of their count */
  rw_time next_sweep;
  rw_registry reports;

  rw_socket_handle port;
  int useless; /* closed on arrival, or at the cost of another */
  rw_time period_end;
  bool paused;
  rw_timer resumer;
};

int rw_connections_of_tenant(int capacity) { return capacity - (capacity / 16); }

/* Returns whether it has logged it. */
static bool report(rw_connection_limits *limits, const char *tenant, const char *ip,
                   const rw_error *reason) {
  RW_ASSERT_HELD(&limits->lock);
  report_record *record = rw_registry_get(&limits->reports, tenant, ip);
  record->count++;
  if (rw_now() < record->next_log) {
    return false;
  }
  record->next_log = rw_after(log_period);
  rw_log(RW_LOG_WARNING, "limiting the connections%s%s%s%s%s (%" PRIu64 " so far): %s",
         tenant[0] == '\0' ? "" : " of tenant \"", tenant, tenant[0] == '\0' ? "" : "\"",
         ip[0] == '\0' ? "" : " from ", ip, record->count, reason->message);
  return true;
}

void rw_connection_limits_report(rw_connection_limits *limits, const rw_identity *holder,
                                 const rw_certificate_id *certificate, const rw_error *reason) {
  rw_lock(&limits->lock);
  if (report(limits, holder->tenant, "", reason)) {
    rw_telemetry_refusal(limits->telemetry, holder, certificate, NULL, "", reason);
  }
  rw_unlock(&limits->lock);
}

static void collect(void *context, rw_scrape *scrape) {
  rw_connection_limits *limits = context;
  rw_lock(&limits->lock);
  for (size_t i = 0; i < limits->reports.count; i++) {
    const report_record *record = limits->reports.records[i];
    rw_scrape_limited(scrape, record->key.tenant, record->key.name, record->count);
  }
  rw_unlock(&limits->lock);
}

static source *source_of(const rw_connection_limits *limits, const rw_address *peer) {
  return rw_map_get(&limits->sources, RW_TEXT_KEY(peer->ip));
}

static int size_class(int count) { return SIZE_CLASSES - 1 - __builtin_clz((unsigned)count); }

static void set_idle(connection *which, bool idle) {
  rw_connection_limits *limits = which->limits;
  source *from = source_of(limits, &which->peer);
  if (from == NULL) {
    from = RW_NEW(source);
    TAILQ_INIT(&from->idle[UNCHECKED]);
    TAILQ_INIT(&from->idle[HEARD_FROM]);
    rw_map_put(&limits->sources, RW_TEXT_KEY(which->peer.ip), from);
  } else {
    TAILQ_REMOVE(&limits->classes[size_class(from->count)], from, in_class);
  }
  if (idle) {
    which->queue = UNCHECKED;
    TAILQ_INSERT_TAIL(&from->idle[UNCHECKED], which, in_source);
  } else {
    from->heard_from -= which->queue == HEARD_FROM;
    TAILQ_REMOVE(&from->idle[which->queue], which, in_source);
  }
  limits->idle += idle ? 1 : -1;
  from->count += idle ? 1 : -1;
  if (from->count > 0) {
    TAILQ_INSERT_TAIL(&limits->classes[size_class(from->count)], from, in_class);
  } else {
    rw_map_remove(&limits->sources, RW_TEXT_KEY(which->peer.ip));
    free(from);
  }
}

static void free_connection(connection *which) {
  rw_usage_unref(which->usage);
  free(which);
}

static void forget(connection *which) {
  rw_connection_limits *limits = which->limits;
  rw_address_text peer = rw_address_format(&which->peer);
  if (rw_map_get(&limits->by_peer, RW_TEXT_KEY(peer.text)) == which) {
    rw_map_remove(&limits->by_peer, RW_TEXT_KEY(peer.text));
  }
  rw_map_remove(&limits->by_descriptor, RW_ID_KEY((uint64_t)which->socket.descriptor));
  LIST_REMOVE(which, in_table);
  which->closed = true;
  if (which->calls == 0) {
    set_idle(which, false);
    free_connection(which);
  }
}

static void sweep(rw_connection_limits *limits) {
  LIST_EACH_SAFE (each, &limits->table, in_table) {
    if (each->calls == 0 && !rw_socket_is_open(&each->socket)) {
      forget(each);
    }
  }
  limits->next_sweep = rw_after(sweep_period);
}

/* The source that must give up a connection now that `newest` has one more, or NULL. If the port
 * is full, that is the one with the most, to within a factor of two. */
static source *source_in_excess(const rw_connection_limits *limits, const rw_address *newest) {
  source *from = source_of(limits, newest);
  int most = RW_MIN(limits->capacity - (limits->capacity / 4), MAX_IDLE_OF_SOURCE);
  if (from != NULL && from->count > most) {
    return from;
  }
  for (int i = SIZE_CLASSES - 1; i >= 0 && limits->idle + limits->busy > limits->capacity; i--) {
    if (!TAILQ_EMPTY(&limits->classes[i])) {
      return TAILQ_FIRST(&limits->classes[i]);
    }
  }
  return NULL;
}

/* Silent connections come so quickly that they would push out a handshake from the same address
 * before it could end. So they go first, but not the newer half, which may be about to speak. */
static connection *choose_oldest(source *from) {
  while (2 * from->heard_from < from->count) {
    connection *first = TAILQ_FIRST(&from->idle[UNCHECKED]);
    if (!rw_socket_has_received(&first->socket)) {
      return first;
    }
    TAILQ_REMOVE(&from->idle[UNCHECKED], first, in_source);
    TAILQ_INSERT_TAIL(&from->idle[HEARD_FROM], first, in_source);
    first->queue = HEARD_FROM;
    from->heard_from++;
  }
  return TAILQ_FIRST(&from->idle[HEARD_FROM]);
}

static void close_oldest(rw_connection_limits *limits, source *from) {
  connection *oldest = choose_oldest(from);
  if (rw_socket_disconnect(&oldest->socket)) {
    rw_error reason;
    rw_fail(&reason, RW_RESOURCE_EXHAUSTED,
            "%s has %d connections without a call, and the port holds %d in all: the oldest is "
            "closed",
            oldest->peer.ip, from->count, limits->capacity);
    if (report(limits, oldest->usage == NULL ? "" : rw_usage_tenant(oldest->usage), oldest->peer.ip,
               &reason)) {
      rw_telemetry_refusal(limits->telemetry, NULL, &(rw_certificate_id){0}, &oldest->peer, "",
                           &reason);
    }
  }
  forget(oldest);
}

static void on_call_gone(rw_stream_observer *observer) {
  connection *which = RW_CONTAINER(observer, connection, observer);
  rw_connection_limits *limits = which->limits;
  rw_lock(&limits->lock);
  if (--which->calls == 0) {
    limits->busy--;
    if (which->usage != NULL) {
      rw_usage_add(which->usage, RW_QUOTA_CONNECTIONS, -1);
    }
    if (which->closed) {
      free_connection(which);
    } else {
      set_idle(which, true);
    }
  }
  rw_unlock(&limits->lock);
  rw_accept_hook_unref(&limits->hook);
}

static void resume(rw_timer *resumer) {
  rw_connection_limits *limits = RW_CONTAINER(resumer, rw_connection_limits, resumer);
  rw_lock(&limits->lock);
  limits->useless = 0;
  limits->paused = limits->paused && !rw_socket_pause(&limits->port, false);
  if (limits->paused && limits->timers != NULL) { /* no descriptor was free */
    rw_timer_start(limits->timers, resumer, rw_after(pause_time));
  }
  rw_unlock(&limits->lock);
}

static void count_useless(rw_connection_limits *limits) {
  if (rw_now() >= limits->period_end) {
    limits->period_end = rw_after(useless_period);
    limits->useless = 0;
  }
  if (limits->timers != NULL && (limits->paused || ++limits->useless > MAX_USELESS)) {
    limits->paused = limits->paused || rw_socket_pause(&limits->port, true);
    rw_timer_start(limits->timers, &limits->resumer, rw_after(pause_time));
  }
}

static void on_listening(rw_accept_hook *hook, int descriptor) {
  rw_connection_limits *limits = RW_CONTAINER(hook, rw_connection_limits, hook);
  rw_lock(&limits->lock);
  rw_socket_handle_of(descriptor, &limits->port, NULL);
  rw_unlock(&limits->lock);
}

static void on_accepted(rw_accept_hook *hook, int descriptor) {
  rw_connection_limits *limits = RW_CONTAINER(hook, rw_connection_limits, hook);
  rw_socket_handle socket;
  rw_address peer;
  if (!rw_socket_handle_of(descriptor, &socket, &peer)) {
    rw_lock(&limits->lock);
    count_useless(limits);
    rw_unlock(&limits->lock);
    return;
  }
  connection *added = RW_NEW(connection);
  *added =
      (connection){.observer.gone = on_call_gone, .limits = limits, .socket = socket, .peer = peer};
  rw_address_text key = rw_address_format(&peer);
  rw_lock(&limits->lock);
  connection *previous = rw_map_get(&limits->by_descriptor, RW_ID_KEY((uint64_t)descriptor));
  if (previous != NULL) {
    forget(previous);
  }
  rw_map_put(&limits->by_descriptor, RW_ID_KEY((uint64_t)descriptor), added);
  rw_map_put(&limits->by_peer, RW_TEXT_KEY(key.text), added);
  LIST_INSERT_HEAD(&limits->table, added, in_table);
  set_idle(added, true);
  for (source *from = NULL; (from = source_in_excess(limits, &peer)) != NULL;) {
    if (rw_now() >= limits->next_sweep) {
      sweep(limits);
    } else {
      close_oldest(limits, from);
      count_useless(limits);
    }
  }
  rw_unlock(&limits->lock);
}

/* The last eighth of the port is for the workers of jobs, two connections each, and for tenants
 * that hold less than is left. The last 64th is for callers without a tenant: the admins. */
static rw_status check_room(const rw_connection_limits *limits, const rw_usage *usage,
                            rw_error *error) {
  RW_TRY(rw_usage_check(usage, RW_QUOTA_CONNECTIONS, 1, error));
  int64_t held = (int64_t)rw_usage_used(usage, RW_QUOTA_CONNECTIONS);
  int64_t left = limits->capacity - limits->busy - (limits->capacity / 64);
  bool for_job = held < 2 * (int64_t)rw_usage_used(usage, RW_QUOTA_WORKERS);
  if (rw_usage_tenant(usage)[0] == '\0' || limits->capacity - limits->busy > limits->capacity / 8 ||
      left > (for_job ? 0 : held)) {
    return RW_OK;
  }
  return rw_fail(error, RW_RESOURCE_EXHAUSTED,
                 "tenant \"%s\" uses %" PRId64
                 " of the coordinator's %d connections, and those that are left are kept for "
                 "running jobs and the admin: close some, or ask the coordinator's operator to "
                 "raise `connections`",
                 rw_usage_tenant(usage), held, limits->capacity);
}

static rw_status make_busy(connection *which, rw_usage *usage, bool renewal, rw_error *error) {
  rw_connection_limits *limits = which->limits;
  if (usage != NULL) {
    which->usage = which->usage != NULL ? which->usage : rw_usage_ref(usage);
    /* A renewal is answered at once, and without it a call that is open already would fail. */
    if (!renewal && check_room(limits, usage, error) != RW_OK) {
      report(limits, rw_usage_tenant(usage), which->peer.ip, error);
      return RW_RESOURCE_EXHAUSTED;
    }
    rw_usage_add(which->usage, RW_QUOTA_CONNECTIONS, 1);
  }
  set_idle(which, false);
  limits->busy++;
  return RW_OK;
}

rw_status rw_connection_limits_admit(rw_connection_limits *limits, const rw_incoming *incoming,
                                     rw_usage *usage, rw_admission *admission, rw_error *error) {
  *admission = (rw_admission){0};
  rw_address peer;
  if (!rw_incoming_address(incoming, &peer)) {
    return RW_OK;
  }
  rw_address_text key = rw_address_format(&peer);
  rw_status status = RW_OK;
  rw_lock(&limits->lock);
  connection *which = rw_map_get(&limits->by_peer, RW_TEXT_KEY(key.text));
  if (which != NULL && which->calls == 0) {
    admission->first_call = !which->has_called;
    which->has_called = true;
    status = make_busy(which, usage, incoming->method == RW_METHOD_RENEW, error);
  }
  if (which != NULL && status == RW_OK) {
    which->calls++;
    admission->observer = &which->observer;
    rw_accept_hook_ref(&limits->hook);
  }
  rw_unlock(&limits->lock);
  return status;
}

static void destroy(rw_accept_hook *hook) {
  rw_connection_limits *limits = RW_CONTAINER(hook, rw_connection_limits, hook);
  LIST_EACH_SAFE (each, &limits->table, in_table) {
    forget(each);
  }
  rw_registry_free(&limits->reports);
  free(limits);
}

rw_connection_limits *rw_connection_limits_create(int capacity, const rw_runtime *runtime) {
  rw_connection_limits *limits = RW_NEW(rw_connection_limits);
  limits->hook =
      (rw_accept_hook){.accepted = on_accepted, .listening = on_listening, .destroy = destroy};
  rw_accept_hook_init(&limits->hook);
  limits->capacity = capacity;
  limits->telemetry = runtime->telemetry;
  limits->timers = runtime->timers;
  limits->resumer.fire = resume;
  rw_mutex_init(&limits->lock, RW_LOCK_CONNECTION_LIMITS);
  for (size_t i = 0; i < SIZE_CLASSES; i++) {
    TAILQ_INIT(&limits->classes[i]);
  }
  rw_registry_init(&limits->reports, sizeof(report_record), MAX_REPORT_RECORDS);
  rw_telemetry_add_source(runtime->telemetry, collect, limits);
  return limits;
}

rw_accept_hook *rw_connection_limits_hook(rw_connection_limits *limits) { return &limits->hook; }

void rw_connection_limits_close(rw_connection_limits *limits) {
  rw_telemetry_remove_source(limits->telemetry, limits);
  rw_lock(&limits->lock);
  rw_timers *timers = limits->timers;
  limits->telemetry = NULL;
  limits->timers = NULL;
  rw_unlock(&limits->lock);
  rw_timer_finish(timers, &limits->resumer);
  rw_accept_hook_unref(&limits->hook);
}
