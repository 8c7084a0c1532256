/* Real connections over loopback, so that the messages rest on what gRPC really reports. */
#include <grpc/grpc_security.h>
#include <netinet/in.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "common/base/text.h"
#include "common/runtime/grpc_lifetime.h"
#include "common/tls/credentials.h"
#include "common/tls/pem.h"
#include "tests/common/tls/foreign.h"
#include "tests/common/tls/mirror.h"
#include "tests/common/tls/support.h"

#define WORKER "tenant/t/job/j/worker"

/* "served CALLER", "CODE: explanation" for a lasting failure, or "transient: details". */
static const char *outcome(const rw_credentials *credentials, rw_expected_server expected) {
  static char words[2 * RW_ERROR_SIZE];
  char details[RW_ERROR_SIZE];
  rw_error error;
  if (call_once(rw_credentials_for_channel(credentials, expected), details) ==
      GRPC_STATUS_ABORTED) {
    (void)snprintf(words, sizeof words, "served %s", details);
  } else if (rw_credentials_explain(credentials, server_address, details, &error) ||
             rw_credentials_probe(credentials, server_address, details, &error)) {
    (void)snprintf(words, sizeof words, "%s: %s", rw_status_name(error.code), error.message);
  } else {
    (void)snprintf(words, sizeof words, "transient: %s", details);
  }
  return words;
}

/* Destroys `credentials`. */
static const char *dial(rw_credentials *credentials, rw_expected_server expected) {
  const char *words = outcome(credentials, expected);
  rw_credentials_destroy(credentials);
  return words;
}

static rw_credentials *load(rw_settings settings, rw_role role) {
  rw_credentials *credentials = NULL;
  ASSERT_OK(rw_credentials_load(&settings, role, &credentials, &error));
  return credentials;
}

static rw_credentials *worker(rw_settings settings) { return load(settings, RW_ROLE_WORKER); }

static rw_credentials *from_folder(const char *folder) {
  rw_settings settings = {.launcher_job = "j"};
  rw_text_copy(settings.certs, sizeof settings.certs, folder);
  return worker(settings);
}

static rw_credentials *as(const char *path) {
  issue(path, path);
  return from_folder(path);
}

static void start(void) {
  enter_scratch_folder();
  cr_assert_eq(rw_grpc_acquire(NULL), RW_OK);
}

static void finish(void) {
  stop_server();
  /* It waits for gRPC's threads. The memory of one that is ending would be taken for a leak. */
  rw_grpc_release();
  leave_scratch_folder();
}

TestSuite(handshake, .init = start, .fini = finish, .timeout = 50);

Test(handshake, needs_no_settings) {
  serve(worker((rw_settings){0}));
  expect_part(dial(load((rw_settings){0}, RW_ROLE_CLIENT), RW_EXPECT_WORKER),
              "served a client of job \"default\" (tenant \"default\")");
}

Test(handshake, a_folder_issued_from_the_secret_reaches_those_who_hold_it) {
  serve(worker((rw_settings){.secret = SECRET, .job = "j"}));
  expect_part(dial(as("tenant/default/client"), RW_EXPECT_WORKER), "served a client of any job");
}

Test(handshake, works_with_rsa_an_intermediate_and_files_saved_on_windows) {
  issue_foreign("f", "URI:spiffe://cluster.local/ns/t/sa/x", "serverAuth,clientAuth", 2048);
  serve(from_folder("f"));
  expect_part(dial(from_folder("f"), RW_EXPECT_WORKER),
              "served a worker of any job of tenant \"t\"");
}

Test(handshake, different_secrets_say_how_to_share_one) {
  serve(worker((rw_settings){.secret = SECRET}));
  const char *words = dial(worker((rw_settings){.secret = OTHER_SECRET}), RW_EXPECT_WORKER);
  expect_part(words, "UNAUTHENTICATED: the server at 127.0.0.1:");
  expect_part(words, "different secret, or uses RANKWIRE_CERTS: set RANKWIRE_SECRET");
  expect_part(dial(worker((rw_settings){0}), RW_EXPECT_WORKER), "rankwire/secret to every host");
}

