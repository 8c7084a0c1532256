/* Parses and searches a list of trust domains. */
#include "common/config/trust_domains.h"

#include <string.h>

#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/config/job_and_tenant_names.h"

rw_status rw_trust_domains_parse(rw_value value, rw_trust_domains *domains, rw_error *error) {
  static const char separators[] = ", \t\r\n\v\f";
  domains->count = 0;
  for (const char *next = value.text; *(next += strspn(next, separators)) != '\0';) {
    if (domains->count == RW_MAX_TRUST_DOMAINS) {
      return rw_value_refuse(value, "list at most 16 trust domains", error);
    }
    size_t size = strcspn(next, separators);
    char *name = domains->each[domains->count++];
    rw_text_copy(name, RW_MIN(size, (size_t)RW_MAX_NAME) + 1, next);
    if (size > RW_MAX_NAME || rw_scope_check("trust domain", name, NULL) != RW_OK) {
      return rw_value_refuse(
          value, "list trust domains by name, without spiffe://, as in example.org,cluster.local",
          error);
    }
    next += size;
  }
  return RW_OK;
}

bool rw_trust_domains_contain(const rw_trust_domains *domains, const char *name) {
  for (size_t i = 0; i < domains->count; i++) {
    if (strcmp(domains->each[i], name) == 0) {
      return true;
    }
  }
  return false;
}
