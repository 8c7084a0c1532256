/* Loads certificates into gRPC's in-memory provider, and reloads them when their files change. */
#include "common/tls/certificate_provider.h"

#include <openssl/err.h>
#include <openssl/sha.h>
#include <stdatomic.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/mutex.h"
#include "common/base/thread.h"
#include "common/tls/chain.h"
#include "common/tls/crl.h"

static const rw_time refresh_period = 2 * RW_SECOND;

/* Of a file's contents; zeros if it cannot be read. */
typedef struct digest {
  uint8_t bytes[SHA256_DIGEST_LENGTH];
} digest;

typedef struct watched_file {
  digest in_use;
  int failures; /* in a row */
} watched_file;

struct rw_provider {
  grpc_tls_certificate_provider *grpc;
  bool identity;
  rw_folder folder;
  watched_file authority;
  watched_file certificate;
  digest crl; /* as it was last read, whether or not it was good */
  rw_trust *trust;
  _Atomic uint64_t certificate_version;
  bool watching;
  pthread_t watcher;

  rw_mutex lock;
  pthread_cond_t woken;
  bool stopping;
};

/* Takes over `roots`. `name` is for messages. */
static rw_status use_roots(rw_provider *provider, rw_chain *roots, const char *name,
                           rw_error *error) {
  for (int i = sk_X509_num(roots) - 1; i >= 0; i--) {
    if (rw_chain_check_issuer(sk_X509_value(roots, i), NULL) != RW_OK) {
      X509_free(sk_X509_delete(roots, i));
    }
  }
  char *pem = rw_pem_from_chain(roots);
  bool used = pem != NULL &&
              grpc_tls_certificate_provider_in_memory_set_root_certificate(provider->grpc, pem);
  rw_pem_destroy(pem);
  if (used && provider->trust != NULL) {
    rw_trust_set_roots(provider->trust, roots);
  } else {
    rw_chain_destroy(roots);
  }
  return used ? RW_OK : rw_fail(error, RW_FAILED_PRECONDITION, "%s holds no usable root", name);
}

/* Either text may be NULL, after a failure to encode it. */
static rw_status use_pair(rw_provider *provider, const char *key, const char *chain,
                          rw_error *error) {
  if (key == NULL || chain == NULL) {
    return rw_openssl_fail(error, "encode a certificate");
  }
  grpc_tls_identity_pairs *pairs = grpc_tls_identity_pairs_create();
  grpc_tls_identity_pairs_add_pair(pairs, key, chain);
  return grpc_tls_certificate_provider_in_memory_set_identity_certificate(provider->grpc, pairs)
             ? RW_OK
             : rw_fail(error, RW_INTERNAL, "gRPC refused our certificate");
}

static rw_status load_roots(rw_provider *provider, rw_error *error) {
  rw_chain *roots = NULL;
  RW_TRY(rw_pem_read_chain(provider->folder.authority.text, &roots, error));
  return use_roots(provider, roots, provider->folder.authority.text, error);
}

static rw_status load_pair(rw_provider *provider, rw_error *error) {
  const rw_folder *folder = &provider->folder;
  rw_chain *chain = NULL;
  EVP_PKEY *key = NULL;
  RW_TRY(rw_pem_read_chain(folder->certificate.text, &chain, error));
  rw_status status = rw_pem_read_key(folder->key.text, &key, error);
  if (status == RW_OK && X509_check_private_key(sk_X509_value(chain, 0), key) != 1) {
    ERR_clear_error();
    status = rw_fail(error, RW_INVALID_ARGUMENT, "%s is not the key of %s", folder->key.text,
                     folder->certificate.text);
  }
  if (status == RW_OK) {
    char *key_text = rw_pem_from_key(key);
    char *chain_text = rw_pem_from_chain(chain);
    status = use_pair(provider, key_text, chain_text, error);
    provider->certificate_version += status == RW_OK;
    rw_pem_destroy(key_text);
    rw_pem_destroy(chain_text);
  }
  EVP_PKEY_free(key);
  rw_chain_destroy(chain);
  return status;
}

static digest digest_of(const rw_path *path) {
  digest result = {0};
  rw_file file;
  if (rw_file_read(path->text, &file, NULL) == RW_OK) {
    SHA256((const uint8_t *)file.text, file.size, result.bytes);
    rw_file_release(&file);
  }
  return result;
}

/* Parsing a long ca.crt takes many milliseconds, so an unchanged file is not parsed again. */
static void reload_if_changed(rw_provider *provider, const rw_path *path, watched_file *file,
                              rw_status (*load)(rw_provider *, rw_error *)) {
  RW_ASSERT_NO_LOCKS();
  digest now = digest_of(path);
  rw_error error;
  if (memcmp(&now, &file->in_use, sizeof now) == 0 || load(provider, &error) == RW_OK) {
    *file = (watched_file){.in_use = now};
  } else if (++file->failures == 2) { /* One failure may be a renewal in progress. */
    rw_log(RW_LOG_WARNING, "keeping the certificates from before, since %s", error.message);
  }
}

static void warn_of_crl(const char *problem) {
  rw_log(RW_LOG_WARNING, "%s; what this process has seen revoked stays revoked", problem);
}

static void use_crls(rw_provider *provider, const char *path, const rw_file *file) {
  rw_crls *lists = sk_X509_CRL_new_null();
  rw_error problem;
  if (rw_crls_parse(path, file, lists, &problem) != RW_OK) {
    warn_of_crl(problem.message);
  }
  /* This makes our own intermediates known, which may have signed a list. */
  rw_status ignored RW_UNUSED = rw_provider_verify_own(provider, NULL);
  for (int number = 1; sk_X509_CRL_num(lists) > 0; number++) {
    if (rw_trust_add_crl(provider->trust, sk_X509_CRL_shift(lists), &problem) != RW_OK) {
      warn_of_crl(
          rw_error_of(problem.code, "list %d in %s %s", number, path, problem.message).message);
    }
  }
  rw_crls_destroy(lists);
}

