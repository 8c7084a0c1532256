/* Calls by id, on OpenSSL's hash table: rw_map's tree would cost a third of the rate of calls. An
 * entry is the address of a record's id, from which RW_CONTAINER finds the record. It has no lock.
 */
#pragma once

#include <openssl/lhash.h>
#include <stdint.h>

/* Free it with OPENSSL_LH_free. */
OPENSSL_LHASH *rw_id_table_create(void);
void rw_id_table_insert(OPENSSL_LHASH *table, uint64_t *id);

#define RW_ID_TABLE_FIND(table, id) ((uint64_t *)OPENSSL_LH_retrieve(table, &(uint64_t){id}))
