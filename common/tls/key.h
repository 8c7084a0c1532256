/* P-256 keys, which every TLS library accepts. Both functions give NULL if OpenSSL fails. */
#pragma once

#include <openssl/evp.h>

EVP_PKEY *rw_key_generate(void);

/* The authority's key for a secret. Every version must derive the same one:
 *   seed = HKDF-SHA256(key: secret, salt: "rankwire", info: "authority key 1", 48 bytes)
 *   d    = seed, read big-endian, mod (n - 1), plus 1 */
EVP_PKEY *rw_key_derive(const char *secret);
