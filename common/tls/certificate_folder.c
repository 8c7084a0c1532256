/* Checks and writes the folder that RANKWIRE_CERTS names. */
#include "common/tls/certificate_folder.h"

#include <errno.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/tls/certificate.h"
#include "common/tls/chain.h"

#define REISSUE "get a new set with `rankwire certs issue`, or from whoever issued it"

/* OpenSSL's default for TLS: no RSA below 2048 bits, and no SHA-1. */
enum { SECURITY_LEVEL = 2 };

rw_status rw_folder_locate(const char *path, rw_folder *folder, rw_error *error) {
  rw_path absolute;
  RW_TRY(rw_path_absolute(path, &absolute, error));
  RW_TRY(rw_path_join(absolute.text, RW_AUTHORITY_FILE, &folder->authority, error));
  RW_TRY(rw_path_join(absolute.text, "tls.crt", &folder->certificate, error));
  RW_TRY(rw_path_join(absolute.text, RW_CRL_FILE, &folder->crl, error));
  return rw_path_join(absolute.text, "tls.key", &folder->key, error);
}

typedef struct contents {
  rw_chain *trusted;
  rw_chain *chain; /* ours first */
  EVP_PKEY *key;
} contents;

static rw_status fail_on_date(const char *path, const X509 *certificate, bool expired,
                              rw_error *error) {
  const ASN1_TIME *limit =
      expired ? X509_get0_notAfter(certificate) : X509_get0_notBefore(certificate);
  return rw_fail(error, RW_UNAUTHENTICATED,
                 "the certificate in %s %s %s: check this host's clock, or " REISSUE, path,
                 expired ? "expired on" : "is not valid until", rw_date_of(limit).text);
}

static rw_status explain_verify_error(const rw_folder *folder, const X509_STORE_CTX *context,
                                      int purpose, rw_error *error) {
  int reason = X509_STORE_CTX_get_error(context);
  bool in_authority =
      X509_STORE_CTX_get_error_depth(context) >= X509_STORE_CTX_get_num_untrusted(context);
  const char *path = in_authority ? folder->authority.text : folder->certificate.text;
  switch (reason) {
    case X509_V_ERR_CERT_HAS_EXPIRED:
    case X509_V_ERR_CERT_NOT_YET_VALID:
      return fail_on_date(path, X509_STORE_CTX_get_current_cert(context),
                          reason == X509_V_ERR_CERT_HAS_EXPIRED, error);
    case X509_V_ERR_INVALID_PURPOSE:
      return rw_fail(error, RW_UNAUTHENTICATED,
                     "the certificate in %s may not be used by a TLS %s: have it issued with the "
                     "usages \"server auth\" and \"client auth\"",
                     path, purpose == X509_PURPOSE_SSL_SERVER ? "server" : "client");
    case X509_V_ERR_EE_KEY_TOO_SMALL:
    case X509_V_ERR_CA_KEY_TOO_SMALL:
    case X509_V_ERR_CA_MD_TOO_WEAK:
      return rw_fail(error, RW_UNAUTHENTICATED, "the certificate in %s is too weak (%s): " REISSUE,
                     path, X509_verify_cert_error_string(reason));
    default:
      return rw_fail(error, RW_UNAUTHENTICATED,
                     "%s is not signed by the authority in %s (%s): ca.crt must hold its root, and "
                     "tls.crt any intermediates after the certificate itself",
                     folder->certificate.text, folder->authority.text,
                     X509_verify_cert_error_string(reason));
  }
}

static rw_status check_chain(const rw_folder *folder, const rw_chain *chain, rw_error *error) {
  rw_error cause;
  if (rw_chain_check(sk_X509_value(chain, 0), chain, &cause) != RW_OK) {
    return rw_fail(error, cause.code, "%s: %s", folder->certificate.text, cause.message);
  }
  return RW_OK;
}

static rw_status verify(const rw_folder *folder, const contents *found, int purpose,
                        rw_error *error) {
  X509_STORE_CTX *context = X509_STORE_CTX_new();
  if (context == NULL ||
      X509_STORE_CTX_init(context, NULL, sk_X509_value(found->chain, 0), found->chain) != 1) {
    X509_STORE_CTX_free(context);
    return rw_openssl_fail(error, "verify a certificate");
  }
  X509_STORE_CTX_set0_trusted_stack(context, found->trusted);
  X509_STORE_CTX_set_purpose(context, purpose);
  X509_VERIFY_PARAM_set_auth_level(X509_STORE_CTX_get0_param(context), SECURITY_LEVEL);
  rw_status status = X509_verify_cert(context) == 1
                         ? check_chain(folder, X509_STORE_CTX_get0_chain(context), error)
                         : explain_verify_error(folder, context, purpose, error);
  X509_STORE_CTX_free(context);
  return status;
}

