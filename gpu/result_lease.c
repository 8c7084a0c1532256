/* Keeps the members of each communicator told of each other's health, and grants their leases. */
#include "gpu/result_lease.h"

#include <string.h>

#include "agent/extension.h"
#include "client/client.h"
#include "common/base/mutex.h"
#include "common/base/protobuf.h"
#include "common/membership/proto_conversions.h"

/* Less than the delay, since hosts' clocks differ in rate. */
static const rw_time lease_time = RW_STOP_DELAY / 5 * 4;
/* A lease is renewed at this age. The root probes the members again at half of it. */
static const rw_time renewal_age = RW_STOP_DELAY / 5 * 2;
static const rw_time retry_pause = 10 * RW_MILLISECOND;

typedef struct lease_request {
  rw_call *call;
  SLIST_ENTRY(lease_request) next;
} lease_request;

/* An agent's communicators. */
typedef struct rw_comms {
  rw_extension extension;
  rw_mutex lock;
  LIST_HEAD(, rw_health) list;
} rw_comms;

struct rw_health {
  rw_setup setup; /* a copy, which keeps the original's arena alive */
  rw_comms *comms;
  rw_watchdog *watchdog;
  _Atomic rw_time intact_at; /* every member was intact at this instant, or later */
  atomic_bool *left;         /* by place: it has finalized its handle, and answers no more */
  atomic_bool break_relayed;
  atomic_bool close_relayed;

  rw_mutex renewing; /* guards these three */
  rw_future *renewal;
  rw_time asked_at;
  rw_time retry_at;

  /* The lock of the rw_comms guards the rest. */
  LIST_ENTRY(rw_health) list;
  size_t users;
  rw_time expiry;
  SLIST_HEAD(, lease_request) requests; /* one of their handlers is probing the members */
};

static rw_comms *comms_in(rw_extension *extension) {
  return RW_CONTAINER(extension, rw_comms, extension);
}

static void unref(rw_health *health) {
  rw_lock(&health->comms->lock);
  RW_ASSERT(health->users > 0);
  health->users--;
  rw_unlock(&health->comms->lock);
}

/* Releases `previous`, and returns the next with a reference, for use without the lock. */
static rw_health *take_next(rw_comms *comms, rw_health *previous) {
  rw_lock(&comms->lock);
  rw_health *next = previous == NULL ? LIST_FIRST(&comms->list) : LIST_NEXT(previous, list);
  if (previous != NULL) {
    previous->users--;
  }
  if (next != NULL) {
    next->users++;
  }
  rw_unlock(&comms->lock);
  return next;
}

/* `future` may be NULL. `*future` stays NULL if the call could not be made. */
static void send_to(const rw_health *health, int32_t place, rw_buffer *request,
                    rw_future **future) {
  const rw_setup *setup = &health->setup;
  rw_call_options options = {rw_to_name(setup->members[place].name), RW_RING_HEALTH_FUNCTION,
                             .depth = RW_MAX_DEPTH,
                             .timeout = rw_seconds(rw_runtime_delivery_timeout(setup->runtime))};
  (void)!rw_client_start_call(rw_agent_client(setup->agent), &options, request, future, NULL);
}

static bool is_present_peer(const rw_health *health, int32_t place) {
  return place != health->setup.me && !health->left[place];
}

/* Once the root has left, each member acts as its own root. */
static void send_to_root(const rw_health *health, rankwire_v1_RingRequest_Step step,
                         const rw_error *failure, rw_future **future) {
  const rw_setup *setup = &health->setup;
  rw_buffer *request = rw_setup_encode(setup, step, failure);
  send_to(health, health->left[setup->root] ? setup->me : setup->root, request, future);
  rw_buffer_unref(request);
}

/* Sends a member's failure, or its close, on to the other members: each at most once. */
static void relay(rw_health *health, rankwire_v1_RingRequest_Step step, const rw_error *cause) {
  bool closes = step == rankwire_v1_RingRequest_CLOSE;
  if (!atomic_exchange(closes ? &health->close_relayed : &health->break_relayed, true)) {
    rw_buffer *message = rw_setup_encode(&health->setup, step, cause);
    for (int32_t place = 0; place < health->setup.size; place++) {
      if (is_present_peer(health, place)) {
        send_to(health, place, message, NULL);
      }
    }
    rw_buffer_unref(message);
  }
}

static void report(void *context, const rw_error *failure) {
  const rw_health *health = context;
  rw_error attributed = rw_setup_attribute(&health->setup, failure);
  send_to_root(health, rankwire_v1_RingRequest_FAIL, &attributed, NULL);
}

