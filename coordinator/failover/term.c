/* Campaigns for the key "leader" in etcd, renews its lease, and makes writes conditional on it. */
#include "coordinator/failover/term.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/mutex.h"
#include "common/base/text.h"
#include "common/base/thread.h"

static const rw_time lease_ttl = 3 * RW_SECOND;
static const rw_time renewal_period = 500 * RW_MILLISECOND;
/* While etcd elects a leader of its own it renews nothing, but then extends every lease. */
static const rw_time lease_grace = RW_SECOND;
static const rw_time attempt_time = 2 * RW_SECOND;
/* A member may renew leases, and yet get nothing written. */
static const rw_time transaction_time = 15 * RW_SECOND;
static const rw_time retry_pause = 50 * RW_MILLISECOND;

struct rw_term {
  rw_etcd *etcd;
  const char *prefix;
  const char *name;
  int64_t revision; /* that created our key */
  uint64_t cluster;
  int64_t lease_to_revoke; /* or 0 */
  rw_time requested_ttl;   /* etcd may have granted more */
  pthread_t renewer;

  rw_mutex lock;
  pthread_cond_t woken;
  int64_t lease; /* 0 outside a term */
  rw_time ttl;
  rw_time ends_at;
  rw_error renewal_error;
  bool stopping;
};

static void renew(rw_term *term) {
  RW_ASSERT_HELD(&term->lock);
  int64_t lease = term->lease;
  rw_time asked_at = rw_now();
  rw_error error;
  rw_unlock(&term->lock);
  rw_status status = rw_etcd_renew(term->etcd, lease, &error);
  rw_lock(&term->lock);
  if (lease != term->lease) {
    return;
  }
  if (status == RW_OK) {
    term->ends_at = asked_at + term->ttl + lease_grace;
  } else {
    term->ends_at = status == RW_NOT_FOUND ? 0 : term->ends_at;
    term->renewal_error = error;
  }
  term->renewal_error.code = status;
}

static void *keep_renewing(void *context) {
  rw_term *term = context;
  rw_lock(&term->lock);
  while (!term->stopping) {
    if (term->lease != 0) {
      renew(term);
    }
    bool hurry = term->lease != 0 && term->renewal_error.code != RW_OK;
    if (!term->stopping) {
      rw_cond_wait_until(&term->woken, &term->lock, rw_after(hurry ? retry_pause : renewal_period));
    }
  }
  rw_unlock(&term->lock);
  return NULL;
}

rw_status rw_term_create(rw_etcd *etcd, const char *prefix, const char *name, rw_term **term,
                         rw_error *error) {
  rw_term *created = RW_NEW(rw_term);
  *created = (rw_term){.etcd = etcd, .prefix = prefix, .name = name};
  rw_mutex_init(&created->lock, RW_LOCK_TERM);
  rw_cond_init(&created->woken);
  if (rw_thread_start(&created->renewer, "rw-lease", keep_renewing, created, error) != RW_OK) {
    free(created);
    return error->code;
  }
  *term = created;
  return RW_OK;
}

void rw_term_destroy(rw_term *term) {
  rw_lock(&term->lock);
  term->stopping = true;
  pthread_cond_signal(&term->woken);
  rw_unlock(&term->lock);
  pthread_join(term->renewer, NULL);
  free(term);
}

uint64_t rw_term_group(const rw_term *term) {
  return rw_text_digest(term->cluster, term->prefix) | 1U;
}

upb_StringView rw_term_key(const rw_term *term, const char *name, upb_Arena *arena) {
  size_t room = strlen(term->prefix) + strlen(name) + 2;
  char *key = upb_Arena_Malloc(arena, room);
  (void)snprintf(key, room, "%s/%s", term->prefix, name);
  return rw_view(key);
}

static void require_created_at(const rw_term *term, etcd_Txn *txn, const char *name,
                               int64_t revision, upb_Arena *arena) {
  etcd_Condition *condition = etcd_Txn_add_conditions(txn, arena);
  etcd_Condition_set_target(condition, etcd_Condition_CREATE);
  etcd_Condition_set_key(condition, rw_term_key(term, name, arena));
  etcd_Condition_set_create_revision(condition, revision);
}

