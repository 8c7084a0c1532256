/* Builds and signs X.509 certificates, and reads the identity in one. */
#include "common/tls/certificate.h"

#include <openssl/core_names.h>
#include <openssl/sha.h>
#include <stdio.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/text.h"
#include "common/net/address.h"
#include "common/tls/pem.h"

enum { MAX_DNS_NAME = 253, MAX_DNS_LABEL = 63, SERIAL_BITS = 127 };

/* A first label of "*" is allowed. */
static bool is_dns_name(const char *name) {
  static const char allowed[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-";
  if (strlen(name) > MAX_DNS_NAME) {
    return false;
  }
  for (const char *label = strncmp(name, "*.", 2) == 0 ? name + 2 : name;; label++) {
    size_t size = strspn(label, allowed);
    if (size == 0 || size > MAX_DNS_LABEL || label[0] == '-' || label[size - 1] == '-') {
      return false;
    }
    label += size;
    if (*label != '.') {
      return *label == '\0';
    }
  }
}

static bool add_name(GENERAL_NAMES *names, int type, const char *text) {
  GENERAL_NAME *name = a2i_GENERAL_NAME(NULL, NULL, NULL, type, text, 0);
  if (name == NULL || sk_GENERAL_NAME_push(names, name) <= 0) {
    GENERAL_NAME_free(name);
    return false;
  }
  return true;
}

/* Adds JOB.TENANT.rankwire, which stock clients verify in place of the URI. Only workers get it,
 * and not in a tenant such as "b.c", whose job "a" would share it with job "a.b" of tenant "c". */
static bool add_job_name(GENERAL_NAMES *names, const rw_identity *identity) {
  rw_identity_text name;
  (void)snprintf(name.text, sizeof name.text, "%s.%s.rankwire",
                 identity->job[0] != '\0' ? identity->job : "*", identity->tenant);
  bool wanted = identity->role == RW_ROLE_WORKER && strchr(identity->tenant, '.') == NULL &&
                is_dns_name(name.text);
  return !wanted || add_name(names, GEN_DNS, name.text);
}

static bool is_ip(const char *host) {
  rw_address ignored;
  return rw_address_from_ip(host, strlen(host), 0, &ignored);
}

rw_status rw_certificate_host_check(const char *host, rw_error *error) {
  if (!is_ip(host) && !is_dns_name(host)) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "the host \"%.300s\" is neither a DNS name nor an IP address", host);
  }
  return RW_OK;
}

static bool add_names(X509 *certificate, const rw_certificate_request *request) {
  GENERAL_NAMES *names = GENERAL_NAMES_new();
  bool added = names != NULL &&
               add_name(names, GEN_URI, rw_identity_uri(&request->identity).text) &&
               add_job_name(names, &request->identity);
  for (size_t i = 0; added && i < request->host_count; i++) {
    added = add_name(names, is_ip(request->hosts[i]) ? GEN_IPADD : GEN_DNS, request->hosts[i]);
  }
  added = added && X509_add1_ext_i2d(certificate, NID_subject_alt_name, names, 0, 0) == 1;
  GENERAL_NAMES_free(names);
  return added;
}

static bool add_extension(X509 *certificate, X509 *issuer, int nid, const char *value) {
  X509V3_CTX context = {0};
  X509V3_set_ctx(&context, issuer, certificate, NULL, NULL, 0);
  X509_EXTENSION *extension = X509V3_EXT_nconf_nid(NULL, &context, nid, value);
  bool added = extension != NULL && X509_add_ext(certificate, extension, -1) == 1;
  X509_EXTENSION_free(extension);
  return added;
}

