/* SPIFFE trust domains: the part of an identity's URI between "spiffe://" and the path. */
#pragma once

#include <rankwire/identity.h>

#include "common/config/setting_text.h"

enum { RW_MAX_TRUST_DOMAINS = 16 };

typedef struct rw_trust_domains {
  size_t count;
  char each[RW_MAX_TRUST_DOMAINS][RW_MAX_NAME + 1];
} rw_trust_domains;

/* Reads names with commas between them. A value that is not set gives none. */
RW_MUST_USE rw_status rw_trust_domains_parse(rw_value value, rw_trust_domains *domains,
                                             rw_error *error);

bool rw_trust_domains_contain(const rw_trust_domains *domains, const char *name);
