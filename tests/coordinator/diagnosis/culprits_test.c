#include <criterion/criterion.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "tests/coordinator/diagnosis/scene.h"

static scene *job;

static void set_up(void) { job = scene_create(4); }

static void tear_down(void) { scene_destroy(job); }

TestSuite(culprits, .init = set_up, .fini = tear_down);

#define EXPECT(text, ranks)                   \
  do {                                        \
    cr_assert_str_eq(verdict(job), (text));   \
    cr_assert_str_eq(blocking(job), (ranks)); \
  } while (0)

static void all_but_rank_2_in(uint64_t request, double seconds) {
  in_request(job, 0, request, seconds);
  in_request(job, 1, request, seconds);
  in_request(job, 3, request, seconds);
}

static void evict_after(double seconds) {
  job->input.stall_timeout = rw_span(seconds);
  for (int32_t i = 0; i < job->input.count; i++) {
    job->reports[i]->evict_stalled = true;
  }
}

Test(culprits, the_rank_that_has_not_entered_a_collective_is_named) {
  in_collective(job, 0, 7, 4112, 12);
  in_collective(job, 1, 7, 4112, 11);
  in_collective(job, 3, 7, 4112, 12);
  has_entered(job, 2, 7, 4111);
  EXPECT(
      "ranks 0, 1 and 3 have waited 12 s in all_reduce 4,112 for rank 2, which has not entered it",
      "2");
  cr_assert_eq(job->diagnosis.count, 1);
  rw_wait_text shown = rw_wait_describe(&job->input, job->input.workers[1].wait);
  cr_assert_str_eq(shown.text, "all_reduce 4,112");
  cr_assert_null(job->input.workers[2].wait);
}

Test(culprits, a_rank_that_has_entered_and_gone_on_is_not) {
  in_collective(job, 0, 7, 5, 12);
  has_entered(job, 1, 7, 5);
  has_entered(job, 2, 7, 4);
  has_entered(job, 3, 8, 0);
  verdict(job);
  cr_assert_str_eq(blocking(job), "2");
}

Test(culprits, a_presumed_wait_counts_only_while_a_member_is_behind) {
  for (int32_t i = 0; i < 4; i++) {
    in_collective(job, i, 7, 5, 12)->presumed = true;
  }
  EXPECT("", "");
  cr_assert_null(job->input.workers[0].wait);
  job->reports[2]->waits[0].sequence = job->reports[2]->groups[0].entered = 4;
  EXPECT("ranks 0, 1 and 3 have waited 12 s in all_reduce 5 for rank 2, which has not entered it",
         "2");
}

Test(culprits, a_collective_that_all_have_entered_blames_nobody) {
  for (int32_t i = 0; i < 4; i++) {
    in_collective(job, i, 7, 5, 12);
  }
  evict_after(1);
  EXPECT(
      "ranks 0-3 have waited 12 s in all_reduce 5, which every member has entered: look at the "
      "network and the GPUs",
      "");
  cr_assert_str_eq(evicted(job), "");
}

Test(culprits, the_few_in_another_collective_are_named) {
  for (int32_t i = 0; i < 4; i++) {
    in_collective(job, i, 7, 5, 12 - i);
  }
  strcpy(job->reports[0]->waits[0].operation, "barrier");
  EXPECT(
      "ranks 1, 2 and 3 have waited 11 s in all_reduce 5 for rank 0, but rank 0 has waited 12 s "
      "in barrier 5: all must enter the same collectives, and in the same order",
      "0");
}

Test(culprits, a_tie_names_all_and_evicts_nobody) {
  for (int32_t i = 0; i < 4; i++) {
    in_request(job, i, i < 2 ? BARRIER : OTHER_BARRIER, 12);
  }
  evict_after(1);
  verdict(job);
  cr_assert_str_eq(blocking(job), "0 1 2 3");
  cr_assert_str_eq(evicted(job), "");
}

