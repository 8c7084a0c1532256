/* Carries each link's session on one gRPC stream after another. */
#include "launcher/node_links.h"

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/mutex.h"
#include "common/base/random.h"
#include "common/base/text.h"
#include "common/grpc/methods.h"
#include "common/grpc/slices.h"
#include "common/grpc/stream.h"
#include "common/membership/heartbeat.h"
#include "launcher/encoding.h"

/* It frees itself when it closes. */
typedef struct rw_link_stream {
  LIST_ENTRY(rw_link_stream) all;
  rw_launcher_links *links;
  rw_stream *stream;
  rw_address origin;
  bool claimed;           /* it has been given to a link, or refused */
  rw_launcher_link *link; /* while it is that link's current one */
} rw_link_stream;

struct rw_launcher_links {
  rw_runtime *runtime;
  rw_mailbox *mailbox;
  rw_timer ticker;
  uint64_t id; /* of the links that we dial */
  atomic_bool hurried;

  rw_mutex lock;
  pthread_cond_t ended; /* a link or a stream has */
  LIST_HEAD(, rw_launcher_link) all;
  LIST_HEAD(, rw_link_stream) streams;
  size_t open;
  rw_address ours;
  bool finishing;
  rw_detector detector; /* for its clock, which stands still while we are suspended */
  rw_time beat_at;
};

static rw_link_timeouts own_timeouts(const rw_launcher_links *links) {
  return (rw_link_timeouts){links->runtime->job_timeout, links->runtime->outage_timeout};
}

static void raise_timeouts(rw_launcher_link *link, rw_link_timeouts least) {
  rw_link_timeouts *timeouts = &link->monitor.timeouts;
  if (least.heartbeat > timeouts->heartbeat) {
    rw_log(RW_LOG_INFO, "the link with the launcher at %s now has a heartbeat timeout of %g s",
           link->origin.ip, rw_seconds(least.heartbeat));
    timeouts->heartbeat = least.heartbeat;
  }
  timeouts->outage = RW_MAX(timeouts->outage, least.outage);
}

/* Everything but a heartbeat is counted, and kept until the other end confirms it. */
static void send_locked(rw_launcher_link *link, const rw_launcher_message *message) {
  RW_ASSERT_HELD(&link->links->lock);
  bool counted = message->kind != RW_LAUNCHER_BEAT;
  rw_link_header header = {.link = link->id,
                           .established = link->heard,
                           .sequence = counted ? link->session.sent + 1 : 0,
                           .received = rw_session_report(&link->session),
                           .address = link->links->ours,
                           .timeouts = own_timeouts(link->links)};
  rw_buffer *encoded = rw_launcher_encode(&header, message);
  if (counted) {
    rw_session_keep(&link->session, encoded);
  }
  if (link->current != NULL) {
    rw_stream_send(link->current->stream, encoded);
  }
  rw_buffer_unref(encoded);
}

static void send_kind(rw_launcher_link *link, rw_launcher_message_kind kind) {
  send_locked(link, &(rw_launcher_message){.kind = kind});
}

void rw_launcher_link_send(rw_launcher_link *link, const rw_launcher_message *message) {
  rw_lock(&link->links->lock);
  send_locked(link, message);
  rw_unlock(&link->links->lock);
}

/* Whatever else comes on the link's stream is ignored. Returns that stream, or NULL. */
static rw_stream *detach(rw_launcher_link *link) {
  rw_link_stream *current = link->current;
  if (current == NULL) {
    return NULL;
  }
  link->current = NULL;
  current->link = NULL;
  return current->stream;
}

static void cancel_stream(rw_launcher_link *link) {
  rw_stream *stream = detach(link);
  if (stream != NULL) {
    rw_stream_cancel(stream);
  }
}

static void attach(rw_launcher_link *link, rw_link_stream *next) {
  RW_ASSERT(!link->closed && !next->claimed);
  cancel_stream(link);
  link->current = next;
  next->link = link;
  next->claimed = true;
}

static void send_unconfirmed(rw_launcher_link *link) {
  send_kind(link, RW_LAUNCHER_BEAT);
  STAILQ_EACH (kept, &link->session.kept, next) {
    rw_stream_send(link->current->stream, kept->message);
  }
}

