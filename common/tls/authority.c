/* Makes, derives and opens certificate authorities, and issues certificates from them. */
#include "common/tls/authority.h"

#include <openssl/err.h>
#include <openssl/x509v3.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/tls/certificate.h"
#include "common/tls/chain.h"
#include "common/tls/crl.h"
#include "common/tls/key.h"
#include "common/tls/pem.h"
#include "common/tls/secret_file.h"

/* The life of a secret's authority, which must not depend on who derives it when: from the first
 * day of 2000 to the last of 9999. */
static const time_t derived_start = 946684800 + RW_DAY_SECONDS;
static const time_t derived_end = 253402300799;

struct rw_authority {
  EVP_PKEY *key;
  X509 *certificate;
  char *trusted; /* PEM: that certificate, and any that came with it */
};

void rw_authority_destroy(rw_authority *authority) {
  if (authority != NULL) {
    EVP_PKEY_free(authority->key);
    X509_free(authority->certificate);
    rw_pem_destroy(authority->trusted);
    free(authority);
  }
}

/* Takes over `key`. Returns NULL if `key` is NULL, or if OpenSSL fails. */
static rw_authority *self_signed(EVP_PKEY *key, time_t start, time_t end) {
  rw_authority *made = RW_NEW(rw_authority);
  made->key = key;
  made->certificate = key == NULL ? NULL : rw_certificate_for_authority(key, start, end);
  made->trusted = made->certificate == NULL ? NULL : rw_pem_from_certificate(made->certificate);
  if (made->trusted == NULL) {
    rw_authority_destroy(made);
    return NULL;
  }
  return made;
}

rw_status rw_authority_from_secret(const char *secret, rw_authority **authority, rw_error *error) {
  rw_openssl_init();
  char stored[RW_MAX_SECRET + 1];
  if (secret[0] == '\0') {
    rw_path path;
    RW_TRY(rw_secret_path(&path, error));
    RW_TRY(rw_secret_load(&path, stored, error));
    secret = stored;
  }
  *authority = self_signed(rw_key_derive(secret), derived_start, derived_end);
  explicit_bzero(stored, sizeof stored);
  return *authority != NULL ? RW_OK : rw_openssl_fail(error, "derive an authority from the secret");
}

static rw_status write_new(const rw_authority *authority, const char *key, const char *folder,
                           rw_error *error) {
  rw_path key_path;
  rw_path certificate_path;
  RW_TRY(rw_path_join(folder, RW_AUTHORITY_KEY_FILE, &key_path, error));
  RW_TRY(rw_path_join(folder, RW_AUTHORITY_FILE, &certificate_path, error));
  RW_TRY(rw_folder_make(folder, 0755, error));
  RW_TRY(rw_file_create(key_path.text, key, 0600, error));
  rw_status status = rw_file_create(certificate_path.text, authority->trusted, 0644, error);
  if (status != RW_OK) {
    unlink(key_path.text);
  }
  return status;
}

rw_status rw_authority_init(const char *folder, rw_error *error) {
  rw_openssl_init();
  time_t now = time(NULL);
  rw_authority *authority = self_signed(rw_key_generate(), now, now + (3653 * RW_DAY_SECONDS));
  char *key = authority == NULL ? NULL : rw_pem_from_key(authority->key);
  rw_status status = key == NULL ? rw_openssl_fail(error, "make an authority")
                                 : write_new(authority, key, folder, error);
  rw_pem_destroy(key);
  rw_authority_destroy(authority);
  return status;
}

/* While one authority replaces another, ca.crt holds both: ours is the one that fits the key. */
static rw_status select_certificate(rw_authority *authority, const rw_chain *trusted,
                                    const char *path, rw_error *error) {
  for (int i = 0; authority->certificate == NULL && i < sk_X509_num(trusted); i++) {
    X509 *candidate = sk_X509_value(trusted, i);
    if (X509_check_private_key(candidate, authority->key) == 1 && X509_check_ca(candidate) != 0 &&
        X509_up_ref(candidate) == 1) {
      authority->certificate = candidate;
    }
  }
  ERR_clear_error();
  if (authority->certificate == NULL) {
    return rw_fail(error, RW_FAILED_PRECONDITION,
                   "%s holds no authority's certificate that matches " RW_AUTHORITY_KEY_FILE, path);
  }
  if (ASN1_TIME_cmp_time_t(X509_get0_notAfter(authority->certificate), time(NULL)) <= 0) {
    return rw_fail(error, RW_FAILED_PRECONDITION, "the authority in %s has expired", path);
  }
  rw_error cause;
  if (rw_chain_check_issuer(authority->certificate, &cause) != RW_OK) {
    return rw_fail(error, RW_FAILED_PRECONDITION, "%s: %s", path, cause.message);
  }
  authority->trusted = rw_pem_from_chain(trusted);
  return authority->trusted != NULL ? RW_OK : rw_openssl_fail(error, "encode a certificate");
}

