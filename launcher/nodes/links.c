#include "launcher/nodes/links.h"

#include <stdio.h>

#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/grpc/methods.h"
#include "common/grpc/slices.h"
#include "common/grpc/stream.h"
#include "common/membership/heartbeat.h"

struct rw_ties {
  rw_node *node;
  rw_mailbox *mailbox;
  rw_timer ticker;

  pthread_mutex_t lock;
  pthread_cond_t tie_closed;
  LIST_HEAD(, rw_tie) all;
  size_t open;
  bool finishing;
  rw_watch watch; /* for its clock, which stands still while we are suspended */
  rw_time beat_at;
};

struct rw_tie {
  rw_ties *ties;
  rw_stream *stream;
  rw_address origin;
  int32_t node; /* the main thread's */
  atomic_bool heard;

  /* Under the lock. */
  LIST_ENTRY(rw_tie) all;
  bool closed;
  rw_time heard_at;
  rw_time timeout;
  char fate[64];
};

void rw_tie_send(rw_tie *tie, const rw_note *note) {
  upb_Arena *arena = rw_arena_create();
  rankwire_v1_LauncherNote *message = rankwire_v1_LauncherNote_new(arena);
  rankwire_v1_LauncherNote_set_kind(message, (int32_t)note->kind);
  rankwire_v1_LauncherNote_set_heartbeat_timeout(
      message, rw_seconds(tie->ties->node->settings.heartbeat_timeout));
  rankwire_v1_LauncherNote_set_rank(message, note->rank);
  rankwire_v1_LauncherNote_set_exit_status(message, note->exit_status);
  rankwire_v1_LauncherNote_set_signal(message, note->signal);
  rankwire_v1_LauncherNote_set_restart_count(message, note->restart_count);
  rankwire_v1_LauncherNote_set_master_port(message, note->master_port);
  if (note->kind == RW_REPORT_HELLO) {
    rankwire_v1_LaunchPlan *plan = rankwire_v1_LauncherNote_mutable_plan(message, arena);
    rankwire_v1_LaunchPlan_set_job(plan, rw_view(note->text));
    rankwire_v1_LaunchPlan_set_node_rank(plan, note->plan.node_rank);
    rankwire_v1_LaunchPlan_set_nodes(plan, note->plan.nodes);
    rankwire_v1_LaunchPlan_set_workers(plan, note->plan.workers);
    rankwire_v1_LaunchPlan_set_max_restarts(plan, note->plan.max_restarts);
    rankwire_v1_LaunchPlan_set_elastic(plan, note->plan.elastic);
    rankwire_v1_LaunchPlan_set_outer_launch(plan, rw_view(note->plan.outer_launch));
  } else {
    rankwire_v1_LauncherNote_set_text(message, rw_view(note->text));
  }
  rw_buffer *encoded = rw_message_encode(message, &rankwire__v1__LauncherNote_msg_init, arena);
  rw_stream_send(tie->stream, encoded);
  rw_buffer_unref(encoded);
}

static rw_note from_wire(const rankwire_v1_LauncherNote *message) {
  rw_note note = {.kind = (rw_note_kind)rankwire_v1_LauncherNote_kind(message),
                  .rank = rankwire_v1_LauncherNote_rank(message),
                  .exit_status = rankwire_v1_LauncherNote_exit_status(message),
                  .signal = rankwire_v1_LauncherNote_signal(message),
                  .restart_count = rankwire_v1_LauncherNote_restart_count(message),
                  .master_port = (uint16_t)rankwire_v1_LauncherNote_master_port(message)};
  upb_StringView text = rankwire_v1_LauncherNote_text(message);
  const rankwire_v1_LaunchPlan *plan = rankwire_v1_LauncherNote_plan(message);
  if (plan != NULL) {
    text = rankwire_v1_LaunchPlan_job(plan);
    note.plan = (rw_plan){.node_rank = rankwire_v1_LaunchPlan_node_rank(plan),
                          .nodes = rankwire_v1_LaunchPlan_nodes(plan),
                          .workers = rankwire_v1_LaunchPlan_workers(plan),
                          .max_restarts = rankwire_v1_LaunchPlan_max_restarts(plan),
                          .elastic = rankwire_v1_LaunchPlan_elastic(plan)};
    rw_view_to_string(note.plan.outer_launch, sizeof note.plan.outer_launch,
                      rankwire_v1_LaunchPlan_outer_launch(plan));
  }
  rw_view_to_string(note.text, sizeof note.text, text);
  return note;
}

