/* The half of an uplink that speaks the protocol, for the half that connects. All but
 * rw_talk_received run with the lock. */
#ifndef RW_COORDINATOR_CLIENT_PROTOCOL_H
#define RW_COORDINATOR_CLIENT_PROTOCOL_H

#include "coordinator/client/control_session.h"

static inline bool is_durable(const rw_uplink *uplink) { return uplink->self.group != 0; }

static inline bool has_standbys(const rw_uplink *uplink) {
  return rw_lineup_size(uplink->self.lineup) > 1;
}

static inline rw_time usual_interval(const rw_uplink *uplink) {
  return rw_heartbeat_interval(uplink->node->settings.heartbeat_timeout);
}

void rw_talk_hello(rw_uplink *uplink);
void rw_talk_beat(rw_uplink *uplink);
/* The stream's `received`, whose context is the uplink. */
bool rw_talk_received(void *context, const grpc_byte_buffer *slices);
/* Ends the session, and tells the owner as `ended` describes. */
void rw_talk_end(rw_uplink *uplink, const rw_error *refusal, const char *cause);

#endif
