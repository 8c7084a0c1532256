/* Every message that the core sends, against what the referee knows. */
#include <string.h>

#include "common/membership/rows.h"
#include "tests/coordinator/simulation/simulation.h"

static void review_welcome(simulation *sim, const stream *on) {
  const worker *to = on->session->owner;
  TRACE(sim, "core welcomes stream %d", on->number);
  CHECK(sim, to->state != RW_UNINITED, "%s#%d has a bulk stream, and never joined", WHO(to));
  sim->reached->late_hello_accepted += on->session->stream != on;
}

static void review_refusal(simulation *sim, const stream *on, const rankwire_v1_Failure *refusal) {
  const worker *to = on->session->owner;
  upb_StringView reason = rankwire_v1_Failure_message(refusal);
  bool given_up = on->session->stream != on || on->cancelled;
  TRACE(sim, "core refuses stream %d: %.*s", on->number, RW_VIEW(reason));
  if (rw_worker_is_live(to->state)) {
    CHECK(sim, given_up && rankwire_v1_Failure_code(refusal) == RW_UNAVAILABLE,
          "%s#%d, who is live, was refused: %.*s", WHO(to), RW_VIEW(reason));
    sim->reached->late_hello_rejected++;
  } else if (to->state == RW_UNINITED) {
    CHECK(sim, !members_must_admit(sim, to), "%s#%d was not let in: %.*s", WHO(to),
          RW_VIEW(reason));
  }
  sim->reached->impostor_rejected += to->role == IMPOSTOR;
  sim->reached->stray_rejected += to->role == STRAY;
  sim->reached->lost_worker_rejected += to->state == RW_LOST && !given_up;
}

static void review_table(simulation *sim, const worker *to, const rankwire_v1_Table *table) {
  uint64_t generation = rankwire_v1_Table_generation(table);
  bool own = rankwire_v1_Table_own_group(table);
  const member_table *agreed = own ? sim->group_tables[to->group] : sim->table;
  while (agreed->generation > generation) {
    agreed = agreed->earlier;
  }
  rw_row_reader reader = {.table = table};
  rw_error error;
  bool same = agreed->generation == generation;
  bool listed = false;
  for (rw_rank rank = 0; same && rank < agreed->size; rank++) {
    const worker *member = agreed->members[rank];
    const rw_worker_row *row = rw_rows_read(&reader, &error);
    listed |= member == to;
    same = row != NULL && row->info.rank == rank && row->incarnation == member->incarnation &&
           row->info.port == 9000 + member->incarnation &&
           strcmp(row->info.name, member->name) == 0 &&
           strcmp(row->group, group_names[member->group]) == 0;
  }
  /* The workers of named groups that are no members follow. */
  for (const rw_worker_row *row = NULL; same && (row = rw_rows_read(&reader, &error)) != NULL;) {
    rw_rank rank = row->info.rank;
    listed |= row->incarnation == to->incarnation;
    same = !own && row->group[0] != '\0' && row->inherited == (rank != RW_NO_RANK) &&
           (rank == RW_NO_RANK ||
            (rank < agreed->size && strcmp(agreed->members[rank]->name, row->info.name) == 0));
  }
  CHECK(sim, same, "%s#%d got another table for generation %d", WHO(to), (int)generation);
  CHECK(sim, listed, "%s#%d got the table of generation %d, and is not in it", WHO(to),
        (int)generation);
}

static void review_table_update(simulation *sim, const worker *to,
                                const rankwire_v1_Table *update) {
  rw_row_reader reader = {.table = update};
  rw_error error;
  for (const rw_worker_row *row = NULL; (row = rw_rows_read(&reader, &error)) != NULL;) {
    uint64_t incarnation = row->incarnation;
    rw_worker_state state = row->info.state;
    bool known = incarnation > 0 && incarnation <= (uint64_t)sim->worker_count;
    CHECK(sim,
          known && (!rw_worker_is_gone(state) || sim->workers[incarnation - 1]->state == state),
          "%s#%d was told that #%d is in state %d, which is untrue", WHO(to), (int)incarnation,
          state);
  }
  CHECK(sim, error.code == RW_OK, "%s#%d got a bad table update: %s", WHO(to), error.message);
}

static void review_blame(simulation *sim, const request *wait, const rankwire_v1_Failure *failure) {
  size_t count = 0;
  const int32_t *ranks = rankwire_v1_Failure_ranks(failure, &count);
  uint32_t named = 0;
  for (size_t i = 0; i < count; i++) {
    named |= 1U << (uint32_t)ranks[i] % 32;
  }
  uint32_t blamed = wait->expected.blamed;
  int32_t code = rankwire_v1_Failure_code(failure);
  bool right = code == RW_WORKER_LOST
                   ? named != 0 && (named & ~blamed) == 0
                   : (code != RW_DEADLINE_EXCEEDED && code != RW_UNKNOWN) || named == blamed;
  CHECK(sim, blamed == 0 || right, "request %d failed for the set of ranks %#x, and not %#x",
        (int)wait->id, named, blamed);
}