/* TLS 1.3 has signatures for three curves only. */
static rw_status check_curve(const rw_folder *folder, const EVP_PKEY *key, rw_error *error) {
  char name[64] = "unnamed";
  (void)EVP_PKEY_get_group_name(key, name, sizeof name, NULL);
  int curve = OBJ_sn2nid(name);
  if (!EVP_PKEY_is_a(key, "EC") || curve == NID_X9_62_prime256v1 || curve == NID_secp384r1 ||
      curve == NID_secp521r1) {
    return RW_OK;
  }
  return rw_fail(error, RW_FAILED_PRECONDITION,
                 "the key in %s is on the curve %s, which TLS 1.3 cannot use: make a P-256 key, "
                 "and have a certificate issued for it",
                 folder->key.text, name);
}

static rw_status check_contents(const rw_folder *folder, contents *found, rw_identity *identity,
                                rw_domain *domain, rw_error *error) {
  rw_error cause;
  if (rw_pem_read_chain(folder->authority.text, &found->trusted, &cause) != RW_OK ||
      rw_pem_read_chain(folder->certificate.text, &found->chain, &cause) != RW_OK ||
      rw_pem_read_key(folder->key.text, &found->key, &cause) != RW_OK) {
    return rw_fail(error, RW_FAILED_PRECONDITION,
                   "%s; --certs or RANKWIRE_CERTS takes a folder with ca.crt, tls.crt and tls.key, "
                   "as `rankwire certs issue` makes",
                   cause.message);
  }
  const X509 *ours = sk_X509_value(found->chain, 0);
  if (X509_check_private_key(ours, found->key) != 1) {
    return rw_fail(error, RW_FAILED_PRECONDITION,
                   "the key in %s does not match the first certificate in %s: " REISSUE,
                   folder->key.text, folder->certificate.text);
  }
  RW_TRY(check_curve(folder, found->key, error));
  if (rw_certificate_identity(ours, identity, domain, &cause) != RW_OK) {
    return rw_fail(error, cause.code, "%s: %s; " REISSUE, folder->certificate.text, cause.message);
  }
  RW_TRY(check_chain(folder, found->chain, error));
  if (identity->role == RW_ROLE_WORKER || identity->role == RW_ROLE_COORDINATOR) {
    RW_TRY(verify(folder, found, X509_PURPOSE_SSL_SERVER, error));
  }
  return identity->role == RW_ROLE_COORDINATOR
             ? RW_OK
             : verify(folder, found, X509_PURPOSE_SSL_CLIENT, error);
}

static rw_status check_once(const rw_folder *folder, rw_identity *identity, rw_domain *domain,
                            rw_error *error) {
  contents found = {0};
  rw_status status = check_contents(folder, &found, identity, domain, error);
  ERR_clear_error();
  rw_chain_destroy(found.trusted);
  rw_chain_destroy(found.chain);
  EVP_PKEY_free(found.key);
  return status;
}

rw_status rw_folder_check(const rw_folder *folder, rw_identity *identity, rw_domain *domain,
                          rw_error *error) {
  rw_openssl_init();
  /* The first try may have read some files from before a renewal, and some from after. */
  return check_once(folder, identity, domain, NULL) == RW_OK
             ? RW_OK
             : check_once(folder, identity, domain, error);
}

static rw_status find_expiry(const contents *found, rw_expiry *expiry, rw_error *error) {
  X509_STORE *store = X509_STORE_new();
  for (int i = 0; store != NULL && i < sk_X509_num(found->trusted); i++) {
    X509_STORE_add_cert(store, sk_X509_value(found->trusted, i));
  }
  rw_chain *path =
      X509_build_chain(sk_X509_value(found->chain, 0), found->chain, store, 1, NULL, NULL);
  X509_STORE_free(store);
  if (path == NULL) {
    return rw_openssl_fail(error, "follow a certificate to its authority");
  }
  for (int i = 0; i < sk_X509_num(path); i++) {
    rw_date end = rw_date_of(X509_get0_notAfter(sk_X509_value(path, i)));
    if (i == 0 || end.time <= expiry->end.time) {
      *expiry = (rw_expiry){end, .of_authority = i > 0};
    }
  }
  rw_chain_destroy(path);
  return RW_OK;
}

rw_status rw_folder_expiry(const rw_folder *folder, rw_expiry *expiry, rw_error *error) {
  contents found = {0};
  RW_TRY(rw_pem_read_chain(folder->authority.text, &found.trusted, error));
  rw_status status = rw_pem_read_chain(folder->certificate.text, &found.chain, error);
  status = status == RW_OK ? find_expiry(&found, expiry, error) : status;
  rw_chain_destroy(found.trusted);
  rw_chain_destroy(found.chain);
  return status;
}