Test(culprits, a_rank_that_has_gone_to_its_shutdown_is_named) {
  all_but_rank_2_in(BARRIER, 12);
  in_request(job, 2, SHUTDOWN, 13);
  verdict(job);
  cr_assert_str_eq(blocking(job), "2");
}

Test(culprits, a_chain_of_waits_leads_to_its_end) {
  all_but_rank_2_in(BARRIER, 12);
  in_call(job, 2, 3, 11);
  EXPECT(
      "ranks 0, 1 and 3 have waited 12 s in barrier for rank 2; rank 2 has waited 11 s in call "
      "\"f\" for rank 3, whose handler has not returned",
      "3");
  cr_assert_eq(job->diagnosis.count, 1);
  in_call(job, 3, 0, 10)->thread = rankwire_v1_Wait_HANDLER;
  verdict(job);
  cr_assert_str_eq(blocking(job), "0");
}

Test(culprits, another_threads_wait_does_not_excuse_the_main_thread) {
  all_but_rank_2_in(BARRIER, 12);
  in_request(job, 2, STORE_GET, 500)->thread = rankwire_v1_Wait_BACKGROUND;
  EXPECT("ranks 0, 1 and 3 have waited 12 s in barrier for rank 2, which has not entered it", "2");
}

Test(culprits, a_rank_that_waits_for_a_key_is_named_if_nobody_could_set_it) {
  all_but_rank_2_in(BARRIER, 12);
  in_request(job, 2, STORE_GET, 12);
  EXPECT(
      "ranks 0, 1 and 3 have waited 12 s in barrier for rank 2, but rank 2 has waited 12 s in "
      "store.get",
      "2");
  job->reports[3]->wait_count = 0;
  verdict(job);
  cr_assert_str_eq(blocking(job), "3");
}

Test(culprits, a_cycle_of_calls_is_named_and_one_of_it_is_evicted) {
  in_call(job, 0, 1, 12);
  in_call(job, 1, 2, 11)->thread = rankwire_v1_Wait_HANDLER;
  in_call(job, 2, 1, 10)->thread = rankwire_v1_Wait_HANDLER;
  evict_after(1);
  EXPECT(
      "a cycle of calls: rank 1 has waited 11 s in call \"f\" for rank 2, which has waited 10 s "
      "in call \"f\" for rank 1",
      "1 2");
  cr_assert_str_eq(evicted(job), "1");
}

Test(culprits, two_main_threads_that_call_each_other_are_a_cycle) {
  in_call(job, 0, 3, 12);
  in_call(job, 3, 0, 12);
  cr_assert_not_null(strstr(verdict(job), "a cycle of calls"));
  cr_assert_str_eq(blocking(job), "0 3");
}

Test(culprits, long_calls_to_busy_handlers_are_no_fault) {
  in_call(job, 0, 3, 3600);
  in_call(job, 3, 0, 3600);
  job->reports[0]->handlers_idle = job->reports[3]->handlers_idle = RW_SECOND / 10;
  EXPECT("", "");
}

Test(culprits, a_server_in_its_shutdown_blames_only_an_idle_worker) {
  in_request(job, 0, SHUTDOWN, 3600);
  for (int32_t i = 1; i < 4; i++) {
    job->reports[i]->main_idle = RW_SECOND / 10;
  }
  EXPECT("", "");
  job->reports[2]->main_idle = 20 * RW_SECOND;
  EXPECT("rank 0 has waited 3600 s in shutdown for rank 2, which has not entered it", "2");
  cr_assert(job->diagnosis.worth_logging);
  job->reports[0]->usual_step = 0;
  verdict(job);
  cr_assert_not(job->diagnosis.worth_logging);
  job->reports[2]->usual_step = 30 * RW_SECOND;
  EXPECT("", "");
}

Test(culprits, a_shutdown_names_the_call_that_holds_it_up) {
  in_request(job, 2, SHUTDOWN, 13);
  in_request(job, 3, SHUTDOWN, 13);
  in_call(job, 0, 1, 12);
  EXPECT(
      "ranks 2 and 3 have waited 13 s in shutdown for rank 0; rank 0 has waited 12 s in call "
      "\"f\" for rank 1, whose handler has not returned",
      "1");
}

