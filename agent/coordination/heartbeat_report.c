/* What a worker's heartbeats carry. */
#include <string.h>

#include "agent/state.h"
#include "client/client.h"
#include "common/base/error.h"
#include "common/base/message.h"
#include "common/base/text.h"
#include "common/membership/progress.h"
#include "common/runtime/grpc_lifetime.h"
#include "server/server.h"

rw_status rw_agent_progress(rw_agent *agent, const char *name, uint64_t value, rw_error *error) {
  name = name == NULL ? RW_DEFAULT_COUNTER : name;
  RW_TRY(rw_runtime_check(error));
  RW_TRY(rw_name_check_string("counter", name, error));
  rw_vitals *vitals = &agent->vitals;
  pthread_mutex_lock(&vitals->lock);
  size_t at = 0;
  while (at < vitals->count && strcmp(vitals->counters[at].name, name) != 0) {
    at++;
  }
  if (at < RW_MAX_COUNTERS) {
    rw_text_copy(vitals->counters[at].name, sizeof vitals->counters[at].name, name);
    vitals->counters[at].value = value;
    vitals->count += at == vitals->count;
  }
  pthread_mutex_unlock(&vitals->lock);
  if (at == RW_MAX_COUNTERS) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED,
                   "\"%s\" would be one more than the %d counters that a worker may have: use the "
                   "same names again",
                   name, RW_MAX_COUNTERS);
  }
  return RW_OK;
}

void rw_agent_fill_beat(void *agent, rankwire_v1_Beat *beat, upb_Arena *arena) {
  rw_agent *self = agent;
  rw_vitals *vitals = &self->vitals;
  uint64_t calls = 0;
  size_t serving = rw_server_activity(self->server, &calls);
  size_t calling = rw_client_activity(self->client, &calls); /* until their callbacks return */
  bool busy = serving + calling > 0 || rw_news_is_pending(self->news);
  pthread_mutex_lock(&vitals->lock);
  rankwire_v1_Beat_set_busy(beat, busy || calls != vitals->calls_reported);
  vitals->calls_reported = calls;
  for (size_t i = 0; i < vitals->count; i++) {
    rankwire_v1_Counter *counter = rankwire_v1_Beat_add_counters(beat, arena);
    rankwire_v1_Counter_set_name(counter, rw_view_copy(vitals->counters[i].name, arena));
    rankwire_v1_Counter_set_value(counter, vitals->counters[i].value);
  }
  pthread_mutex_unlock(&vitals->lock);
}
