/* Settings from options, variables and defaults, and the errors for bad values. */
#include "common/config/settings.h"

#include <stdio.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "tests/common/config/environment.h"

#define SECRET "0123456789abcdef0123456789abcdef"

static rw_settings resolve(const char *environment, const rw_options *options) {
  set_environment(environment);
  rw_settings settings;
  rw_error error;
  cr_assert_eq(rw_settings_resolve(options, &settings, &error), RW_OK, "%s", error.message);
  return settings;
}

static const char *error_of(const char *environment, const rw_options *options) {
  static rw_error error;
  set_environment(environment);
  rw_settings settings;
  cr_assert_eq(rw_settings_resolve(options, &settings, &error), RW_INVALID_ARGUMENT, "%s",
               environment);
  return error.message;
}

Test(settings, the_defaults_are_those_documented) {
  rw_settings s = resolve("RANKWIRE_JOB=;RANKWIRE_SECRET= ;RANKWIRE_LOG=;RANKWIRE_LISTEN=", NULL);
  cr_expect(s.threads == 16 && s.connections == 1 && s.connect_retries == 5);
  cr_expect(s.join_timeout == 900 * RW_SECOND && s.connect_timeout == 10 * RW_SECOND);
  cr_expect(s.call_timeout == 500 * RW_SECOND && s.close_wait == RW_SECOND);
  cr_expect(s.heartbeat_timeout == 5 * RW_SECOND && s.queue_bytes == 32 * RW_MIB);
  cr_expect(s.max_payload == 16 * RW_GIB && s.max_client_payload == 64 * RW_MIB);
  cr_expect(!s.insecure && !s.grpc_only && !s.job[0] && !s.secret[0] && !s.listen.host[0]);
}

Test(settings, an_integer_comes_from_its_variable_unless_the_option_is_set) {
  rw_options options = RW_OPTIONS_INIT;
  cr_expect_eq(resolve("RANKWIRE_MAX_VALUE= 100", &options).max_value, 100);
  expect_part(error_of("RANKWIRE_MAX_VALUE=0", &options), "RANKWIRE_MAX_VALUE is \"0\"");
  options.max_value = 7;
  cr_expect_eq(resolve("RANKWIRE_MAX_VALUE=junk", &options).max_value, 7);
}

Test(settings, variables_are_trimmed) {
  rw_settings s =
      resolve("RANKWIRE_JOB= train\r;RANKWIRE_SECRET=\xef\xbb\xbf" SECRET
              "\r\n;RANKWIRE_TRANSPORT=GRPC ;"
              "RANKWIRE_HEARTBEAT_TIMEOUT= 0.5\r;RANKWIRE_LOG=debug\r;RANKWIRE_IFNAME=ib0 ;"
              "RANKWIRE_ADVERTISE= a:1\n",
              NULL);
  cr_expect_str_eq(s.job, "train");
  cr_expect_str_eq(s.secret, SECRET);
  cr_expect_str_eq(s.ifname, "ib0");
  cr_expect_str_eq(s.advertise.host, "a");
  cr_expect(s.grpc_only && s.heartbeat_timeout == RW_SECOND / 2 && rw_log_enabled(RW_LOG_DEBUG));
}

Test(settings, an_option_wins_over_a_variable_which_wins_over_the_launcher) {
  rw_options options = RW_OPTIONS_INIT;
  cr_expect_eq(resolve("PADDLE_WORKER_ENDPOINT=a:1", &options).listen.port, 1);
  cr_expect_eq(resolve("PADDLE_WORKER_ENDPOINT=a:1;RANKWIRE_IFNAME=ib0", &options).listen.port, 0);
  cr_expect_eq(resolve("PADDLE_WORKER_ENDPOINT=a:1;RANKWIRE_LISTEN=a:2", &options).listen.port, 2);
  options.listen = "a:3";
  options.heartbeat_timeout = 2;
  options.connect_retries = 0;
  options.call_timeout = RW_NO_TIMEOUT;
  rw_settings s = resolve("RANKWIRE_LISTEN=a:2;RANKWIRE_HEARTBEAT_TIMEOUT=junk", &options);
  cr_expect(s.listen.port == 3 && s.heartbeat_timeout == 2 * RW_SECOND);
  cr_expect(s.connect_retries == 0 && s.call_timeout == RW_NEVER);
}

