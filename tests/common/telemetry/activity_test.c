#include "common/telemetry/activity.h"

#include <criterion/criterion.h>

#include "common/base/protobuf.h"

Test(activity, a_presumed_wait_lasts_only_since_the_last_step) {
  rw_activity *activity = rw_activity_create();
  rw_activity_start(activity);
  rw_activity_enter(activity, 7, 0, 1, "all_reduce");
  for (rw_time later = rw_after(RW_MILLISECOND); rw_now() < later;) {
  }
  rw_activity_step(activity, 1);
  upb_Arena *arena = rw_arena_create();
  rankwire_v1_Activity *report = rankwire_v1_Activity_new(arena);
  rw_activity_report(activity, report, arena);
  size_t count = 0;
  const rankwire_v1_Wait *const *waits = rankwire_v1_Activity_waits(report, &count);
  cr_assert_eq(count, 1);
  cr_assert(rankwire_v1_Wait_presumed(waits[0]));
  cr_assert_leq(rankwire_v1_Wait_waited(waits[0]), rankwire_v1_Activity_main_idle(report));
  upb_Arena_Free(arena);
  rw_activity_unref(activity);
}
