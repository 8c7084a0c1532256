/* Makes certificates as another issuer would. */
#include "tests/common/tls/foreign.h"

#include <openssl/pem.h>
#include <openssl/x509v3.h>
#include <string.h>

#include "common/tls/key.h"
#include "common/tls/pem.h"
#include "tests/common/tls/support.h"

static X509 *begin(const char *name, EVP_PKEY *key, const X509 *issuer) {
  X509 *made = X509_new();
  X509_set_version(made, X509_VERSION_3);
  X509_set_pubkey(made, key);
  X509_NAME_add_entry_by_txt(X509_get_subject_name(made), "CN", MBSTRING_ASC,
                             (const unsigned char *)name, -1, -1, 0);
  X509_set_issuer_name(made, X509_get_subject_name(issuer));
  X509_gmtime_adj(X509_getm_notBefore(made), -RW_DAY_SECONDS);
  X509_gmtime_adj(X509_getm_notAfter(made), RW_DAY_SECONDS);
  return made;
}

static void extend(X509 *certificate, int nid, const char *value) {
  X509_EXTENSION *extension = X509V3_EXT_nconf_nid(NULL, NULL, nid, value);
  cr_assert_eq(X509_add_ext(certificate, extension, -1), 1);
  X509_EXTENSION_free(extension);
}

/* Empties `source`. */
static void save_as_on_windows(const char *path, BIO *source) {
  char text[16384];
  char line[128];
  char *end = stpcpy(text, "\xef\xbb\xbf");
  while (BIO_gets(source, line, sizeof line) > 0) {
    end = stpcpy(stpcpy(end, line) - 1, "\r\n");
  }
  end[-2] = '\0';
  write_text(path, text, 0600);
}

void issue_foreign(const char *folder, const char *names, const char *usages, unsigned bits) {
  rw_folder paths;
  rw_chain *roots = NULL;
  issue(folder, "admin");
  ASSERT_OK(rw_folder_locate(folder, &paths, &error));
  ASSERT_OK(rw_pem_read_chain(paths.authority.text, &roots, &error));
  EVP_PKEY *root_key = rw_key_derive(SECRET);
  EVP_PKEY *middle_key = rw_key_generate();
  EVP_PKEY *key = EVP_RSA_gen(bits);

  X509 *middle = begin("intermediate", middle_key, sk_X509_value(roots, 0));
  extend(middle, NID_basic_constraints, "critical,CA:TRUE");
  X509 *leaf = begin("leaf", key, middle);
  extend(leaf, NID_subject_alt_name, names);
  extend(leaf, NID_ext_key_usage, usages);
  cr_assert(X509_sign(middle, root_key, EVP_sha256()) && X509_sign(leaf, middle_key, EVP_sha256()));

  BIO *buffer = BIO_new(BIO_s_mem());
  PEM_write_bio_X509(buffer, sk_X509_value(roots, 0));
  save_as_on_windows(paths.authority.text, buffer);
  PEM_write_bio_X509(buffer, leaf);
  PEM_write_bio_X509(buffer, middle);
  save_as_on_windows(paths.certificate.text, buffer);
  PEM_write_bio_PrivateKey_traditional(buffer, key, NULL, NULL, 0, NULL, NULL);
  save_as_on_windows(paths.key.text, buffer);

  BIO_free(buffer);
  X509_free(leaf);
  X509_free(middle);
  EVP_PKEY_free(key);
  EVP_PKEY_free(middle_key);
  EVP_PKEY_free(root_key);
  rw_chain_destroy(roots);
}
