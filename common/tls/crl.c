/* Parses, signs and writes certificate revocation lists. */
#include "common/tls/crl.h"

#include <errno.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>
#include <string.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/tls/authority.h"

static const char *find_block(const char *from, const char *end) {
  static const char begin[] = "-----BEGIN X509 CRL-----";
  const char *found = memmem(from, (size_t)(end - from), begin, strlen(begin));
  return found != NULL ? found : end;
}

static bool keep(rw_crls *lists, X509_CRL *list) {
  return list != NULL && sk_X509_CRL_push(lists, list) > 0;
}

rw_status rw_crls_parse(const char *path, const rw_file *file, rw_crls *lists, rw_error *error) {
  const char *end = file->text + file->size;
  const char *block = find_block(file->text, end);
  bool whole = file->size > 0;
  if (block == end) {
    const uint8_t *der = (const uint8_t *)file->text;
    while (whole && der < (const uint8_t *)end) {
      whole = keep(lists, d2i_X509_CRL(NULL, &der, (const uint8_t *)end - der));
    }
  }
  /* Block by block, since OpenSSL skips one that follows a byte-order mark in mid-file. */
  while (block < end) {
    const char *next = find_block(block + 1, end);
    BIO *source = BIO_new_mem_buf(block, (int)(next - block));
    whole &= keep(lists, PEM_read_bio_X509_CRL(source, NULL, NULL, ""));
    BIO_free(source);
    block = next;
  }
  ERR_clear_error();
  if (whole) {
    return RW_OK;
  }
  RW_TRY(rw_pem_check_text(path, file, error));
  return rw_fail(error, RW_FAILED_PRECONDITION,
                 "%s is damaged, cut short, or no revocation list in PEM or DER", path);
}

rw_status rw_crls_read(const char *path, rw_crls *lists, rw_error *error) {
  rw_file file;
  rw_status status = rw_file_read(path, &file, error);
  status = status == RW_OK ? rw_crls_parse(path, &file, lists, error) : status;
  rw_file_release(&file);
  return status == RW_NOT_FOUND ? RW_OK : status;
}

void rw_crls_destroy(rw_crls *lists) { sk_X509_CRL_pop_free(lists, X509_CRL_free); }

static bool is_issued_by(const X509_CRL *list, const X509 *authority) {
  return X509_NAME_cmp(X509_CRL_get_issuer(list), X509_get_subject_name(authority)) == 0;
}

bool rw_crl_is_signed_by(X509_CRL *list, const X509 *authority) {
  bool is_signed =
      is_issued_by(list, authority) && X509_CRL_verify(list, X509_get0_pubkey(authority)) == 1;
  ERR_clear_error();
  return is_signed;
}

/* Takes over `entry`, and leaves it out if its serial number is listed already. */
static bool add_entry(X509_CRL *list, X509_REVOKED *entry) {
  STACK_OF(X509_REVOKED) *entries = X509_CRL_get_REVOKED(list);
  bool listed = entry != NULL && sk_X509_REVOKED_find(entries, entry) >= 0;
  bool added = entry != NULL && !listed && X509_CRL_add0_revoked(list, entry) == 1;
  if (!added) {
    X509_REVOKED_free(entry);
  }
  return added || listed;
}

/* Moves the entries of the authority's lists to `into`, and gives the highest CRL number. */
static rw_status take_own(const char *path, rw_crls *lists, const X509 *authority, X509_CRL *into,
                          BIGNUM *number, rw_error *error) {
  bool copied = true;
  for (int i = sk_X509_CRL_num(lists) - 1; i >= 0; i--) {
    X509_CRL *old = sk_X509_CRL_value(lists, i);
    if (!is_issued_by(old, authority)) {
      continue;
    }
    if (!rw_crl_is_signed_by(old, authority)) {
      return rw_fail(error, RW_FAILED_PRECONDITION,
                     "%s has a list in this authority's name that it has not signed", path);
    }
    for (int j = 0; j < sk_X509_REVOKED_num(X509_CRL_get_REVOKED(old)); j++) {
      copied &=
          add_entry(into, X509_REVOKED_dup(sk_X509_REVOKED_value(X509_CRL_get_REVOKED(old), j)));
    }
    ASN1_INTEGER *field = X509_CRL_get_ext_d2i(old, NID_crl_number, NULL, NULL);
    BIGNUM *its = field == NULL ? NULL : ASN1_INTEGER_to_BN(field, NULL);
    copied &= its == NULL || BN_cmp(its, number) <= 0 || BN_copy(number, its) != NULL;
    BN_free(its);
    ASN1_INTEGER_free(field);
    X509_CRL_free(sk_X509_CRL_delete(lists, i));
  }
  return copied ? RW_OK : rw_openssl_fail(error, "copy a revocation list");
}

