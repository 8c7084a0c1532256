/* The URI name of a certificate. */
#include <stdio.h>
#include <string.h>

#include "common/tls/identity.h"
#include "tests/fuzz/support.h"

static const char *path_of(const char *uri) { return strchr(uri + strlen("spiffe://"), '/'); }

/* An identity has one spelling, but for its domain, and for the form of a service account. */
static void require_spelled_as(const char *uri, const rw_identity *identity) {
  REQUIRE(strncmp(uri, "spiffe://", strlen("spiffe://")) == 0);
  REQUIRE(strpbrk(uri + strlen("spiffe:"), ":@%?#\\ ") == NULL && fuzz_is_printable(uri));
  const char *path = path_of(uri);
  REQUIRE(path != NULL);
  rw_identity_text own = rw_identity_uri(identity);
  if (strcmp(path, path_of(own.text)) == 0) {
    return;
  }
  char account[RW_MAX_NAME + sizeof "/ns//sa/"];
  size_t size = (size_t)snprintf(account, sizeof account, "/ns/%s/sa/", identity->tenant);
  REQUIRE(strncmp(path, account, size) == 0 && rw_scope_check("", path + size, NULL) == RW_OK);
  REQUIRE(identity->role == RW_ROLE_WORKER && identity->job[0] == '\0');
}

static void require_scope(const rw_identity *identity) {
  REQUIRE(identity->role >= RW_ROLE_WORKER && identity->role <= RW_ROLE_ADMIN);
  if (!rw_role_has_tenant(identity->role)) {
    REQUIRE(identity->tenant[0] == '\0' && identity->job[0] == '\0');
    return;
  }
  REQUIRE(rw_scope_check("tenant", identity->tenant, NULL) == RW_OK);
  REQUIRE(identity->job[0] == '\0' || rw_scope_check("job", identity->job, NULL) == RW_OK);
  REQUIRE(rw_identity_covers(identity, identity->tenant, identity->job));
  REQUIRE(!rw_identity_covers(identity, identity->tenant + 1, identity->job));
  REQUIRE(rw_identity_covers(identity, identity->tenant, "no job") == (identity->job[0] == '\0'));
}

bool fuzz_one(upb_StringView input) {
  rw_identity identity = {0};
  rw_error error;
  if (rw_identity_parse(input.data, input.size, &identity, &error) != RW_OK) {
    fuzz_require_error(&error, RW_UNAUTHENTICATED);
    REQUIRE(identity.role == 0 && identity.tenant[0] == '\0' && identity.job[0] == '\0');
    return false;
  }
  require_scope(&identity);
  char *uri = fuzz_string(input);
  REQUIRE(strlen(uri) == input.size);
  require_spelled_as(uri, &identity);
  free(uri);

  rw_identity_text own = rw_identity_uri(&identity);
  rw_identity again;
  REQUIRE(rw_identity_parse(own.text, strlen(own.text), &again, NULL) == RW_OK);
  REQUIRE(again.role == identity.role && strcmp(again.tenant, identity.tenant) == 0 &&
          strcmp(again.job, identity.job) == 0);
  return true;
}
