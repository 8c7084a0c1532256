/* What the check of a certificate folder says about each kind of bad file. */
#include <openssl/pem.h>
#include <openssl/x509v3.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/tls/pem.h"
#include "tests/common/tls/foreign.h"
#include "tests/common/tls/support.h"

#define WORKER "tenant/t/job/j/worker"

TestSuite(folder, .init = enter_scratch_folder, .fini = leave_scratch_folder);

/* "fine", or what is wrong with the folder "f". */
static const char *check_folder(void) {
  static rw_error failure;
  rw_folder folder;
  rw_identity identity;
  ASSERT_OK(rw_folder_locate("f", &folder, &error));
  return rw_folder_check(&folder, &identity, &(rw_domain){0}, &failure) == RW_OK ? "fine"
                                                                                 : failure.message;
}

Test(folder, a_missing_or_unreadable_file_is_named) {
  expect_part(check_folder(), "f/ca.crt: No such file");
  issue("f", WORKER);
  cr_expect_str_eq(check_folder(), "fine");
  unlink("f/tls.key");
  expect_part(check_folder(), "f/tls.key: No such file");
  expect_part(check_folder(), "rankwire certs issue");
  mkdir("f/tls.key", 0700);
  expect_part(check_folder(), "f/tls.key is not a regular file");
}

Test(folder, a_file_that_is_not_pem_is_named) {
  issue("f", WORKER);
  write_text("f/tls.key", "", 0600);
  expect_part(check_folder(), "f/tls.key holds no PEM private key");
  cr_assert_eq(truncate("f/tls.crt", 200), 0);
  expect_part(check_folder(), "f/tls.crt holds a PEM certificate that is damaged");
  write_text("f/ca.crt", "  -----BEGIN CERTIFICATE-----\n  MIIB\n", 0600);
  expect_part(check_folder(), "f/ca.crt holds PEM whose lines are indented");
  write_text("f/ca.crt", "-----BEGIN CERTIFICATE-----\rMIIB\r", 0600);
  expect_part(check_folder(), "end in neither LF nor CRLF");
  write_text("f/ca.crt", "\x30\x82\x01", 0600);
  expect_part(check_folder(), "f/ca.crt holds no PEM certificate");
}

Test(folder, a_second_root_that_openssl_would_skip_is_named) {
  static const char indented[] = "  -----BEGIN CERTIFICATE-----\n  MIIB\n";
  static const char wide[] = "-\0B\0E\0G\0I\0N\0";
  const char *additions[] = {indented, wide};
  const size_t sizes[] = {sizeof indented - 1, sizeof wide - 1};
  const char *causes[] = {"f/ca.crt holds PEM whose lines are indented", "f/ca.crt is in UTF-16"};
  for (size_t i = 0; i < 2; i++) {
    issue("f", WORKER);
    FILE *file = fopen("f/ca.crt", "a");
    cr_assert_not_null(file);
    cr_assert_eq(fwrite(additions[i], sizes[i], 1, file), 1);
    cr_assert_eq(fclose(file), 0);
    expect_part(check_folder(), causes[i]);
  }
}

Test(folder, an_encrypted_key_is_refused_without_a_prompt) {
  issue("f", WORKER);
  EVP_PKEY *key = NULL;
  ASSERT_OK(rw_pem_read_key("f/tls.key", &key, &error));
  BIO *file = BIO_new_file("f/tls.key", "w");
  cr_assert(PEM_write_bio_PrivateKey(file, key, EVP_aes_128_cbc(), NULL, 0, NULL, "passphrase"));
  BIO_free(file);
  EVP_PKEY_free(key);
  expect_part(check_folder(), "f/tls.key is encrypted");
}

Test(folder, files_of_different_sets_are_detected) {
  issue("f", WORKER);
  issue_between("g", OTHER_SECRET, WORKER, 0, 60);
  cr_assert_eq(rename("g/ca.crt", "f/ca.crt"), 0);
  expect_part(check_folder(), "f/tls.crt is not signed by the authority in");
  cr_assert_eq(rename("g/tls.key", "f/tls.key"), 0);
  expect_part(check_folder(), "f/tls.key does not match");
}

Test(folder, dates_are_checked_with_a_day_for_slow_clocks) {
  issue_between("f", SECRET, WORKER, -100, -10);
  expect_part(check_folder(), "f/tls.crt expired on 2");
  issue_between("f", SECRET, WORKER, 2 * RW_DAY_SECONDS, 3 * RW_DAY_SECONDS);
  expect_part(check_folder(), "f/tls.crt is not valid until 2");
  issue_between("f", SECRET, WORKER, RW_DAY_SECONDS - 60, 3 * RW_DAY_SECONDS);
  cr_expect_str_eq(check_folder(), "fine");
}

Test(folder, a_certificate_that_could_not_serve_its_role_is_refused) {
  issue_foreign("f", "DNS:a.example", "serverAuth,clientAuth", 1024);
  expect_part(check_folder(), "f/tls.crt: the certificate has 0 URI names");
  issue_foreign("f", "URI:spiffe://a/admin,URI:spiffe://b/admin", "serverAuth,clientAuth", 1024);
  expect_part(check_folder(), "f/tls.crt: the certificate has 2 URI names");
  issue_foreign("f", "URI:spiffe://a/web", "serverAuth,clientAuth", 1024);
  expect_part(check_folder(), "\"spiffe://a/web\" is no Rankwire identity");
  issue_foreign("f", "URI:spiffe://a/admin", "clientAuth", 1024);
  expect_part(check_folder(), "f/tls.crt is too weak");
  issue_foreign("f", "URI:spiffe://a/" WORKER, "clientAuth", 2048);
  expect_part(check_folder(), "f/tls.crt may not be used by a TLS server");
}

static bool is_named(const char *path, const char *host) {
  rw_chain *chain = NULL;
  issue("f", path);
  ASSERT_OK(rw_pem_read_chain("f/tls.crt", &chain, &error));
  bool named = X509_check_host(sk_X509_value(chain, 0), host, 0, 0, NULL) == 1;
  rw_chain_destroy(chain);
  return named;
}

Test(folder, only_a_jobs_workers_carry_its_dns_name) {
  cr_expect(is_named(WORKER, "j.t.rankwire"));
  cr_expect(is_named("tenant/t/worker", "j.t.rankwire"));
  cr_expect(is_named("tenant/t/job/a.b/worker", "a.b.t.rankwire"));
  cr_expect_not(is_named("tenant/b.t/job/a/worker", "a.b.t.rankwire"));
  cr_expect_not(is_named("tenant/t/job/j/client", "j.t.rankwire"));
  cr_expect_not(is_named("tenant/t/job/-j/worker", "-j.t.rankwire"));
  cr_expect_str_eq(check_folder(), "fine");
}