Test(handshake, a_different_authority_is_named) {
  serve(as(WORKER));
  issue_between("f", OTHER_SECRET, WORKER, 0, RW_DAY_SECONDS);
  expect_part(dial(from_folder("f"), RW_EXPECT_WORKER), "different authority than the one in /");
}

Test(handshake, a_server_of_another_job_tenant_or_role_is_refused) {
  serve(as(WORKER));
  const char *words = dial(as("tenant/t/job/k/worker"), RW_EXPECT_COORDINATOR);
  expect_part(words, "PERMISSION_DENIED");
  expect_part(words, "job \"j\" (tenant \"t\"), and this process is a worker of job \"k\"");
  expect_part(dial(as("tenant/u/job/j/worker"), RW_EXPECT_WORKER), "PERMISSION_DENIED");
  serve(as("tenant/t/job/j/client"));
  expect_part(dial(as(WORKER), RW_EXPECT_COORDINATOR), "is a client of job");
}

Test(handshake, the_coordinator_role_coordinates_and_is_no_worker) {
  serve(as("coordinator"));
  expect_part(dial(as(WORKER), RW_EXPECT_COORDINATOR), "served a worker");
  expect_part(dial(as(WORKER), RW_EXPECT_WORKER), "PERMISSION_DENIED");
}

Test(handshake, an_admin_takes_any_worker_for_a_coordinator) {
  serve(as(WORKER));
  expect_part(dial(as("admin"), RW_EXPECT_COORDINATOR), "served an admin");
  expect_part(dial(as("admin"), RW_EXPECT_WORKER), "PERMISSION_DENIED");
}

Test(handshake, a_plaintext_server_is_named) {
  serve(worker((rw_settings){.insecure = true, .job = "j"}));
  expect_part(dial(load((rw_settings){.insecure = true}, RW_ROLE_CLIENT), RW_EXPECT_WORKER),
              "served a worker of job \"j\"");
  expect_part(dial(as(WORKER), RW_EXPECT_WORKER), "does not speak TLS");
}

Test(handshake, a_caller_without_a_trusted_certificate_is_not_served) {
  serve(as(WORKER));
  expect_part(dial(worker((rw_settings){.insecure = true}), RW_EXPECT_WORKER),
              "speaks TLS, which is off here");
  /* These two accept any server, so only the server can refuse. */
  issue_between("f", OTHER_SECRET, WORKER, 0, RW_DAY_SECONDS);
  for (int with_certificate = 0; with_certificate <= 1; with_certificate++) {
    grpc_tls_credentials_options *options = grpc_tls_credentials_options_create();
    grpc_tls_certificate_verifier *verifier = grpc_tls_certificate_verifier_no_op_create();
    grpc_tls_certificate_provider *provider = grpc_tls_certificate_provider_file_watcher_create(
        "f/tls.key", "f/tls.crt", WORKER "/ca.crt", NULL, 60);
    grpc_tls_credentials_options_set_certificate_verifier(options, verifier);
    grpc_tls_credentials_options_set_check_call_host(options, false);
    grpc_tls_credentials_options_set_root_certificate_provider(options, provider);
    if (with_certificate) {
      grpc_tls_credentials_options_set_identity_certificate_provider(options, provider);
    }
    grpc_channel_credentials *untrusted = grpc_tls_credentials_create(options);
    char details[RW_ERROR_SIZE];
    cr_expect_eq(call_once(untrusted, details), GRPC_STATUS_UNAVAILABLE, "%s", details);
    grpc_channel_credentials_release(untrusted);
    grpc_tls_certificate_provider_release(provider);
    grpc_tls_certificate_verifier_release(verifier);
  }
}

static void *reset_one_connection(void *listener) {
  int connection = accept(*(int *)listener, NULL, NULL);
  setsockopt(connection, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1},
             sizeof(struct linger));
  close(connection);
  return NULL;
}

static void *demand_older_tls(void *listener) {
  static const char protocol_version_alert[] = {21, 3, 3, 0, 2, 2, 70};
  int connection = accept(*(int *)listener, NULL, NULL);
  char hello[4096];
  while (read(connection, hello, sizeof hello) > 0) {
    send(connection, protocol_version_alert, sizeof protocol_version_alert, MSG_NOSIGNAL);
  }
  close(connection);
  return NULL;
}