static X509 *begin(EVP_PKEY *key, time_t start, time_t end) {
  X509 *certificate = X509_new();
  if (certificate == NULL || X509_set_version(certificate, X509_VERSION_3) != 1 ||
      X509_set_pubkey(certificate, key) != 1 ||
      ASN1_TIME_set(X509_getm_notBefore(certificate), start - RW_DAY_SECONDS) == NULL ||
      ASN1_TIME_set(X509_getm_notAfter(certificate), end) == NULL ||
      !add_extension(certificate, certificate, NID_subject_key_identifier, "hash")) {
    X509_free(certificate);
    return NULL;
  }
  return certificate;
}

static bool set_subject(X509 *certificate, const char *common_name) {
  return X509_NAME_add_entry_by_NID(X509_get_subject_name(certificate), NID_commonName,
                                    MBSTRING_UTF8, (const unsigned char *)common_name, -1, -1,
                                    0) == 1;
}

/* RFC 6979's nonces give every process that derives an authority the same certificate. */
static bool sign(X509 *certificate, EVP_PKEY *key) {
  unsigned int deterministic = 1;
  const OSSL_PARAM parameters[] = {
      OSSL_PARAM_construct_uint(OSSL_SIGNATURE_PARAM_NONCE_TYPE, &deterministic),
      OSSL_PARAM_construct_end(),
  };
  EVP_MD_CTX *context = EVP_MD_CTX_new();
  bool done = context != NULL &&
              EVP_DigestSignInit_ex(context, NULL, NULL, NULL, NULL, key, parameters) == 1 &&
              X509_sign_ctx(certificate, context) > 0;
  EVP_MD_CTX_free(context);
  return done;
}

/* Named for its key, so that a bundle can hold several authorities. */
static bool name_authority(X509 *certificate) {
  unsigned char hash[SHA256_DIGEST_LENGTH];
  if (X509_pubkey_digest(certificate, EVP_sha256(), hash, NULL) != 1) {
    return false;
  }
  char name[64];
  (void)snprintf(name, sizeof name, "Rankwire authority %02x%02x%02x%02x%02x%02x", hash[0], hash[1],
                 hash[2], hash[3], hash[4], hash[5]);
  return set_subject(certificate, name) &&
         X509_set_issuer_name(certificate, X509_get_subject_name(certificate)) == 1;
}

X509 *rw_certificate_for_authority(EVP_PKEY *key, time_t start, time_t end) {
  X509 *made = begin(key, start, end);
  if (made == NULL || !name_authority(made) ||
      ASN1_INTEGER_set(X509_get_serialNumber(made), 1) != 1 ||
      !add_extension(made, made, NID_basic_constraints, "critical,CA:TRUE") ||
      !add_extension(made, made, NID_key_usage, "critical,keyCertSign,cRLSign") ||
      !sign(made, key)) {
    X509_free(made);
    return NULL;
  }
  return made;
}

static bool set_random_serial(X509 *certificate) {
  BIGNUM *serial = BN_new();
  bool set = serial != NULL && BN_rand(serial, SERIAL_BITS, BN_RAND_TOP_ONE, BN_RAND_BOTTOM_ANY) &&
             BN_to_ASN1_INTEGER(serial, X509_get_serialNumber(certificate)) != NULL;
  BN_free(serial);
  return set;
}

static bool set_issuer(X509 *certificate, X509 *issuer) {
  const ASN1_TIME *last = X509_get0_notAfter(issuer);
  return X509_set_issuer_name(certificate, X509_get_subject_name(issuer)) == 1 &&
         add_extension(certificate, issuer, NID_authority_key_identifier, "keyid,issuer") &&
         (ASN1_TIME_compare(X509_get0_notAfter(certificate), last) <= 0 ||
          X509_set1_notAfter(certificate, last) == 1);
}