Test(culprits, a_wait_for_a_key_blames_only_if_all_the_rest_are_idle) {
  all_but_rank_2_in(STORE_GET, 12);
  EXPECT(
      "ranks 0, 1 and 3 have waited 12 s in store.get for rank 2, the only worker that is not "
      "waiting",
      "2");
  job->reports[3]->wait_count = 0;
  job->reports[3]->main_idle = 0;
  EXPECT("", "");
}

Test(culprits, a_guess_evicts_only_a_worker_whose_progress_has_stalled) {
  all_but_rank_2_in(STORE_GET, 12);
  evict_after(5);
  verdict(job);
  cr_assert_str_eq(evicted(job), "");
  job->input.workers[2].progress_age = 12 * RW_SECOND;
  verdict(job);
  cr_assert_str_eq(evicted(job), "2");
  cr_assert_eq(job->input.workers[0].doomed_request, STORE_GET);
}

Test(culprits, one_that_has_gone_ahead_evicts_nobody) {
  in_request(job, 0, BARRIER, 12);
  evict_after(5);
  EXPECT("rank 0 has waited 12 s in barrier for ranks 1, 2 and 3, which have not entered it",
         "1 2 3");
  cr_assert_str_eq(evicted(job), "");
}

Test(culprits, a_report_of_a_request_that_is_over_counts_for_nothing) {
  all_but_rank_2_in(ANSWERED, 12);
  EXPECT("", "");
}

Test(culprits, the_limits_follow_the_usual_step) {
  all_but_rank_2_in(BARRIER, 12);
  const struct {
    double step, stall_timeout, tolerated;
    bool named, logged;
  } rows[] = {{0.1, INFINITY, 0, true, true}, {2, INFINITY, 0, true, false},
              {5, INFINITY, 0, false, false}, {0, INFINITY, 0, true, false},
              {5, 10, 0, true, true},         {0.1, INFINITY, 20, true, false},
              {0.1, 10, 20, true, true}};
  for (size_t row = 0; row < sizeof rows / sizeof *rows; row++) {
    for (int32_t i = 0; i < 4; i++) {
      job->reports[i]->usual_step = rw_span(rows[row].step);
    }
    job->input.stall_timeout = rw_span(rows[row].stall_timeout);
    job->input.tolerated = rw_span(rows[row].tolerated);
    cr_assert_eq(verdict(job)[0] != '\0', rows[row].named, "row %zu", row);
    cr_assert_eq(job->diagnosis.worth_logging, rows[row].logged, "row %zu", row);
    cr_assert_str_eq(evicted(job), "");
  }
}

Test(culprits, a_wait_evicts_just_before_its_timeout_unless_it_is_a_poll) {
  job->input.stall_timeout = 600 * RW_SECOND;
  const struct {
    double waited, left;
    bool elastic;
    const char *evicted;
  } rows[] = {{9.5, 0.5, true, "2"},
              {8, 2, true, ""},
              {9.5, 0.5, false, ""},
              {0.8, 0.2, true, "2"},
              {0.55, 0.05, true, ""}};
  for (size_t row = 0; row < sizeof rows / sizeof *rows; row++) {
    for (int32_t i = 0; i < 4; i++) {
      job->reports[i]->wait_count = 0;
    }
    all_but_rank_2_in(BARRIER, rows[row].waited);
    job->reports[1]->waits[0].deadline = NOW + rw_span(rows[row].left);
    job->input.evicts_before_timeouts = rows[row].elastic;
    verdict(job);
    cr_assert_str_eq(evicted(job), rows[row].evicted, "row %zu", row);
  }
}

