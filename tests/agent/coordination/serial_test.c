/* Serial calls, from members 0 and 2 to member 1. Off shared memory they use bulk connections. */
#include <sched.h>
#include <stdlib.h>

#include "client/client.h"
#include "common/base/error.h"
#include "server/server.h"
#include "tests/agent/coordination/team.h"
#include "tests/support/port.h"

enum { SERVER = 1, KEYS = 2, LIMIT = 3 * RW_MIB, SMALL_QUEUE = 32 * RW_KIB, LARGE = 300 * RW_KIB };

/* Key `i + 1` calls the function `names[i]`. */
static const char *const names[KEYS] = {"first", "second"};
static struct turns {
  atomic_int running;
  atomic_uint taken;
} turns[KEYS];
static atomic_bool overlapped;
static sem_t released;
static atomic_int holding;
static uint8_t zeros[LIMIT + 1];

static void end_test(void) {
  sem_post(&released);
  team_destroy();
}

TestSuite(serial, .fini = end_test);

/* Replies with the number of the turn, from 1. */
static void take_turn(rw_call *call, void *context) {
  struct turns *key = context;
  overlapped |= key->running++ > 0;
  unsigned number = ++key->taken;
  sched_yield();
  rw_buffer *reply = rw_buffer_copy(&number, sizeof number);
  rw_call_reply(call, reply);
  rw_buffer_unref(reply);
  key->running--;
}

static void hold(rw_call *call, void *context RW_UNUSED) {
  holding++;
  while (sem_wait(&released) != 0) {
  }
  rw_call_reply(call, NULL);
}

static void reply_at_once(rw_call *call, void *context RW_UNUSED) { rw_call_reply(call, NULL); }

static void start_team(int size, uint64_t queue_bytes, int connections) {
  sem_init(&released, 0, 0);
  for (int member = 0; member < size; member++) {
    rw_options options = placed(team_options(), member, size);
    options.threads = 4;
    options.queue_bytes = queue_bytes;
    options.connections = connections;
    options.max_payload = member == SERVER ? LIMIT : 0;
    /* gRPC can miss a reset that follows data. The caller then replaces the silent stream after two
     * heartbeat timeouts, so this must be the default. */
    options.heartbeat_timeout = 0;
    member_create(member, options);
  }
  rw_server *server = rw_agent_server(agents[SERVER]);
  for (int key = 0; key < KEYS; key++) {
    ASSERT_OK(rw_server_register(server, names[key], take_turn, &turns[key], &error));
  }
  ASSERT_OK(rw_server_register(server, "hold", hold, NULL, &error));
  ASSERT_OK(rw_server_register(server, "plain", reply_at_once, NULL, &error));
  ALL(do_start);
}

static rw_buffer *request_of(size_t size) {
  return size == 0 ? NULL : rw_buffer_wrap(&(rw_bytes){zeros, size}, 1, NULL, NULL);
}

static rw_status try_call(rw_agent *agent, rw_call_options options, size_t size, rw_future **future,
                          rw_error *failure) {
  options.to = rw_to_rank(SERVER);
  if (options.function == NULL) {
    options.function = options.serial_key == 0 ? "plain" : names[options.serial_key - 1];
  }
  rw_buffer *request = request_of(size);
  rw_status status =
      rw_client_start_call(rw_agent_client(agent), &options, request, future, failure);
  rw_buffer_unref(request);
  return status;
}

static rw_future *start_call(int member, rw_call_options options, size_t size) {
  rw_future *future = NULL;
  ASSERT_OK(try_call(agents[member], options, size, &future, &error));
  return future;
}

#define CALL(member, size, ...) \
  start_call(member, (rw_call_options){.serial_key = __VA_ARGS__}, size)

/* Releases the future. `*turn` is 0 unless the call has had one. */
static rw_status await_turn(rw_future *future, unsigned *turn, rw_error *failure) {
  rw_buffer *reply = NULL;
  rw_status status = rw_future_result(future, &reply, failure);
  *turn = 0;
  if (rw_buffer_size(reply) == sizeof *turn) {
    memcpy(turn, rw_buffer_segment(reply, 0).data, sizeof *turn);
  }
  rw_buffer_unref(reply);
  rw_future_release(future);
  return status;
}

static rw_status outcome_of(rw_future *future) {
  return await_turn(future, &(unsigned){0}, &error);
}

static unsigned turn_of(rw_future *future) {
  unsigned turn = 0;
  ASSERT_OK(await_turn(future, &turn, &error));
  return turn;
}

/* Keeps the turn of key 1 until the test posts `released`. */
static rw_future *take_first_key(int member) {
  rw_future *future = NULL;
  ASSERT_OK(rw_client_start_serial(rw_agent_client(agents[member]), rw_to_rank(SERVER), 1, "hold",
                                   NULL, 0, NULL, NULL, &future, &error));
  WAIT_UNTIL(holding == 1, "the turn to be taken") {}
  return future;
}

