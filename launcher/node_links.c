/* Encodes the launchers' messages on gRPC streams, and closes a stream that falls silent. */
#include "launcher/node_links.h"

#include <stdio.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/mutex.h"
#include "common/base/text.h"
#include "common/grpc/methods.h"
#include "common/grpc/slices.h"
#include "common/grpc/stream.h"
#include "common/membership/features.h"
#include "common/membership/heartbeat.h"

struct rw_launcher_links {
  rw_runtime *runtime;
  rw_mailbox *mailbox;
  rw_timer ticker;

  rw_mutex lock;
  pthread_cond_t link_closed;
  LIST_HEAD(, rw_launcher_link) all;
  size_t open;
  bool finishing;
  rw_detector detector; /* for its clock, which stands still while we are suspended */
  rw_time beat_at;
};

void rw_launcher_link_send(rw_launcher_link *link, const rw_launcher_message *message) {
  upb_Arena *arena = rw_arena_create();
  rankwire_v1_LauncherMessage *wire = rankwire_v1_LauncherMessage_new(arena);
  rankwire_v1_LauncherMessage_set_kind(wire, (int32_t)message->kind);
  rankwire_v1_LauncherMessage_set_heartbeat_timeout(
      wire, rw_seconds(link->links->runtime->settings.heartbeat_timeout));
  rankwire_v1_LauncherMessage_set_version(wire, rw_view(RW_VERSION));
  rankwire_v1_LauncherMessage_set_features(wire, RW_FEATURES);
  rankwire_v1_LauncherMessage_set_rank(wire, message->rank);
  rankwire_v1_LauncherMessage_set_exit_status(wire, message->exit_status);
  rankwire_v1_LauncherMessage_set_signal(wire, message->signal);
  rankwire_v1_LauncherMessage_set_restart_count(wire, message->restart_count);
  rankwire_v1_LauncherMessage_set_master_port(wire, message->master_port);
  if (message->kind == RW_REPORT_HELLO) {
    rankwire_v1_LaunchPlan *plan = rankwire_v1_LauncherMessage_mutable_plan(wire, arena);
    rankwire_v1_LaunchPlan_set_job(plan, rw_view(message->text));
    rankwire_v1_LaunchPlan_set_node_rank(plan, message->plan.node_rank);
    rankwire_v1_LaunchPlan_set_nodes(plan, message->plan.nodes);
    rankwire_v1_LaunchPlan_set_workers(plan, message->plan.workers);
    rankwire_v1_LaunchPlan_set_max_restarts(plan, message->plan.max_restarts);
    rankwire_v1_LaunchPlan_set_elastic(plan, message->plan.elastic);
    rankwire_v1_LaunchPlan_set_outer_launch(plan, rw_view(message->plan.outer_launch));
  } else {
    rankwire_v1_LauncherMessage_set_text(wire, rw_view(message->text));
  }
  rw_buffer *encoded = rw_message_encode(wire, &rankwire__v1__LauncherMessage_msg_init, arena);
  rw_stream_send(link->stream, encoded);
  rw_buffer_unref(encoded);
}

static rw_launcher_message from_wire(const rankwire_v1_LauncherMessage *wire) {
  rw_launcher_message message = {
      .kind = (rw_launcher_message_kind)rankwire_v1_LauncherMessage_kind(wire),
      .rank = rankwire_v1_LauncherMessage_rank(wire),
      .exit_status = rankwire_v1_LauncherMessage_exit_status(wire),
      .signal = rankwire_v1_LauncherMessage_signal(wire),
      .restart_count = rankwire_v1_LauncherMessage_restart_count(wire),
      .version = rw_version_read(rankwire_v1_LauncherMessage_version(wire)),
      .features = rankwire_v1_LauncherMessage_features(wire),
      .master_port = (uint16_t)rankwire_v1_LauncherMessage_master_port(wire)};
  upb_StringView text = rankwire_v1_LauncherMessage_text(wire);
  const rankwire_v1_LaunchPlan *plan = rankwire_v1_LauncherMessage_plan(wire);
  if (plan != NULL) {
    text = rankwire_v1_LaunchPlan_job(plan);
    message.plan = (rw_plan){.node_rank = rankwire_v1_LaunchPlan_node_rank(plan),
                             .nodes = rankwire_v1_LaunchPlan_nodes(plan),
                             .workers = rankwire_v1_LaunchPlan_workers(plan),
                             .max_restarts = rankwire_v1_LaunchPlan_max_restarts(plan),
                             .elastic = rankwire_v1_LaunchPlan_elastic(plan)};
    rw_view_to_string(message.plan.outer_launch, sizeof message.plan.outer_launch,
                      rankwire_v1_LaunchPlan_outer_launch(plan));
  }
  rw_view_to_string(message.text, sizeof message.text, text);
  return message;
}

static void take(rw_launcher_link *link, const rankwire_v1_LauncherMessage *wire) {
  rw_launcher_links *links = link->links;
  rw_lock(&links->lock);
  link->heard = true;
  link->heard_at = links->detector.awake;
  link->timeout = RW_MAX(links->runtime->settings.heartbeat_timeout,
                         rw_span(rankwire_v1_LauncherMessage_heartbeat_timeout(wire)));
  rw_unlock(&links->lock);
  rw_launcher_event event = {.from = link, .message = from_wire(wire)};
  if (event.message.kind != RW_LAUNCHER_BEAT) {
    rw_mailbox_put_event(links->mailbox, &event);
  }
}

