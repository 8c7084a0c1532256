/* The threads that make random calls, and the handler that serves them. */
#include "bench/chaos/traffic.h"

#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

#include "bench/chaos/plan.h"
#include "bench/faults/require.h"

enum { CALLERS = 3, MAX_BURST = 16, MAX_PAUSE_MICROSECONDS = 400000, TIMEOUT_SECONDS = 30 };

static const char refusal[] = "failing as planned";

static rw_agent *agent;
static uint32_t life;
static int worker_index;
static atomic_uint last_serial;
static atomic_long in_flight;
static atomic_bool stopping;
static pthread_t callers[CALLERS];
static pthread_t keeper;
/* Carries kept calls to the keeper. */
static int kept[2];

static void expect(bool holds, ticket call, const char *fault, const char *detail) {
  if (!holds) {
    (void)fprintf(stderr, "call %u of life %u: %s", call.serial, call.life, fault);
    require(false, detail);
  }
}

/* Whether a loss or a regroup explains any other status is for the journal's reader to say, which
 * quotes the message that is printed here. */
static void check_outcome(const plan *call, const rw_buffer *reply, const rw_error *error) {
  if (error == NULL) {
    expect(call->answer != FAIL && payload_matches(&call->reply, call->call, reply), call->call,
           "the reply is wrong", "");
    return;
  }
  bool possible = true;
  if (error->code == RW_DEADLINE_EXCEEDED) {
    possible = call->timeout != RW_NO_TIMEOUT;
  } else if (error->code == RW_CANCELLED) {
    possible = call->manner == CANCEL;
  } else if (error->code == RW_OUT_OF_RANGE) {
    possible = call->answer == FAIL && strstr(error->message, refusal) != NULL;
  } else {
    (void)fprintf(stderr, "call %u of life %u: %s\n", call->call.serial, life, error->message);
  }
  expect(possible, call->call, "nothing asked for this error: ", error->message);
}

/* The context is a number, not memory, so that a second completion is recorded like the first. */
static void complete(rw_buffer *reply, const rw_error *error, void *serial) {
  plan call = plan_of((ticket){life, (uint32_t)(uintptr_t)serial});
  journal_add(COMPLETED, call.call, error == NULL ? RW_OK : (int)error->code);
  check_outcome(&call, reply, error);
  in_flight--;
}

static void cancel_soon(const plan *call, rw_future *future) {
  bool completed = rw_future_wait(future, call->delay);
  bool cancelled = rw_future_cancel(future);
  rw_status status = rw_future_result(future, NULL, NULL);
  expect(cancelled == (status == RW_CANCELLED) && !(completed && cancelled), call->call,
         "rw_future_cancel disagrees with the result, ", rw_status_name(status));
  rw_future_release(future);
}

static void send_request(const plan *call, rw_target to, rw_buffer *request) {
  rw_client *client = rw_agent_client(agent);
  void *serial = (void *)(uintptr_t)call->call.serial;  // NOLINT(performance-no-int-to-ptr)
  rw_error error = {0};
  rw_future *future = NULL;
  if (call->manner == BLOCK) {
    rw_buffer *reply = NULL;
    rw_status status = rw_client_call(client, to, NULL, request, call->timeout, &reply, &error);
    complete(reply, status == RW_OK ? NULL : &error, serial);
    rw_buffer_unref(reply);
  } else if (rw_client_start(client, to, NULL, request, call->timeout, complete, serial,
                             call->manner == CANCEL ? &future : NULL, &error) != RW_OK) {
    journal_add(NOT_STARTED, call->call, (int)error.code);
    check_outcome(call, NULL, &error);
    in_flight--;
  } else if (future != NULL) {
    cancel_soon(call, future);
  }
}