/* A stream that it still has ends after what is queued on it. */
static void close_link(rw_launcher_link *link, rw_status code, const char *details) {
  rw_launcher_links *links = link->links;
  RW_ASSERT(!link->closed && links->open > 0);
  rw_log(RW_LOG_DEBUG, "the link with the launcher at %s has closed: %s", link->origin.ip, details);
  rw_stream *stream = detach(link);
  if (stream != NULL) {
    rw_error failure = rw_error_of(code, "%s", details);
    rw_stream_finish(stream, code == RW_OK ? NULL : &failure);
  }
  link->closed = true;
  links->open--;
  rw_launcher_event event = {.from = link, .closed = true, .code = code};
  rw_text_copy(event.message.text, sizeof event.message.text, details);
  rw_mailbox_put_event(links->mailbox, &event);
  pthread_cond_signal(&links->ended);
}

void rw_launcher_link_refuse(rw_launcher_link *link, const rw_error *reason) {
  rw_lock(&link->links->lock);
  if (!link->closed) {
    close_link(link, reason->code, reason->message);
  }
  rw_unlock(&link->links->lock);
}

static void probe(rw_launcher_link *link, bool suspect) {
  if (link->origin.port != 0) {
    rw_prober_start(link->prober, &link->origin, suspect, (uint64_t)link->links->detector.awake);
  }
}

static void close_if_lost(rw_launcher_link *link) {
  rw_error reason;
  if (link->heard && rw_link_monitor_is_lost(&link->monitor, link->suspected,
                                             link->links->detector.awake, &reason)) {
    cancel_stream(link);
    close_link(link, reason.code, reason.message);
  }
}

static void dial(rw_launcher_link *link);

static void on_probed(void *context, uint64_t began, rw_probe_result result) {
  rw_launcher_link *link = context;
  rw_launcher_links *links = link->links;
  rw_lock(&links->lock);
  if (!link->closed) {
    if (rw_link_monitor_probed(&link->monitor, result, (rw_time)began, links->detector.awake)) {
      dial(link);
    }
    close_if_lost(link);
  }
  rw_unlock(&links->lock);
}

static rw_launcher_link *add_link(rw_launcher_links *links, uint64_t id, const rw_address *origin,
                                  bool dials) {
  rw_launcher_link *link = RW_NEW(rw_launcher_link);
  *link =
      (rw_launcher_link){.origin = *origin,
                         .links = links,
                         .prober = rw_prober_create(links->runtime->heartbeats, on_probed, link),
                         .id = id,
                         .monitor = {.timeouts = own_timeouts(links), .dials = dials}};
  rw_session_init(&link->session);
  rw_link_monitor_heard(&link->monitor, links->detector.awake);
  LIST_INSERT_HEAD(&links->all, link, all);
  links->open++;
  return link;
}

/* The first message on a stream that node 0 has accepted says which link it carries. */
static void claim(rw_link_stream *accepted, const rw_link_header *header) {
  rw_launcher_links *links = accepted->links;
  LIST_EACH (link, &links->all, all) {
    if (link->id == header->link && link->id != 0 && !link->closed) {
      rw_log(RW_LOG_INFO, "the launcher at %s has reconnected", link->origin.ip);
      attach(link, accepted);
      send_unconfirmed(link);
      return;
    }
  }
  if (header->established || links->finishing) {
    rw_error unknown =
        rw_error_of(RW_FAILED_PRECONDITION,
                    "node 0 has given this launcher up as lost, or has been started "
                    "anew; to come back to a job with --elastic, run the command again");
    accepted->claimed = true;
    rw_stream_finish(accepted->stream, header->established ? &unknown : NULL);
    return;
  }
  accepted->origin.port = header->address.port;
  /* The stream may come from a proxy. */
  if (header->address.ip[0] != '\0' && !rw_address_is_loopback(&header->address)) {
    accepted->origin = header->address;
  }
  rw_launcher_link *link = add_link(links, header->link, &accepted->origin, false);
  attach(link, accepted);
  probe(link, false);
}

static void take(rw_launcher_link *link, const rw_link_header *header,
                 const rw_launcher_message *message, size_t size) {
  rw_launcher_links *links = link->links;
  rw_session *session = &link->session;
  /* A message that is sent again has the count of its first time. */
  if (header->sequence > session->received + 1 ||
      !rw_session_confirm(session, RW_MAX(header->received, session->confirmed))) {
    close_link(link, RW_INVALID_ARGUMENT, "the two launchers' counts of messages disagree");
    return;
  }
  link->heard = true;
  link->heard_at = rw_now();
  raise_timeouts(link, own_timeouts(links));
  raise_timeouts(link, header->timeouts);
  link->monitor.port_answered |= link->monitor.dials;
  rw_link_monitor_heard(&link->monitor, links->detector.awake);
  bool is_next = header->sequence > session->received;
  if (is_next) {
    (void)rw_session_receive(session, size);
  }
  if (message->kind == RW_LAUNCHER_BYE) {
    send_kind(link, RW_LAUNCHER_BEAT);
    close_link(link, RW_OK, "it is exiting");
  } else if (links->finishing && session->confirmed == session->sent) {
    close_link(link, RW_OK, "it has all our messages");
  } else if (message->kind != RW_LAUNCHER_BEAT && (is_next || header->sequence == 0)) {
    /* Release 0.1.0 numbers nothing, and must get as far as the check of versions. */
    rw_mailbox_put_event(links->mailbox, &(rw_launcher_event){.from = link, .message = *message});
  }
}