Test(culprits, a_breakpoint_stops_all_blame_and_waits_count_from_its_end) {
  all_but_rank_2_in(BARRIER, 120);
  evict_after(5);
  job->reports[2]->at_breakpoint = true;
  EXPECT("rank 2 is at a breakpoint, and the job waits: see `rankwire debug`", "");
  job->reports[2]->at_breakpoint = false;
  job->input.paused_at = NOW - RW_SECOND;
  EXPECT("", "");
  job->input.paused_at = NOW - (6 * RW_SECOND);
  verdict(job);
  cr_assert_str_eq(evicted(job), "2");
}

Test(culprits, a_stalled_worker_that_nobody_waits_for_is_named) {
  evict_after(5);
  for (int32_t i = 0; i < 4; i++) {
    job->input.workers[i].progress_age = i == 1 ? 7 * RW_SECOND : 0;
  }
  job->input.workers[1].rank = RW_NO_RANK;
  EXPECT("worker \"guest\" has made no progress for 7.0 s, and waits for no other worker", "1");
  cr_assert_str_eq(evicted(job), "1");
  for (int32_t i = 0; i < 4; i++) {
    job->input.workers[i].progress_age = 7 * RW_SECOND;
  }
  verdict(job);
  cr_assert_str_eq(evicted(job), "");
}

Test(culprits, a_stalled_worker_whose_long_wait_has_just_ended_is_not) {
  evict_after(30);
  for (int32_t i = 0; i < 4; i++) {
    job->input.workers[i].progress_age = i == 1 ? 100 * RW_SECOND : 0;
  }
  job->reports[1]->main_idle = 3 * RW_SECOND;
  EXPECT("", "");
  job->reports[1]->main_idle = 30 * RW_SECOND;
  verdict(job);
  cr_assert_str_eq(evicted(job), "1");
}

Test(culprits, a_worker_that_was_held_up_itself_gets_time_to_catch_up) {
  evict_after(10);
  all_but_rank_2_in(BARRIER, 12);
  in_call(job, 2, 3, 11);
  verdict(job);
  cr_assert(job->input.workers[2].held_up);
  job->reports[2]->wait_count = 0;
  job->input.workers[2].held_up_at = NOW - RW_SECOND;
  verdict(job);
  cr_assert_str_eq(blocking(job), "2");
  cr_assert_str_eq(evicted(job), "");
  job->input.workers[2].held_up_at = NOW - (10 * RW_SECOND);
  verdict(job);
  cr_assert_str_eq(evicted(job), "2");
}

Test(culprits, the_callee_of_a_late_ranks_short_call_is_not_evicted) {
  evict_after(10);
  all_but_rank_2_in(BARRIER, 12);
  rw_reported_wait *call = in_call(job, 2, 3, 1);
  verdict(job);
  cr_assert_str_eq(evicted(job), "");
  call->since = NOW - (7 * RW_SECOND);
  verdict(job);
  cr_assert_str_eq(evicted(job), "3");
}

Test(culprits, another_threads_collective_is_no_stall_while_the_steps_go_on) {
  evict_after(10);
  in_collective(job, 0, 7, 5, 12)->thread = rankwire_v1_Wait_BACKGROUND;
  has_entered(job, 1, 7, 4);
  job->input.workers[0].progress_age = RW_SECOND / 10;
  EXPECT("", "");
  job->input.workers[0].progress_age = 5 * RW_SECOND;
  verdict(job);
  cr_assert_str_eq(evicted(job), "1");
}

/* Every rank is in a group along each of three axes, and takes them in turn. One hangs, and the
 * rest go on for as long as they can. */