rw_status rw_certificate_for_identity(const rw_certificate_request *request, EVP_PKEY *key,
                                      X509 *issuer, EVP_PKEY *issuer_key, X509 **certificate,
                                      rw_error *error) {
  char name[64];
  (void)snprintf(name, sizeof name, "Rankwire %s", rw_role_name(request->identity.role));
  X509 *made = begin(key, request->start, request->end);
  if (made == NULL || !set_subject(made, name) || !set_random_serial(made) ||
      !set_issuer(made, issuer) || !add_names(made, request) ||
      !add_extension(made, issuer, NID_basic_constraints, "critical,CA:FALSE") ||
      !add_extension(made, issuer, NID_key_usage, "critical,digitalSignature") ||
      !add_extension(made, issuer, NID_ext_key_usage, "serverAuth,clientAuth") ||
      !sign(made, issuer_key)) {
    X509_free(made);
    return rw_openssl_fail(error, "make a certificate");
  }
  *certificate = made;
  return RW_OK;
}

rw_bytes rw_certificate_uri(const GENERAL_NAME *name) {
  if (name->type != GEN_URI) {
    return (rw_bytes){"", 0};
  }
  const ASN1_STRING *uri = name->d.uniformResourceIdentifier;
  return (rw_bytes){ASN1_STRING_get0_data(uri), (size_t)ASN1_STRING_length(uri)};
}

rw_status rw_certificate_identity(const X509 *certificate, rw_identity *identity, rw_domain *domain,
                                  rw_error *error) {
  GENERAL_NAMES *names = X509_get_ext_d2i(certificate, NID_subject_alt_name, NULL, NULL);
  size_t count = 0;
  rw_bytes uri = {"", 0};
  for (int i = 0; i < sk_GENERAL_NAME_num(names); i++) {
    const GENERAL_NAME *name = sk_GENERAL_NAME_value(names, i);
    if (name->type == GEN_URI) {
      count++;
      uri = rw_certificate_uri(name);
    }
  }
  rw_status status =
      count == 1 ? rw_identity_parse(uri.data, uri.size, identity, error)
                 : rw_fail(error, RW_UNAUTHENTICATED,
                           "the certificate has %zu URI names, and a Rankwire identity is exactly "
                           "one, such as spiffe://DOMAIN/tenant/TENANT/job/JOB/worker",
                           count);
  if (status == RW_OK) {
    *domain = rw_identity_domain(uri.data);
  }
  GENERAL_NAMES_free(names);
  return status;
}

void rw_certificate_id_of(const X509 *certificate, rw_certificate_id *id) {
  GENERAL_NAMES *names = X509_get_ext_d2i(certificate, NID_subject_alt_name, NULL, NULL);
  rw_bytes uri = {"", 0};
  for (int i = 0; uri.size == 0 && i < sk_GENERAL_NAME_num(names); i++) {
    uri = rw_certificate_uri(sk_GENERAL_NAME_value(names, i));
  }
  (void)snprintf(id->uri, sizeof id->uri, "%.*s", (int)uri.size, (const char *)uri.data);
  id->serial = rw_serial_format(X509_get0_serialNumber(certificate));
  GENERAL_NAMES_free(names);
}

rw_serial_text rw_serial_format(const ASN1_INTEGER *serial) {
  BIGNUM *number = ASN1_INTEGER_to_BN(serial, NULL);
  char *digits = number == NULL ? NULL : BN_bn2hex(number);
  rw_serial_text result;
  rw_text_copy(result.text, sizeof result.text, digits);
  OPENSSL_free(digits);
  BN_free(number);
  return result;
}

bool rw_certificate_same_authority(const X509 *one, const X509 *other) {
  return X509_subject_name_cmp(one, other) == 0 &&
         ASN1_STRING_cmp(X509_get0_pubkey_bitstr(one), X509_get0_pubkey_bitstr(other)) == 0;
}

rw_date rw_date_of(const ASN1_TIME *moment) {
  struct tm parts = {0};
  ASN1_TIME_to_tm(moment, &parts);
  rw_date date = {.time = timegm(&parts)};
  (void)strftime(date.text, sizeof date.text, "%Y-%m-%d %H:%M:%S UTC", &parts);
  return date;
}