static bool on_received(void *context, const grpc_byte_buffer *slices) {
  rw_launcher_link *link = context;
  if (slices == NULL) {
    rw_stream_finish(link->stream, NULL);
    return false;
  }
  upb_Arena *arena = rw_arena_create();
  upb_StringView bytes = rw_slices_flatten(slices, arena);
  const rankwire_v1_LauncherMessage *wire =
      rankwire_v1_LauncherMessage_parse(bytes.data, bytes.size, arena);
  if (wire != NULL) {
    take(link, wire);
  } else {
    rw_error error =
        rw_error_of(RW_INVALID_ARGUMENT, "the message is no rankwire.v1.LauncherMessage");
    rw_stream_finish(link->stream, &error);
  }
  upb_Arena_Free(arena);
  return true;
}

static void on_closed(void *context, rw_status code, const char *details) {
  rw_launcher_link *link = context;
  rw_launcher_links *links = link->links;
  rw_log(RW_LOG_DEBUG, "the stream with the launcher at %s has closed: %s", link->origin.ip,
         code == RW_OK ? "in good order" : details);
  rw_launcher_event event = {.from = link, .closed = true, .code = code};
  rw_text_copy(event.message.text, sizeof event.message.text, details);
  rw_lock(&links->lock);
  RW_ASSERT(links->open > 0);
  link->closed = true;
  links->open--;
  rw_mailbox_put_event(links->mailbox, &event);
  pthread_cond_signal(&links->link_closed);
  rw_unlock(&links->lock);
}

static rw_launcher_link *start_link(rw_launcher_links *links, rw_stream *stream,
                                    const rw_address *origin) {
  static const rw_stream_events events = {.received = on_received, .closed = on_closed};
  rw_launcher_link *link = RW_NEW(rw_launcher_link);
  *link = (rw_launcher_link){
      .links = links, .stream = stream, .origin = *origin, .close_reason = "its connection closed"};
  rw_lock(&links->lock);
  LIST_INSERT_HEAD(&links->all, link, all);
  links->open++;
  rw_stream_start(stream, &events, link);
  if (links->finishing) {
    rw_stream_finish(stream, NULL);
  }
  rw_unlock(&links->lock);
  return link;
}

static void serve(void *links, const rw_incoming *incoming) {
  rw_address origin;
  if (!rw_incoming_address(incoming, &origin)) {
    origin = (rw_address){.ip = "unknown"};
  }
  (void)start_link(links, incoming->stream, &origin);
}

void rw_launcher_links_serve(rw_launcher_links *links, rw_listener *listener) {
  rw_listener_route(listener, RW_METHOD_FOLLOW, 4 * RW_KIB, serve, links);
}

rw_launcher_link *rw_launcher_links_dial(rw_launcher_links *links, const rw_address *address) {
  /* Node 0 starts processes on our host, so it must have the worker role: a coordinator's is not
   * enough. */
  rw_dial dial = {.address = address, .expected = RW_EXPECT_WORKER, .method = RW_PATH_FOLLOW};
  return start_link(links, rw_stream_dial(links->runtime, &dial), address);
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
    if (!link->heard || link->closed) {
      continue;
    }
    if (now - link->heard_at > link->timeout) {
      (void)snprintf(link->close_reason, sizeof link->close_reason, "it was silent for %g s",
                     rw_seconds(link->timeout));
      rw_stream_cancel(link->stream);
    } else if (beat) {
      rw_launcher_link_send(link, &(rw_launcher_message){.kind = RW_LAUNCHER_BEAT});
    }
  }
  rw_unlock(&links->lock);
  rw_timer_start(links->runtime->heartbeats, ticker, rw_after(links->detector.period));
}

rw_launcher_links *rw_launcher_links_create(rw_runtime *runtime, rw_mailbox *mailbox) {
  rw_launcher_links *links = RW_NEW(rw_launcher_links);
  *links = (rw_launcher_links){.runtime = runtime, .mailbox = mailbox, .ticker.fire = tick};
  rw_mutex_init(&links->lock, RW_LOCK_LAUNCHER_LINKS);
  pthread_cond_init(&links->link_closed, NULL);
  rw_detector_init(&links->detector, rw_heartbeat_tick(runtime->settings.heartbeat_timeout));
  tick(&links->ticker);
  return links;
}

static void end_all(rw_launcher_links *links, bool cancel, rw_time deadline) {
  rw_lock(&links->lock);
  links->finishing = true;
  LIST_EACH (link, &links->all, all) {
    if (cancel) {
      rw_stream_cancel(link->stream);
    } else {
      rw_stream_finish(link->stream, NULL);
    }
  }
  while (links->open > 0 &&
         rw_pool_wait(links->runtime->pool, &links->link_closed, &links->lock, deadline)) {
  }
  rw_unlock(&links->lock);
}

void rw_launcher_links_finish(rw_launcher_links *links) {
  end_all(links, false, rw_after(links->runtime->settings.close_wait));
}

void rw_launcher_links_destroy(rw_launcher_links *links) {
  rw_timer_finish(links->runtime->heartbeats, &links->ticker);
  end_all(links, true, RW_NEVER);
  for (rw_launcher_link *link = LIST_FIRST(&links->all), *next = NULL; link != NULL; link = next) {
    next = LIST_NEXT(link, all);
    rw_launcher_link_release(link);
  }
  free(links);
}

void rw_launcher_link_release(rw_launcher_link *link) {
  rw_lock(&link->links->lock);
  LIST_REMOVE(link, all);
  rw_unlock(&link->links->lock);
  rw_stream_release(link->stream);
  free(link);
}
