/* Tells a frozen process from an outage. */
#include "common/membership/silence.h"

#include "common/membership/heartbeat.h"

rw_time rw_silence_probe_period(const rw_silence_limits *limits) {
  return limits->heartbeat_timeout / 4;
}

void rw_reachability_record(rw_reachability *host, bool answered, rw_time now) {
  if (answered && host->state != RW_HOST_ANSWERS) {
    host->answers_since = now;
  }
  host->state = answered ? RW_HOST_ANSWERS : RW_HOST_UNREACHABLE;
  host->had_outage |= !answered;
}

rw_time rw_silence_verdict(const rw_silence_limits *limits, const rw_reachability *host,
                           rw_time silence, rw_time now) {
  rw_time timeout = limits->heartbeat_timeout;
  if (host->state != RW_HOST_ANSWERS) {
    /* The silence began up to an interval before the outage, and half of one passes before a
     * worker finds that the outage is over. */
    return silence - (3 * limits->interval / 2) > limits->outage_timeout ? limits->outage_timeout
                                                                         : 0;
  }
  /* After an outage, the whole job may be dialling the coordinator at once. */
  rw_time needed = host->had_outage ? timeout + (limits->workers * RW_HANDSHAKE_TIME) : timeout / 2;
  if (limits->overloaded_at != 0 && limits->overloaded_at > now - silence - (2 * timeout)) {
    timeout = limits->outage_timeout;
  }
  return silence > timeout && now - host->answers_since > needed ? timeout : 0;
}
