/* Parses, formats and compares SPIFFE identities. */
#include "common/tls/identity.h"

#include <stdio.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/text.h"

#define SCHEME "spiffe://"

enum { MAX_URI = 2048, MAX_SEGMENTS = 5 };

const char *rw_role_name(rw_role role) {
  static const char *const names[] = {"unknown",  "worker",      "client",
                                      "observer", "coordinator", "admin"};
  return names[(size_t)role < RW_COUNT(names) ? role : 0];
}

rw_status rw_role_parse(const char *name, rw_role *role, rw_error *error) {
  for (rw_role candidate = RW_ROLE_WORKER; candidate <= RW_ROLE_ADMIN; candidate++) {
    if (strcmp(name, rw_role_name(candidate)) == 0) {
      *role = candidate;
      return RW_OK;
    }
  }
  return rw_fail(error, RW_INVALID_ARGUMENT,
                 "there is no role \"%.100s\": use worker, client, observer, coordinator or admin",
                 name);
}

bool rw_role_has_tenant(rw_role role) {
  return role != RW_ROLE_COORDINATOR && role != RW_ROLE_ADMIN;
}

static bool from_path(char *const *path, size_t count, rw_identity *identity) {
  bool in_tenant = count >= 3 && strcmp(path[0], "tenant") == 0;
  const char *role = path[count - 1];
  if (count == 4 && strcmp(path[0], "ns") == 0 && strcmp(path[2], "sa") == 0) {
    role = rw_role_name(RW_ROLE_WORKER);
  } else if (in_tenant && count == 5 && strcmp(path[2], "job") == 0) {
    rw_text_copy(identity->job, sizeof identity->job, path[3]);
  } else if (count != 1 && !(in_tenant && count == 3)) {
    return false;
  }
  rw_text_copy(identity->tenant, sizeof identity->tenant, count > 1 ? path[1] : "");
  return rw_role_parse(role, &identity->role, NULL) == RW_OK &&
         rw_role_has_tenant(identity->role) == (count > 1);
}

/* The domain and the segments share one alphabet, which has no escapes, port, user or query. */
static bool parse(const char *uri, size_t size, rw_identity *identity) {
  char copy[MAX_URI + 1];
  if (size < strlen(SCHEME) || size > MAX_URI || memchr(uri, '\0', size) != NULL ||
      memcmp(uri, SCHEME, strlen(SCHEME)) != 0) {
    return false;
  }
  rw_text_copy(copy, size + 1, uri);
  char *parts[1 + MAX_SEGMENTS];
  size_t count = 0;
  for (char *rest = copy + strlen(SCHEME); rest != NULL; count++) {
    if (count == RW_COUNT(parts)) {
      return false;
    }
    parts[count] = strsep(&rest, "/");
    if (rw_scope_check("segment", parts[count], NULL) != RW_OK) {
      return false;
    }
  }
  return count > 1 && from_path(parts + 1, count - 1, identity);
}

rw_status rw_identity_parse(const char *uri, size_t size, rw_identity *identity, rw_error *error) {
  rw_identity parsed = {0};
  if (!parse(uri, size, &parsed)) {
    return rw_fail(error, RW_UNAUTHENTICATED,
                   "\"%.*s\" is no Rankwire identity, such as " SCHEME
                   "DOMAIN/tenant/TENANT/job/JOB/worker",
                   (int)RW_MIN(size, (size_t)200), size > 0 ? uri : "");
  }
  *identity = parsed;
  return RW_OK;
}

rw_domain rw_identity_domain(const char *uri) {
  rw_domain domain;
  const char *start = uri + strlen(SCHEME);
  rw_text_copy(domain.name, strcspn(start, "/") + 1, start);
  return domain;
}

rw_identity_text rw_identity_uri(const rw_identity *identity) {
  rw_identity_text out;
  bool scoped = rw_role_has_tenant(identity->role);
  bool one_job = scoped && identity->job[0] != '\0';
  (void)snprintf(out.text, sizeof out.text, SCHEME RW_ISSUED_DOMAIN "%s%s%s%s/%s",
                 scoped ? "/tenant/" : "", scoped ? identity->tenant : "", one_job ? "/job/" : "",
                 one_job ? identity->job : "", rw_role_name(identity->role));
  return out;
}

rw_identity_text rw_identity_describe(const rw_identity *identity) {
  rw_identity_text out;
  const char *role = rw_role_name(identity->role);
  const char *article = strchr("aou", role[0]) != NULL ? "an" : "a";
  if (!rw_role_has_tenant(identity->role)) {
    (void)snprintf(out.text, sizeof out.text, "%s %s", article, role);
  } else if (identity->job[0] == '\0') {
    (void)snprintf(out.text, sizeof out.text, "%s %s of any job of tenant \"%s\"", article, role,
                   identity->tenant);
  } else {
    (void)snprintf(out.text, sizeof out.text, "%s %s of job \"%s\" (tenant \"%s\")", article, role,
                   identity->job, identity->tenant);
  }
  return out;
}

bool rw_identity_covers(const rw_identity *identity, const char *tenant, const char *job) {
  return !rw_role_has_tenant(identity->role) ||
         (strcmp(identity->tenant, tenant) == 0 &&
          (identity->job[0] == '\0' || strcmp(identity->job, job) == 0));
}
