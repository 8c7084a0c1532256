/* A transport that outlives the streams that carry it. Each write is one message of an rw_session,
 * so after a broken connection the bytes go on where they stopped: none is lost or repeated, and
 * the frames above know nothing of it. */
#pragma once

#include "common/base/clock.h"
#include "common/threads/timers.h"
#include "common/transport/transport.h"

/* Takes over `stream`, which must be one whose events come in whole messages. A caller's learns
 * from the server's first message whether there is a session; if not, it only passes bytes on. */
rw_transport *rw_session_transport_create(rw_transport *stream, rw_timers *timers, bool serving);

/* Whether it has no stream and can take one, which rw_session_transport_resume must then give it.
 * If it still has one, that is cancelled, so that a later attempt succeeds. */
bool rw_session_transport_prepare(rw_transport *transport);
void rw_session_transport_resume(rw_transport *transport, rw_transport *stream);

/* After `interrupted`: it closes at `deadline`, unless it has got a stream by then. */
void rw_session_transport_expire(rw_transport *transport, rw_time deadline);