Test(settings, one_source_of_credentials_wins) {
  const char *all = "RANKWIRE_INSECURE=1;RANKWIRE_CERTS=/c;RANKWIRE_SECRET=x" SECRET;
  rw_options options = RW_OPTIONS_INIT;
  rw_settings s = resolve(all, &options);
  cr_expect(s.insecure && !s.certs[0] && !s.secret[0]);
  s = resolve("RANKWIRE_INSECURE=0;RANKWIRE_CERTS=/c;RANKWIRE_SECRET=" SECRET, &options);
  cr_expect(!s.insecure && strcmp(s.certs, "/c") == 0 && !s.secret[0]);
  options.secret = SECRET;
  s = resolve(all, &options);
  cr_expect(!s.insecure && !s.certs[0] && strcmp(s.secret, SECRET) == 0);
  options.insecure = true;
  expect_part(error_of("", &options), "give only one");
}

Test(settings, trust_domains_are_whole_names_and_the_option_replaces_the_variable) {
  const char *variable = "RANKWIRE_TRUST_DOMAINS= a.org , b.org,\r\n";
  rw_options options = RW_OPTIONS_INIT;
  cr_expect_eq(resolve("", &options).trust_domains.count, 0);
  rw_trust_domains listed = resolve(variable, &options).trust_domains;
  cr_expect_eq(listed.count, 2);
  cr_expect(rw_trust_domains_contain(&listed, "a.org") &&
            rw_trust_domains_contain(&listed, "b.org"));
  cr_expect_not(rw_trust_domains_contain(&listed, "a") ||
                rw_trust_domains_contain(&listed, "x.a.org"));
  options.trust_domains = "c.org";
  listed = resolve(variable, &options).trust_domains;
  cr_expect(listed.count == 1 && rw_trust_domains_contain(&listed, "c.org"));
}

Test(settings, a_bad_variable_names_itself_its_value_and_what_is_expected) {
  static const char *const cases[][3] = {
      {"RANKWIRE_JOB", "my job", "letters, digits"},
      {"RANKWIRE_JOB", "..", "letters, digits"},
      {"RANKWIRE_LISTEN", "a:b", "host:port"},
      {"RANKWIRE_ADVERTISE", "[::1", "host:port"},
      {"RANKWIRE_IFNAME", "0123456789abcdef", "at most 15"},
      {"RANKWIRE_TRANSPORT", "rdma", "auto or grpc"},
      {"RANKWIRE_INSECURE", "false", "use 1"},
      {"RANKWIRE_TRUST_DOMAINS", "a.org,spiffe://b.org", "without spiffe://"},
      {"RANKWIRE_TRUST_DOMAINS", "*", "by name"},
      {"RANKWIRE_TRUST_DOMAINS", "a,b,c,d,e,f,g,h,i,j,k,l,m,n,o,p,q", "at most 16"},
      {"RANKWIRE_LOG", "loud", "warning"},
      {"RANKWIRE_HEARTBEAT_TIMEOUT", "5s", "seconds from 0.1"},
      {"RANKWIRE_HEARTBEAT_TIMEOUT", "0.01", "seconds from 0.1"},
      {"RANKWIRE_HEARTBEAT_TIMEOUT", "nan", "seconds from 0.1"},
      {"RANKWIRE_HEARTBEAT_TIMEOUT", "inf", "seconds from 0.1"},
  };
  for (size_t i = 0; i < RW_COUNT(cases); i++) {
    char assignment[128];
    (void)snprintf(assignment, sizeof assignment, "%s=%s", cases[i][0], cases[i][1]);
    for (size_t part = 0; part < 3; part++) {
      expect_part(error_of(assignment, NULL), cases[i][part]);
    }
  }
}