static size_t calls_in_server(void) {
  return rw_server_activity(rw_agent_server(agents[SERVER]), &(uint64_t){0});
}

static void await_calls_in_server(size_t count) {
  WAIT_UNTIL(calls_in_server() == count, text("the server to have %zu calls", count)) {}
}

enum { MIXED_CALLS = 160 };

typedef struct mixed_call {
  rw_future *future;
  uint64_t key;
  rw_status expected; /* RW_CANCELLED allows any outcome */
} mixed_call;

static rw_status start_mixed_call(task *self, unsigned *seed, mixed_call *call) {
  static const size_t sizes[] = {
      0, 0, 1, 100, 100, 5000, 64 * RW_KIB, (64 * RW_KIB) + 1, 128 * RW_KIB, LARGE};
  bool is_rare = rand_r(seed) % 20 == 0;
  size_t size =
      is_rare ? LIMIT + (size_t)(rand_r(seed) % 2) : sizes[rand_r(seed) % RW_COUNT(sizes)];
  *call = (mixed_call){.key = rand_r(seed) % (KEYS + 1),
                       .expected = size > LIMIT ? RW_RESOURCE_EXHAUSTED : RW_OK};
  rw_call_options options = {.serial_key = call->key, .depth = rand_r(seed) % 3};
  return try_call(self->agent, options, size, &call->future, &self->error);
}

/* `number` is the seed. */
static rw_status do_mixed_calls(task *self) {
  unsigned seed = (unsigned)self->number;
  mixed_call calls[MIXED_CALLS];
  for (int i = 0; i < MIXED_CALLS; i++) {
    RW_TRY(start_mixed_call(self, &seed, &calls[i]));
    mixed_call *recent = &calls[i - (rand_r(&seed) % RW_MIN(i + 1, 4))];
    if (rand_r(&seed) % 8 == 0 && rw_future_cancel(recent->future)) {
      recent->expected = RW_CANCELLED;
    }
  }
  unsigned last[KEYS + 1] = {0};
  for (int i = 0; i < MIXED_CALLS; i++) {
    unsigned turn = 0;
    rw_error failure = {0};
    rw_status status = await_turn(calls[i].future, &turn, &failure);
    if (status != calls[i].expected ||
        (status == RW_OK && calls[i].key != 0 && turn <= last[calls[i].key])) {
      return rw_fail(&self->error, RW_INTERNAL, "seed %d, call %d: turn %u after %u, and %s: %s",
                     self->number, i, turn, last[calls[i].key], rw_status_name(status),
                     failure.message);
    }
    last[calls[i].key] = RW_MAX(turn, last[calls[i].key]);
  }
  return RW_OK;
}

static void run_mixes(int seed, int resets) {
  unsigned before = turns[0].taken;
  task *callers[] = {BEGIN(0, do_mixed_calls, .number = seed),
                     BEGIN(2, do_mixed_calls, .number = seed + 100)};
  for (int reset = 1; reset <= resets; reset++) {
    WAIT_UNTIL(turns[0].taken > before + (reset * 10) || callers[0]->done, "calls to run") {}
    port_visit_sockets(port_of(rw_server_address(rw_agent_server(agents[SERVER]))), true);
  }
  ASSERT_OK(finish(callers[0]));
  ASSERT_OK(finish(callers[1]));
  cr_assert_not(overlapped);
  cr_assert_gt(turns[0].taken, before + (MIXED_CALLS / 4));
  await_calls_in_server(0);
}

Test(serial, mixed_calls_keep_their_order_through_resets) {
  start_team(3, 0, 1);
  run_mixes(1, 0);
  run_mixes(2, 3);
  ALL(do_shutdown);
}

Test(serial, mixed_calls_keep_their_order_with_little_credit_on_several_connections) {
  start_team(3, SMALL_QUEUE, 3);
  run_mixes(3, 0);
  run_mixes(4, 3);
  ALL(do_shutdown);
}

Test(serial, a_call_that_ends_before_its_turn_does_not_run) {
  start_team(2, SMALL_QUEUE, 1);
  rw_future *holder = take_first_key(0);
  rw_future *cancelled_in_server = CALL(0, 1, 1);
  rw_future *first = CALL(0, LARGE, 1); /* takes all the credit for large calls */
  ASSERT_FAILS(outcome_of(CALL(0, 1, 1, .timeout = BRIEF)), RW_DEADLINE_EXCEEDED, "timed out");
  await_calls_in_server(3);

  rw_future *cancelled_in_client = CALL(0, LARGE, 1);
  rw_future *second = CALL(0, 1, 1);
  ASSERT_FAILS(outcome_of(CALL(0, 1, 1, .timeout = BRIEF)), RW_DEADLINE_EXCEEDED,
               "before it could be sent");
  rw_future *third = CALL(0, 1, 1);
  cr_assert_eq(calls_in_server(), 3);
  cr_assert(rw_future_cancel(cancelled_in_client));
  await_calls_in_server(5);
  cr_assert(rw_future_cancel(cancelled_in_server));
  await_calls_in_server(4);

  sem_post(&released);
  ASSERT_OK(outcome_of(holder));
  ASSERT_FAILS(outcome_of(cancelled_in_client), RW_CANCELLED, "cancelled");
  ASSERT_FAILS(outcome_of(cancelled_in_server), RW_CANCELLED, "cancelled");
  cr_assert_eq(turn_of(first), 1);
  cr_assert_eq(turn_of(second), 2);
  cr_assert_eq(turn_of(third), 3);
  cr_assert_eq(turn_of(CALL(0, 0, 1)), 4);
}