static void advance_lease(rw_health *health, rw_time instant) {
  rw_time known = health->intact_at;
  while (known < instant && !atomic_compare_exchange_weak(&health->intact_at, &known, instant)) {
  }
}

/* Waits for an answer, and releases `future`, which may be NULL. Returns whether it says "intact".
 * One that says otherwise breaks the communicator here too. */
static bool take_answer(rw_health *health, rw_future *future, rw_time *age) {
  rw_buffer *reply = NULL;
  rw_error failure;
  rw_status status = future == NULL ? RW_UNAVAILABLE : rw_future_result(future, &reply, &failure);
  rw_future_release(future);
  if (status != RW_OK) {
    return false;
  }
  upb_Arena *arena = rw_arena_create();
  rw_bytes bytes = rw_buffer_segment(reply, 0);
  const rankwire_v1_RingHealth *answer =
      rankwire_v1_RingHealth_parse(bytes.data, bytes.size, arena);
  bool intact = answer != NULL && !rankwire_v1_RingHealth_has_failure(answer);
  if (intact) {
    *age = rw_span(rankwire_v1_RingHealth_age(answer));
  } else if (answer != NULL) {
    rw_error_from_wire(rankwire_v1_RingHealth_failure(answer), &failure);
    rw_watchdog_break(health->watchdog, &failure, false);
  }
  upb_Arena_Free(arena);
  rw_buffer_unref(reply);
  return intact;
}

/* Calls every other member that is still there, and returns whether all say "intact". */
static bool ask_peers(rw_health *health, rankwire_v1_RingRequest_Step step) {
  const rw_setup *setup = &health->setup;
  rw_future **futures = (rw_future **)gpr_zalloc((size_t)setup->size * sizeof(rw_future *));
  rw_buffer *request = rw_setup_encode(setup, step, NULL);
  for (int32_t place = 0; place < setup->size; place++) {
    if (is_present_peer(health, place)) {
      send_to(health, place, request, &futures[place]);
    }
  }
  rw_buffer_unref(request);
  bool intact = true;
  for (int32_t place = 0; place < setup->size; place++) {
    rw_time age = 0;
    intact &= take_answer(health, futures[place], &age) || !is_present_peer(health, place);
  }
  free((void *)futures);
  return intact;
}

static void reply_with(rw_call *call, const rw_error *failure, rw_time age) {
  upb_Arena *arena = rw_arena_create();
  rankwire_v1_RingHealth *answer = rankwire_v1_RingHealth_new(arena);
  rankwire_v1_RingHealth_set_age(answer, rw_seconds(age));
  if (failure != NULL) {
    rw_error_to_wire(failure, rankwire_v1_RingHealth_mutable_failure(answer, arena), arena);
  }
  rw_buffer *reply = rw_message_encode(answer, &rankwire__v1__RingHealth_msg_init, arena);
  rw_call_reply(call, reply);
  rw_buffer_unref(reply);
}

static void answer(rw_health *health, rw_call *call) {
  rw_error failure;
  bool local = false;
  bool broken = rw_watchdog_is_broken(health->watchdog, &failure, &local);
  if (broken && local) {
    failure = rw_setup_attribute(&health->setup, &failure);
  }
  rw_time intact_at = health->intact_at;
  reply_with(call, broken ? &failure : NULL, rw_now() - intact_at);
}

/* The first request probes the members, and those that come meanwhile share the answer. */
static void grant_lease(rw_health *health, rw_call *call) {
  rw_comms *comms = health->comms;
  rw_time start = rw_now();
  if (start - health->intact_at < renewal_age / 2 ||
      rw_watchdog_check(health->watchdog, NULL) != RW_OK) {
    answer(health, call);
    return;
  }
  lease_request *request = RW_NEW(lease_request);
  request->call = call;
  rw_lock(&comms->lock);
  bool first = SLIST_EMPTY(&health->requests);
  SLIST_INSERT_HEAD(&health->requests, request, next);
  rw_unlock(&comms->lock);
  if (!first) {
    return;
  }
  if (ask_peers(health, rankwire_v1_RingRequest_PROBE) &&
      rw_watchdog_check(health->watchdog, NULL) == RW_OK) {
    advance_lease(health, start);
  }
  rw_lock(&comms->lock);
  request = SLIST_FIRST(&health->requests);
  SLIST_INIT(&health->requests);
  rw_unlock(&comms->lock);
  while (request != NULL) {
    lease_request *following = SLIST_NEXT(request, next);
    answer(health, request->call);
    free(request);
    request = following;
  }
}

