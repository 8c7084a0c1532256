#include "agent/ring/root.h"

#include <search.h>
#include <string.h>

#include "agent/ring/arrivals.h"
#include "client/client.h"
#include "common/base/error.h"
#include "common/base/message.h"
#include "common/membership/wire.h"

/* A kept call is not told of its cancellation, so they are looked through. */
static const rw_time sweep_period = 50 * RW_MILLISECOND;

struct rw_desk {
  rw_node *node;
  rw_client *client;
  rw_timer sweeper;
  _Atomic uint64_t regrouping;

  pthread_mutex_t lock;
  uint64_t generation; /* of every book */
  void *index;         /* a tree of <search.h> */
  SLIST_HEAD(, book) books;
  size_t waiting;
};

static int compare_books(const void *one, const void *other) {
  upb_StringView a = ((const book *)one)->key;
  upb_StringView b = ((const book *)other)->key;
  return a.size != b.size ? (a.size > b.size) - (a.size < b.size) : memcmp(a.data, b.data, a.size);
}

/* Ends the waits that can end, and with a `refusal` the others too. */
static void answer(rw_desk *desk, const book *ring, meeting *at, rw_buffer *refusal) {
  for (waiter **link = &SLIST_FIRST(&at->waiters); *link != NULL;) {
    waiter *each = *link;
    rw_buffer *reply = rw_meeting_can_answer(ring, at, each->step) ? at->verdict : refusal;
    if (reply == NULL && !rw_call_cancelled(each->call)) {
      link = &SLIST_NEXT(each, next);
      continue;
    }
    *link = SLIST_NEXT(each, next);
    rw_call_reply(each->call, reply);
    free(each);
    desk->waiting--;
  }
}

static rw_buffer *abortion(const char *cause) {
  rw_error error;
  rw_fail(&error, RW_ABORTED, "%s", cause);
  return rw_verdict_of_failure(&error, false);
}

static void clear(rw_desk *desk) {
  rw_buffer *refusal = abortion("the job has regrouped");
  book *ring = NULL;
  SLIST_FOREACH (ring, &desk->books, books) {
    for (meeting *at = TAILQ_FIRST(&ring->meetings); at != NULL;) {
      meeting *following = TAILQ_NEXT(at, meetings);
      answer(desk, ring, at, refusal);
      rw_book_forget(ring, at);
      at = following;
    }
  }
  rw_buffer_unref(refusal);
  tdestroy(desk->index, free);
  desk->index = NULL;
  SLIST_INIT(&desk->books);
}

static void lock_in_current_generation(rw_desk *desk) {
  pthread_mutex_lock(&desk->lock);
  uint64_t generation = rw_worker_table_generation(desk->node->workers);
  if (desk->generation != generation) {
    clear(desk);
    desk->generation = generation;
  }
}

static void sweep(rw_timer *sweeper) {
  rw_desk *desk = RW_CONTAINER(sweeper, rw_desk, sweeper);
  lock_in_current_generation(desk);
  rw_buffer *refusal =
      desk->regrouping == desk->generation ? abortion("its root has called regroup") : NULL;
  book *ring = NULL;
  meeting *at = NULL;
  SLIST_FOREACH (ring, &desk->books, books) {
    TAILQ_FOREACH (at, &ring->meetings, meetings) {
      answer(desk, ring, at, at->verdict == NULL ? refusal : NULL);
    }
  }
  rw_buffer_unref(refusal);
  if (desk->waiting > 0) {
    rw_timer_start(desk->node->timers, sweeper, rw_after(sweep_period));
  }
  pthread_mutex_unlock(&desk->lock);
}

rw_desk *rw_desk_create(rw_node *node, rw_client *client) {
  rw_desk *desk = RW_NEW(rw_desk);
  desk->node = node;
  desk->client = client;
  desk->sweeper.fire = sweep;
  pthread_mutex_init(&desk->lock, NULL);
  return desk;
}

void rw_desk_destroy(rw_desk *desk) {
  clear(desk);
  free(desk);
}

