/* Merges verified revocation lists into one set of serial numbers for each authority. */
#include "common/tls/revocations.h"

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/tls/certificate.h"
#include "common/tls/crl.h"

enum { MAX_UNVERIFIED = 256 };

typedef struct rw_revoked_by {
  X509 *authority;
  rw_serials *serials; /* sorted */
  time_t newest;       /* the date of its latest list */
  SLIST_ENTRY(rw_revoked_by) next;
} rw_revoked_by;

static int compare(const ASN1_INTEGER *const *a, const ASN1_INTEGER *const *b) {
  return ASN1_INTEGER_cmp(*a, *b);
}

static rw_revoked_by *find(const rw_revocations *revocations, const X509 *authority) {
  SLIST_EACH (each, &revocations->authorities, next) {
    if (rw_certificate_same_authority(each->authority, authority)) {
      return each;
    }
  }
  return NULL;
}

static rw_status merge(rw_revocations *revocations, X509_CRL *list, X509 *authority,
                       rw_error *warning) {
  rw_revoked_by *set = find(revocations, authority);
  if (set == NULL) {
    set = RW_NEW(rw_revoked_by);
    X509_up_ref(authority);
    *set = (rw_revoked_by){authority, .serials = sk_ASN1_INTEGER_new(compare)};
    SLIST_INSERT_HEAD(&revocations->authorities, set, next);
  }
  STACK_OF(X509_REVOKED) *entries = X509_CRL_get_REVOKED(list);
  sk_X509_REVOKED_sort(entries); /* or the look-up below would, during the loop */
  rw_serials *known = sk_ASN1_INTEGER_dup(set->serials);
  for (int i = 0; i < sk_X509_REVOKED_num(entries); i++) {
    const ASN1_INTEGER *serial = X509_REVOKED_get0_serialNumber(sk_X509_REVOKED_value(entries, i));
    /* The look-up leaves out an entry for another issuer, and one that lifts a hold. */
    if (X509_CRL_get0_by_serial(list, NULL, serial) == 1 &&
        sk_ASN1_INTEGER_find(known, (ASN1_INTEGER *)serial) < 0) {
      sk_ASN1_INTEGER_push(set->serials, ASN1_INTEGER_dup(serial));
    }
  }
  sk_ASN1_INTEGER_free(known);
  sk_ASN1_INTEGER_sort(set->serials);
  time_t date = rw_date_of(X509_CRL_get0_lastUpdate(list)).time;
  bool older = date <= set->newest &&
               sk_ASN1_INTEGER_num(set->serials) > RW_MAX(sk_X509_REVOKED_num(entries), 0);
  set->newest = RW_MAX(set->newest, date);
  if (older) {
    return rw_fail(warning, RW_FAILED_PRECONDITION, "is older than one that was read before");
  }
  const ASN1_TIME *due = X509_CRL_get0_nextUpdate(list);
  if (due != NULL && rw_date_of(due).time < time(NULL)) {
    return rw_fail(warning, RW_FAILED_PRECONDITION,
                   "was due to be replaced on %s, and is used all the same", rw_date_of(due).text);
  }
  return RW_OK;
}

rw_status rw_revocations_add(rw_revocations *revocations, X509_CRL *list,
                             const rw_chain *authorities, rw_error *warning) {
  for (int i = 0; i < sk_X509_num(authorities); i++) {
    if (rw_crl_is_signed_by(list, sk_X509_value(authorities, i))) {
      rw_status status = merge(revocations, list, sk_X509_value(authorities, i), warning);
      X509_CRL_free(list);
      return status;
    }
  }
  if (revocations->unverified == NULL) {
    revocations->unverified = sk_X509_CRL_new_null();
  }
  rw_crls *waiting = revocations->unverified;
  for (int i = sk_X509_CRL_num(waiting) - 1; i >= 0; i--) {
    if (X509_CRL_match(sk_X509_CRL_value(waiting, i), list) == 0 ||
        (i == 0 && sk_X509_CRL_num(waiting) == MAX_UNVERIFIED)) {
      X509_CRL_free(sk_X509_CRL_delete(waiting, i));
    }
  }
  sk_X509_CRL_push(waiting, list);
  return rw_fail(warning, RW_FAILED_PRECONDITION,
                 "is signed by no authority that is known here, and is not used unless a peer "
                 "shows the intermediate that signed it");
}

bool rw_revocations_verify(rw_revocations *revocations, X509 *authority) {
  bool any = false;
  for (int i = sk_X509_CRL_num(revocations->unverified) - 1; i >= 0; i--) {
    X509_CRL *list = sk_X509_CRL_value(revocations->unverified, i);
    if (rw_crl_is_signed_by(list, authority)) {
      (void)merge(revocations, list, authority, NULL);
      X509_CRL_free(sk_X509_CRL_delete(revocations->unverified, i));
      any = true;
    }
  }
  return any;
}

bool rw_revocations_contain(const rw_revocations *revocations, const X509 *certificate,
                            const X509 *issuer) {
  const rw_revoked_by *set = find(revocations, issuer);
  const ASN1_INTEGER *serial = X509_get0_serialNumber(certificate);
  return set != NULL && sk_ASN1_INTEGER_find(set->serials, (ASN1_INTEGER *)serial) >= 0;
}

void rw_revocations_clear(rw_revocations *revocations) {
  RW_EACH_SAFE (each, SLIST_FIRST(&revocations->authorities), SLIST_NEXT(each, next)) {
    X509_free(each->authority);
    sk_ASN1_INTEGER_pop_free(each->serials, ASN1_INTEGER_free);
    free(each);
  }
  rw_crls_destroy(revocations->unverified);
}
