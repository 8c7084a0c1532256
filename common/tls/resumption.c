/* Checks a resumed TLS session against the intermediates that this server has accepted. */
#include "common/tls/resumption.h"

#include <openssl/err.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/mutex.h"

enum { MAX_INTERMEDIATES = 256 };

struct rw_intermediates {
  rw_mutex lock;
  rw_chain *accepted; /* the oldest first */
};

rw_intermediates *rw_intermediates_create(void) {
  rw_intermediates *intermediates = RW_NEW(rw_intermediates);
  rw_mutex_init(&intermediates->lock, RW_LOCK_RESUMPTION);
  intermediates->accepted = sk_X509_new_null();
  return intermediates;
}

void rw_intermediates_destroy(rw_intermediates *intermediates) {
  if (intermediates != NULL) {
    rw_chain_destroy(intermediates->accepted);
    free(intermediates);
  }
}

static bool contains(const rw_chain *chain, const X509 *certificate) {
  for (int i = 0; i < sk_X509_num(chain); i++) {
    if (X509_cmp(sk_X509_value(chain, i), certificate) == 0) {
      return true;
    }
  }
  return false;
}

static bool are_known(const rw_chain *issuers, const rw_chain *accepted) {
  for (int i = 0; i < sk_X509_num(issuers); i++) {
    if (!contains(accepted, sk_X509_value(issuers, i))) {
      return false;
    }
  }
  return true;
}

/* Returns the chain from `leaf` to a trusted root, or NULL. The handshake has checked the dates. */
static rw_chain *find_path(X509 *leaf, rw_chain *intermediates, rw_provider *provider) {
  rw_chain *roots = rw_provider_roots(provider);
  X509_STORE_CTX *context = X509_STORE_CTX_new();
  rw_chain *path = NULL;
  if (context != NULL && X509_STORE_CTX_init(context, NULL, leaf, intermediates) == 1) {
    X509_STORE_CTX_set0_trusted_stack(context, roots);
    X509_STORE_CTX_set_flags(context, X509_V_FLAG_NO_CHECK_TIME);
    path = X509_verify_cert(context) == 1 ? X509_STORE_CTX_get1_chain(context) : NULL;
  }
  ERR_clear_error();
  X509_STORE_CTX_free(context);
  rw_chain_destroy(roots);
  return path;
}

static void remember(rw_chain *accepted, const rw_chain *path) {
  for (int i = 1; i < sk_X509_num(path); i++) {
    X509_add_cert(accepted, sk_X509_value(path, i), X509_ADD_FLAG_UP_REF | X509_ADD_FLAG_NO_DUP);
  }
  while (sk_X509_num(accepted) > MAX_INTERMEDIATES) {
    X509_free(sk_X509_shift(accepted));
  }
}

rw_status rw_resumption_check(rw_intermediates *intermediates, rw_provider *provider,
                              const rw_peer_certificates *shown, rw_error *error) {
  rw_lock(&intermediates->lock);
  rw_chain *path = NULL;
  if (shown->resumed) {
    path = find_path(shown->leaf, intermediates->accepted, provider);
  } else if (!are_known(shown->issuers, intermediates->accepted)) {
    path = find_path(shown->leaf, shown->issuers, provider);
    remember(intermediates->accepted, path);
  }
  rw_unlock(&intermediates->lock);
  bool untrusted = shown->resumed && path == NULL;
  rw_chain_destroy(path);
  return untrusted ? rw_fail(error, RW_UNAUTHENTICATED,
                             "the TLS session is resumed, and its certificate is from no authority "
                             "that has been accepted here: connect again without the session")
                   : RW_OK;
}
