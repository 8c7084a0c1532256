/* Callers of a coordinator that does not lead. */
#include "common/base/memory.h"
#include "common/membership/heartbeat.h"
#include "common/membership/wire.h"
#include "coordinator/service/state.h"

/* A worker of a running job comes here because its leader seems gone, so we may soon lead. To keep
 * it for a moment spares both a handshake, and keeps a large job from dialling without pause. */
static rw_time hope_for(const rankwire_v1_Hello *hello) {
  rw_time timeout = rw_span(rankwire_v1_Hello_heartbeat_timeout(hello));
  int32_t workers = RW_MIN(rankwire_v1_Hello_world_size(hello), RW_MAX_WORLD);
  rw_time hope = RW_MIN(timeout / 5, RW_SECOND) + (workers * RW_HANDSHAKE_TIME);
  /* If the leader lives after all, the worker must get back to it in time. */
  return RW_MIN(hope, timeout / 2) + rw_heartbeat_spacing(workers);
}

const rw_error *rw_standby_excuse(const rw_coordinator *coordinator) {
  const rw_change_log *change_log = coordinator->change_log;
  return change_log == NULL || change_log->leading ? NULL : &change_log->excuse;
}

bool rw_standby_keep(rw_worker_stream *from, const rankwire_v1_Hello *hello) {
  if (rankwire_v1_Hello_instance(hello) == 0 || from->kept_until != 0 ||
      from->fragments.bytes.size > RW_MAX_MAIN_MESSAGE) {
    return false;
  }
  from->kept = true;
  from->kept_until = rw_after(hope_for(hello));
  TAILQ_INSERT_TAIL(&from->coordinator->change_log->kept, from, keeping);
  return true;
}

void rw_standby_forget(rw_worker_stream *from) {
  if (from->kept) {
    from->kept = false;
    TAILQ_REMOVE(&from->coordinator->change_log->kept, from, keeping);
  }
}

void rw_standby_serve_kept(rw_change_log *change_log, rw_time now) {
  for (rw_worker_stream *each = TAILQ_FIRST(&change_log->kept); each != NULL;) {
    rw_worker_stream *following = TAILQ_NEXT(each, keeping);
    if (each->kept_until <= now) {
      rw_standby_forget(each);
      rw_worker_stream_handle(each);
      rw_worker_stream_read_on(each);
    }
    each = following;
  }
}