static bool add_serials(X509_CRL *list, const rw_serials *serials) {
  ASN1_TIME *now = ASN1_TIME_set(NULL, time(NULL));
  bool added = now != NULL;
  for (int i = 0; added && i < sk_ASN1_INTEGER_num(serials); i++) {
    X509_REVOKED *entry = X509_REVOKED_new();
    added = entry != NULL &&
            X509_REVOKED_set_serialNumber(entry, sk_ASN1_INTEGER_value(serials, i)) == 1 &&
            X509_REVOKED_set_revocationDate(entry, now) == 1;
    added &= add_entry(list, entry);
  }
  ASN1_TIME_free(now);
  return added;
}

/* Nothing signs the list again on a schedule, so it holds for as long as its authority. Like a
 * certificate, it holds from a day earlier. */
static bool sign(X509_CRL *list, X509 *authority, EVP_PKEY *key, const BIGNUM *number) {
  X509V3_CTX context = {0};
  X509V3_set_ctx(&context, authority, NULL, NULL, list, 0);
  X509_EXTENSION *key_id =
      X509V3_EXT_nconf_nid(NULL, &context, NID_authority_key_identifier, "keyid,issuer");
  ASN1_INTEGER *field = BN_to_ASN1_INTEGER(number, NULL);
  ASN1_TIME *start = ASN1_TIME_set(NULL, time(NULL) - RW_DAY_SECONDS);
  bool done = key_id != NULL && field != NULL && start != NULL &&
              X509_CRL_set_version(list, X509_CRL_VERSION_2) == 1 &&
              X509_CRL_set_issuer_name(list, X509_get_subject_name(authority)) == 1 &&
              X509_CRL_set1_lastUpdate(list, start) == 1 &&
              X509_CRL_set1_nextUpdate(list, X509_get0_notAfter(authority)) == 1 &&
              X509_CRL_add_ext(list, key_id, -1) == 1 &&
              X509_CRL_add1_ext_i2d(list, NID_crl_number, field, 0, 0) == 1 &&
              X509_CRL_sort(list) == 1 && X509_CRL_sign(list, key, NULL) > 0;
  ASN1_TIME_free(start);
  ASN1_INTEGER_free(field);
  X509_EXTENSION_free(key_id);
  return done;
}

static rw_status replace_file(const char *path, const char *text, rw_error *error) {
  if (strlen(text) > RW_MIB) {
    return rw_fail(error, RW_FAILED_PRECONDITION,
                   "%s would exceed the 1 MiB that processes read: replace the authority", path);
  }
  rw_path temporary;
  RW_TRY(rw_file_write_temporary(path, text, 0644, &temporary, error));
  if (rename(temporary.text, path) == 0) {
    return RW_OK;
  }
  rw_fail(error, RW_FAILED_PRECONDITION, "cannot replace %s: %s", path, strerror(errno));
  unlink(temporary.text);
  return RW_FAILED_PRECONDITION;
}

rw_status rw_crl_extend(const char *path, X509 *authority, EVP_PKEY *key, const rw_serials *serials,
                        rw_error *error) {
  rw_crls *lists = sk_X509_CRL_new_null();
  X509_CRL *made = X509_CRL_new();
  BIGNUM *number = BN_new();
  rw_status status = rw_crls_read(path, lists, error);
  status = status == RW_OK ? take_own(path, lists, authority, made, number, error) : status;
  if (status == RW_OK) {
    bool done = add_serials(made, serials) && BN_add_word(number, 1) == 1 &&
                sign(made, authority, key, number) && sk_X509_CRL_unshift(lists, made) > 0;
    made = done ? NULL : made;
    char *text = done ? rw_pem_from_crls(lists) : NULL;
    status = text != NULL ? replace_file(path, text, error)
                          : rw_openssl_fail(error, "sign a revocation list");
    rw_pem_destroy(text);
  } else {
    rw_error_append(error, "; restore it from a copy, or its entries would be lost");
  }
  BN_free(number);
  X509_CRL_free(made);
  rw_crls_destroy(lists);
  return status;
}

rw_status rw_crl_merge_files(const char *source, const char *target, char **pem, rw_error *error) {
  rw_crls *lists = sk_X509_CRL_new_null();
  rw_crls *present = sk_X509_CRL_new_null();
  rw_status status = rw_crls_read(source, lists, error);
  int count = sk_X509_CRL_num(lists);
  *pem = NULL;
  if (status == RW_OK && count > 0) {
    rw_status ignored RW_UNUSED = rw_crls_read(target, present, NULL);
    for (X509_CRL *each; (each = sk_X509_CRL_shift(present)) != NULL;) {
      bool replaced = false;
      for (int i = 0; i < count; i++) {
        replaced |= X509_CRL_cmp(each, sk_X509_CRL_value(lists, i)) == 0; /* by issuer */
      }
      if (replaced || !keep(lists, each)) {
        X509_CRL_free(each);
      }
    }
    *pem = rw_pem_from_crls(lists);
    status = *pem != NULL ? RW_OK : rw_openssl_fail(error, "encode a revocation list");
  }
  rw_crls_destroy(present);
  rw_crls_destroy(lists);
  return status;
}