void rw_desk_set_regrouping(rw_desk *desk, uint64_t generation) { desk->regrouping = generation; }

static book *find_book(rw_desk *desk, const rankwire_v1_Ring *ring) {
  upb_Arena *arena = rw_arena_create();
  book wanted = {0};
  wanted.key.data = rankwire_v1_Ring_serialize(ring, arena, &wanted.key.size);
  book *const *found = (book *const *)tfind(&wanted, &desk->index, compare_books);
  book *result = found != NULL ? *found : gpr_zalloc(sizeof(book) + wanted.key.size);
  if (found == NULL) {
    size_t count = 0;
    rankwire_v1_Ring_ranks(ring, &count);
    result->key =
        (upb_StringView){memcpy(result + 1, wanted.key.data, wanted.key.size), wanted.key.size};
    result->purpose = rankwire_v1_Ring_purpose(ring);
    result->size = (int32_t)(count > 0 ? count : rw_worker_table_size(desk->node->workers));
    TAILQ_INIT(&result->meetings);
    SLIST_INSERT_HEAD(&desk->books, result, books);
    tsearch(result, &desk->index, compare_books);
  }
  upb_Arena_Free(arena);
  return result;
}

/* Records the request's step. `*at` is NULL if its meeting is over. */
static rw_status visit(rw_desk *desk, const rankwire_v1_RingRequest *request, book **ring,
                       meeting **at, rw_error *error) {
  const rankwire_v1_Ring *named = rankwire_v1_RingRequest_ring(request);
  int32_t member = rankwire_v1_RingRequest_member(request);
  int32_t step = rankwire_v1_RingRequest_step(request);
  if (rankwire_v1_Ring_generation(named) != desk->generation || desk->generation == 0) {
    return rw_fail(error, RW_ABORTED, "the job has regrouped");
  }
  *ring = find_book(desk, named);
  if (member < 0 || member >= (*ring)->size || step < 0 || step >= STEPS) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "the root knows no such member or step");
  }
  *at = rw_book_attend(*ring, rankwire_v1_RingRequest_sequence(request), member, step);
  return RW_OK;
}

rw_buffer *rw_desk_offer(rw_desk *desk, const rankwire_v1_RingRequest *request,
                         rw_buffer *verdict) {
  book *ring = NULL;
  meeting *at = NULL;
  rw_buffer *standing = NULL;
  lock_in_current_generation(desk);
  if (visit(desk, request, &ring, &at, NULL) != RW_OK || at == NULL) {
    standing = abortion("the job has regrouped");
  } else {
    if (at->verdict == NULL && verdict != NULL) {
      at->verdict = rw_buffer_ref(verdict);
      answer(desk, ring, at, NULL);
    }
    standing = rw_buffer_ref(at->verdict);
  }
  pthread_mutex_unlock(&desk->lock);
  return standing;
}

static rankwire_v1_RingRequest *parse(const rw_call *call, upb_Arena *arena) {
  rw_bytes bytes = rw_buffer_segment(rw_call_request(call), 0);
  return rankwire_v1_RingRequest_parse(bytes.data, bytes.size, arena);
}

const rankwire_v1_RingRequest *rw_desk_demand(rw_desk *desk, upb_Arena *arena) {
  const rankwire_v1_RingRequest *request = NULL;
  lock_in_current_generation(desk);
  book *ring = NULL;
  meeting *at = NULL;
  SLIST_FOREACH (ring, &desk->books, books) {
    TAILQ_FOREACH (at, &ring->meetings, meetings) {
      if (request == NULL && ring->purpose == rankwire_v1_Ring_NCCL_IDS && at->verdict == NULL &&
          !SLIST_EMPTY(&at->waiters)) {
        request = parse(SLIST_FIRST(&at->waiters)->call, arena);
      }
    }
  }
  pthread_mutex_unlock(&desk->lock);
  return request;
}

