/* When a link between launchers is dialled again or given up, on simulated time. */
#include "launcher/link_monitor.h"

#include <criterion/criterion.h>
#include <string.h>

static rw_link_monitor monitor;
static rw_time now;
static bool suspected;
static int dials;
static rw_error reason;

static void start(bool dialler, rw_probe_result first_probe) {
  monitor = (rw_link_monitor){.timeouts = {5 * RW_SECOND, 30 * RW_SECOND}, .dials = dialler};
  rw_link_monitor_heard(&monitor, now);
  cr_assert_not(rw_link_monitor_probed(&monitor, first_probe, now, now));
}

/* Nothing is heard, and each probe has `result`. Returns whether the other end is lost. */
static bool stay_silent(int seconds, rw_probe_result result) {
  for (rw_time end = now + (seconds * RW_SECOND); now < end;) {
    now += 100 * RW_MILLISECOND;
    if (rw_link_monitor_probe_due(&monitor, now) &&
        rw_link_monitor_probed(&monitor, result, now, now)) {
      rw_link_monitor_dialled(&monitor, now);
      dials++;
    }
    if (rw_link_monitor_is_lost(&monitor, suspected, now, &reason)) {
      return true;
    }
  }
  return false;
}

Test(link_monitor, a_frozen_launcher_is_lost_after_the_heartbeat_timeout_and_few_dials) {
  start(true, RW_PROBE_ANSWERED);
  cr_assert_not(stay_silent(5, RW_PROBE_ANSWERED));
  cr_assert(stay_silent(1, RW_PROBE_ANSWERED));
  cr_assert_str_eq(reason.message, "it was silent for 5 s");
  cr_assert_eq(dials, 3);
}

Test(link_monitor, a_host_that_does_not_answer_has_the_outage_timeout) {
  start(true, RW_PROBE_ANSWERED);
  cr_assert_not(stay_silent(31, RW_PROBE_UNKNOWN));
  cr_assert(stay_silent(1, RW_PROBE_UNKNOWN));
  cr_assert(strstr(reason.message, "silent for 30 s") != NULL && dials == 0);
}

Test(link_monitor, the_end_of_an_outage_brings_a_dial_and_is_not_taken_for_a_freeze) {
  start(true, RW_PROBE_ANSWERED);
  for (int outages = 1; outages <= 3; outages++) {
    cr_assert_not(stay_silent(8, RW_PROBE_UNKNOWN));
    cr_assert_not(stay_silent(1, RW_PROBE_ANSWERED));
    cr_assert_eq(dials, outages);
  }
}

Test(link_monitor, connections_that_are_reset_are_an_outage) {
  start(true, RW_PROBE_ANSWERED);
  for (int seconds = 0; seconds < 30; seconds++) {
    cr_assert_eq(rw_link_monitor_broke(&monitor), seconds == 0);
    cr_assert_not(stay_silent(1, RW_PROBE_ANSWERED));
  }
  cr_assert_eq(dials, 30);
}

Test(link_monitor, a_port_that_never_answered_proves_nothing_but_lost_workers_do) {
  start(false, RW_PROBE_REFUSED);
  cr_assert(rw_link_monitor_broke(&monitor));
  cr_assert_not(stay_silent(20, RW_PROBE_REFUSED));
  suspected = true;
  cr_assert(stay_silent(1, RW_PROBE_REFUSED));
  cr_assert(strstr(reason.message, "its workers are lost") != NULL && dials == 0);
}

Test(link_monitor, lost_workers_prove_nothing_where_the_port_can_be_probed) {
  start(false, RW_PROBE_ANSWERED);
  suspected = true;
  cr_assert(rw_link_monitor_broke(&monitor));
  cr_assert_not(stay_silent(20, RW_PROBE_UNKNOWN));
  cr_assert(stay_silent(1, RW_PROBE_REFUSED));
  cr_assert_not_null(strstr(reason.message, "its port refuses"));
}
