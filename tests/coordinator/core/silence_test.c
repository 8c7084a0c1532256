/* What the simulation does not show of silence: a coordinator that is behind with its reading, and
 * the timeouts after a takeover. */
#include <criterion/criterion.h>

#include "tests/coordinator/core/fixture.h"

static fixture *on;

static void set_up(void) { on = fixture_create(2); }

static void tear_down(void) { fixture_destroy(on); }

TestSuite(silence, .init = set_up, .fini = tear_down);

Test(silence, a_worker_whose_bytes_wait_unread_is_not_silent_and_gets_heartbeats) {
  fake_worker *late = &on->workers[1];
  late->silent = late->unread = true;
  fixture_run(on, 20 * RW_SECOND, 0);
  cr_assert(rw_job_state_of(on->job, 1) != RW_LOST && late->beats >= 20);
  late->unread = false;
  /* So short of CPU, it gets the outage timeout. */
  fixture_run(on, 9 * RW_SECOND, 0);
  cr_assert_neq(rw_job_state_of(on->job, 1), RW_LOST);
  fixture_run(on, 2 * RW_SECOND, 0);
  cr_assert_eq(rw_job_state_of(on->job, 1), RW_LOST);
}

Test(silence, a_freeze_is_named_in_the_heartbeat_timeout_once_an_overload_is_over) {
  fake_worker *late = &on->workers[1];
  late->silent = late->unread = true;
  fixture_run(on, RW_SECOND, 0);
  late->silent = late->unread = false;
  fixture_run(on, 5 * RW_SECOND, 0);
  late->silent = true;
  fixture_run(on, 5 * RW_SECOND / 2, 0);
  cr_assert_eq(rw_job_state_of(on->job, 1), RW_LOST);
}

Test(silence, an_outage_is_waited_out_after_a_takeover) {
  fixture_take_over(on);
  on->workers[1].silent = on->workers[1].unreachable = true;
  fixture_run(on, 10 * RW_SECOND, 0);
  cr_assert_neq(rw_job_state_of(on->job, 1), RW_LOST);
  fixture_run(on, RW_SECOND, 0);
  cr_assert_eq(rw_job_state_of(on->job, 1), RW_LOST);
}

Test(silence, a_suspended_job_is_kept_after_a_takeover) {
  fixture_take_over(on);
  on->workers[0].silent = on->workers[1].silent = true;
  fixture_run(on, 19 * RW_SECOND, 0);
  cr_assert_not(rw_job_is_empty(on->job));
  fixture_run(on, 2 * RW_SECOND, 0);
  cr_assert(rw_job_is_empty(on->job));
}
