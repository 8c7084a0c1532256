/* Reads and writes certificates and keys as PEM. */
#include "common/tls/pem.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <stdbool.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/tls/files.h"

void rw_openssl_init(void) { OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, NULL); }

rw_status rw_openssl_fail(rw_error *error, const char *doing) {
  char reason[256];
  ERR_error_string_n(ERR_peek_last_error(), reason, sizeof reason);
  ERR_clear_error();
  return rw_fail(error, RW_INTERNAL, "OpenSSL failed to %s: %s", doing, reason);
}

/* NOLINTNEXTLINE(readability-non-const-parameter): OpenSSL fixes the signature. */
static int refuse_passphrase(char *buffer RW_UNUSED, int size RW_UNUSED, int writing RW_UNUSED,
                             void *asked) {
  *(bool *)asked = true;
  return -1;
}

/* OpenSSL silently skips these: a block that was pasted from YAML or saved with CR
 * alone, and all of a file in UTF-16. */
rw_status rw_pem_check_text(const char *path, const rw_file *file, rw_error *error) {
  if (memmem(file->text, file->size, "B\0E\0G\0I\0N", 9) != NULL) {
    return rw_fail(error, RW_FAILED_PRECONDITION, "%s is in UTF-16: save it as UTF-8", path);
  }
  for (const char *start = file->text; (start = strstr(start, "-----BEGIN ")) != NULL; start++) {
    const char *end = strpbrk(start, "\r\n");
    if ((start > file->text && (start[-1] == ' ' || start[-1] == '\t')) ||
        (end != NULL && end[0] == '\r' && end[1] != '\n')) {
      return rw_fail(error, RW_FAILED_PRECONDITION,
                     "%s holds PEM whose lines are indented, or end in neither LF nor CRLF", path);
    }
  }
  return RW_OK;
}

static rw_status read_text(const char *path, rw_file *file, rw_error *error) {
  RW_TRY(rw_file_read(path, file, error));
  rw_status status = rw_pem_check_text(path, file, error);
  if (status != RW_OK) {
    rw_file_release(file);
  }
  return status;
}

rw_status rw_pem_parse_chain(const char *name, const char *text, size_t size, rw_chain **chain,
                             rw_error *error) {
  BIO *source = BIO_new_mem_buf(text, (int)size);
  rw_chain *found = sk_X509_new_null();
  bool asked = false;
  X509 *next = NULL;
  while ((next = PEM_read_bio_X509(source, NULL, refuse_passphrase, &asked)) != NULL) {
    sk_X509_push(found, next);
  }
  bool reached_end = ERR_GET_REASON(ERR_peek_last_error()) == PEM_R_NO_START_LINE;
  ERR_clear_error();
  BIO_free(source);
  if (!reached_end || sk_X509_num(found) <= 0) {
    rw_chain_destroy(found);
    return rw_fail(error, RW_FAILED_PRECONDITION, "%s %s", name,
                   reached_end ? "holds no PEM certificate (-----BEGIN CERTIFICATE-----)"
                               : "holds a PEM certificate that is damaged or cut short");
  }
  *chain = found;
  return RW_OK;
}

rw_status rw_pem_read_chain(const char *path, rw_chain **chain, rw_error *error) {
  rw_file file;
  RW_TRY(read_text(path, &file, error));
  rw_status status = rw_pem_parse_chain(path, file.text, file.size, chain, error);
  rw_file_release(&file);
  return status;
}

void rw_chain_destroy(rw_chain *chain) { sk_X509_pop_free(chain, X509_free); }

rw_status rw_pem_read_key(const char *path, EVP_PKEY **key, rw_error *error) {
  rw_file file;
  RW_TRY(read_text(path, &file, error));
  BIO *source = BIO_new_mem_buf(file.text, (int)file.size);
  bool encrypted = false;
  *key = PEM_read_bio_PrivateKey(source, NULL, refuse_passphrase, &encrypted);
  ERR_clear_error();
  BIO_free(source);
  rw_file_release(&file);
  if (*key == NULL) {
    return rw_fail(error, RW_FAILED_PRECONDITION, "%s %s", path,
                   encrypted ? "is encrypted (`openssl pkey` removes a passphrase)"
                             : "holds no PEM private key (-----BEGIN PRIVATE KEY-----)");
  }
  return RW_OK;
}

/* Frees `sink`, which wipes its memory. */
static char *take_text(BIO *sink, bool written) {
  char *data = NULL;
  long size = written ? BIO_get_mem_data(sink, &data) : 0;
  char *text = size > 0 ? strndup(data, (size_t)size) : NULL;
  BIO_free(sink);
  return text;
}

char *rw_pem_from_certificate(const X509 *certificate) {
  BIO *sink = BIO_new(BIO_s_mem());
  return take_text(sink, PEM_write_bio_X509(sink, certificate) == 1);
}

char *rw_pem_from_chain(const rw_chain *chain) {
  BIO *sink = BIO_new(BIO_s_mem());
  bool written = true;
  for (int i = 0; written && i < sk_X509_num(chain); i++) {
    written = PEM_write_bio_X509(sink, sk_X509_value(chain, i)) == 1;
  }
  return take_text(sink, written);
}

char *rw_pem_from_crls(const rw_crls *lists) {
  BIO *sink = BIO_new(BIO_s_mem());
  bool written = true;
  for (int i = 0; written && i < sk_X509_CRL_num(lists); i++) {
    written = PEM_write_bio_X509_CRL(sink, sk_X509_CRL_value(lists, i)) == 1;
  }
  return take_text(sink, written);
}

char *rw_pem_from_key(const EVP_PKEY *key) {
  BIO *sink = BIO_new(BIO_s_mem());
  return take_text(sink, PEM_write_bio_PrivateKey(sink, key, NULL, NULL, 0, NULL, NULL) == 1);
}

void rw_pem_destroy(char *pem) {
  if (pem != NULL) {
    explicit_bzero(pem, strlen(pem));
  }
  free(pem);
}
