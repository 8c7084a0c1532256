/* One simulated worker: it sends the requests of each step, and checks what comes back. */
#include "bench/scale/member.h"

#include <time.h>

#include "bench/faults/require.h"
#include "common/base/memory.h"
#include "common/base/mutex.h"
#include "common/base/protobuf.h"
#include "common/membership/proto_conversions.h"
#include "common/membership/rows.h"

typedef enum activity { IDLE, REGROUPING, ASKING, LEAVING, LISTENING } activity;

struct member {
  const simulated_workers *all;
  rw_rank rank;
  rw_endpoint_list *endpoints;

  rw_mutex lock;
  rw_control_session session;
  activity doing;
  uint64_t last_id;
  uint64_t generation;
  int32_t table_size; /* that of the table which is due, or 0 */
  rw_rank first_awaited;
  int32_t awaited;
  int32_t unheard;
  uint8_t lost[]; /* a bit for each rank */
};

typedef struct draft {
  upb_Arena *arena;
  rankwire_v1_FromWorker *envelope;
  rankwire_v1_Request *request;
} draft;

static draft begin_request(member *self) {
  draft made = {.arena = rw_arena_create()};
  made.envelope = rankwire_v1_FromWorker_new(made.arena);
  made.request = rankwire_v1_FromWorker_mutable_request(made.envelope, made.arena);
  rankwire_v1_Request_set_id(made.request, ++self->last_id);
  return made;
}

static void finish(member *self, const char *failure) {
  if (self->doing != IDLE) {
    self->doing = IDLE;
    step_stats_finish(self->all->step_stats, failure);
  }
}

static void begin_activity(member *self, activity doing) {
  self->doing = doing;
  if (rw_protocol_has_ended(&self->session.protocol)) {
    finish(self, "its session had ended");
  }
}

static void send_request(member *self, draft made, activity doing) {
  rw_buffer *message =
      rw_message_encode(made.envelope, &rankwire__v1__FromWorker_msg_init, made.arena);
  begin_activity(self, doing);
  step_stats_record(self->all->step_stats, MILESTONE_ASKED);
  if (!rw_protocol_has_ended(&self->session.protocol)) {
    rw_protocol_send(&self->session.protocol, message);
  }
  rw_buffer_unref(message);
}

static void arrive(member *self, rankwire_v1_Arrival_Round round) {
  draft made = begin_request(self);
  rankwire_v1_Arrival *arrival = rankwire_v1_Request_mutable_arrival(made.request, made.arena);
  rankwire_v1_Arrival_set_round(arrival, (int32_t)round);
  rankwire_v1_Arrival_set_generation(arrival, self->generation);
  rankwire_v1_Arrival_set_main_thread(arrival, true);
  send_request(self, made, ASKING);
}

static rw_time thread_time(void) {
  struct timespec used;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
  return (used.tv_sec * RW_SECOND) + used.tv_nsec;
}

static void take_table(member *self, const rankwire_v1_Table *table) {
  rw_time start = thread_time();
  require(rankwire_v1_Table_generation(table) == self->generation + 1, "a table is out of order");
  expected_table_check(self->all->expected_table, table, self->table_size);
  self->generation++;
  self->table_size = 0;
  step_stats_table(self->all->step_stats, self->session.fragments.bytes.size,
                   thread_time() - start);
}

static bool has_heard_of(const member *self, rw_rank rank) {
  return (self->lost[rank / 8] >> (rank % 8)) & 1;
}

static void take_loss(member *self, rw_rank rank) {
  require(rank >= 0 && rank < self->all->world_size, "a rank outside the job was lost");
  require(!has_heard_of(self, rank), "a loss was told twice");
  self->lost[rank / 8] |= (uint8_t)(1 << (rank % 8));
  step_stats_loss(self->all->step_stats, rank);
  if (self->doing == LISTENING && rank >= self->first_awaited &&
      rank - self->first_awaited < self->awaited && --self->unheard == 0) {
    finish(self, NULL);
  }
}

static void take_table_update(member *self, const rankwire_v1_Table *update) {
  rw_row_reader reader = {.table = update};
  rw_error error;
  for (const rw_worker_row *row = NULL; (row = rw_rows_read(&reader, &error)) != NULL;) {
    if (row->info.state == RW_LOST) {
      take_loss(self, row->info.rank);
    }
  }
  require_ok(error.code, &error);
}

static void take_response(member *self, const rankwire_v1_Response *response) {
  require(rankwire_v1_Response_id(response) == self->last_id && self->doing != IDLE &&
              self->doing != LISTENING,
          "a response answers no open request");
  if (rankwire_v1_Response_has_failure(response)) {
    rw_error error;
    rw_error_from_wire(rankwire_v1_Response_failure(response), &error);
    finish(self, error.message);
  } else if (self->doing == REGROUPING) {
    require(self->table_size == 0, "a regroup ended without a table");
    arrive(self, rankwire_v1_Arrival_READY);
  } else {
    if (self->doing == LEAVING) {
      rw_protocol_stop(&self->session.protocol);
    }
    finish(self, NULL);
  }
}

static void on_received(rw_protocol *protocol, const rankwire_v1_ToWorker *message,
                        upb_Arena **arena) {
  (void)arena;
  member *self = RW_CONTAINER(protocol, member, session.protocol);
  if (rankwire_v1_ToWorker_has_response(message)) {
    take_response(self, rankwire_v1_ToWorker_response(message));
  } else if (rankwire_v1_ToWorker_has_table(message)) {
    take_table(self, rankwire_v1_ToWorker_table(message));
  } else {
    require(rankwire_v1_ToWorker_has_table_update(message),
            "a simulated worker has no bulk stream");
    take_table_update(self, rankwire_v1_ToWorker_table_update(message));
  }
}