static void take(rw_tie *tie, const rankwire_v1_LauncherNote *message) {
  rw_ties *ties = tie->ties;
  pthread_mutex_lock(&ties->lock);
  tie->heard = true;
  tie->heard_at = ties->watch.awake;
  tie->timeout = RW_MAX(ties->node->settings.heartbeat_timeout,
                        rw_span(rankwire_v1_LauncherNote_heartbeat_timeout(message)));
  pthread_mutex_unlock(&ties->lock);
  rw_letter letter = {.from = tie, .note = from_wire(message)};
  if (letter.note.kind != RW_NOTE_BEAT) {
    rw_mailbox_deliver(ties->mailbox, &letter);
  }
}

static bool on_received(void *context, const grpc_byte_buffer *slices) {
  rw_tie *tie = context;
  if (slices == NULL) {
    rw_stream_finish(tie->stream, NULL);
    return false;
  }
  upb_Arena *arena = rw_arena_create();
  upb_StringView bytes = rw_slices_flatten(slices, arena);
  const rankwire_v1_LauncherNote *message =
      rankwire_v1_LauncherNote_parse(bytes.data, bytes.size, arena);
  if (message != NULL) {
    take(tie, message);
  } else {
    rw_error error;
    rw_fail(&error, RW_INVALID_ARGUMENT, "the message is no rankwire.v1.LauncherNote");
    rw_tie_refuse(tie, &error);
  }
  upb_Arena_Free(arena);
  return true;
}

static void on_closed(void *context, rw_status code, const char *details) {
  rw_tie *tie = context;
  rw_ties *ties = tie->ties;
  rw_letter letter = {.from = tie, .closed = true, .code = code};
  rw_text_copy(letter.note.text, sizeof letter.note.text, details);
  pthread_mutex_lock(&ties->lock);
  tie->closed = true;
  ties->open--;
  rw_mailbox_deliver(ties->mailbox, &letter);
  pthread_cond_signal(&ties->tie_closed);
  pthread_mutex_unlock(&ties->lock);
}

static rw_tie *start_tie(rw_ties *ties, rw_stream *stream, const rw_address *origin) {
  static const rw_stream_events events = {.received = on_received, .closed = on_closed};
  rw_tie *tie = RW_NEW(rw_tie);
  *tie =
      (rw_tie){.ties = ties, .stream = stream, .origin = *origin, .fate = "its connection closed"};
  pthread_mutex_lock(&ties->lock);
  LIST_INSERT_HEAD(&ties->all, tie, all);
  ties->open++;
  rw_stream_start(stream, &events, tie);
  if (ties->finishing) {
    rw_stream_finish(stream, NULL);
  }
  pthread_mutex_unlock(&ties->lock);
  return tie;
}

static void serve(void *ties, const rw_incoming *incoming) {
  rw_address origin;
  if (!rw_incoming_origin(incoming, &origin)) {
    origin = (rw_address){.ip = "unknown"};
  }
  (void)start_tie(ties, incoming->stream, &origin);
}

void rw_ties_serve(rw_ties *ties, rw_listener *listener) {
  rw_listener_route(listener, RW_METHOD_FOLLOW, 4 * RW_KIB, serve, ties);
}