/* Queues calls of key 1 until the caller has no room for one more. Returns how many. */
static size_t fill_queue(int member, size_t size, rw_future **futures, size_t capacity) {
  for (size_t count = 0; count < capacity; count++) {
    /* A call with no deadline would wait for room, so one with a deadline looks for that first. */
    rw_future *probe = NULL;
    if (try_call(agents[member], (rw_call_options){.serial_key = 1, .timeout = BRIEF}, size, &probe,
                 &error) != RW_OK) {
      ASSERT_FAILS(error.code, RW_DEADLINE_EXCEEDED, "queue is full");
      return count;
    }
    rw_future_cancel(probe);
    rw_future_release(probe);
    futures[count] = CALL(member, size, 1);
  }
  cr_assert_fail("the caller has queued %zu calls", capacity);
  return capacity;
}

Test(serial, waiting_calls_are_bounded_by_credit_and_end_with_their_caller) {
  enum { SIZE = SMALL_QUEUE / 8 };
  rw_future *futures[32];
  start_team(3, SMALL_QUEUE, 1);
  rw_future *holder = take_first_key(0);
  ASSERT_OK(outcome_of(CALL(2, 0, 0)));
  size_t count = fill_queue(2, SIZE, futures, RW_COUNT(futures));
  rw_future *other = CALL(0, SIZE, 1);
  ASSERT_OK(outcome_of(CALL(2, 0, 0, .depth = 1)));
  cr_assert_leq(calls_in_server(), 3 + (SMALL_QUEUE / SIZE));

  member_destroy(2);
  await_calls_in_server(2);
  for (size_t i = 0; i < count; i++) {
    cr_assert_neq(outcome_of(futures[i]), RW_OK); /* it stops, or is refused just before */
  }
  sem_post(&released);
  ASSERT_OK(outcome_of(holder));
  cr_assert_eq(turn_of(other), 1);
}

/* Each kind passes several times the credit. */
static void assert_others_pass(void) {
  for (int i = 0; i < 40; i++) {
    ASSERT_OK(outcome_of(CALL(0, SMALL_QUEUE / 8, i % 2 == 0 ? 0 : 2)));
  }
}

Test(serial, waiting_calls_hold_up_no_others_while_any_credit_is_left) {
  rw_future *futures[32];
  start_team(2, SMALL_QUEUE, 1);
  rw_future *waiting[] = {take_first_key(0), CALL(0, SMALL_QUEUE * 7 / 8, 1), CALL(0, LARGE, 1)};
  await_calls_in_server(3);
  assert_others_pass();

  /* This has no credit, and keeps the small calls of its key in the caller's queue. */
  rw_future *unsent = CALL(0, LARGE, 1);
  size_t count = fill_queue(0, SMALL_QUEUE / 8, futures, RW_COUNT(futures));
  assert_others_pass();

  sem_post(&released);
  for (unsigned i = 0; i < RW_COUNT(waiting); i++) {
    cr_assert_eq(turn_of(waiting[i]), i);
  }
  cr_assert_eq(turn_of(unsent), 3);
  for (size_t i = 0; i < count; i++) {
    cr_assert_eq(turn_of(futures[i]), 4 + i);
  }
}

Test(serial, the_key_0_and_a_client_outside_the_job_are_refused) {
  member_create(0, team_options());
  ASSERT_FAILS(rw_client_start_serial(rw_agent_client(agents[0]), rw_to_rank(0), 0, "f", NULL, 0,
                                      NULL, NULL, NULL, &error),
               RW_INVALID_ARGUMENT, "a key other than 0");
  rw_worker_table *table = rw_worker_table_create();
  ASSERT_OK(rw_worker_table_add(table, "server", 0, port_reserve(), &error));
  rw_options options = team_options();
  options.workers = table;
  rw_client *client = NULL;
  ASSERT_OK(rw_client_create(&options, &client, &error));
  ASSERT_FAILS(
      rw_client_start_serial(client, rw_to_rank(0), 1, "f", NULL, 0, NULL, NULL, NULL, &error),
      RW_INVALID_ARGUMENT, "the client of an agent");
  rw_client_destroy(client);
  rw_worker_table_destroy(table);
}