Test(settings, a_secret_of_two_lines_is_the_same_with_crlf) {
  rw_settings s = resolve("RANKWIRE_SECRET=" SECRET "\r\n" SECRET "\r\n", NULL);
  cr_expect_str_eq(s.secret, SECRET "\n" SECRET);
}

Test(settings, carriage_returns_count_towards_neither_limit_of_a_secret) {
  expect_part(error_of("RANKWIRE_SECRET=0123456789abcde\r\n0123456789abcde", NULL),
              "RANKWIRE_SECRET has 31 characters");

  char longest[RW_MAX_SECRET + 2] = "a\r\n";
  memset(longest + 3, 'b', RW_MAX_SECRET - 2);
  rw_options options = RW_OPTIONS_INIT;
  options.secret = longest;
  rw_settings s = resolve("", &options);
  cr_expect_eq(strlen(s.secret), RW_MAX_SECRET);
  longest[1] = 'a';
  expect_part(error_of("", &options), "has 1025 characters");
}

Test(settings, a_short_secret_is_refused_without_being_shown) {
  const char *message = error_of("RANKWIRE_SECRET=hunter2", NULL);
  expect_part(message, "RANKWIRE_SECRET has 7 characters");
  cr_expect_null(strstr(message, "hunter2"));
}

#define EXPECT_INVALID(field, value)                    \
  do {                                                  \
    rw_options options = RW_OPTIONS_INIT;               \
    options.field = (value);                            \
    expect_part(error_of("", &options), #field " is "); \
  } while (0)

Test(settings, an_option_out_of_range_is_named) {
  EXPECT_INVALID(threads, -1);
  EXPECT_INVALID(connections, 65);
  EXPECT_INVALID(connect_retries, -2);
  EXPECT_INVALID(join_timeout, -1);
  EXPECT_INVALID(call_timeout, NAN);
  EXPECT_INVALID(heartbeat_timeout, RW_NO_TIMEOUT);
  EXPECT_INVALID(max_client_payload, RW_GIB + 1);
  EXPECT_INVALID(max_payload, UINT64_MAX);
  EXPECT_INVALID(size, 0);
  EXPECT_INVALID(size, sizeof options + 8);
}

Test(settings, options_from_an_older_header_get_the_defaults_of_newer_fields) {
  rw_options options = RW_OPTIONS_INIT;
  options.threads = 3;
  options.queue_bytes = 1;
  options.size = offsetof(rw_options, queue_bytes);
  rw_settings s = resolve("", &options);
  cr_expect(s.threads == 3 && s.queue_bytes == 32 * RW_MIB);
}

Test(settings, eviction_comes_from_either_source_and_a_worker_needs_a_stall_timeout_for_it) {
  rw_settings s = resolve("RANKWIRE_STALL_TIMEOUT=1.5;RANKWIRE_EVICT_STALLED=1", NULL);
  cr_expect(s.evict_stalled && s.stall_timeout == 1500 * RW_MILLISECOND);
  rw_placement placement;
  rw_error error;
  cr_expect_eq(rw_placement_resolve(NULL, &placement, &error), RW_OK);
  cr_expect(strstr(error_of("RANKWIRE_EVICT_STALLED=yes", NULL), "from 0 to 1") != NULL);

  cr_expect(resolve("RANKWIRE_EVICT_STALLED=1", NULL).evict_stalled);
  cr_expect_eq(rw_placement_resolve(NULL, &placement, &error), RW_INVALID_ARGUMENT);
  cr_expect(strstr(error.message, "RANKWIRE_EVICT_STALLED is set, and there is no stall") != NULL);

  rw_options options = RW_OPTIONS_INIT;
  options.evict_stalled = true;
  options.stall_timeout = RW_NO_TIMEOUT;
  cr_expect(resolve("RANKWIRE_STALL_TIMEOUT=3", &options).evict_stalled);
  cr_expect_eq(rw_placement_resolve(&options, &placement, &error), RW_INVALID_ARGUMENT);
  options.size = offsetof(rw_options, evict_stalled);
  cr_expect(!resolve("", &options).evict_stalled);
}
