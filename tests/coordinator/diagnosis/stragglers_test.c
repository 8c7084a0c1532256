#include <criterion/criterion.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "common/telemetry/steps.h"
#include "tests/coordinator/diagnosis/scene.h"

enum { SIZE = 8 };

typedef struct training {
  scene *job;
  rw_steps steps[SIZE];
  double factors[SIZE]; /* by which each rank is slower, less 1 */
  double work;
  bool coupled;
  unsigned state;
} training;

/* Work varies by a tenth either way, and in one step of twenty a rank takes three times as long. */
static void train(training *run, double seconds) {
  for (rw_time elapsed = 0; elapsed < rw_span(seconds);) {
    rw_time works[SIZE];
    rw_time longest = 0;
    for (int i = 0; i < SIZE; i++) {
      double noise = 0.9 + ((rand_r(&run->state) % 200) / 1000.0);
      noise *= rand_r(&run->state) % (20 * SIZE) == 0 ? 3 : 1;
      works[i] = rw_span(run->work * (1 + run->factors[i]) * noise);
      longest = RW_MAX(longest, works[i]);
    }
    for (int i = 0; i < SIZE; i++) {
      rw_time time = run->coupled ? longest : works[i];
      rw_steps_add(&run->steps[i], time, time - works[i]);
    }
    elapsed += longest;
  }
  for (int i = 0; i < SIZE; i++) {
    rw_step_summary summary = rw_steps_summarize(&run->steps[i]);
    rw_report *report = run->job->reports[i];
    report->median_time = summary.median_time;
    report->median_work = summary.median_work;
    report->low_work = summary.low_work;
  }
  verdict(run->job);
}

Test(stragglers, a_rank_half_as_slow_again_is_named_soon_and_only_while_it_is) {
  static const double works[] = {0.005, 0.02, 0.1, 0.5, 1};
  for (unsigned seed = 1; seed <= 100; seed++) {
    training run = {scene_create(SIZE), .work = works[seed % 5], .coupled = true, .state = seed};
    for (int i = 0; i < 60; i++) {
      train(&run, 1);
      cr_assert_str_eq(slow(run.job), "", "seed %u", seed);
    }
    run.factors[seed % SIZE] = 0.5;
    train(&run, 9);
    cr_assert_str_eq(slow(run.job), ((char[]){(char)('0' + (seed % SIZE)), 0}), "seed %u", seed);
    run.factors[seed % SIZE] = 0;
    train(&run, 9);
    cr_assert_str_eq(slow(run.job), "", "seed %u", seed);
    scene_destroy(run.job);
  }
}

Test(stragglers, one_that_nobody_waits_for_holds_nobody_back) {
  training run = {scene_create(SIZE), .factors[3] = 2, .work = 0.1};
  train(&run, 10);
  cr_assert_str_eq(slow(run.job), "");
  scene_destroy(run.job);
}

Test(stragglers, only_workers_of_one_group_that_still_step_are_compared) {
  training run = {scene_create(SIZE), .factors = {1, 1}, .work = 0.1, .coupled = true};
  train(&run, 10);
  cr_assert_not_null(strstr(verdict(run.job), "ranks 0 and 1 hold the others back"));
  run.job->input.workers[1].progress_age = 60 * RW_SECOND;
  verdict(run.job);
  cr_assert_str_eq(slow(run.job), "0");
  run.job->input.workers[0].cohort = 1;
  cr_assert_str_eq(verdict(run.job), "");
  scene_destroy(run.job);
}