static bool is_signed_by(X509 *certificate, const char *signer) {
  BIO *text = BIO_new_mem_buf(signer, -1);
  X509 *authority = PEM_read_bio_X509(text, NULL, NULL, NULL);
  bool is_signed = X509_verify(certificate, X509_get0_pubkey(authority)) == 1;
  ERR_clear_error();
  X509_free(authority);
  BIO_free(text);
  return is_signed;
}

rw_status rw_folder_check_renewal(const char *path, const rw_identity *identity, const char *signer,
                                  rw_error *error) {
  rw_folder folder;
  RW_TRY(rw_folder_locate(path, &folder, error));
  rw_chain *chain = NULL;
  rw_identity holder;
  rw_domain domain;
  rw_status status = RW_OK;
  if (rw_pem_read_chain(folder.certificate.text, &chain, NULL) == RW_OK &&
      rw_certificate_identity(sk_X509_value(chain, 0), &holder, &domain, NULL) == RW_OK) {
    if (strcmp(rw_identity_uri(&holder).text, rw_identity_uri(identity).text) != 0) {
      status = rw_fail(error, RW_ALREADY_EXISTS,
                       "%s holds the certificate of %s: renew that, delete it, or choose another "
                       "folder",
                       path, rw_identity_describe(&holder).text);
    } else if (strcmp(domain.name, RW_ISSUED_DOMAIN) != 0) {
      status = rw_fail(error, RW_ALREADY_EXISTS,
                       "%s holds a certificate of the trust domain %s, and this one would be "
                       "of " RW_ISSUED_DOMAIN
                       ": renew it where it was issued, delete it, or choose "
                       "another folder",
                       path, domain.name);
    } else if (signer != NULL && !is_signed_by(sk_X509_value(chain, 0), signer)) {
      status = rw_fail(error, RW_ALREADY_EXISTS,
                       "%s holds a certificate that this secret did not sign: give --ca, delete "
                       "it, or choose another folder",
                       path);
    }
  }
  rw_chain_destroy(chain);
  return status;
}

typedef struct replacement {
  const char *path;
  const char *text;
  mode_t mode;
  rw_path temporary;
} replacement;

/* Blocks signals and other issuers during the renames, which could leave a key without its
 * certificate. A provider that reads a mixed set meanwhile reads it again later. */
static rw_status rename_all(const char *folder, const replacement *files, size_t count,
                            rw_error *error) {
  int lock = rw_folder_lock(folder);
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &before);
  rw_status status = RW_OK;
  for (size_t i = 0; status == RW_OK && i < count; i++) {
    if (rename(files[i].temporary.text, files[i].path) != 0) {
      status = rw_fail(error, RW_FAILED_PRECONDITION, "cannot replace %s: %s", files[i].path,
                       strerror(errno));
    }
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  rw_folder_unlock(lock);
  return status;
}

rw_status rw_folder_write(const char *path, const rw_bundle *bundle, rw_error *error) {
  rw_folder folder;
  rw_path authority_key;
  RW_TRY(rw_folder_locate(path, &folder, error));
  RW_TRY(rw_path_join(path, RW_AUTHORITY_KEY_FILE, &authority_key, error));
  if (access(authority_key.text, F_OK) == 0) {
    return rw_fail(error, RW_ALREADY_EXISTS,
                   "%s holds an authority, whose key must not travel with a certificate: choose "
                   "another folder",
                   path);
  }
  RW_TRY(rw_folder_make(path, 0755, error));
  replacement files[] = {
      {.path = folder.authority.text, .text = bundle->authority, .mode = 0644},
      {.path = folder.key.text, .text = bundle->key, .mode = 0600},
      {.path = folder.certificate.text, .text = bundle->certificate, .mode = 0644},
      {.path = folder.crl.text, .text = bundle->crl, .mode = 0644},
  };
  size_t count = RW_COUNT(files) - (bundle->crl == NULL);
  /* All are written before any is replaced, so a full disk leaves the old set as it was. */
  rw_status status = RW_OK;
  size_t written = 0;
  while (status == RW_OK && written < count) {
    replacement *file = &files[written];
    status = rw_file_write_temporary(file->path, file->text, file->mode, &file->temporary, error);
    written += status == RW_OK;
  }
  status = status == RW_OK ? rename_all(path, files, written, error) : status;
  for (size_t i = 0; status != RW_OK && i < written; i++) {
    unlink(files[i].temporary.text);
  }
  return status;
}
