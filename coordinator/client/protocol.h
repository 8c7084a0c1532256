/* The half of an control session that speaks the protocol, for the half that connects. All but
 * rw_protocol_received run with the lock. */
#pragma once

#include "coordinator/client/control_session.h"

static inline bool is_durable(const rw_control_session *control_session) {
  return control_session->self.group != 0;
}

static inline bool has_standbys(const rw_control_session *control_session) {
  return rw_endpoint_list_size(control_session->self.endpoint_list) > 1;
}

static inline rw_time usual_interval(const rw_control_session *control_session) {
  return rw_heartbeat_interval(control_session->runtime->settings.heartbeat_timeout);
}

void rw_protocol_hello(rw_control_session *control_session);
void rw_protocol_beat(rw_control_session *control_session);
/* The stream's `received`, whose context is the control session. */
bool rw_protocol_received(void *context, const grpc_byte_buffer *slices);
/* Ends the session, and tells the owner as `ended` describes. */
void rw_protocol_end(rw_control_session *control_session, const rw_error *refusal,
                     const char *cause);