static void on_attempted(rw_protocol *protocol, rw_status code) {
  (void)code;
  if (protocol->state == RW_PROTOCOL_READY) {
    step_stats_record(RW_CONTAINER(protocol, member, session.protocol)->all->step_stats,
                      MILESTONE_CONNECTED);
  }
}

/* Whichever end gave the other up, a live member is out of its job. */
static void on_ended(rw_protocol *protocol, const rw_error *reason) {
  member *self = RW_CONTAINER(protocol, member, session.protocol);
  if (protocol->joined) {
    step_stats_loss(self->all->step_stats, self->rank);
  }
  finish(self, reason->message);
}

member *member_create(const simulated_workers *all, rw_rank rank) {
  member *self = calloc(1, sizeof *self + ((size_t)all->world_size / 8) + 1);
  require(self != NULL, "no memory for a member");
  self->all = all;
  self->rank = rank;
  self->endpoints = rw_endpoint_list_create(all->runtime->pool, &all->coordinators);
  self->session = (rw_control_session){all->runtime, .lock = &self->lock};
  rw_mutex_init(&self->lock, RW_LOCK_CONTROL);
  rw_error error;
  require_ok(rw_endpoint_list_resolve(self->endpoints, NULL, &error), &error);
  return self;
}

void member_destroy(member *self) {
  rw_control_session_finish(&self->session);
  rw_endpoint_list_destroy(self->endpoints);
  free(self);
}

/* The report of a rank in four process groups, which waits long enough for the coordinator to look
 * into it. */
static void on_beat(rw_protocol *protocol, rankwire_v1_Beat *beat, upb_Arena *arena) {
  const member *self = RW_CONTAINER(protocol, member, session.protocol);
  if (self->all->quiet) {
    return;
  }
  rankwire_v1_Activity *report = rankwire_v1_Beat_mutable_activity(beat, arena);
  for (uint64_t i = 0; i < 4; i++) {
    rankwire_v1_ProcessGroup *group = rankwire_v1_Activity_add_groups(report, arena);
    rankwire_v1_ProcessGroup_set_id(group, 1 + i + (4 * ((uint64_t)self->rank >> (3 * i))));
    rankwire_v1_ProcessGroup_set_rank(group, self->rank);
    rankwire_v1_ProcessGroup_set_entered(group, 4112);
  }
  rankwire_v1_Wait *wait = rankwire_v1_Activity_add_waits(report, arena);
  rankwire_v1_Wait_set_kind(wait, rankwire_v1_Wait_COLLECTIVE);
  rankwire_v1_Wait_set_thread(wait, rankwire_v1_Wait_MAIN);
  rankwire_v1_Wait_set_operation(wait, rw_view("all_reduce"));
  rankwire_v1_Wait_set_group(wait, 4 + (4 * ((uint64_t)self->rank >> 9)));
  rankwire_v1_Wait_set_sequence(wait, 4112);
  rankwire_v1_Wait_set_waited(wait, 0.6F);
  rankwire_v1_Wait_set_left(wait, 600);
  rankwire_v1_Steps *steps = rankwire_v1_Activity_mutable_steps(report, arena);
  rankwire_v1_Steps_set_median_time(steps, 2);
  rankwire_v1_Steps_set_median_work(steps, 1.4F);
  rankwire_v1_Steps_set_low_work(steps, 1.3F);
  rankwire_v1_Activity_set_usual_step(report, 2);
  rankwire_v1_Activity_set_main_idle(report, 0.6F);
  rankwire_v1_Activity_set_handlers_idle(report, 100);
}

static void start(member *self) {
  static const rw_protocol_events events = {on_attempted, on_beat, on_received, on_ended, NULL};
  const simulated_workers *all = self->all;
  rw_hello hello = {.coordinator = rw_endpoint_list_next(self->endpoints),
                    .worker = expected_table_row(all->expected_table, self->rank, all->port),
                    .world_size = all->world_size};
  rw_control_session_start(&self->session, &hello, self->endpoints, &events);
}

void member_form(member *self, int32_t size) {
  rw_lock(&self->lock);
  if (self->session.protocol.state == RW_PROTOCOL_IDLE) {
    start(self);
  }
  self->table_size = size;
  draft made = begin_request(self);
  rankwire_v1_Regroup_set_generation(rankwire_v1_Request_mutable_regroup(made.request, made.arena),
                                     self->generation);
  send_request(self, made, REGROUPING);
  rw_unlock(&self->lock);
}

void member_barrier(member *self) {
  rw_lock(&self->lock);
  arrive(self, rankwire_v1_Arrival_BARRIER);
  rw_unlock(&self->lock);
}

void member_listen(member *self, rw_rank first, int32_t count) {
  rw_lock(&self->lock);
  self->first_awaited = first;
  self->awaited = count;
  self->unheard = 0;
  for (rw_rank rank = first; rank < first + count; rank++) {
    self->unheard += !has_heard_of(self, rank);
  }
  begin_activity(self, LISTENING);
  if (self->unheard == 0) {
    finish(self, NULL);
  }
  rw_unlock(&self->lock);
}

void member_leave(member *self) {
  rw_lock(&self->lock);
  draft made = begin_request(self);
  rankwire_v1_Request_mutable_leave(made.request, made.arena);
  send_request(self, made, LEAVING);
  rw_unlock(&self->lock);
}
