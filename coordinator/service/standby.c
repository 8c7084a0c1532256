/* What a standby does with a Hello: it waits a moment in case it is elected, and then refuses. */
#include "common/membership/heartbeat.h"
#include "common/membership/proto_conversions.h"
#include "coordinator/service/coordinator_internal.h"

/* A worker of a running job comes here because its leader seems gone, so we may soon lead. To keep
 * it for a moment spares both a handshake, and keeps a large job from dialling without pause. */
static rw_time time_to_wait(const rankwire_v1_Hello *hello) {
  rw_time timeout = rw_span(rankwire_v1_Hello_heartbeat_timeout(hello));
  int32_t workers = RW_MIN(rankwire_v1_Hello_world_size(hello), RW_MAX_WORLD);
  rw_time wait = RW_MIN(timeout / 5, RW_SECOND) + (workers * RW_HANDSHAKE_TIME);
  /* If the leader lives after all, the worker must get back to it in time. */
  return RW_MIN(wait, timeout / 2) + rw_heartbeat_spacing(workers);
}

const rw_error *rw_standby_reason(const rw_coordinator *coordinator) {
  RW_ASSERT_HELD(&coordinator->lock);
  const rw_failover *failover = coordinator->failover;
  return failover == NULL || failover->is_leader ? NULL : &failover->standby_reason;
}

bool rw_standby_defer(rw_worker_stream *from, const rankwire_v1_Hello *hello) {
  RW_ASSERT_HELD(&from->coordinator->lock);
  if (rankwire_v1_Hello_instance(hello) == 0 || from->leader_deadline != 0 ||
      from->fragments.bytes.size > RW_MAX_MAIN_MESSAGE) {
    return false;
  }
  from->awaiting_leader = true;
  from->leader_deadline = rw_after(time_to_wait(hello));
  TAILQ_INSERT_TAIL(&from->coordinator->failover->awaiting_leader, from, leader_queue);
  return true;
}

void rw_standby_forget(rw_worker_stream *from) {
  RW_ASSERT_HELD(&from->coordinator->lock);
  if (from->awaiting_leader) {
    from->awaiting_leader = false;
    TAILQ_REMOVE(&from->coordinator->failover->awaiting_leader, from, leader_queue);
  }
}

void rw_standby_serve_deferred(rw_failover *failover, rw_time now) {
  TAILQ_EACH_SAFE (each, &failover->awaiting_leader, leader_queue) {
    if (each->leader_deadline <= now) {
      rw_standby_forget(each);
      rw_worker_stream_resume(each);
    }
  }
}
