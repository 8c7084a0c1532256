/* What the simulation does not show a worker's state machine: coordinators that are too old or
 * slow, or that break the protocol. */
#include "coordinator/client/protocol.h"

#include <criterion/criterion.h>
#include <string.h>

#include "common/base/protobuf.h"
#include "common/membership/features.h"

static rw_protocol machine;
static upb_Arena *arena;
static rw_time now;
static const rankwire_v1_FromWorker *last_sent;
static int sent_count;
static int cancels;
static uint64_t probe_token;
static bool unread;
static bool overloaded;
static uint64_t group = 1;
static double job_timeout; /* 0 for a Welcome without a Pace */
static rw_time timer;
static rw_error reason;

/* NOLINTBEGIN(misc-unused-parameters) */
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
static void dial(rw_protocol *self) {}
static void cancel(rw_protocol *self) { cancels++; }
static void set_timer(rw_protocol *self, rw_time delay) { timer = delay; }
static void probe(rw_protocol *self, const rw_address *address, bool suspect, uint64_t token) {
  probe_token = token;
}
static bool host_is_overloaded(void) { return overloaded; }
static bool has_unread(rw_protocol *self) { return unread; }
static void attempted(rw_protocol *self, rw_status code) {}
static void ended(rw_protocol *self, const rw_error *error) { reason = *error; }

static void send_message(rw_protocol *self, rw_buffer *message) {
  rw_bytes bytes = rw_buffer_segment(message, 0);
  last_sent = rankwire_v1_FromWorker_parse(bytes.data, bytes.size, arena);
  sent_count++;
}
#pragma GCC diagnostic pop
/* NOLINTEND(misc-unused-parameters) */

/* It has dialled, and has a request to send. */
static void start(void) {
  static const rw_settings settings = {.heartbeat_timeout = 5 * RW_SECOND,
                                       .outage_timeout = 10 * RW_SECOND,
                                       .connect_timeout = 30 * RW_SECOND};
  static const rw_protocol_actions actions = {dial,  send_message,  cancel,     set_timer,
                                              probe, .log = rw_log, has_unread, host_is_overloaded};
  static const rw_protocol_events events = {attempted, .ended = ended};
  arena = rw_arena_create();
  machine = (rw_protocol){&actions, &events, &settings, "train", .hello.world_size = 2};
  rw_protocol_start(&machine, now);
  rw_buffer *request = rw_buffer_copy("\x1a\x02\x08\x07", 4); /* of the id 7 */
  rw_protocol_send(&machine, request);
  rw_buffer_unref(request);
}

static void finish(void) {
  rw_session_clear(&machine.session);
  upb_Arena_Free(arena);
}

TestSuite(protocol, .init = start, .fini = finish);

static void run_for(rw_time span) {
  for (rw_time end = now + span; now < end;) {
    now += RW_SECOND / 10;
    rw_protocol_tick(&machine, now);
  }
}

static void welcome(const char *version, uint64_t features) {
  rankwire_v1_ToWorker *message = rankwire_v1_ToWorker_new(arena);
  rankwire_v1_Welcome *body = rankwire_v1_ToWorker_mutable_welcome(message, arena);
  rankwire_v1_Welcome_set_version(body, rw_view(version));
  rankwire_v1_Welcome_set_features(body, features);
  rankwire_v1_Welcome_set_group(body, group);
  if (job_timeout > 0) {
    rankwire_v1_Pace_set_heartbeat_timeout(rankwire_v1_Welcome_mutable_pace(body, arena),
                                           job_timeout);
  }
  rw_protocol_receive(&machine, message, 1, NULL);
}

static void respond(void) {
  rankwire_v1_ToWorker *message = rankwire_v1_ToWorker_new(arena);
  rankwire_v1_ToWorker_mutable_response(message, arena);
  rw_protocol_receive(&machine, message, 1, NULL);
}

static void assert_too_old(const char *version) {
  cr_assert(machine.state == RW_PROTOCOL_FAILED && !machine.joined);
  cr_assert_eq(reason.code, RW_FAILED_PRECONDITION);
  cr_assert(strstr(reason.message, version) && strstr(reason.message, RW_VERSION) &&
                strstr(reason.message, "upgrade the coordinator first") &&
                strstr(reason.message, "run one release on all hosts"),
            "%s", reason.message);
}

Test(protocol, the_hello_gives_the_version_and_the_features) {
  const rankwire_v1_Hello *hello = rankwire_v1_FromWorker_hello(last_sent);
  cr_assert(rw_view_equals(rankwire_v1_Hello_version(hello), RW_VERSION));
  cr_assert_eq(rankwire_v1_Hello_features(hello), RW_FEATURES);
}

Test(protocol, a_newer_coordinator_is_joined) {
  welcome("9.0.0", UINT64_MAX);
  cr_assert_eq(machine.state, RW_PROTOCOL_READY);
  cr_assert_eq(rankwire_v1_Request_id(rankwire_v1_FromWorker_request(last_sent)), 7);
}