void rw_health_renew_lease(rw_health *health) {
  if (health->setup.size == 1 || !rw_try_lock(&health->renewing)) {
    return;
  }
  rw_time now = rw_now();
  if (!rw_agent_is_active(health->setup.agent)) {
    rw_error cause = rw_error_of(
        RW_FAILED_PRECONDITION,
        "the agent has stopped, so nothing says that the results are good: wait for them "
        "before you shut down or leave");
    rw_watchdog_break(health->watchdog, &cause, false);
  } else if (health->renewal == NULL) {
    if (now - health->intact_at >= renewal_age && now >= health->retry_at) {
      health->asked_at = now;
      health->retry_at = now + retry_pause;
      send_to_root(health, rankwire_v1_RingRequest_LEASE, NULL, &health->renewal);
    }
  } else if (rw_future_wait(health->renewal, 0)) {
    rw_time age = 0;
    if (take_answer(health, health->renewal, &age) && age < health->asked_at) {
      advance_lease(health, health->asked_at - age);
    }
    health->renewal = NULL;
  }
  rw_unlock(&health->renewing);
}

bool rw_health_lease_covers(rw_health *health, rw_time instant) {
  return health->setup.size == 1 || instant - health->intact_at < lease_time;
}

static void apply_request(rw_health *health, rankwire_v1_RingRequest *request, upb_Arena *arena) {
  const rw_setup *setup = &health->setup;
  rankwire_v1_RingRequest_Step step = rankwire_v1_RingRequest_step(request);
  int32_t sender = rankwire_v1_RingRequest_member(request);
  if (step == rankwire_v1_RingRequest_LEAVE && sender >= 0 && sender < setup->size) {
    health->left[sender] = true;
  }
  if (step != rankwire_v1_RingRequest_FAIL && step != rankwire_v1_RingRequest_CLOSE) {
    return;
  }
  rw_error cause;
  rw_error_from_wire(rankwire_v1_RingRequest_mutable_failure(request, arena), &cause);
  if (step == rankwire_v1_RingRequest_CLOSE) {
    rw_watchdog_peer_closed(health->watchdog, &cause);
  } else {
    rw_watchdog_break(health->watchdog, &cause, false);
  }
  if (setup->me == setup->root || setup->me == sender) {
    relay(health, step, &cause);
  }
}

static rw_health *take_named(rw_comms *comms, const rankwire_v1_RingRequest *request,
                             upb_Arena *arena) {
  upb_StringView key;
  key.data = rankwire_v1_Ring_serialize(rankwire_v1_RingRequest_ring(request), arena, &key.size);
  rw_lock(&comms->lock);
  rw_health *health = NULL;
  /* A set-up that timed out is tried again under the same sequence, and the newest is first. */
  LIST_FOREACH (health, &comms->list, list) {
    if (upb_StringView_IsEqual(health->setup.key, key) &&
        health->setup.sequence == rankwire_v1_RingRequest_sequence(request)) {
      health->users++;
      break;
    }
  }
  rw_unlock(&comms->lock);
  return health;
}

static void handle(rw_extension *extension, rw_call *call) {
  upb_Arena *arena = rw_arena_create();
  rankwire_v1_RingRequest *request = rw_ring_request_of(call, arena);
  rw_health *health = request == NULL ? NULL : take_named(comms_in(extension), request, arena);
  if (health != NULL) {
    if (rankwire_v1_RingRequest_step(request) == rankwire_v1_RingRequest_LEASE) {
      grant_lease(health, call);
    } else {
      apply_request(health, request, arena);
      answer(health, call);
    }
    unref(health);
  } else if (request != NULL) {
    rw_error unknown = rw_error_of(RW_UNAVAILABLE, "a member destroyed its communicator long ago");
    reply_with(call, &unknown, 0);
  }
  upb_Arena_Free(arena);
}

void rw_health_set_ready(rw_health *health) {
  rw_watchdog_report_to(health->watchdog, report, health);
}

/* A watchdog is destroyed without the lock, so they are taken off the list one at a time. */
static rw_health *take_expired(rw_comms *comms, rw_time now) {
  rw_lock(&comms->lock);
  rw_health *health = NULL;
  LIST_FOREACH (health, &comms->list, list) {
    if (health->users == 0 && health->expiry <= now) {
      LIST_REMOVE(health, list);
      break;
    }
  }
  rw_unlock(&comms->lock);
  return health;
}