rw_tie *rw_ties_dial(rw_ties *ties, const rw_address *address) {
  /* Node 0 starts processes on our host, so a mere coordinator will not do. */
  rw_dial dial = {.address = address, .expected = RW_EXPECT_WORKER, .method = RW_PATH_FOLLOW};
  return start_tie(ties, rw_stream_dial(ties->node, &dial), address);
}

static void tick(rw_timer *ticker) {
  rw_ties *ties = RW_CONTAINER(ticker, rw_ties, ticker);
  pthread_mutex_lock(&ties->lock);
  rw_watch_tick(&ties->watch, rw_now());
  rw_time now = ties->watch.awake;
  bool beat = now >= ties->beat_at;
  if (beat) {
    ties->beat_at = now + rw_heartbeat_interval(ties->node->settings.heartbeat_timeout);
  }
  rw_tie *tie = NULL;
  LIST_FOREACH (tie, &ties->all, all) {
    if (!tie->heard || tie->closed) {
      continue;
    }
    if (now - tie->heard_at > tie->timeout) {
      (void)snprintf(tie->fate, sizeof tie->fate, "it was silent for %g s",
                     rw_seconds(tie->timeout));
      rw_stream_cancel(tie->stream);
    } else if (beat) {
      rw_tie_send(tie, &(rw_note){.kind = RW_NOTE_BEAT});
    }
  }
  pthread_mutex_unlock(&ties->lock);
  rw_timer_start(ties->node->heartbeats, ticker, rw_after(ties->watch.period));
}

rw_ties *rw_ties_create(rw_node *node, rw_mailbox *mailbox) {
  rw_ties *ties = RW_NEW(rw_ties);
  *ties = (rw_ties){.node = node, .mailbox = mailbox, .ticker.fire = tick};
  pthread_mutex_init(&ties->lock, NULL);
  pthread_cond_init(&ties->tie_closed, NULL);
  rw_watch_init(&ties->watch, rw_heartbeat_tick(node->settings.heartbeat_timeout));
  tick(&ties->ticker);
  return ties;
}

static void end_all(rw_ties *ties, bool cancel, rw_time deadline) {
  pthread_mutex_lock(&ties->lock);
  ties->finishing = true;
  rw_tie *tie = NULL;
  LIST_FOREACH (tie, &ties->all, all) {
    if (cancel) {
      rw_stream_cancel(tie->stream);
    } else {
      rw_stream_finish(tie->stream, NULL);
    }
  }
  while (ties->open > 0 &&
         rw_pool_wait(ties->node->pool, &ties->tie_closed, &ties->lock, deadline)) {
  }
  pthread_mutex_unlock(&ties->lock);
}

void rw_ties_finish(rw_ties *ties) {
  end_all(ties, false, rw_after(ties->node->settings.close_wait));
}

void rw_ties_destroy(rw_ties *ties) {
  rw_timer_finish(ties->node->heartbeats, &ties->ticker);
  end_all(ties, true, RW_NEVER);
  for (rw_tie *tie = LIST_FIRST(&ties->all), *next = NULL; tie != NULL; tie = next) {
    next = LIST_NEXT(tie, all);
    rw_tie_release(tie);
  }
  free(ties);
}

void rw_tie_refuse(rw_tie *tie, const rw_error *reason) { rw_stream_finish(tie->stream, reason); }

const char *rw_tie_origin(const rw_tie *tie) { return tie->origin.ip; }

bool rw_tie_was_heard(const rw_tie *tie) { return tie->heard; }

const char *rw_tie_fate(const rw_tie *tie) { return tie->fate; }

int32_t rw_tie_node(const rw_tie *tie) { return tie->node; }

void rw_tie_set_node(rw_tie *tie, int32_t node) { tie->node = node; }

void rw_tie_release(rw_tie *tie) {
  pthread_mutex_lock(&tie->ties->lock);
  LIST_REMOVE(tie, all);
  pthread_mutex_unlock(&tie->ties->lock);
  rw_stream_release(tie->stream);
  free(tie);
}