static void review_result(simulation *sim, const request *wait, const rankwire_v1_Response *got) {
  const expectation *expected = &wait->expected;
  size_t count = 0;
  const upb_StringView *values = rankwire_v1_Response_values(got, &count);
  bool same = count == expected->value_count;
  for (size_t i = 0; same && i < count; i++) {
    same = upb_StringView_IsEqual(values[i], expected->values[i]);
  }
  CHECK(sim, same, "request %d of %s#%d got the wrong values", (int)wait->id, WHO(wait->from));
  CHECK(sim, wait->kind != ADD || rankwire_v1_Response_number(got) == expected->number,
        "request %d got the sum %d, and not %d", (int)wait->id,
        (int)rankwire_v1_Response_number(got), (int)expected->number);
  CHECK(sim, wait->kind != ARRIVAL || rankwire_v1_Response_flag(got) == expected->flag,
        "request %d was told wrongly whether anyone had calls", (int)wait->id);
}

static void review_response(simulation *sim, const worker *to, const rankwire_v1_Response *got) {
  int id = (int)rankwire_v1_Response_id(got);
  request *wait = worker_find_request(to, rankwire_v1_Response_id(got));
  const rankwire_v1_Failure *failure = rankwire_v1_Response_failure(got);
  int32_t code = failure == NULL ? RW_OK : rankwire_v1_Failure_code(failure);
  const char *status = rw_status_name((rw_status)code);
  upb_StringView reason = failure == NULL ? rw_view("") : rankwire_v1_Failure_message(failure);
  TRACE(sim, "core answers request %d of %s#%d: %s %.*s", id, WHO(to), status, RW_VIEW(reason));
  if (is_open(wait, POP) || is_open(wait, AWAIT)) {
    expect_failed_pop(sim, wait);
  }
  if (is_open(wait, REGROUP) && wait->amount > 0 && sim->abandoned != 0) {
    expect_code(sim, wait, RW_DEADLINE_EXCEEDED); /* it may want more workers than can come */
  }
  if (wait == NULL || !wait->expected.decided) {
    sim_fail(sim, "request %d of %s#%d ended early, with %s %.*s", id, WHO(to), status,
             RW_VIEW(reason));
  } else if ((wait->expected.codes & code_bit(code)) == 0) {
    sim_fail(sim, "request %d of %s#%d (generation %d of %d) must not end with %s %.*s", id,
             WHO(to), (int)wait->generation, (int)sim->table->generation, status, RW_VIEW(reason));
  } else if (failure == NULL) {
    review_result(sim, wait, got);
    snapshots_review_answer(sim, wait, got);
  } else {
    review_blame(sim, wait, failure);
  }
}

void replies_review(simulation *sim, const reply *sent) {
  const rankwire_v1_ToWorker *message = sent->message;
  const session *of = sent->stream->session;
  const worker *to = of->owner;
  if (rankwire_v1_ToWorker_has_refusal(message)) {
    review_refusal(sim, sent->stream, rankwire_v1_ToWorker_refusal(message));
    return;
  }
  CHECK(sim, to->state != RW_LOST || to->lost_at == sim->step,
        "the core still serves %s#%d, who is lost", WHO(to));
  /* The threshold is on the values, so a message may pass it by its framing. */
  CHECK(sim, of->bulk || sent->bytes.size <= BULK_THRESHOLD + 256,
        "%zu bytes went on the control stream of %s#%d", sent->bytes.size, WHO(to));
  if (rankwire_v1_ToWorker_has_welcome(message)) {
    review_welcome(sim, sent->stream);
  } else if (rankwire_v1_ToWorker_has_table(message)) {
    review_table(sim, to, rankwire_v1_ToWorker_table(message));
  } else if (rankwire_v1_ToWorker_has_table_update(message)) {
    review_table_update(sim, to, rankwire_v1_ToWorker_table_update(message));
  } else if (rankwire_v1_ToWorker_has_release(message)) {
    snapshots_review_release(sim, to, rankwire_v1_ToWorker_release(message));
  } else if (rankwire_v1_ToWorker_has_response(message)) {
    sim->reached->bulk_response += of->bulk;
    review_response(sim, to, rankwire_v1_ToWorker_response(message));
  }
}