static void make_numbered_call(uint32_t serial) {
  in_flight++;
  plan call = plan_of((ticket){life, serial});
  journal_add(STARTED, call.call, call.target);
  if (call.request.empty) {
    journal_add(EMPTY, call.call, 0);
  }
  char name[32];
  (void)snprintf(name, sizeof name, "worker%d", call.target);
  rw_buffer *request = payload_wrap(&call.request, call.call);
  send_request(&call, rw_to_name(name), request);
  rw_buffer_unref(request);
}

static void make_call(void) { make_numbered_call(++last_serial); }

void traffic_add_large_calls(uint32_t first_serial, int count) {
  static uint32_t added;
  for (int i = 0; i < count; i++) {
    make_numbered_call(first_serial + added++);
  }
}

static void *keep_calling(void *unused) {
  (void)unused;
  make_call();
  for (uint64_t series = (uint64_t)life << 32U | last_serial; !stopping;) {
    usleep((useconds_t)draw(&series, MAX_PAUSE_MICROSECONDS));
    for (uint64_t left = 1 + draw(&series, MAX_BURST); left > 0; left--) {
      make_call();
    }
  }
  return NULL;
}

static plan plan_of_request(const rw_call *call) {
  ticket label = {0};
  rw_bytes first = rw_buffer_segment(rw_call_request(call), 0);
  require(first.size == sizeof label, "a request has no ticket");
  memcpy(&label, first.data, sizeof label);
  return plan_of(label);
}

static void reply_as_planned(rw_call *call) {
  plan planned = plan_of_request(call);
  rw_buffer *reply = payload_wrap(&planned.reply, planned.call);
  rw_call_reply(call, reply);
  rw_buffer_unref(reply);
}

static void *answer_kept_calls(void *unused) {
  (void)unused;
  for (void *call = NULL; read(kept[0], (void *)&call, sizeof call) == sizeof call;) {
    reply_as_planned(call);
  }
  return NULL;
}

static void serve(rw_call *call, void *unused) {
  (void)unused;
  rw_buffer *request = rw_call_request(call);
  if (rw_buffer_count(request) == 0) {
    journal_add(RAN, (ticket){0}, worker_index);
    rw_call_reply(call, NULL);
    return;
  }
  plan planned = plan_of_request(call);
  journal_add(RAN, planned.call, worker_index);
  expect(payload_matches(&planned.request, planned.call, request), planned.call,
         "the request is wrong", "");
  if (planned.answer == DAWDLE) {
    rw_call_wait_cancelled(call, planned.delay);
  } else if (planned.answer == NEST && !stopping) {
    make_call();
  }
  if (planned.answer == ECHO) {
    rw_call_reply(call, request);
  } else if (planned.answer == FAIL) {
    rw_call_fail(call, RW_OUT_OF_RANGE, refusal);
  } else if (planned.answer == KEEP) {
    require(write(kept[1], (void *)&call, sizeof(void *)) == sizeof(void *), "cannot keep a call");
  } else {
    reply_as_planned(call);
  }
}

void traffic_serve(rw_agent *served, uint32_t own_life, int own_index) {
  agent = served;
  life = own_life;
  worker_index = own_index;
  require(pipe(kept) == 0, "no pipe");
  require(pthread_create(&keeper, NULL, answer_kept_calls, NULL) == 0, "no thread");
  rw_error error = {0};
  require_ok(rw_server_register(rw_agent_server(agent), NULL, serve, NULL, &error), &error);
}

void traffic_start(void) {
  stopping = false;
  for (size_t i = 0; i < CALLERS; i++) {
    require(pthread_create(&callers[i], NULL, keep_calling, NULL) == 0, "no thread");
  }
}

void traffic_stop(void) {
  stopping = true;
  for (size_t i = 0; i < CALLERS; i++) {
    pthread_join(callers[i], NULL);
  }
  for (int waited = 0; in_flight > 0; waited++) {
    require(waited < TIMEOUT_SECONDS * 1000, "a call never completed");
    usleep(1000);
  }
}

void traffic_finish(void) {
  close(kept[1]);
  pthread_join(keeper, NULL);
}
