/* Finds the path from a peer's certificate to a root, and checks it as roots and lists change. */
#include "common/tls/trust.h"

#include <openssl/err.h>
#include <stdatomic.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/mutex.h"
#include "common/tls/certificate.h"
#include "common/tls/revocations.h"

enum { MAX_INTERMEDIATES = 256 };

struct rw_trust {
  atomic_int references;
  _Atomic uint64_t version; /* rises with each change of the roots or revocations; never 0 */

  rw_mutex lock;
  rw_chain *roots;
  rw_chain *intermediates; /* the newest first */
  rw_revocations revocations;
  rw_chain *paths[UINT8_MAX + 1]; /* a cache: verifying one takes longer than a unary call */
};

rw_trust *rw_trust_create(void) {
  rw_trust *trust = RW_NEW(rw_trust);
  trust->references = 1;
  trust->version = 1;
  rw_mutex_init(&trust->lock, RW_LOCK_TRUST);
  trust->intermediates = sk_X509_new_null();
  return trust;
}

rw_trust *rw_trust_ref(rw_trust *trust) {
  if (trust != NULL) {
    trust->references++;
  }
  return trust;
}

static void forget_roots(rw_trust *trust) {
  rw_chain_destroy(trust->roots);
  for (size_t i = 0; i < RW_COUNT(trust->paths); i++) {
    rw_chain_destroy(trust->paths[i]);
    trust->paths[i] = NULL;
  }
}

void rw_trust_unref(rw_trust *trust) {
  if (trust != NULL && --trust->references == 0) {
    forget_roots(trust);
    rw_chain_destroy(trust->intermediates);
    rw_revocations_clear(&trust->revocations);
    free(trust);
  }
}

void rw_trust_set_roots(rw_trust *trust, rw_chain *roots) {
  rw_lock(&trust->lock);
  forget_roots(trust);
  trust->roots = roots;
  for (int i = 0; i < sk_X509_num(roots); i++) {
    rw_revocations_verify(&trust->revocations, sk_X509_value(roots, i));
  }
  trust->version++;
  rw_unlock(&trust->lock);
}

rw_status rw_trust_add_crl(rw_trust *trust, X509_CRL *list, rw_error *warning) {
  rw_lock(&trust->lock);
  rw_chain *authorities = sk_X509_dup(trust->roots);
  X509_add_certs(authorities, trust->intermediates, X509_ADD_FLAG_DEFAULT);
  rw_status status = rw_revocations_add(&trust->revocations, list, authorities, warning);
  sk_X509_free(authorities);
  trust->version++;
  rw_unlock(&trust->lock);
  return status;
}

static bool contains(const rw_chain *chain, const X509 *certificate) {
  for (int i = 0; i < sk_X509_num(chain); i++) {
    if (X509_cmp(sk_X509_value(chain, i), certificate) == 0) {
      return true;
    }
  }
  return false;
}

static bool is_path_of(const rw_chain *path, const rw_peer_certificates *shown) {
  bool same = path != NULL && X509_cmp(sk_X509_value(path, 0), shown->leaf) == 0;
  for (int i = 0; same && i < sk_X509_num(shown->issuers); i++) {
    same = contains(path, sk_X509_value(shown->issuers, i));
  }
  return same;
}

/* check_path judges the dates. Unlike X509_V_FLAG_NO_CHECK_TIME, this leaves OpenSSL its preference
 * for an issuer that has not expired. */
static int ignore_dates(int ok, X509_STORE_CTX *context) {
  int reason = X509_STORE_CTX_get_error(context);
  return ok || reason == X509_V_ERR_CERT_HAS_EXPIRED || reason == X509_V_ERR_CERT_NOT_YET_VALID;
}

static rw_chain *build_path(const rw_trust *trust, X509 *leaf, rw_chain *intermediates) {
  X509_STORE_CTX *context = X509_STORE_CTX_new();
  rw_chain *path = NULL;
  if (context != NULL && X509_STORE_CTX_init(context, NULL, leaf, intermediates) == 1) {
    X509_STORE_CTX_set0_trusted_stack(context, trust->roots);
    X509_STORE_CTX_set_verify_cb(context, ignore_dates);
    path = X509_verify_cert(context) == 1 ? X509_STORE_CTX_get1_chain(context) : NULL;
  }
  ERR_clear_error();
  X509_STORE_CTX_free(context);
  return path;
}

static void remember_intermediates(rw_trust *trust, const rw_chain *path) {
  for (int i = 1; i < sk_X509_num(path) - 1; i++) {
    X509 *each = sk_X509_value(path, i);
    if (!contains(trust->intermediates, each)) {
      X509_add_cert(trust->intermediates, each, X509_ADD_FLAG_UP_REF | X509_ADD_FLAG_PREPEND);
      trust->version += rw_revocations_verify(&trust->revocations, each);
    }
  }
  while (sk_X509_num(trust->intermediates) > MAX_INTERMEDIATES) {
    X509_free(sk_X509_pop(trust->intermediates));
  }
}