static bool on_received(void *context, const grpc_byte_buffer *slices) {
  rw_link_stream *self = context;
  if (slices == NULL) {
    rw_lock(&self->links->lock);
    /* No later stream can name a link without an id, so there is none to wait for. */
    if (self->link != NULL && self->link->id == 0) {
      close_link(self->link, RW_OK, "its stream has ended");
    }
    rw_unlock(&self->links->lock);
    /* Not with OK, which would tell a launcher that its link has ended. */
    rw_error failure = rw_error_of(RW_UNAVAILABLE, "the stream has ended");
    rw_stream_finish(self->stream, &failure);
    return false;
  }
  upb_Arena *arena = rw_arena_create();
  upb_StringView bytes = rw_slices_flatten(slices, arena);
  rw_link_header header;
  rw_launcher_message message;
  bool valid = rw_launcher_decode(bytes, arena, &header, &message);
  upb_Arena_Free(arena);
  rw_lock(&self->links->lock);
  if (valid && !self->claimed) {
    claim(self, &header);
  }
  if (!valid) {
    rw_error error =
        rw_error_of(RW_INVALID_ARGUMENT, "the message is no rankwire.v1.LauncherMessage");
    rw_stream_finish(self->stream, &error);
  } else if (self->link != NULL) {
    take(self->link, &header, &message, bytes.size);
  }
  rw_unlock(&self->links->lock);
  return true;
}

static void on_broken(rw_launcher_link *link, rw_status code, const char *details) {
  (void)detach(link);
  bool dials = link->monitor.dials;
  if (link->id == 0 || (dials && (!link->heard || rw_stream_was_rejected(code)))) {
    close_link(link, code, details);
  } else if (dials && code == RW_OK) {
    close_link(link, code, "it is exiting");
  } else if (rw_link_monitor_broke(&link->monitor)) {
    rw_log(RW_LOG_INFO, "the connection with the launcher at %s has broken", link->origin.ip);
    probe(link, true);
  } else {
    rw_log(RW_LOG_DEBUG, "cannot reconnect to the launcher at %s: %s", link->origin.ip, details);
  }
}

static void on_closed(void *context, rw_status code, const char *details) {
  rw_link_stream *self = context;
  rw_launcher_links *links = self->links;
  rw_lock(&links->lock);
  if (self->link != NULL) {
    on_broken(self->link, code, details);
  }
  LIST_REMOVE(self, all);
  pthread_cond_signal(&links->ended);
  rw_unlock(&links->lock);
  rw_stream_release(self->stream);
  free(self);
}

static rw_link_stream *start_stream(rw_launcher_links *links, rw_stream *stream,
                                    const rw_address *origin) {
  static const rw_stream_events events = {.received = on_received, .closed = on_closed};
  RW_ASSERT_HELD(&links->lock);
  rw_link_stream *started = RW_NEW(rw_link_stream);
  *started = (rw_link_stream){.links = links, .stream = stream, .origin = *origin};
  LIST_INSERT_HEAD(&links->streams, started, all);
  rw_stream_start(stream, &events, started);
  return started;
}

static void serve(void *context, const rw_incoming *incoming) {
  rw_launcher_links *links = context;
  rw_address origin;
  if (!rw_incoming_address(incoming, &origin)) {
    origin = (rw_address){.ip = "unknown"};
  }
  rw_lock(&links->lock);
  (void)start_stream(links, incoming->stream, &origin);
  rw_unlock(&links->lock);
}

void rw_launcher_links_serve(rw_launcher_links *links, rw_listener *listener) {
  rw_listener_route(listener, RW_METHOD_FOLLOW, 4 * RW_KIB, serve, links);
}

static void dial(rw_launcher_link *link) {
  rw_launcher_links *links = link->links;
  /* Node 0 starts processes on our host, so it must have the worker role: a coordinator's is not
   * enough. */
  rw_dial to = {.address = &link->origin, .expected = RW_EXPECT_WORKER, .method = RW_PATH_FOLLOW};
  attach(link, start_stream(links, rw_stream_dial(links->runtime, &to), &link->origin));
  rw_link_monitor_dialled(&link->monitor, links->detector.awake);
  send_unconfirmed(link);
}

