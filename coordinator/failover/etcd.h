/* Calls to an etcd cluster's v3 API. They block, and are safe from any thread. They have their own
 * completion queues, so that a busy pool does not cost a leader its lease. */
#pragma once

#include "common/base/clock.h"
#include "common/base/protobuf.h"
#include "common/net/address.h"
#include "proto/storage/etcd.upb.h"

typedef struct rw_etcd rw_etcd;

typedef struct rw_etcd_options {
  rw_endpoints members;
  bool tls;
  /* A folder with ca.crt, and with tls.crt and tls.key if etcd asks for a certificate. NULL to
   * trust the system's authorities. */
  const char *certs;
} rw_etcd_options;

/* Takes URLs with commas, all http:// or all https://. `what` names the setting in errors. */
RW_MUST_USE rw_status rw_etcd_parse(const char *what, const char *urls, rw_etcd_options *options,
                                    rw_error *error);

/* It connects on first use. gRPC must be initialized until rw_etcd_destroy. */
RW_MUST_USE rw_status rw_etcd_create(const rw_etcd_options *options, rw_etcd **etcd,
                                     rw_error *error);
void rw_etcd_destroy(rw_etcd *etcd);

/* Each of these asks one member, once. After RW_UNAVAILABLE the request may still take effect, and
 * the next goes to another member. */

/* The result lives in `arena`. RW_OUT_OF_RANGE if the request is past etcd's limit, and
 * RW_RESOURCE_EXHAUSTED if its database is full. Both functions give RW_NOT_FOUND for a revision
 * that has been compacted. */
RW_MUST_USE rw_status rw_etcd_transact(rw_etcd *etcd, const etcd_Txn *txn, rw_time timeout,
                                       upb_Arena *arena, const etcd_TxnResult **result,
                                       rw_error *error);
RW_MUST_USE rw_status rw_etcd_compact(rw_etcd *etcd, int64_t revision, rw_error *error);

/* `*ttl` is the least that is asked for, and then what was granted. */
RW_MUST_USE rw_status rw_etcd_grant(rw_etcd *etcd, rw_time *ttl, int64_t *lease, rw_error *error);
/* These two give RW_NOT_FOUND for a lease that has run out. */
RW_MUST_USE rw_status rw_etcd_renew(rw_etcd *etcd, int64_t lease, rw_error *error);
RW_MUST_USE rw_status rw_etcd_revoke(rw_etcd *etcd, int64_t lease, rw_error *error);

/* The pairs that step `index` of a transaction has got. */
const etcd_Pair *const *rw_etcd_pairs(const etcd_TxnResult *result, size_t index, size_t *count);
/* The first of them, or NULL. */
const etcd_Pair *rw_etcd_pair(const etcd_TxnResult *result, size_t index);