void rw_term_get(const rw_term *term, etcd_Step *step, const char *name, upb_Arena *arena) {
  etcd_Range_set_key(etcd_Step_mutable_get(step, arena), rw_term_key(term, name, arena));
}

etcd_Put *rw_term_put(const rw_term *term, etcd_Txn *txn, const char *name, upb_StringView value,
                      upb_Arena *arena) {
  etcd_Put *step = etcd_Step_mutable_put(etcd_Txn_add_success(txn, arena), arena);
  etcd_Put_set_key(step, rw_term_key(term, name, arena));
  etcd_Put_set_value(step, value);
  return step;
}

etcd_Txn *rw_term_begin(const rw_term *term, upb_Arena *arena) {
  etcd_Txn *txn = etcd_Txn_new(arena);
  require_created_at(term, txn, "leader", term->revision, arena);
  /* Without a read in it, etcd would let a member that lags judge the condition. */
  rw_term_get(term, etcd_Txn_add_failure(txn, arena), "leader", arena);
  return txn;
}

rw_status rw_term_check(rw_term *term, rw_error *error) {
  rw_lock(&term->lock);
  rw_status status = RW_OK;
  if (rw_now() >= term->ends_at) {
    status =
        rw_fail(error, RW_UNAVAILABLE, "%s",
                term->renewal_error.code != RW_OK ? term->renewal_error.message
                                                  : "it was held up for longer than its lease");
  }
  rw_unlock(&term->lock);
  return status;
}

rw_status rw_term_transact(rw_term *term, const etcd_Txn *txn, upb_Arena *arena,
                           const etcd_TxnResult **result, rw_error *error) {
  rw_time deadline = rw_after(transaction_time);
  rw_status status = RW_OK;
  /* A slow disk needs longer attempts, not more of them. */
  for (rw_time timeout = attempt_time;; timeout += attempt_time / 2) {
    rw_time started = rw_now();
    status = rw_etcd_transact(term->etcd, txn, timeout, arena, result, error);
    if (status != RW_UNAVAILABLE || rw_now() > deadline || rw_term_check(term, NULL) != RW_OK) {
      break;
    }
    if (rw_now() - started < timeout) {
      timeout -= attempt_time / 2;
      usleep(retry_pause / RW_MICROSECOND);
    }
  }
  RW_TRY(status);
  const etcd_Pair *leader = rw_etcd_pair(*result, 0);
  if (!etcd_TxnResult_succeeded(*result) &&
      (leader == NULL || etcd_Pair_create_revision(leader) != term->revision)) {
    return rw_fail(error, RW_ABORTED, "its key in etcd is gone");
  }
  return RW_OK;
}

static rw_status check_format(const rw_term *term, const etcd_Pair *format, rw_error *error) {
  if (format == NULL || rw_view_equals(etcd_Pair_value(format), RW_STORED_FORMAT)) {
    return RW_OK;
  }
  upb_StringView value = etcd_Pair_value(format);
  value.size = RW_MIN(value.size, (size_t)32);
  return rw_fail(error, RW_DATA_LOSS,
                 "the jobs in etcd under %s have the format \"%.*s\", and this release reads only "
                 "format " RW_STORED_FORMAT
                 ": run a newer rankwire, or choose another --etcd-prefix",
                 term->prefix, RW_VIEW(value));
}

static rw_status revoke_lease(rw_term *term, rw_error *error) {
  rw_status status =
      term->lease_to_revoke == 0 ? RW_OK : rw_etcd_revoke(term->etcd, term->lease_to_revoke, error);
  if (status != RW_OK && status != RW_NOT_FOUND) {
    return status;
  }
  term->lease_to_revoke = 0;
  return RW_OK;
}

/* `*formatted` gets the revision at which the key "format" was created, or 0. */
static rw_status check_no_leader(rw_term *term, upb_Arena *arena, int64_t *formatted,
                                 rw_error *error) {
  etcd_Txn *txn = etcd_Txn_new(arena);
  rw_term_get(term, etcd_Txn_add_success(txn, arena), "format", arena);
  rw_term_get(term, etcd_Txn_add_success(txn, arena), "leader", arena);
  const etcd_TxnResult *result = NULL;
  RW_TRY(rw_etcd_transact(term->etcd, txn, attempt_time / 2, arena, &result, error));
  const etcd_Pair *format = rw_etcd_pair(result, 0);
  const etcd_Pair *leader = rw_etcd_pair(result, 1);
  RW_TRY(check_format(term, format, error));
  *formatted = format == NULL ? 0 : etcd_Pair_create_revision(format);
  return leader == NULL
             ? RW_OK
             : rw_fail(error, RW_ALREADY_EXISTS, "%.*s leads", RW_VIEW(etcd_Pair_value(leader)));
}

