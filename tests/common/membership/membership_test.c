/* The worker table, the failure detector and the resumable session. */
#include <criterion/criterion.h>
#include <stdio.h>
#include <string.h>

#include "common/membership/heartbeat.h"
#include "common/membership/session.h"
#include "common/membership/worker_table.h"

static rw_worker_table *table;
static rw_error error;

static void create_table(void) { table = rw_worker_table_create(); }
static void destroy_table(void) { rw_worker_table_destroy(table); }

TestSuite(worker_table, .init = create_table, .fini = destroy_table);

static void add(const char *name, rw_rank rank, const char *address) {
  cr_assert_eq(rw_worker_table_add(table, name, rank, address, &error), RW_OK, "%s", error.message);
}

Test(worker_table, finds_workers_by_name_and_rank_in_whatever_order_they_came) {
  enum { COUNT = 5000 };
  for (rw_rank rank = COUNT - 1; rank >= 0; rank--) {
    char name[32];
    (void)snprintf(name, sizeof name, "trainer%d", rank);
    add(name, rank, rank % 2 ? "[::1]:9001" : "127.0.0.1:9000");
  }
  rw_worker_info info;
  cr_assert_eq(rw_worker_table_by_name(table, "trainer4001", &info, NULL), RW_OK);
  cr_assert(info.rank == 4001 && info.port == 9001 && info.state == RW_UNINITED);
  cr_assert_str_eq(info.ip, "::1");
  cr_assert_eq(rw_worker_table_by_rank(table, 12, &info, NULL), RW_OK);
  cr_assert_str_eq(info.name, "trainer12");
  rw_worker_info first[2];
  cr_assert_eq(rw_worker_table_all(table, first, 2), COUNT);
  cr_assert(first[0].rank == 0 && first[1].rank == 1);
}

Test(worker_table, refuses_a_duplicate_and_names_both) {
  add("a", 0, "127.0.0.1:1");
  cr_assert_eq(rw_worker_table_add(table, "a", 1, "127.0.0.1:2", &error), RW_ALREADY_EXISTS);
  cr_assert_not_null(strstr(error.message, "ranks 0 and 1"));
  cr_assert_eq(rw_worker_table_add(table, "b", 0, "127.0.0.1:2", &error), RW_ALREADY_EXISTS);
  cr_assert_not_null(strstr(error.message, "\"a\" and \"b\""));
  cr_assert_eq(rw_worker_table_add(table, "b", -1, "127.0.0.1:2", NULL), RW_INVALID_ARGUMENT);
  cr_assert_eq(rw_worker_table_add(table, "b", 1, "127.0.0.1", NULL), RW_INVALID_ARGUMENT);
  cr_assert_eq(rw_worker_table_size(table), 1);
}

Test(worker_table, says_what_is_unknown) {
  rw_worker_info info;
  add("a", 0, "127.0.0.1:1");
  add("c", 2, "127.0.0.1:1");
  cr_assert_eq(rw_worker_table_by_name(table, "z", &info, &error), RW_NOT_FOUND);
  cr_assert_not_null(strstr(error.message, "\"z\""));
  cr_assert_eq(rw_worker_table_by_rank(table, 1, &info, NULL), RW_NOT_FOUND);
  cr_assert_eq(rw_worker_table_by_rank(table, -5, &info, NULL), RW_NOT_FOUND);
  cr_assert_eq(rw_worker_table_current(table, &info, NULL), RW_FAILED_PRECONDITION);
  uint64_t digest = 0;
  cr_assert_eq(rw_worker_table_digest(table, &digest, &error), RW_INVALID_ARGUMENT);
  cr_assert_not_null(strstr(error.message, "lacks rank 1"));
}

Test(worker_table, names_every_lost_rank) {
  add("a", 0, "127.0.0.1:1");
  add("b", 1, "127.0.0.1:1");
  add("c", 2, "127.0.0.1:1");
  cr_assert_eq(rw_worker_table_check_losses(table, true, &error), RW_OK);
  rw_worker_table_update(table, &(rw_worker_row){{.name = "c", .state = RW_LOST}, .cause = "x"});
  rw_worker_table_update(table, &(rw_worker_row){{.name = "b", .state = RW_LOST}, .cause = "y"});
  cr_assert_eq(rw_worker_table_check_losses(table, true, &error), RW_WORKER_LOST);
  cr_assert_str_eq(error.message, "ranks 1, 2 are lost; worker \"b\" (rank 1) is lost: y");
  cr_assert(error.rank_count == 2 && error.ranks[0] == 1 && error.ranks[1] == 2);
}

Test(heartbeat, only_the_silent_one_is_overdue_and_only_after_the_timeout) {
  rw_detector detector;
  rw_detector_entry punctual = {0};
  rw_detector_entry silent = {0};
  rw_detector_init(&detector, 10);
  rw_detector_tick(&detector, 1000);
  rw_detector_heard(&detector, &silent);
  for (rw_time now = 1010; now <= 1100; now += 10) {
    rw_detector_heard(&detector, &punctual);
    rw_detector_tick(&detector, now);
    cr_assert_null(rw_detector_take_overdue(&detector, 100));
  }
  rw_detector_tick(&detector, 1110);
  cr_assert_eq(rw_detector_take_overdue(&detector, 100), &silent);
  cr_assert_null(rw_detector_take_overdue(&detector, 100));
}

Test(heartbeat, time_in_which_the_watcher_was_suspended_does_not_count) {
  rw_detector detector;
  rw_detector_entry liveness = {0};
  rw_detector_init(&detector, 10);
  rw_detector_tick(&detector, 0);
  rw_detector_heard(&detector, &liveness);
  rw_detector_tick(&detector, 1000000);
  cr_assert_null(rw_detector_take_overdue(&detector, 100));
  cr_assert_eq(rw_detector_silence(&detector, &liveness), 20);
}

Test(session, keeps_what_is_not_confirmed_and_disbelieves_impossible_counts) {
  rw_session session;
  rw_session_init(&session);
  for (const char *text = "abc"; *text != '\0'; text++) {
    rw_buffer *message = rw_buffer_copy(text, 1);
    rw_session_keep(&session, message);
    rw_buffer_unref(message);
  }
  cr_assert(rw_session_confirm(&session, 2));
  cr_assert_eq(*(const char *)rw_buffer_segment(STAILQ_FIRST(&session.kept)->message, 0).data, 'c');
  cr_assert_not(rw_session_confirm(&session, 1));
  cr_assert_not(rw_session_confirm(&session, 4));
  rw_session_clear(&session);
}