static rw_status read_folder(const char *folder, rw_authority *authority, rw_error *error) {
  rw_path path;
  rw_chain *trusted = NULL;
  RW_TRY(rw_path_join(folder, RW_AUTHORITY_KEY_FILE, &path, error));
  RW_TRY(rw_pem_read_key(path.text, &authority->key, error));
  RW_TRY(rw_path_join(folder, RW_AUTHORITY_FILE, &path, error));
  RW_TRY(rw_pem_read_chain(path.text, &trusted, error));
  rw_status status = select_certificate(authority, trusted, path.text, error);
  rw_chain_destroy(trusted);
  return status;
}

rw_status rw_authority_open(const char *folder, rw_authority **authority, rw_error *error) {
  rw_openssl_init();
  rw_authority *opened = RW_NEW(rw_authority);
  rw_error cause;
  if (read_folder(folder, opened, &cause) != RW_OK) {
    rw_authority_destroy(opened);
    return rw_fail(error, RW_FAILED_PRECONDITION,
                   "%s; `rankwire certs init DIR` makes an authority", cause.message);
  }
  *authority = opened;
  return RW_OK;
}

rw_status rw_authority_issue(const rw_authority *authority, const rw_certificate_request *request,
                             rw_bundle *bundle, rw_error *error) {
  *bundle = (rw_bundle){0};
  EVP_PKEY *key = rw_key_generate();
  if (key == NULL) {
    return rw_openssl_fail(error, "make a key");
  }
  X509 *certificate = NULL;
  rw_status status = rw_certificate_for_identity(request, key, authority->certificate,
                                                 authority->key, &certificate, error);
  if (status == RW_OK) {
    bundle->authority = strdup(authority->trusted);
    bundle->certificate = rw_pem_from_certificate(certificate);
    bundle->key = rw_pem_from_key(key);
    if (bundle->authority == NULL || bundle->certificate == NULL || bundle->key == NULL) {
      rw_bundle_release(bundle);
      status = rw_openssl_fail(error, "encode a certificate");
    }
  }
  X509_free(certificate);
  EVP_PKEY_free(key);
  return status;
}

rw_status rw_authority_find_serial(const rw_authority *authority, const char *path,
                                   rw_serials *serials, rw_error *error) {
  rw_path inside;
  rw_chain *chain = NULL;
  RW_TRY(rw_path_join(path, "tls.crt", &inside, error));
  struct stat given;
  bool is_folder = stat(path, &given) == 0 && S_ISDIR(given.st_mode);
  RW_TRY(rw_pem_read_chain(is_folder ? inside.text : path, &chain, error));
  X509 *first = sk_X509_value(chain, 0);
  rw_status status = RW_OK;
  if (rw_certificate_same_authority(first, authority->certificate)) {
    status =
        rw_fail(error, RW_INVALID_ARGUMENT,
                "%s is the authority itself: to withdraw it, remove it from every ca.crt", path);
  } else if (X509_verify(first, authority->key) != 1) {
    status = rw_fail(error, RW_INVALID_ARGUMENT,
                     "this authority has not signed the certificate in %s: give --ca the one that "
                     "has",
                     path);
  } else {
    sk_ASN1_INTEGER_push(serials, ASN1_INTEGER_dup(X509_get0_serialNumber(first)));
  }
  ERR_clear_error();
  rw_chain_destroy(chain);
  return status;
}

rw_status rw_authority_revoke(const rw_authority *authority, const char *folder,
                              const rw_serials *serials, rw_error *error) {
  if ((X509_get_key_usage(authority->certificate) & KU_CRL_SIGN) == 0) {
    return rw_fail(error, RW_FAILED_PRECONDITION,
                   "the authority in %s may not sign revocation lists: issue its certificate "
                   "again, with the same key and the key usage cRLSign",
                   folder);
  }
  rw_path path;
  RW_TRY(rw_path_join(folder, RW_CRL_FILE, &path, error));
  int lock = rw_folder_lock(folder);
  rw_status status =
      rw_crl_extend(path.text, authority->certificate, authority->key, serials, error);
  rw_folder_unlock(lock);
  return status;
}

void rw_bundle_release(rw_bundle *bundle) {
  rw_pem_destroy(bundle->authority);
  rw_pem_destroy(bundle->certificate);
  rw_pem_destroy(bundle->key);
  rw_pem_destroy(bundle->crl);
  *bundle = (rw_bundle){0};
}