/* Nothing about this file stops the process, and each state of it gets its warnings once. */
static void reload_crl_if_changed(rw_provider *provider) {
  const char *path = provider->folder.crl.text;
  rw_file file;
  rw_error problem;
  rw_status status = rw_file_read(path, &file, &problem);
  digest now = {{status != RW_NOT_FOUND}};
  if (status == RW_OK) {
    SHA256((const uint8_t *)file.text, file.size, now.bytes);
  }
  bool changed = memcmp(&now, &provider->crl, sizeof now) != 0;
  provider->crl = now;
  if (changed && status == RW_OK) {
    use_crls(provider, path, &file);
  } else if (changed) {
    warn_of_crl(problem.message);
  }
  rw_file_release(&file);
}

static void *watch(void *context) {
  rw_provider *provider = context;
  const rw_folder *folder = &provider->folder;
  rw_lock(&provider->lock);
  while (!provider->stopping) {
    if (rw_cond_wait_until(&provider->woken, &provider->lock, rw_after(refresh_period))) {
      continue;
    }
    rw_unlock(&provider->lock);
    reload_if_changed(provider, &folder->authority, &provider->authority, load_roots);
    if (provider->identity) {
      reload_if_changed(provider, &folder->certificate, &provider->certificate, load_pair);
    }
    reload_crl_if_changed(provider);
    rw_lock(&provider->lock);
  }
  rw_unlock(&provider->lock);
  return NULL;
}

static rw_provider *create(bool identity) {
  rw_provider *provider = RW_NEW(rw_provider);
  provider->grpc = grpc_tls_certificate_provider_in_memory_create();
  provider->identity = identity;
  rw_mutex_init(&provider->lock, RW_LOCK_CERTIFICATE_PROVIDER);
  rw_cond_init(&provider->woken);
  return provider;
}

static rw_status finish_create(rw_status status, rw_provider *created, rw_provider **provider) {
  if (status == RW_OK) {
    *provider = created;
  } else {
    rw_provider_destroy(created);
  }
  return status;
}

static rw_status start_watching(rw_provider *provider, rw_error *error) {
  provider->authority.in_use = digest_of(&provider->folder.authority);
  provider->certificate.in_use = digest_of(&provider->folder.certificate);
  RW_TRY(load_roots(provider, error));
  /* The first try may have read one file from before a renewal, and one from after. */
  if (provider->identity && load_pair(provider, NULL) != RW_OK) {
    RW_TRY(load_pair(provider, error));
  }
  reload_crl_if_changed(provider);
  RW_TRY(rw_thread_start(&provider->watcher, "rw-certs", watch, provider, error));
  provider->watching = true;
  return RW_OK;
}

rw_status rw_provider_watch(const rw_folder *folder, bool identity, rw_provider **provider,
                            rw_error *error) {
  rw_provider *created = create(identity);
  created->folder = *folder;
  created->trust = rw_trust_create();
  return finish_create(start_watching(created, error), created, provider);
}

static rw_status use_bundle(rw_provider *provider, const rw_bundle *bundle, rw_error *error) {
  static const char name[] = "the secret's authority";
  rw_chain *roots = NULL;
  RW_TRY(rw_pem_parse_chain(name, bundle->authority, strlen(bundle->authority), &roots, error));
  RW_TRY(use_roots(provider, roots, name, error));
  return use_pair(provider, bundle->key, bundle->certificate, error);
}

rw_status rw_provider_from_bundle(const rw_bundle *bundle, rw_provider **provider,
                                  rw_error *error) {
  rw_provider *created = create(true);
  return finish_create(use_bundle(created, bundle, error), created, provider);
}

void rw_provider_destroy(rw_provider *provider) {
  if (provider == NULL) {
    return;
  }
  if (provider->watching) {
    rw_lock(&provider->lock);
    provider->stopping = true;
    pthread_cond_signal(&provider->woken);
    rw_unlock(&provider->lock);
    pthread_join(provider->watcher, NULL);
  }
  grpc_tls_certificate_provider_release(provider->grpc);
  rw_trust_unref(provider->trust);
  free(provider);
}

void rw_provider_attach(const rw_provider *provider, grpc_tls_credentials_options *options) {
  grpc_tls_credentials_options_set_root_certificate_provider(options, provider->grpc);
  if (provider->identity) {
    grpc_tls_credentials_options_set_identity_certificate_provider(options, provider->grpc);
  }
}

rw_trust *rw_provider_trust(const rw_provider *provider) { return provider->trust; }

uint64_t rw_provider_certificate_version(const rw_provider *provider) {
  return provider->certificate_version;
}

rw_status rw_provider_verify_own(const rw_provider *provider, rw_error *error) {
  const char *path = provider->folder.certificate.text;
  rw_peer_certificates own = {0};
  RW_TRY(rw_pem_read_chain(path, &own.issuers, error));
  own.leaf = sk_X509_shift(own.issuers);
  rw_validity validity;
  rw_error cause;
  rw_status status = rw_trust_verify(provider->trust, &own, &validity, &cause);
  rw_validity_release(&validity);
  rw_peer_certificates_release(&own);
  return status == RW_OK ? RW_OK
                         : rw_fail(error, status, "the certificate in %s %s", path, cause.message);
}
