/* Barrier, all-gather and broadcast. */
#include <stdio.h>

#include "agent/state.h"
#include "common/base/buffer.h"
#include "common/base/error.h"
#include "common/base/message.h"
#include "common/base/text.h"
#include "common/membership/wire.h"
#include "common/rpc/runtime.h"

rankwire_v1_Arrival *rw_agent_arrival(const rw_agent *agent, rw_question *question,
                                      rankwire_v1_Arrival_Round round) {
  rw_question_init(question);
  rankwire_v1_Arrival *arrival =
      rankwire_v1_Request_mutable_arrival(question->request, question->arena);
  rankwire_v1_Arrival_set_round(arrival, (int32_t)round);
  rankwire_v1_Arrival_set_generation(arrival, rw_agent_generation(agent));
  rankwire_v1_Arrival_set_main_thread(arrival, pthread_equal(agent->main_thread, pthread_self()));
  return arrival;
}

typedef struct collective {
  const char *operation;
  rankwire_v1_Arrival_Round round;
  const char *name;
  rw_rank root;
  const rw_buffer *value;
} collective;

static upb_StringView as_one_piece(const rw_buffer *value, upb_Arena *arena) {
  rw_bytes first = rw_buffer_segment(value, 0);
  if (first.size == rw_buffer_size(value)) {
    return (upb_StringView){first.data, first.size};
  }
  uint8_t *joined = upb_Arena_Malloc(arena, rw_buffer_size(value));
  rw_buffer_flatten(value, joined);
  return (upb_StringView){(char *)joined, rw_buffer_size(value)};
}

static rw_status run(rw_agent *agent, collective call, double timeout, rw_buffer **result,
                     rw_error *error) {
  rw_time span = agent->node->settings.join_timeout;
  RW_TRY(rw_runtime_check(error));
  RW_TRY(rw_timeout_resolve(timeout, &span, error));
  if (call.name != NULL) {
    RW_TRY(rw_name_check_string("collective", call.name, error));
  }
  RW_TRY(rw_control_check_value(agent->control, rw_buffer_size(call.value), error));
  rw_question question;
  rankwire_v1_Arrival *arrival = rw_agent_arrival(agent, &question, call.round);
  rankwire_v1_Arrival_set_name(arrival, rw_view(call.name == NULL ? "" : call.name));
  rankwire_v1_Arrival_set_root(arrival, call.root);
  rankwire_v1_Arrival_set_value(arrival, as_one_piece(call.value, question.arena));
  rw_question_post(&question, agent->control);
  rw_status status = rw_question_settle(&question, rw_after(span), error);
  status = status == RW_OK ? rw_values_from_wire(question.response, result, error) : status;
  rw_question_free(&question);
  if (status != RW_OK && error != NULL) {
    char doing[RW_MAX_NAME + 32];
    (void)snprintf(doing, sizeof doing, call.name == NULL ? "in %s" : "in %s \"%s\"",
                   call.operation, call.name);
    rw_agent_explain(error, doing, span);
  }
  return status;
}

rw_status rw_agent_barrier(rw_agent *agent, const char *name, double timeout, rw_error *error) {
  collective call = {"barrier", rankwire_v1_Arrival_BARRIER, name, 0, NULL};
  return run(agent, call, timeout, NULL, error);
}

rw_status rw_agent_all_gather(rw_agent *agent, const char *name, rw_buffer *value, double timeout,
                              rw_buffer **values, rw_error *error) {
  collective call = {"all_gather", rankwire_v1_Arrival_ALL_GATHER, name, 0, value};
  return run(agent, call, timeout, values, error);
}

rw_status rw_agent_broadcast(rw_agent *agent, const char *name, rw_rank root, rw_buffer *value,
                             double timeout, rw_buffer **result, rw_error *error) {
  rw_worker_info me;
  bool is_root =
      rw_worker_table_current(agent->node->workers, &me, NULL) == RW_OK && me.rank == root;
  collective call = {"broadcast", rankwire_v1_Arrival_BROADCAST, name, root,
                     is_root ? value : NULL};
  return run(agent, call, timeout, result, error);
}
