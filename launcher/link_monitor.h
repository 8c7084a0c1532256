/* Decides, from silence and from probes of its port, whether the launcher at the other end of a
 * link is dead, frozen or only cut off, and when to dial it again. No I/O, lock or clock. */
#pragma once

#include "common/net/port_prober.h"

typedef struct rw_link_timeouts {
  rw_time heartbeat; /* for a launcher that is silent while its port answers */
  rw_time outage;    /* for one whose host does not answer */
} rw_link_timeouts;

/* Start from {0}, with `timeouts` and `dials`, and call rw_link_monitor_heard. */
typedef struct rw_link_monitor {
  rw_link_timeouts timeouts;
  bool dials; /* this end makes the streams */

  rw_time heard_at;
  bool unconfirmed; /* the stream that it was last heard on is gone */
  bool has_stream;
  rw_time dialled_at;
  rw_time dial_timeout;

  rw_time probe_at;
  bool port_answered; /* ever, so that a refusal proves something */
  bool port_refused;
  rw_time answering_since; /* in this silence, without a break; or RW_NEVER */
} rw_link_monitor;

void rw_link_monitor_heard(rw_link_monitor *monitor, rw_time now);
void rw_link_monitor_dialled(rw_link_monitor *monitor, rw_time now);
/* Its stream has failed. Returns whether that one had worked, so that a probe is due at once. */
bool rw_link_monitor_broke(rw_link_monitor *monitor);

/* Whether to start a probe now. */
bool rw_link_monitor_probe_due(rw_link_monitor *monitor, rw_time now);
/* Takes the result of a probe that began at `began`. Returns whether to dial a new stream. */
bool rw_link_monitor_probed(rw_link_monitor *monitor, rw_probe_result result, rw_time began,
                            rw_time now);

/* Whether the other launcher is lost; `reason` then says why. With `suspected` something else
 * points to its death, which stands in for a port that cannot be probed. */
bool rw_link_monitor_is_lost(const rw_link_monitor *monitor, bool suspected, rw_time now,
                             rw_error *reason);