/* A socket, not yet listening, that takes the server's place. */
static int bind_stand_in(void) {
  int listener = socket(AF_INET, SOCK_STREAM, 0);
  struct sockaddr_in bound = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
  socklen_t size = sizeof bound;
  cr_assert(bind(listener, (struct sockaddr *)&bound, size) == 0 &&
            getsockname(listener, (struct sockaddr *)&bound, &size) == 0);
  (void)snprintf(server_address, sizeof server_address, "127.0.0.1:%d", ntohs(bound.sin_port));
  return listener;
}

Test(handshake, a_server_without_tls_1_3_is_named) {
  int listener = bind_stand_in();
  pthread_t thread;
  cr_assert_eq(listen(listener, 1), 0);
  pthread_create(&thread, NULL, demand_older_tls, &listener);
  expect_part(dial(as(WORKER), RW_EXPECT_WORKER), "refused TLS 1.3");
  pthread_join(thread, NULL);
  close(listener);
}

Test(handshake, a_refused_or_reset_connection_is_worth_another_try) {
  int listener = bind_stand_in();
  expect_part(dial(as(WORKER), RW_EXPECT_WORKER), "transient");
  pthread_t thread;
  cr_assert_eq(listen(listener, 1), 0);
  pthread_create(&thread, NULL, reset_one_connection, &listener);
  expect_part(dial(as(WORKER), RW_EXPECT_WORKER), "transient");
  pthread_join(thread, NULL);
  close(listener);
}

/* Until gRPC's watcher has seen a change. The suite's timeout bounds it. */
static const char *first_outcome_without(const rw_credentials *credentials, const char *part) {
  const char *words = NULL;
  while (strstr(words = outcome(credentials, RW_EXPECT_WORKER), part) != NULL) {
    usleep(50000);
  }
  return words;
}

Test(handshake, a_renewal_is_picked_up_even_from_another_directory_and_no_call_fails) {
  issue("f", WORKER);
  rw_credentials *credentials = from_folder("f");
  serve(from_folder("f"));
  cr_assert_eq(chdir("f"), 0);
  issue(".", "tenant/t/worker");
  expect_part(first_outcome_without(credentials, "served a worker of job"),
              "served a worker of any");
  rw_credentials_destroy(credentials);
}

Test(handshake, a_server_whose_certificate_has_expired_is_named) {
  issue("f", WORKER);
  serve(from_folder("f"));
  rw_credentials *credentials = as(WORKER);
  issue_between("f", SECRET, WORKER, -100, -10);
  expect_part(first_outcome_without(credentials, "served"),
              "has expired: check both hosts' clocks");
  rw_credentials_destroy(credentials);
}

Test(handshake, a_caller_whose_certificate_has_expired_is_told) {
  issue("f", WORKER);
  serve(as(WORKER));
  rw_credentials *credentials = from_folder("f");
  issue_between("f", SECRET, WORKER, -100, -10);
  expect_part(first_outcome_without(credentials, "served"), "f/tls.crt expired on");
  rw_credentials_destroy(credentials);
}

static void expect_job(rw_settings settings, const char *job) {
  rw_credentials *credentials = worker(settings);
  cr_expect_str_eq(rw_credentials_self(credentials)->job, job);
  rw_credentials_destroy(credentials);
}

Test(handshake, the_job_is_the_settings_then_the_certificates_then_the_launchers) {
  issue("one", WORKER);
  issue("any", "tenant/t/worker");
  expect_job((rw_settings){.certs = "any", .job = "set", .launcher_job = "launched"}, "set");
  expect_job((rw_settings){.certs = "one", .launcher_job = "launched"}, "j");
  expect_job((rw_settings){.certs = "any", .launcher_job = "launched"}, "launched");
  expect_job((rw_settings){.certs = "any"}, "default");
  rw_credentials *credentials = NULL;
  rw_error error;
  cr_expect_eq(rw_credentials_load(&(rw_settings){.certs = "one", .job = "set"}, RW_ROLE_WORKER,
                                   &credentials, &error),
               RW_PERMISSION_DENIED);
  expect_part(error.message, "the job is \"set\", but the certificate in");
}