static void hang_one_of_a_mesh(scene *mesh, const int32_t sides[3], int32_t hung, uint64_t at) {
  const int32_t strides[] = {1, sides[0], sides[0] * sides[1]};
  int32_t size = mesh->input.count;
  uint64_t *entered = calloc((size_t)size, sizeof *entered);
  for (bool moved = true; moved;) {
    moved = false;
    for (int32_t rank = 0; rank < size; rank++) {
      int axis = (int)((entered[rank] + 2) % 3);
      int32_t first = rank - ((rank / strides[axis]) % sides[axis] * strides[axis]);
      bool free_to_go = rank != hung || entered[rank] < at;
      for (int32_t i = 0; i < sides[axis]; i++) {
        free_to_go &= entered[first + (i * strides[axis])] >= entered[rank];
      }
      entered[rank] += free_to_go;
      moved |= free_to_go;
    }
  }
  for (int32_t rank = 0; rank < size; rank++) {
    for (uint64_t axis = 0; axis < 3; axis++) {
      int32_t first = rank - ((rank / strides[axis]) % sides[axis] * strides[axis]);
      uint64_t group = 1 + axis + (3 * (uint64_t)first);
      uint64_t count = (entered[rank] + 2 - axis) / 3;
      if ((entered[rank] + 2) % 3 == axis) {
        in_collective(mesh, rank, group, count, 20 - (double)(entered[rank] - at))->presumed =
            rank == hung || rank % 2 == 0;
      } else {
        has_entered(mesh, rank, group, count);
      }
    }
  }
  free(entered);
}

Test(culprits, one_hung_rank_of_a_mesh_is_named_alone) {
  for (unsigned seed = 1; seed <= 300; seed++) {
    unsigned state = seed;
    int32_t most = seed % 100 == 0 ? 20 : 5;
    const int32_t sides[] = {2 + (rand_r(&state) % most), 2 + (rand_r(&state) % most),
                             2 + (rand_r(&state) % most)};
    scene *mesh = scene_create(sides[0] * sides[1] * sides[2]);
    int32_t hung = rand_r(&state) % mesh->input.count;
    hang_one_of_a_mesh(mesh, sides, hung, 3 + (uint64_t)(rand_r(&state) % 9));
    char expected[16];
    (void)snprintf(expected, sizeof expected, "%d", hung);
    const char *text = verdict(mesh);
    cr_assert_str_eq(blocking(mesh), expected, "seed %u: %s", seed, text);
    cr_assert_eq(mesh->diagnosis.count, 1, "seed %u", seed);
    scene_destroy(mesh);
  }
}

Test(culprits, whatever_is_reported_only_a_named_worker_is_evicted) {
  for (unsigned seed = 1; seed <= 3000; seed++) {
    unsigned state = seed;
    scene *any = scene_create(1 + (rand_r(&state) % 6));
    int32_t size = any->input.count;
    any->input.stall_timeout = RW_SECOND;
    for (int32_t i = 0; i < 3 * size; i++) {
      int32_t worker = i % size;
      int pick = rand_r(&state) % 5;
      double seconds = rand_r(&state) % 20;
      uint64_t number = 1 + (uint64_t)(rand_r(&state) % 5);
      any->reports[worker]->evict_stalled = true;
      any->input.workers[worker].progress_age = (rand_r(&state) % 3) * RW_SECOND;
      if (pick > 2) {
        continue;
      }
      rw_reported_wait *wait = NULL;
      if (pick == 0) {
        wait = in_request(any, worker, number, seconds);
      } else if (pick == 1) {
        wait = in_call(any, worker, rand_r(&state) % size, seconds);
      } else {
        wait = in_collective(any, worker, number % 2, number, seconds);
      }
      wait->thread = (rankwire_v1_Wait_Thread)(rand_r(&state) % 4);
      wait->presumed = rand_r(&state) % 4 == 0;
      wait->kind = pick == 2 ? (rankwire_v1_Wait_Kind)(3 + (rand_r(&state) % 4)) : wait->kind;
    }
    bool has_verdict = verdict(any)[0] != '\0';
    for (int32_t i = 0; i < size; i++) {
      const rw_diagnosed_worker *worker = &any->input.workers[i];
      cr_assert(worker->blocking || !worker->to_evict, "seed %u", seed);
      cr_assert(has_verdict || !worker->blocking, "seed %u", seed);
    }
    scene_destroy(any);
  }
}
