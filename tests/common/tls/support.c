/* Folders and certificates for the TLS tests. */
#include "tests/common/tls/support.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static rw_path scratch;

void enter_scratch_folder(void) {
  const char *parent = getenv("TEST_TMPDIR");
  ASSERT_OK(rw_path_join(parent != NULL ? parent : "/tmp", "trust-XXXXXX", &scratch, &error));
  cr_assert(mkdtemp(scratch.text) != NULL && chdir(scratch.text) == 0);
  setenv("HOME", scratch.text, 1);
  unsetenv("XDG_CONFIG_HOME");
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
  (void)status;
  (void)kind;
  (void)walk;
  return remove(path);
}

void leave_scratch_folder(void) { nftw(scratch.text, remove_entry, 8, FTW_DEPTH | FTW_PHYS); }

void write_text(const char *path, const char *text, mode_t mode) {
  unlink(path);
  ASSERT_OK(rw_file_create(path, text, mode, &error));
}

void expect_part(const char *text, const char *part) {
  cr_expect_not_null(strstr(text, part), "\"%s\" lacks \"%s\"", text, part);
}

void issue_between(const char *folder, const char *secret, const char *path, time_t start,
                   time_t end) {
  char uri[256];
  (void)snprintf(uri, sizeof uri, "spiffe://test/%s", path);
  rw_certificate_request request = {.start = time(NULL) + start, .end = time(NULL) + end};
  rw_authority *authority = NULL;
  rw_bundle bundle;
  ASSERT_OK(rw_identity_parse(uri, strlen(uri), &request.identity, &error));
  ASSERT_OK(rw_authority_from_secret(secret, &authority, &error));
  ASSERT_OK(rw_authority_issue(authority, &request, &bundle, &error));
  ASSERT_OK(rw_folder_write(folder, &bundle, &error));
  rw_bundle_release(&bundle);
  rw_authority_destroy(authority);
}

void issue(const char *folder, const char *path) {
  issue_between(folder, SECRET, path, 0, RW_DAY_SECONDS);
}
