/* Generates P-256 keys, and derives one from a secret. */
#include "common/tls/key.h"

#include <openssl/core_names.h>
#include <openssl/ec.h>
#include <openssl/kdf.h>
#include <openssl/param_build.h>
#include <stdbool.h>
#include <string.h>

/* 16 bytes more than the order has, so that reducing the seed leaves no bias to speak of. */
enum { SEED_BYTES = 48, POINT_BYTES = 65 };

EVP_PKEY *rw_key_generate(void) { return EVP_EC_gen(SN_X9_62_prime256v1); }

static bool derive_seed(const char *secret, unsigned char seed[SEED_BYTES]) {
  static const unsigned char salt[] = "rankwire";
  static const unsigned char info[] = "authority key 1";
  EVP_PKEY_CTX *context = EVP_PKEY_CTX_new_from_name(NULL, "HKDF", NULL);
  size_t size = SEED_BYTES;
  bool derived = context != NULL && EVP_PKEY_derive_init(context) == 1 &&
                 EVP_PKEY_CTX_set_hkdf_md(context, EVP_sha256()) == 1 &&
                 EVP_PKEY_CTX_set1_hkdf_key(context, (const unsigned char *)secret,
                                            (int)strlen(secret)) == 1 &&
                 EVP_PKEY_CTX_set1_hkdf_salt(context, salt, sizeof salt - 1) == 1 &&
                 EVP_PKEY_CTX_add1_hkdf_info(context, info, sizeof info - 1) == 1 &&
                 EVP_PKEY_derive(context, seed, &size) == 1;
  EVP_PKEY_CTX_free(context);
  return derived;
}

static bool derive_scalar(const char *secret, const EC_GROUP *curve, BIGNUM *scalar) {
  unsigned char seed[SEED_BYTES];
  BN_CTX *scratch = BN_CTX_secure_new();
  BIGNUM *range = BN_dup(EC_GROUP_get0_order(curve));
  BN_set_flags(scalar, BN_FLG_CONSTTIME);
  bool derived = scratch != NULL && range != NULL && derive_seed(secret, seed) &&
                 BN_bin2bn(seed, sizeof seed, scalar) != NULL && BN_sub_word(range, 1) == 1 &&
                 BN_mod(scalar, scalar, range, scratch) == 1 && BN_add_word(scalar, 1) == 1;
  OPENSSL_cleanse(seed, sizeof seed);
  BN_free(range);
  BN_CTX_free(scratch);
  return derived;
}

static bool public_point(const EC_GROUP *curve, const BIGNUM *scalar,
                         unsigned char bytes[POINT_BYTES]) {
  EC_POINT *point = EC_POINT_new(curve);
  bool made = point != NULL && EC_POINT_mul(curve, point, scalar, NULL, NULL, NULL) == 1 &&
              EC_POINT_point2oct(curve, point, POINT_CONVERSION_UNCOMPRESSED, bytes, POINT_BYTES,
                                 NULL) == POINT_BYTES;
  EC_POINT_free(point);
  return made;
}

static EVP_PKEY *key_from_parts(const BIGNUM *scalar, const unsigned char point[POINT_BYTES]) {
  OSSL_PARAM_BLD *parts = OSSL_PARAM_BLD_new();
  bool listed =
      parts != NULL &&
      OSSL_PARAM_BLD_push_utf8_string(parts, OSSL_PKEY_PARAM_GROUP_NAME, SN_X9_62_prime256v1, 0) &&
      OSSL_PARAM_BLD_push_BN(parts, OSSL_PKEY_PARAM_PRIV_KEY, scalar) &&
      OSSL_PARAM_BLD_push_octet_string(parts, OSSL_PKEY_PARAM_PUB_KEY, point, POINT_BYTES);
  OSSL_PARAM *parameters = listed ? OSSL_PARAM_BLD_to_param(parts) : NULL;
  EVP_PKEY_CTX *context = EVP_PKEY_CTX_new_from_name(NULL, "EC", NULL);
  EVP_PKEY *key = NULL;
  if (parameters != NULL && context != NULL && EVP_PKEY_fromdata_init(context) == 1) {
    EVP_PKEY_fromdata(context, &key, EVP_PKEY_KEYPAIR, parameters);
  }
  EVP_PKEY_CTX_free(context);
  OSSL_PARAM_free(parameters);
  OSSL_PARAM_BLD_free(parts);
  return key;
}

EVP_PKEY *rw_key_derive(const char *secret) {
  EC_GROUP *curve = EC_GROUP_new_by_curve_name(NID_X9_62_prime256v1);
  /* Being "secure" makes OpenSSL wipe its copy among the parameters too. */
  BIGNUM *scalar = BN_secure_new();
  unsigned char point[POINT_BYTES];
  EVP_PKEY *key = NULL;
  if (curve != NULL && scalar != NULL && derive_scalar(secret, curve, scalar) &&
      public_point(curve, scalar, point)) {
    key = key_from_parts(scalar, point);
  }
  BN_clear_free(scalar);
  EC_GROUP_free(curve);
  return key;
}
