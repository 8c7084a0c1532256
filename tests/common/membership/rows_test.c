/* The compact encoding of many workers in one message. */
#include "common/membership/rows.h"

#include <criterion/criterion.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/protobuf.h"

static rw_worker_row row_of(const char *name, rw_rank rank) {
  rw_worker_row row = {.info = {.rank = rank, .port = 40000 + (rank % 999), .state = RW_RUNNING},
                       .incarnation = 0x9e3779b97f4a7c15 * (uint64_t)(rank + 2)};
  snprintf(row.info.name, sizeof row.info.name, "%s", name);
  snprintf(row.info.ip, sizeof row.info.ip, "192.0.2.%d", rank / 8 % 250);
  return row;
}

/* Returns the encoded size. */
static size_t round_trip(const rw_worker_row *rows, size_t count) {
  upb_Arena *arena = rw_arena_create();
  rw_row_writer writer = {.table = rankwire_v1_Table_new(arena), .arena = arena};
  for (size_t i = 0; i < count; i++) {
    rw_rows_write(&writer, &rows[i]);
  }
  size_t size = 0;
  const char *bytes = rankwire_v1_Table_serialize(writer.table, arena, &size);
  rw_row_reader reader = {.table = rankwire_v1_Table_parse(bytes, size, arena)};
  rw_error error;
  for (const rw_worker_row *sent = rows; sent < rows + count; sent++) {
    const rw_worker_row *got = rw_rows_read(&reader, &error);
    cr_assert_not_null(got, "%s", error.message);
    cr_assert_str_eq(got->info.name, sent->info.name);
    cr_assert(got->info.rank == sent->info.rank && got->info.port == sent->info.port &&
              got->info.state == sent->info.state && got->incarnation == sent->incarnation &&
              strcmp(got->info.ip, sent->info.ip) == 0 && strcmp(got->cause, sent->cause) == 0);
    cr_assert_str_eq(got->group, sent->group);
    cr_assert(sent->group[0] == '\0' ||
              (got->group_rank == sent->group_rank && got->inherited == sent->inherited));
  }
  cr_assert(rw_rows_read(&reader, &error) == NULL && error.code == RW_OK);
  upb_Arena_Free(arena);
  return size;
}

Test(rows, a_usual_job_takes_at_most_sixteen_bytes_a_worker) {
  static rw_worker_row rows[10000];
  for (rw_rank rank = 0; rank < (rw_rank)RW_COUNT(rows); rank++) {
    char name[32];
    snprintf(name, sizeof name, "worker%d", rank);
    rows[rank] = row_of(name, rank);
  }
  cr_assert_leq(round_trip(rows, RW_COUNT(rows)), 16 * RW_COUNT(rows));
}

static rw_worker_row row_in(const char *group, rw_rank group_rank, int number, rw_rank rank) {
  char name[32];
  snprintf(name, sizeof name, "w%d", number);
  rw_worker_row row = row_of(name, rank);
  snprintf(row.group, sizeof row.group, "%s", group);
  row.group_rank = group_rank;
  return row;
}

Test(rows, groups_take_hardly_more) {
  static rw_worker_row rows[10000];
  for (rw_rank rank = 0; rank < (rw_rank)RW_COUNT(rows); rank++) {
    rows[rank] = row_in(rank < 5000 ? "trainer" : "rollout", rank % 5000, rank, rank);
  }
  cr_assert_leq(round_trip(rows, RW_COUNT(rows)), 18 * RW_COUNT(rows));
}

/* Each row goes on from the one before, but for one field now and then. */
Test(rows, any_change_of_group_within_a_run_survives) {
  static const char *const groups[] = {"", "a", "ab"};
  static rw_worker_row rows[4000];
  unsigned seed = 1;
  const char *group = "a";
  rw_rank group_rank = 0;
  bool inherited = false;
  for (rw_rank rank = 0; rank < (rw_rank)RW_COUNT(rows); rank++) {
    int change = rand_r(&seed) % 10;
    group = change == 0 ? groups[rand_r(&seed) % RW_COUNT(groups)] : group;
    group_rank = change == 1 ? (rand_r(&seed) % 3) - 1 : group_rank + (group_rank != RW_NO_RANK);
    inherited ^= change == 2;
    rows[rank] = row_in(group, group_rank, rank, change == 3 ? RW_NO_RANK : rank);
    rows[rank].inherited = inherited;
  }
  round_trip(rows, RW_COUNT(rows));
}

Test(rows, any_two_names_survive_as_neighbours) {
  char longest[RW_MAX_NAME + 1] = "";
  memset(longest, '9', RW_MAX_NAME);
  const char *names[] = {"a", "b", "9", "10", "00", "w09", "w10", "w99", "w100", "w00", longest};
  for (size_t i = 0; i < RW_COUNT(names) * RW_COUNT(names); i++) {
    rw_worker_row rows[] = {row_of(names[i / RW_COUNT(names)], 0),
                            row_of(names[i % RW_COUNT(names)], 1)};
    round_trip(rows, RW_COUNT(rows));
  }
}

Test(rows, a_gap_a_state_a_cause_and_a_candidate_each_survive) {
  rw_worker_row rows[] = {row_of("w0", 0),          row_of("w1", 2),          row_of("w2", 3),
                          row_of("w3", 4),          row_of("w4", RW_NO_RANK), row_of("w5", 0),
                          row_of("w6", RW_NO_RANK), row_of("w7", RW_NO_RANK)};
  rows[2].info.state = rows[3].info.state = RW_LOST;
  snprintf(rows[3].cause, sizeof rows[3].cause, "it was silent");
  round_trip(rows, RW_COUNT(rows));
}

Test(rows, a_run_that_cannot_go_on_is_refused) {
  static const struct {
    const char *name;
    uint32_t port;
    bool incarnation;
  } cases[] = {{"unnumbered", 1, true}, {"w0", 0, true}, {"w0", 65536, true}, {"w0", 1, false}};
  for (size_t i = 0; i < RW_COUNT(cases); i++) {
    upb_Arena *arena = rw_arena_create();
    rw_row_writer writer = {.table = rankwire_v1_Table_new(arena), .arena = arena};
    rw_worker_row first = row_of(cases[i].name, 0);
    rw_rows_write(&writer, &first);
    rankwire_v1_Run *run = rankwire_v1_Table_mutable_runs(writer.table, NULL)[0];
    rankwire_v1_Run_add_ports(run, cases[i].port, arena);
    if (cases[i].incarnation) {
      rankwire_v1_Run_add_incarnations(run, 1, arena);
    }
    rw_error error;
    for (rw_row_reader reader = {.table = writer.table}; rw_rows_read(&reader, &error) != NULL;) {
    }
    cr_assert_eq(error.code, RW_INVALID_ARGUMENT, "case %zu", i);
    upb_Arena_Free(arena);
  }
}