static void adopt_lease(rw_term *term, int64_t lease, rw_time ttl, rw_time asked_at) {
  rw_lock(&term->lock);
  term->lease = lease;
  term->ttl = RW_MIN(ttl, 3600 * RW_SECOND);
  term->ends_at = asked_at + term->ttl + lease_grace;
  term->renewal_error.code = RW_OK;
  rw_unlock(&term->lock);
}

static rw_status campaign(rw_term *term, upb_Arena *arena, rw_error *error) {
  int64_t formatted = 0;
  RW_TRY(revoke_lease(term, error));
  RW_TRY(check_no_leader(term, arena, &formatted, error));
  rw_time ttl = lease_ttl;
  rw_time asked_at = rw_now();
  RW_TRY(rw_etcd_grant(term->etcd, &ttl, &term->lease_to_revoke, error));

  etcd_Txn *txn = etcd_Txn_new(arena);
  require_created_at(term, txn, "leader", 0, arena);
  etcd_Put_set_lease(rw_term_put(term, txn, "leader", rw_view(term->name), arena),
                     term->lease_to_revoke);
  /* A newer release may have led since we looked. */
  if (formatted == 0) {
    require_created_at(term, txn, "format", 0, arena);
    rw_term_put(term, txn, "format", rw_view(RW_STORED_FORMAT), arena);
  }
  rw_term_get(term, etcd_Txn_add_success(txn, arena), "format", arena);
  const etcd_TxnResult *result = NULL;
  RW_TRY(rw_etcd_transact(term->etcd, txn, attempt_time, arena, &result, error));
  if (!etcd_TxnResult_succeeded(result) || !etcd_TxnResult_has_header(result)) {
    return rw_fail(error, RW_ALREADY_EXISTS, "another has just been elected");
  }
  RW_TRY(check_format(term, rw_etcd_pair(result, 1), error));
  term->revision = etcd_Header_revision(etcd_TxnResult_header(result));
  term->cluster = etcd_Header_cluster(etcd_TxnResult_header(result));
  term->requested_ttl = lease_ttl;
  adopt_lease(term, term->lease_to_revoke, ttl, asked_at);
  return RW_OK;
}

rw_status rw_term_campaign(rw_term *term, rw_error *error) {
  upb_Arena *arena = rw_arena_create();
  rw_status status = campaign(term, arena, error);
  upb_Arena_Free(arena);
  return status;
}

/* gRPC polls all of a process's sockets together, so when thousands of workers dial together,
 * etcd's answers wait behind their handshakes. To lose the lease then would make them all start
 * again. */
rw_status rw_term_fit(rw_term *term, int32_t workers, rw_error *error) {
  rw_time wanted = lease_ttl + (RW_MAX(workers - 1, 0) / 1000 * RW_SECOND);
  rw_time ttl = wanted;
  rw_time asked_at = rw_now();
  int64_t lease = 0;
  if (wanted == term->requested_ttl || rw_etcd_grant(term->etcd, &ttl, &lease, error) != RW_OK) {
    return RW_OK;
  }
  upb_Arena *arena = rw_arena_create();
  etcd_Txn *txn = rw_term_begin(term, arena);
  etcd_Put_set_lease(rw_term_put(term, txn, "leader", rw_view(term->name), arena), lease);
  const etcd_TxnResult *result = NULL;
  rw_status status = rw_term_transact(term, txn, arena, &result, error);
  upb_Arena_Free(arena);
  term->lease_to_revoke = lease; /* the other runs out by itself */
  term->requested_ttl = wanted;
  RW_TRY(status);
  adopt_lease(term, lease, ttl, asked_at);
  return RW_OK;
}

void rw_term_resign(rw_term *term) {
  rw_lock(&term->lock);
  term->lease = 0;
  rw_unlock(&term->lock);
  rw_error ignored; /* the next campaign tries again, and the lease runs out anyway */
  (void)revoke_lease(term, &ignored);
}
