/* The rules by which a link between launchers is probed, dialled again and given up. */
#include "launcher/link_monitor.h"

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/membership/heartbeat.h"

/* TCP's own retries back off, so only a new probe notices soon that an outage is over. Node 0 dials
 * nobody, and may have thousands to probe. */
#define DIALLER_PROBE_PERIOD (200 * RW_MILLISECOND)
#define PROBE_PERIOD RW_SECOND
/* What a new stream may take once the network is back: ARP asks once a second. */
#define RECONNECT_TIME RW_SECOND

static bool is_in_doubt(const rw_link_monitor *self, rw_time now) {
  return self->unconfirmed ||
         now - self->heard_at > RW_MIN(self->timeouts.heartbeat / 4, 2 * RW_SECOND);
}

void rw_link_monitor_heard(rw_link_monitor *monitor, rw_time now) {
  monitor->heard_at = now;
  monitor->unconfirmed = false;
  monitor->has_stream = true;
  monitor->dial_timeout = 0;
  monitor->probe_at = now;
  monitor->port_refused = false;
  monitor->answering_since = RW_NEVER;
}

/* A slow node 0 gets ever more time, since each handshake makes it slower. */
void rw_link_monitor_dialled(rw_link_monitor *monitor, rw_time now) {
  monitor->unconfirmed = true;
  monitor->has_stream = true;
  monitor->dialled_at = now;
  monitor->dial_timeout = RW_MAX(2 * monitor->dial_timeout, RECONNECT_TIME);
}

bool rw_link_monitor_broke(rw_link_monitor *monitor) {
  bool had_worked = !monitor->unconfirmed;
  monitor->unconfirmed = true;
  monitor->has_stream = false;
  monitor->dial_timeout = 0;
  monitor->answering_since = RW_NEVER;
  return had_worked;
}

bool rw_link_monitor_probe_due(rw_link_monitor *monitor, rw_time now) {
  if (!is_in_doubt(monitor, now) || now < monitor->probe_at) {
    return false;
  }
  monitor->probe_at = now + (monitor->dials ? DIALLER_PROBE_PERIOD : PROBE_PERIOD);
  return true;
}

bool rw_link_monitor_probed(rw_link_monitor *monitor, rw_probe_result result, rw_time began,
                            rw_time now) {
  monitor->port_answered |= result == RW_PROBE_ANSWERED;
  if (!is_in_doubt(monitor, now) || began < monitor->heard_at) {
    return false;
  }
  if (result != RW_PROBE_ANSWERED) {
    monitor->port_refused |= result == RW_PROBE_REFUSED && monitor->port_answered;
    monitor->answering_since = RW_NEVER;
    /* The stream that is being made has met the same outage. */
    monitor->dial_timeout = began > monitor->dialled_at ? 0 : monitor->dial_timeout;
    return false;
  }
  /* A frozen process keeps its connections, so whatever breaks them is in the network. */
  if (monitor->has_stream) {
    monitor->answering_since = RW_MIN(monitor->answering_since, now);
  }
  return monitor->dials && now - monitor->dialled_at >= monitor->dial_timeout;
}

bool rw_link_monitor_is_lost(const rw_link_monitor *monitor, bool suspected, rw_time now,
                             rw_error *reason) {
  const rw_link_timeouts *timeouts = &monitor->timeouts;
  /* From when the next heartbeat was due. */
  rw_time silence = now - monitor->heard_at - rw_heartbeat_interval(timeouts->heartbeat);
  if (monitor->port_refused) {
    *reason = rw_error_of(RW_UNAVAILABLE, "its connection closed, and its port refuses new ones");
  } else if (suspected && !monitor->port_answered && !monitor->has_stream &&
             silence > RECONNECT_TIME) {
    *reason = rw_error_of(RW_UNAVAILABLE, "its connection closed, and its workers are lost");
  } else if (silence > timeouts->heartbeat &&
             now - (timeouts->heartbeat * 3 / 4) > monitor->answering_since) {
    *reason =
        rw_error_of(RW_UNAVAILABLE, "it was silent for %g s", rw_seconds(timeouts->heartbeat));
  } else if (silence - RECONNECT_TIME > timeouts->outage) {
    *reason = rw_error_of(RW_UNAVAILABLE, "it was silent for %g s, and no new connection worked",
                          rw_seconds(timeouts->outage));
  } else {
    return false;
  }
  return true;
}