static void destroy_expired(rw_comms *comms, rw_time now) {
  for (rw_health *health = NULL; (health = take_expired(comms, now)) != NULL;) {
    rw_watchdog_destroy(health->watchdog);
    rw_future_release(health->renewal);
    rw_setup_free(&health->setup);
    free(health->left);
    free(health);
  }
}

void rw_health_close(rw_health *health) {
  rw_comms *comms = health->comms;
  if (rw_watchdog_check(health->watchdog, NULL) == RW_OK) {
    rw_error message =
        rw_error_of(RW_UNAVAILABLE, "the communicator has been destroyed or renewed");
    message = rw_setup_attribute(&health->setup, &message);
    send_to_root(health, rankwire_v1_RingRequest_CLOSE, &message, NULL);
  }
  rw_watchdog_close(health->watchdog);
  rw_watchdog_await_end(health->watchdog);
  health->expiry = rw_after(RW_LINGER_TIME);
  unref(health);
  destroy_expired(comms, rw_now());
}

static void on_worker_gone(rw_extension *extension, const rw_worker_row *row) {
  rw_comms *comms = comms_in(extension);
  rw_lock(&comms->lock);
  LIST_EACH (health, &comms->list, list) {
    for (int32_t place = 0; place < health->setup.size; place++) {
      if (strcmp(health->setup.members[place].name, row->info.name) != 0) {
        continue;
      }
      /* The ring may be of a named group, which has ranks of its own. */
      rw_worker_row member = *row;
      member.info.rank = health->setup.members[place].rank;
      rw_error cause;
      rw_worker_fail_gone(&member, &cause);
      if (row->info.state == RW_COMPLETED && (health->left[place] || place == health->setup.me)) {
        rw_watchdog_peer_closed(health->watchdog, &cause);
      } else {
        rw_watchdog_break(health->watchdog, &cause, false);
      }
    }
  }
  rw_unlock(&comms->lock);
}

static void give_up(rw_health *health) {
  rw_error cause = rw_error_of(RW_UNAVAILABLE, "the agent has stopped");
  rw_watchdog_break(health->watchdog, &cause, false);
  rw_watchdog_await_end(health->watchdog);
}

/* Closes all communicators, and tells the members of each that ends cleanly. */
static void on_leaving(rw_extension *extension) {
  rw_comms *comms = comms_in(extension);
  for (rw_health *each = NULL; (each = take_next(comms, each)) != NULL;) {
    rw_watchdog_close(each->watchdog);
  }
  for (rw_health *each = NULL; (each = take_next(comms, each)) != NULL;) {
    if (!rw_watchdog_await_end(each->watchdog)) {
      give_up(each);
    } else if (rw_watchdog_check(each->watchdog, NULL) == RW_OK) {
      ask_peers(each, rankwire_v1_RingRequest_LEAVE);
    }
  }
}

static void on_stopped(rw_extension *extension) {
  rw_comms *comms = comms_in(extension);
  for (rw_health *each = NULL; (each = take_next(comms, each)) != NULL;) {
    rw_watchdog_report_to(each->watchdog, NULL, NULL);
    give_up(each);
  }
}

static void on_destroy(rw_extension *extension) {
  destroy_expired(comms_in(extension), RW_NEVER);
  free(comms_in(extension));
}

/* The first communicator extends the agent. */
static rw_comms *attach(rw_agent *agent) {
  rw_comms *comms = RW_NEW(rw_comms);
  *comms = (rw_comms){{handle, on_worker_gone, on_leaving, on_stopped, on_destroy},
                      .lock = RW_MUTEX(RW_LOCK_COMMS)};
  rw_extension *attached = rw_agent_extend(agent, &comms->extension);
  if (attached != &comms->extension) {
    free(comms);
  }
  return comms_in(attached);
}

rw_health *rw_health_open(const rw_setup *setup, rw_watchdog *watchdog) {
  rw_comms *comms = attach(setup->agent);
  rw_health *health = RW_NEW(rw_health);
  health->setup = *setup;
  health->setup.arena = rw_arena_create();
  upb_Arena_Fuse(health->setup.arena, setup->arena);
  health->comms = comms;
  health->watchdog = watchdog;
  health->left = gpr_zalloc((size_t)setup->size * sizeof *health->left);
  health->users = 1;
  rw_mutex_init(&health->renewing, RW_LOCK_LEASE_RENEWAL);
  rw_lock(&comms->lock);
  LIST_INSERT_HEAD(&comms->list, health, list);
  rw_unlock(&comms->lock);
  return health;
}