/* NULL if there is none. */
static rw_chain *find_path(rw_trust *trust, const rw_peer_certificates *shown) {
  const ASN1_INTEGER *serial = X509_get0_serialNumber(shown->leaf);
  int size = ASN1_STRING_length(serial);
  rw_chain **cached = &trust->paths[size > 0 ? ASN1_STRING_get0_data(serial)[size - 1] : 0];
  if (!is_path_of(*cached, shown)) {
    rw_chain_destroy(*cached);
    *cached =
        build_path(trust, shown->leaf, shown->resumed ? trust->intermediates : shown->issuers);
    remember_intermediates(trust, *cached);
  }
  return *cached == NULL ? NULL : X509_chain_up_ref(*cached);
}

/* A root may have been issued again with a later end. NULL if it has been removed. */
static const X509 *current_root(const rw_trust *trust, const X509 *root) {
  const X509 *found = NULL;
  for (int i = 0; root != NULL && i < sk_X509_num(trust->roots); i++) {
    const X509 *each = sk_X509_value(trust->roots, i);
    if (rw_certificate_same_authority(each, root) &&
        (found == NULL ||
         ASN1_TIME_compare(X509_get0_notAfter(each), X509_get0_notAfter(found)) > 0)) {
      found = each;
    }
  }
  return found;
}

static rw_status check_path(const rw_trust *trust, rw_validity *validity, rw_error *error) {
  RW_ASSERT_HELD(&trust->lock);
  int last = sk_X509_num(validity->path) - 1;
  const X509 *root = current_root(trust, sk_X509_value(validity->path, last));
  if (root == NULL) {
    return rw_fail(error, RW_UNAUTHENTICATED,
                   "is from an authority that has been removed from ca.crt: get one from a "
                   "current authority");
  }
  time_t end = RW_NO_EXPIRY;
  for (int i = 0; i < last; i++) {
    const X509 *each = sk_X509_value(validity->path, i);
    const X509 *issuer = i + 1 == last ? root : sk_X509_value(validity->path, i + 1);
    if (rw_revocations_contain(&trust->revocations, each, issuer)) {
      return rw_fail(error, RW_UNAUTHENTICATED,
                     "%shas been revoked (serial number %s): get a new one",
                     i == 0 ? "" : "is from an intermediate authority that ",
                     rw_serial_format(X509_get0_serialNumber(each)).text);
    }
    rw_date expiry = rw_date_of(X509_get0_notAfter(issuer));
    if (expiry.time < time(NULL)) {
      return rw_fail(error, RW_UNAUTHENTICATED,
                     "is from an authority that expired on %s: get one from a current authority",
                     expiry.text);
    }
    end = RW_MIN(end, expiry.time);
  }
  validity->authority_end = end;
  validity->version = trust->version;
  return RW_OK;
}

rw_status rw_trust_verify(rw_trust *trust, const rw_peer_certificates *shown, rw_validity *validity,
                          rw_error *error) {
  *validity = (rw_validity){.end = RW_NO_EXPIRY, .authority_end = RW_NO_EXPIRY};
  if (shown->leaf != NULL) {
    validity->end = rw_date_of(X509_get0_notAfter(shown->leaf)).time;
  }
  if (trust == NULL) {
    return RW_OK;
  }
  rw_lock(&trust->lock);
  validity->path = shown->leaf == NULL ? NULL : find_path(trust, shown);
  rw_status status =
      validity->path == NULL && shown->resumed
          ? rw_fail(error, RW_UNAUTHENTICATED,
                    "leads to no root in ca.crt through the authorities that have been accepted "
                    "here, and the TLS session is resumed: connect again without the session")
          : check_path(trust, validity, error);
  rw_unlock(&trust->lock);
  return status;
}

rw_status rw_trust_recheck(rw_trust *trust, rw_validity *validity, rw_error *error) {
  if (trust == NULL ||
      (validity->version == trust->version && time(NULL) <= validity->authority_end)) {
    return RW_OK;
  }
  rw_lock(&trust->lock);
  rw_status status = check_path(trust, validity, error);
  rw_unlock(&trust->lock);
  return status;
}

rw_validity rw_validity_copy(const rw_validity *validity) {
  rw_validity copy = *validity;
  copy.path = validity->path == NULL ? NULL : X509_chain_up_ref(validity->path);
  return copy;
}

void rw_validity_release(rw_validity *validity) {
  rw_chain_destroy(validity->path);
  validity->path = NULL;
}