Test(protocol, a_coordinator_of_the_first_release_ends_the_join_at_once) {
  welcome("", 0);
  cr_assert(sent_count == 1 && cancels == 1);
  assert_too_old("version " RW_FIRST_VERSION);
}

Test(protocol, an_old_coordinator_is_named_by_the_version_that_it_gives) {
  welcome("0.1.7", RW_FEATURES & ~RW_FEATURES_OF_COORDINATOR);
  assert_too_old("version 0.1.7");
}

Test(protocol, a_running_job_outlasts_an_old_standby_that_takes_over) {
  welcome(RW_VERSION, RW_FEATURES);
  rw_protocol_closed(&machine, RW_UNAVAILABLE, "Socket closed", NULL);
  run_for(RW_SECOND);
  welcome("", 0);
  respond();
  cr_assert(rankwire_v1_FromWorker_has_hello(last_sent) && cancels == 1);
  rw_protocol_closed(&machine, RW_CANCELLED, "", NULL);
  cr_assert(machine.failure_is_refusal && strstr(machine.last_failure, RW_FIRST_VERSION));
  run_for(RW_SECOND);
  welcome(RW_VERSION, RW_FEATURES);
  cr_assert(machine.state == RW_PROTOCOL_READY && machine.session.received == 0);
  cr_assert_eq(rankwire_v1_Request_id(rankwire_v1_FromWorker_request(last_sent)), 7);
}

Test(protocol, a_coordinator_that_has_just_come_up_and_is_slow_is_waited_for) {
  rw_protocol_closed(&machine, RW_UNAVAILABLE, "Connection refused", NULL);
  run_for(31 * RW_SECOND);
  cr_assert(machine.state == RW_PROTOCOL_CONNECTING && cancels > 0, "%s", reason.message);
}

Test(protocol, a_proxy_that_hangs_up_is_waited_for_and_the_cause_is_kept) {
  while (!rw_protocol_has_ended(&machine) && now < 60 * RW_SECOND) {
    rw_protocol_closed(&machine, RW_UNAVAILABLE, "Socket closed", NULL);
    run_for(RW_SECOND);
  }
  cr_assert_not(rw_protocol_has_ended(&machine), "%s", reason.message);
  cr_assert_not_null(strstr(machine.last_failure, "Socket closed"));
}

Test(protocol, a_coordinator_whose_bytes_wait_unread_is_not_silent) {
  group = 0;
  welcome(RW_VERSION, RW_FEATURES);
  unread = true;
  run_for(60 * RW_SECOND);
  cr_assert(machine.state == RW_PROTOCOL_READY && cancels == 0);
  unread = false;
  run_for(12 * RW_SECOND);
  cr_assert_eq(machine.state, RW_PROTOCOL_COORDINATOR_GONE);
}

static void run_with_an_open_port(rw_time span) {
  for (rw_time end = now + span; now < end;) {
    run_for(RW_SECOND / 10);
    rw_protocol_probed(&machine, probe_token, RW_PROBE_ANSWERED);
  }
}

Test(protocol, on_an_overloaded_host_a_coordinator_that_seems_frozen_gets_the_outage_timeout) {
  group = 0;
  overloaded = true;
  welcome(RW_VERSION, RW_FEATURES);
  run_with_an_open_port(9 * RW_SECOND);
  cr_assert_eq(machine.state, RW_PROTOCOL_READY);
  run_with_an_open_port(2 * RW_SECOND);
  cr_assert_eq(machine.state, RW_PROTOCOL_COORDINATOR_GONE);
}

Test(protocol, a_worker_that_is_short_of_cpu_sends_a_heartbeat_whenever_it_runs) {
  welcome(RW_VERSION, RW_FEATURES);
  int before = sent_count;
  for (int i = 0; i < 5; i++) {
    now += 2 * RW_SECOND;
    rw_protocol_tick(&machine, now);
  }
  cr_assert_eq(sent_count - before, 5);
}

Test(protocol, a_guest_keeps_up_with_a_job_whose_heartbeat_timeout_is_shorter_than_its_own) {
  job_timeout = 0.25;
  welcome(RW_VERSION, RW_FEATURES);
  cr_assert_leq(timer, rw_heartbeat_tick(RW_SECOND / 4));
  int before = sent_count;
  run_for(RW_SECOND / 2);
  cr_assert_eq(sent_count - before, 5);
}

Test(protocol, a_response_before_the_welcome_ends_it) {
  respond();
  cr_assert(machine.state == RW_PROTOCOL_FAILED && reason.code == RW_INTERNAL);
}

Test(protocol, a_second_welcome_ends_it) {
  welcome(RW_VERSION, RW_FEATURES);
  welcome(RW_VERSION, RW_FEATURES);
  cr_assert(machine.state == RW_PROTOCOL_FAILED && reason.code == RW_INTERNAL);
}
