/* The main loop of a coordinator with etcd: campaign, load the jobs, and commit their changes. */
#include "coordinator/failover/election.h"

#include <string.h>

#include "common/base/log.h"
#include "coordinator/failover/etcd_log.h"

static const rw_time campaign_period = 100 * RW_MILLISECOND;
/* Changes that nobody waits for are committed this often. It also bounds the wait for a signal. */
static const rw_time idle_period = 250 * RW_MILLISECOND;
/* An idle leader checks its key this often, since that may be deleted while the lease goes on. */
static const rw_time proof_period = RW_SECOND;
/* After a term that has failed, a healthier coordinator gets the first try. */
static const rw_time backoff = 500 * RW_MILLISECOND;
/* Each member of an unreachable etcd fails with its own message, so log one only this often. */
static const rw_time log_period = 10 * RW_SECOND;

static rw_status commit_next(const rw_election *self, rw_etcd_log *log, rw_time *proved_at,
                             rw_error *error) {
  rw_coordinator_await_work(self->coordinator, rw_after(idle_period));
  RW_TRY(rw_term_check(log->term, error));
  RW_TRY(rw_term_fit(log->term, rw_coordinator_workers(self->coordinator), error));
  bool whole = rw_etcd_log_wants_whole(log);
  bool awaited = false;
  rw_buffer *batch = NULL;
  rw_status status = rw_coordinator_save(self->coordinator, whole, &batch, &awaited, error);
  if (status == RW_OK &&
      (awaited || whole || rw_buffer_size(batch) > 0 || rw_now() - *proved_at > proof_period)) {
    status = rw_etcd_log_commit(log, rw_buffer_segment(batch, 0), whole, error);
    *proved_at = rw_now();
  }
  rw_buffer_unref(batch);
  RW_TRY(status);
  rw_coordinator_committed(self->coordinator);
  return RW_OK;
}

/* RW_OK once the process is to stop. */
static rw_status lead(const rw_election *self, rw_term *term, rw_error *error) {
  rw_etcd_log log = {
      .etcd = self->etcd, .prefix = self->prefix, .term = term, .quota = self->quota};
  rw_coordinator_elected(self->coordinator, rw_term_group(term));
  rw_status status = rw_etcd_log_replay(&log, self->coordinator, error);
  status = status == RW_OK ? rw_term_fit(term, rw_coordinator_workers(self->coordinator), error)
                           : status;
  status = status == RW_OK ? rw_coordinator_lead(self->coordinator, error) : status;
  if (status == RW_DATA_LOSS) {
    rw_fail(error, status,
            "cannot read the jobs in etcd under %s (%s): restore etcd from a backup, or give the "
            "jobs up with `etcdctl del --prefix %s/`",
            self->prefix, error->message, self->prefix);
  }
  RW_TRY(status);
  rw_say("leading");
  for (rw_time proved_at = rw_now(); !self->stops_within(0);) {
    RW_TRY(commit_next(self, &log, &proved_at, error));
  }
  return RW_OK;
}

static rw_status campaign_until_stopped(const rw_election *self, rw_term *term, rw_error *error) {
  rw_error said = {0};
  rw_time said_at = 0;
  for (rw_time pause = 0; !self->stops_within(pause);) {
    rw_status status = rw_term_campaign(term, error);
    bool elected = status == RW_OK;
    if (elected) {
      status = lead(self, term, error);
    }
    if (status == RW_OK || status == RW_DATA_LOSS) {
      return status;
    }
    rw_coordinator_stand_by(self->coordinator, error->message);
    rw_term_resign(term);
    bool same_error =
        status == RW_UNAVAILABLE && said.code == status && rw_now() < said_at + log_period;
    if (elected || (!same_error && strcmp(error->message, said.message) != 0)) {
      rw_say("standing by, as %s", error->message);
      said = *error;
      said_at = rw_now();
    }
    pause = elected ? backoff : campaign_period;
  }
  return RW_OK;
}

rw_status rw_election_run(const rw_election *self, rw_error *error) {
  rw_term *term = NULL;
  RW_TRY(rw_term_create(self->etcd, self->prefix, self->name, &term, error));
  rw_status status = campaign_until_stopped(self, term, error);
  rw_coordinator_stand_by(self->coordinator, "it is stopping");
  rw_term_resign(term);
  rw_term_destroy(term);
  return status;
}
