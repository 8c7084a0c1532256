/* A token bucket for each certificate, which gRPC consults at the end of a handshake. */
#include "server/handshake_limit.h"

#include <grpc/support/string_util.h>
#include <openssl/sha.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/mutex.h"
#include "common/tls/certificate.h"
#include "common/tls/peer_certificates.h"

enum { MIN_BURST = 16, BUCKETS = 1024 };

/* For an empty bucket to fill. It is also how long gRPC keeps a connection without a call. */
static const rw_time refill_time = 60 * RW_SECOND;

typedef struct bucket {
  uint64_t certificate; /* the start of its digest */
  rw_time full_at;
} bucket;

struct rw_handshake_limit {
  grpc_tls_certificate_verifier_external hooks;
  rw_connection_limits *limits;
  int burst;
  rw_mutex lock;
  bucket buckets[BUCKETS]; /* a certificate takes its place over, so a collision refuses nobody */
};

/* False, and nothing is taken, if there are too few. Negative `tokens` are put back. */
static bool take(rw_handshake_limit *limit, const X509 *leaf, int tokens) {
  uint64_t digest[SHA256_DIGEST_LENGTH / sizeof(uint64_t)];
  if (leaf == NULL || X509_digest(leaf, EVP_sha256(), (unsigned char *)digest, NULL) != 1) {
    return true;
  }
  rw_lock(&limit->lock);
  rw_time now = rw_now();
  bucket *own = &limit->buckets[digest[0] % BUCKETS];
  rw_time full_at = own->certificate == digest[0] ? RW_MAX(own->full_at, now) : now;
  full_at += tokens * (refill_time / limit->burst);
  bool enough = full_at <= now + refill_time;
  if (enough) {
    *own = (bucket){digest[0], full_at};
  }
  rw_unlock(&limit->lock);
  return enough;
}

static int verify(void *context, grpc_tls_custom_verification_check_request *request,
                  grpc_tls_on_custom_verification_check_done_cb callback RW_UNUSED,
                  void *callback_argument RW_UNUSED, grpc_status_code *status, char **details) {
  rw_handshake_limit *limit = context;
  rw_peer_certificates shown = rw_peer_certificates_from_pem(request->peer_info.peer_cert, NULL);
  *status = GRPC_STATUS_OK;
  if (!take(limit, shown.leaf, 1)) {
    rw_identity holder = {0};
    rw_domain domain;
    bool named = rw_certificate_identity(shown.leaf, &holder, &domain, NULL) == RW_OK;
    rw_certificate_id id;
    rw_certificate_id_of(shown.leaf, &id);
    rw_error reason;
    rw_fail(&reason, RW_RESOURCE_EXHAUSTED,
            "certificate %s of %s has made %d handshakes that no call followed, and gets that many "
            "a minute",
            id.serial.text, named ? rw_identity_describe(&holder).text : "no identity",
            limit->burst);
    rw_connection_limits_report(limit->limits, &holder, &id, &reason);
    *status = GRPC_STATUS_RESOURCE_EXHAUSTED;
    *details = gpr_strdup(reason.message);
  }
  rw_peer_certificates_release(&shown);
  return true;
}

/* Never called, since `verify` always answers at once. */
static void cancel(void *context RW_UNUSED,
                   grpc_tls_custom_verification_check_request *request RW_UNUSED) {}

static void destroy(void *context) {
  rw_handshake_limit *limit = context;
  rw_accept_hook_unref(rw_connection_limits_hook(limit->limits));
  free(limit);
}

rw_handshake_limit *rw_handshake_limit_create(int capacity, rw_connection_limits *limits,
                                              grpc_tls_certificate_verifier **verifier) {
  rw_handshake_limit *limit = RW_NEW(rw_handshake_limit);
  limit->hooks = (grpc_tls_certificate_verifier_external){
      .user_data = limit, .verify = verify, .cancel = cancel, .destruct = destroy};
  limit->limits = limits;
  rw_accept_hook_ref(rw_connection_limits_hook(limits));
  /* All the workers of a job may share a certificate, and connect at once. */
  limit->burst = RW_MAX(capacity - (capacity / 4), MIN_BURST);
  rw_mutex_init(&limit->lock, RW_LOCK_HANDSHAKE_LIMIT);
  *verifier = grpc_tls_certificate_verifier_external_create(&limit->hooks);
  return limit;
}

void rw_handshake_limit_refund(rw_handshake_limit *limit, grpc_call *call) {
  rw_peer_certificates shown = rw_peer_certificates_of_call(call);
  take(limit, shown.leaf, -1);
  rw_peer_certificates_release(&shown);
}
