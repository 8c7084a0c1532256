/* A term as the leader: a key in etcd that lasts as long as we renew its lease. */
#pragma once

#include "coordinator/failover/etcd.h"

/* Of proto/storage/state.proto, and of the keys in etcd_log.c. */
#define RW_STORED_FORMAT "1"

typedef struct rw_term rw_term;

/* `prefix` is borrowed, and `name` is what the others are told of us. Free it with rw_term_destroy.
 */
RW_MUST_USE rw_status rw_term_create(rw_etcd *etcd, const char *prefix, const char *name,
                                     rw_term **term, rw_error *error);
void rw_term_destroy(rw_term *term);

/* RW_ALREADY_EXISTS, naming it, if another leads. RW_DATA_LOSS if we cannot read what is stored. */
RW_MUST_USE rw_status rw_term_campaign(rw_term *term, rw_error *error);
/* Fails once another may be leading. Nothing that is stored depends on this clock. */
RW_MUST_USE rw_status rw_term_check(rw_term *term, rw_error *error);
/* Moves the term to a lease that suits this many workers, if the present one does not. */
RW_MUST_USE rw_status rw_term_fit(rw_term *term, int32_t workers, rw_error *error);
/* Lets another lead at once, if etcd answers. */
void rw_term_resign(rw_term *term);

/* Tells our etcd and prefix from others, once elected. Never 0. */
uint64_t rw_term_group(const rw_term *term);

/* The key with this name under our prefix, and steps that read and write it. */
upb_StringView rw_term_key(const rw_term *term, const char *name, upb_Arena *arena);
void rw_term_get(const rw_term *term, etcd_Step *step, const char *name, upb_Arena *arena);
etcd_Put *rw_term_put(const rw_term *term, etcd_Txn *txn, const char *name, upb_StringView value,
                      upb_Arena *arena);

/* A transaction whose `success` steps run only within this term. It has one `failure` step. */
etcd_Txn *rw_term_begin(const rw_term *term, upb_Arena *arena);
/* Tries it until etcd answers, so it must be safe to repeat. It fails if the term is over, and a
 * result without `succeeded` is due to a condition of the caller's. */
RW_MUST_USE rw_status rw_term_transact(rw_term *term, const etcd_Txn *txn, upb_Arena *arena,
                                       const etcd_TxnResult **result, rw_error *error);