/* Returns the answer, and sets `*tell` if the members need telling as they no longer wait here. */
static rw_buffer *take_failure(rw_desk *desk, rankwire_v1_RingRequest *request, const book *ring,
                               meeting *at, upb_Arena *arena, bool *tell) {
  if (at->failed) {
    return rw_buffer_ref(at->verdict);
  }
  rw_error failure;
  rw_status code =
      rw_error_from_wire(rankwire_v1_RingRequest_mutable_failure(request, arena), &failure);
  bool started = at->taken[ARRIVE] == ring->size;
  if (code == RW_DEADLINE_EXCEEDED) {
    rw_meeting_blame(rankwire_v1_RingRequest_ring(request), ring, at, &failure);
    if (!started) {
      rw_meeting_withdraw(at, rankwire_v1_RingRequest_member(request));
      return rw_verdict_of_failure(&failure, true);
    }
    rankwire_v1_Failure *named = rankwire_v1_Failure_new(arena);
    rw_error_to_wire(&failure, named, arena);
    rankwire_v1_RingRequest_set_failure(request, named);
  }
  rw_buffer_unref(at->verdict);
  at->verdict = rw_verdict_of_failure(&failure, false);
  at->failed = true;
  answer(desk, ring, at, NULL);
  *tell = started;
  return rw_buffer_ref(at->verdict);
}

/* Takes over `arena`. The root's own communicator passes it on to the other members. */
static void tell_members(rw_desk *desk, const rankwire_v1_RingRequest *request, upb_Arena *arena) {
  rw_target root = rw_to_rank(rankwire_v1_Ring_root(rankwire_v1_RingRequest_ring(request)));
  rw_buffer *news = rw_message_encode(request, &rankwire__v1__RingRequest_msg_init, arena);
  (void)!rw_client_start_internal(desk->client, root, RW_RING_HEALTH_FUNCTION, news,
                                  rw_seconds(desk->node->settings.connect_timeout), NULL, NULL);
  rw_buffer_unref(news);
}

rankwire_v1_RingRequest *rw_ring_request_of(rw_call *call, upb_Arena *arena) {
  if (rw_call_worker(call) == NULL) {
    rw_call_fail(call, RW_PERMISSION_DENIED, "only the job's workers take part in its rings");
    return NULL;
  }
  rankwire_v1_RingRequest *request = parse(call, arena);
  if (request == NULL || !rankwire_v1_RingRequest_has_ring(request)) {
    rw_call_fail(call, RW_INVALID_ARGUMENT, "the request is no rankwire.v1.RingRequest");
    return NULL;
  }
  return request;
}

static void keep_waiting(rw_desk *desk, const book *ring, meeting *at, rw_call *call,
                         int32_t step) {
  waiter *added = RW_NEW(waiter);
  *added = (waiter){.call = call, .step = step};
  SLIST_INSERT_HEAD(&at->waiters, added, next);
  desk->waiting++;
  if (rw_meeting_can_answer(ring, at, step)) {
    answer(desk, ring, at, NULL);
  } else if (desk->waiting == 1) {
    rw_timer_start(desk->node->timers, &desk->sweeper, rw_after(sweep_period));
  }
}

void rw_desk_handle(rw_call *call, void *context) {
  rw_desk *desk = context;
  upb_Arena *arena = rw_arena_create();
  rankwire_v1_RingRequest *request = rw_ring_request_of(call, arena);
  if (request == NULL) {
    upb_Arena_Free(arena);
    return;
  }
  int32_t step = rankwire_v1_RingRequest_step(request);
  book *ring = NULL;
  meeting *at = NULL;
  rw_error error;
  lock_in_current_generation(desk);
  bool known = visit(desk, request, &ring, &at, &error) == RW_OK;
  bool tell = false;
  if (at != NULL && step != FAIL) {
    keep_waiting(desk, ring, at, call, step);
  } else {
    rw_buffer *reply = at != NULL ? take_failure(desk, request, ring, at, arena, &tell)
                                  : abortion(known ? "that set-up is over" : error.message);
    rw_call_reply(call, reply);
    rw_buffer_unref(reply);
  }
  pthread_mutex_unlock(&desk->lock);
  if (tell) {
    tell_members(desk, request, arena);
  } else {
    upb_Arena_Free(arena);
  }
}
