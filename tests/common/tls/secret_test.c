/* The secret file, and the authority that is derived from it. */
#include <glob.h>
#include <openssl/core_names.h>
#include <openssl/sha.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/tls/key.h"
#include "common/tls/secret_file.h"
#include "tests/common/tls/support.h"

TestSuite(secret, .init = enter_scratch_folder, .fini = leave_scratch_folder);

/* The answer was worked out without OpenSSL's HKDF, from RFC 5869 and the formula in key.h. If this
 * fails, jobs of mixed versions no longer connect, and issued certificates are void. */
Test(secret, gives_the_same_key_in_every_version) {
  EVP_PKEY *key = rw_key_derive(SECRET);
  BIGNUM *scalar = NULL;
  cr_assert_eq(EVP_PKEY_get_bn_param(key, OSSL_PKEY_PARAM_PRIV_KEY, &scalar), 1);
  char *hex = BN_bn2hex(scalar);
  cr_expect_str_eq(hex, "A2364F741060F67DCBEE6E01A617D74898A76ED90512916499D9835216142204");
  OPENSSL_free(hex);
  BN_free(scalar);
  EVP_PKEY_free(key);
}

Test(secret, its_file_gives_the_same_authority_certificate_in_every_version) {
  ASSERT_OK(rw_folder_make(".config/rankwire", 0700, &error));
  write_text(".config/rankwire/secret", "\xef\xbb\xbf " SECRET "\r\n", 0600);
  issue_between("out", "", "admin", 0, 60);
  rw_file file;
  ASSERT_OK(rw_file_read("out/ca.crt", &file, &error));
  unsigned char hash[SHA256_DIGEST_LENGTH];
  char *hex = OPENSSL_buf2hexstr(SHA256((unsigned char *)file.text, file.size, hash), 12);
  cr_expect_str_eq(hex, "CF:88:68:0A:AF:01:FC:C1:FC:AC:42:CF");
  OPENSSL_free(hex);
  rw_file_release(&file);
}

Test(secret, lives_where_xdg_says) {
  rw_path path;
  rw_path folder;
  ASSERT_OK(rw_path_absolute("x/", &folder, &error));
  setenv("HOME", "h", 1);
  setenv("XDG_CONFIG_HOME", "relative", 1);
  ASSERT_OK(rw_secret_path(&path, &error));
  cr_expect_str_eq(path.text, "h/.config/rankwire/secret");
  setenv("XDG_CONFIG_HOME", folder.text, 1);
  ASSERT_OK(rw_secret_path(&path, &error));
  cr_assert_eq(strncmp(path.text, folder.text, strlen(folder.text)), 0);
  cr_expect_str_eq(path.text + strlen(folder.text), "rankwire/secret");
}

enum { PROCESSES = 64 };
typedef char secret_text[RW_MAX_SECRET + 1];

static void load_at_once(const rw_path *path, secret_text *secrets) {
  int start_pipe[2];
  pid_t children[PROCESSES];
  cr_assert_eq(pipe(start_pipe), 0);
  for (int i = 0; i < PROCESSES; i++) {
    children[i] = fork();
    if (children[i] == 0) {
      char byte;
      close(start_pipe[1]);
      _exit(read(start_pipe[0], &byte, 1) != 0 || rw_secret_load(path, secrets[i], NULL) != RW_OK);
    }
  }
  close(start_pipe[1]);
  close(start_pipe[0]);
  for (int i = 0; i < PROCESSES; i++) {
    int status = -1;
    cr_expect(children[i] > 0 && waitpid(children[i], &status, 0) > 0 && status == 0);
  }
}

Test(secret, sixty_four_processes_that_start_at_once_make_one_private_file) {
  secret_text *secrets = mmap(NULL, PROCESSES * sizeof *secrets, PROT_READ | PROT_WRITE,
                              MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  rw_path path = {"new/rankwire/secret"};
  umask(0);
  load_at_once(&path, secrets);
  for (int i = 0; i < PROCESSES; i++) {
    cr_assert_str_eq(secrets[i], secrets[0]);
  }
  rw_file file;
  ASSERT_OK(rw_file_read(path.text, &file, &error));
  cr_expect(file.size == 65 && strspn(file.text, "0123456789abcdef") == 64 &&
            file.text[64] == '\n');
  cr_expect_eq(file.mode & ACCESSPERMS, 0600);
  rw_file_release(&file);
  glob_t found;
  cr_expect(glob("new/rankwire/*", 0, NULL, &found) == 0 && found.gl_pathc == 1);
  globfree(&found);
  ASSERT_OK(rw_secret_load(&(rw_path){"other"}, secrets[1], &error));
  cr_expect_str_neq(secrets[1], secrets[0]);
}

static const char *refusal(rw_path path) {
  static rw_error error;
  secret_text secret;
  cr_assert_neq(rw_secret_load(&path, secret, &error), RW_OK);
  return error.message;
}

Test(secret, a_bad_file_is_refused_with_its_remedy) {
  write_text("s", SECRET, 0640);
  expect_part(refusal((rw_path){"s"}), "chmod 600");
  write_text("s", "short\n", 0600);
  expect_part(refusal((rw_path){"s"}), "s has 5 characters");
  write_text("s", "\n", 0600);
  expect_part(refusal((rw_path){"s"}), "s is empty");
  expect_part(refusal((rw_path){"s/rankwire/secret"}), "set RANKWIRE_SECRET");
  cr_assert_eq(mkfifo("pipe", 0600), 0);
  expect_part(refusal((rw_path){"pipe"}), "not a regular file");
}
