/* Which URIs are identities, and what each covers. */
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "tests/common/tls/support.h"

static rw_identity parse(const char *uri) {
  rw_identity identity;
  ASSERT_OK(rw_identity_parse(uri, strlen(uri), &identity, &error));
  return identity;
}

Test(identity, every_form_is_read) {
  static const char *const cases[][2] = {
      {"spiffe://a.org/tenant/t/job/j/worker", "a worker of job \"j\" (tenant \"t\")"},
      {"spiffe://a.org/tenant/t/observer", "an observer of any job of tenant \"t\""},
      {"spiffe://a.org/tenant/job/client", "a client of any job of tenant \"job\""},
      {"spiffe://cluster.local/ns/t/sa/admin", "a worker of any job of tenant \"t\""},
      {"spiffe://a.org/coordinator", "a coordinator"},
      {"spiffe://a.org/admin", "an admin"},
  };
  for (size_t i = 0; i < RW_COUNT(cases); i++) {
    rw_identity identity = parse(cases[i][0]);
    rw_identity_text words = rw_identity_describe(&identity);
    cr_expect_str_eq(words.text, cases[i][1]);
  }
}

Test(identity, a_near_miss_is_no_identity) {
  static const char *const uris[] = {
      "",
      "spiffe://",
      "spiffe://admin",
      "spiffe:///admin",
      "https://a/admin",
      "spiffe://a/worker",
      "spiffe://a/admin/",
      "spiffe://a//admin",
      "spiffe://a/Admin",
      "spiffe://a/admin?x",
      "spiffe://u@a/admin",
      "spiffe://a/tenant/t/admin",
      "spiffe://a/tenant/t/job/j/coordinator",
      "spiffe://a/tenant/t/job/worker",
      "spiffe://a/tenant/t/job//worker",
      "spiffe://a/tenant/../worker",
      "spiffe://a/tenant/t%2f/worker",
      "spiffe://a/ns/t/sa",
      "spiffe://a/tenant/t/job/j/worker/x",
  };
  rw_identity identity;
  for (size_t i = 0; i < RW_COUNT(uris); i++) {
    cr_expect_eq(rw_identity_parse(uris[i], strlen(uris[i]), &identity, NULL), RW_UNAUTHENTICATED,
                 "%s", uris[i]);
  }
  static const char hidden[] = "spiffe://a/admin\0/x";
  cr_expect_neq(rw_identity_parse(hidden, sizeof hidden - 1, &identity, NULL), RW_OK);
}

Test(identity, whatever_parses_is_spelled_the_same_again) {
  static const char *const words[] = {"tenant", "job", "t", "worker", "admin", "", "..", "a b"};
  unsigned seed = 1;
  int accepted = 0;
  for (int round = 0; round < 100000; round++) {
    char uri[128];
    char *end = stpcpy(uri, "spiffe://rankwire");
    for (int left = rand_r(&seed) % 7; left > 0; left--) {
      end = stpcpy(stpcpy(end, "/"), words[(size_t)rand_r(&seed) % RW_COUNT(words)]);
    }
    rw_identity identity;
    if (rw_identity_parse(uri, strlen(uri), &identity, NULL) == RW_OK) {
      rw_identity_text again = rw_identity_uri(&identity);
      cr_assert_str_eq(again.text, uri);
      accepted++;
    }
  }
  cr_assert_gt(accepted, 1000);
}

Test(identity, the_longest_names_are_not_cut) {
  rw_identity longest = {.role = RW_ROLE_OBSERVER};
  memset(longest.tenant, 't', RW_MAX_NAME);
  memset(longest.job, 'j', RW_MAX_NAME);
  rw_identity again = parse(rw_identity_uri(&longest).text);
  cr_expect_str_eq(again.tenant, longest.tenant);
  cr_expect_str_eq(again.job, longest.job);
}

Test(identity, holds_only_in_its_tenant_and_job) {
  rw_identity one = parse("spiffe://a/tenant/t/job/j/worker");
  rw_identity any = parse("spiffe://a/tenant/t/worker");
  rw_identity admin = parse("spiffe://a/admin");
  cr_expect(rw_identity_covers(&one, "t", "j") && rw_identity_covers(&any, "t", "k"));
  cr_expect(rw_identity_covers(&admin, "u", "k"));
  cr_expect_not(rw_identity_covers(&one, "t", "k") || rw_identity_covers(&one, "t", ""));
  cr_expect_not(rw_identity_covers(&one, "u", "j") || rw_identity_covers(&any, "u", "j"));
}