rw_launcher_link *rw_launcher_links_dial(rw_launcher_links *links, const rw_address *address,
                                         const rw_address *ours, const rw_launcher_message *hello) {
  rw_lock(&links->lock);
  links->ours = *ours;
  rw_launcher_link *link = add_link(links, links->id, address, true);
  send_locked(link, hello);
  dial(link);
  rw_unlock(&links->lock);
  return link;
}

static void tick(rw_timer *ticker) {
  rw_launcher_links *links = RW_CONTAINER(ticker, rw_launcher_links, ticker);
  rw_lock(&links->lock);
  rw_detector_tick(&links->detector, rw_now());
  rw_time now = links->detector.awake;
  bool beat = now >= links->beat_at;
  if (beat) {
    links->beat_at = now + rw_heartbeat_interval(links->runtime->settings.heartbeat_timeout);
  }
  LIST_EACH (link, &links->all, all) {
    if (link->closed) {
      continue;
    }
    if (links->hurried) {
      link->monitor.timeouts.outage = link->monitor.timeouts.heartbeat;
    }
    if (beat && link->heard) {
      send_kind(link, RW_LAUNCHER_BEAT);
    }
    if (rw_link_monitor_probe_due(&link->monitor, now)) {
      probe(link, false);
    }
    close_if_lost(link);
  }
  rw_unlock(&links->lock);
  rw_timer_start(links->runtime->heartbeats, ticker, rw_after(links->detector.period));
}

rw_launcher_links *rw_launcher_links_create(rw_runtime *runtime, rw_mailbox *mailbox) {
  rw_launcher_links *links = RW_NEW(rw_launcher_links);
  *links = (rw_launcher_links){
      .runtime = runtime, .mailbox = mailbox, .ticker.fire = tick, .id = rw_random_id()};
  rw_mutex_init(&links->lock, RW_LOCK_LAUNCHER_LINKS);
  rw_cond_init(&links->ended);
  rw_detector_init(&links->detector, rw_heartbeat_tick(runtime->settings.heartbeat_timeout));
  tick(&links->ticker);
  return links;
}

void rw_launcher_links_hurry(rw_launcher_links *links) { links->hurried = true; }

void rw_launcher_links_finish(rw_launcher_links *links) {
  rw_lock(&links->lock);
  links->finishing = true;
  LIST_EACH (link, &links->all, all) {
    if (!link->closed) {
      send_kind(link, RW_LAUNCHER_BYE);
    }
  }
  rw_unlock(&links->lock);
}

static bool wait_for_end(rw_launcher_links *links, bool of_streams, rw_time deadline) {
  rw_lock(&links->lock);
  while ((links->open > 0 || (of_streams && !LIST_EMPTY(&links->streams))) &&
         rw_pool_wait(links->runtime->pool, &links->ended, &links->lock, deadline)) {
  }
  bool closed = links->open == 0;
  rw_unlock(&links->lock);
  return closed;
}

bool rw_launcher_links_wait(rw_launcher_links *links, rw_time deadline) {
  return wait_for_end(links, false, deadline);
}

void rw_launcher_links_drain(rw_launcher_links *links) {
  (void)wait_for_end(links, true, rw_after(links->runtime->settings.close_wait));
}

void rw_launcher_links_destroy(rw_launcher_links *links) {
  rw_timer_finish(links->runtime->heartbeats, &links->ticker);
  rw_lock(&links->lock);
  links->finishing = true;
  LIST_EACH (stream, &links->streams, all) {
    rw_stream_cancel(stream->stream);
  }
  LIST_EACH (link, &links->all, all) {
    if (!link->closed) {
      close_link(link, RW_CANCELLED, "this launcher is exiting");
    }
  }
  rw_unlock(&links->lock);
  (void)wait_for_end(links, true, RW_NEVER);
  RW_EACH_SAFE (link, LIST_FIRST(&links->all), LIST_NEXT(link, all)) {
    rw_launcher_link_release(link);
  }
  free(links);
}

void rw_launcher_link_release(rw_launcher_link *link) {
  rw_lock(&link->links->lock);
  RW_ASSERT(link->closed);
  LIST_REMOVE(link, all);
  rw_unlock(&link->links->lock);
  rw_prober_destroy(link->prober);
  rw_session_clear(&link->session);
  free(link);
}
