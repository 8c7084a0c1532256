/* Addresses, node lists and text, which are each given the whole input; and settings, for which
 * its lines are the environment. Nothing here resolves a name or opens a socket. */
#include "common/config/settings.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/text.h"
#include "common/config/job_and_tenant_names.h"
#include "common/config/launcher_variables.h"
#include "common/membership/worker_table.h"
#include "tests/fuzz/support.h"

enum { MAX_VARIABLES = 32 };

static bool same_endpoint(const rw_endpoint *a, const rw_endpoint *b) {
  return strcmp(a->host, b->host) == 0 && a->port == b->port;
}

static void require_survives_formatting(const rw_endpoint *endpoint) {
  if (endpoint->host[0] != '\0') {
    rw_address_text text = rw_endpoint_format(endpoint);
    rw_endpoint again;
    REQUIRE(fuzz_is_printable(text.text) && strpbrk(text.text, " /@%,") == NULL);
    REQUIRE(rw_endpoint_parse("X", text.text, RW_PORT_OPTIONAL, &again, NULL) == RW_OK);
    REQUIRE(same_endpoint(endpoint, &again));
  }
}

static void check_endpoint(const char *text) {
  rw_endpoint loose = {0};
  rw_endpoint strict = {0};
  rw_error error;
  if (rw_endpoint_parse("X", text, RW_PORT_OPTIONAL, &loose, &error) == RW_OK) {
    REQUIRE(loose.host[0] != '\0' && strstr(text, loose.host) != NULL);
    require_survives_formatting(&loose);
  } else {
    fuzz_require_error(&error, RW_INVALID_ARGUMENT);
    REQUIRE(same_endpoint(&loose, &strict));
  }
  bool has_port = rw_endpoint_parse("X", text, RW_PORT_REQUIRED, &strict, NULL) == RW_OK;
  REQUIRE(has_port == (loose.port != 0) && (!has_port || same_endpoint(&loose, &strict)));
}

static void check_ip(upb_StringView input) {
  rw_address address;
  if (!rw_address_from_ip(input.data, input.size, 7, &address)) {
    return;
  }
  rw_address again;
  REQUIRE(rw_address_from_ip(address.ip, strlen(address.ip), 7, &again));
  REQUIRE(strcmp(again.ip, address.ip) == 0);
  struct sockaddr_storage storage;
  (void)rw_address_to_socket(&address, &storage);
  REQUIRE(rw_address_from_socket((struct sockaddr *)&storage, &again));
  REQUIRE(strcmp(again.ip, address.ip) == 0 && again.port == 7);
  rw_endpoint endpoint;
  rw_address_text text = rw_address_format(&address);
  REQUIRE(rw_endpoint_parse("X", text.text, RW_PORT_REQUIRED, &endpoint, NULL) == RW_OK);
  REQUIRE(strcmp(endpoint.host, address.ip) == 0 && endpoint.port == 7);
}

static void check_node_list(const char *text) {
  rw_value list = rw_value_of("X", text);
  char host[RW_MAX_NAME + 1];
  rw_error error;
  if (rw_slurm_first_node(list, host, &error) != RW_OK) {
    fuzz_require_error(&error, RW_INVALID_ARGUMENT);
    return;
  }
  REQUIRE(host[0] != '\0' && strpbrk(host, "[],") == NULL);
  char *longer = NULL;
  char again[RW_MAX_NAME + 1];
  REQUIRE(asprintf(&longer, "%.*s,other[1-2]", (int)list.size, list.text) > 0);
  REQUIRE(rw_slurm_first_node((rw_value){"X", longer, strlen(longer)}, again, NULL) == RW_OK);
  REQUIRE(strcmp(again, host) == 0);
  free(longer);
}

static void check_cleaning(const char *text, size_t small) {
  size_t ample = (4 * strlen(text)) + 1;
  char *clean = gpr_malloc(ample);
  char *cut = gpr_malloc(small);
  rw_text_clean(clean, ample, text);
  rw_text_clean(cut, small, text);
  REQUIRE(fuzz_is_printable(clean) && fuzz_is_printable(cut));
  REQUIRE((strcmp(clean, text) == 0) == fuzz_is_printable(text) && strlen(clean) >= strlen(text));
  REQUIRE(strncmp(cut, clean, strlen(cut)) == 0);
  REQUIRE(strlen(clean) < small ? strlen(cut) == strlen(clean) : strlen(cut) + 4 >= small);
  bool is_name = text[0] != '\0' && strlen(text) <= RW_MAX_NAME && fuzz_is_printable(text);
  REQUIRE((rw_name_check_string("worker", text, NULL) == RW_OK) == is_name);
  free(cut);
  free(clean);
}

static bool check_settings(void) {
  rw_settings settings;
  rw_error error;
  if (rw_settings_resolve(NULL, &settings, &error) != RW_OK) {
    fuzz_require_error(&error, RW_INVALID_ARGUMENT);
    return false;
  }
  REQUIRE(settings.job[0] == '\0' || rw_scope_check("job", settings.job, NULL) == RW_OK);
  REQUIRE(settings.launcher_job[0] == '\0' ||
          rw_scope_check("job", settings.launcher_job, NULL) == RW_OK);
  REQUIRE(settings.secret[0] == '\0' || strlen(settings.secret) >= RW_MIN_SECRET);
  REQUIRE(settings.threads > 0 && settings.connections > 0 && settings.connect_retries >= 0);
  REQUIRE(settings.heartbeat_timeout >= RW_SECOND / 10 &&
          settings.heartbeat_timeout <= 86400 * RW_SECOND);
  REQUIRE(settings.join_timeout >= 0 && settings.connect_timeout >= 0 &&
          settings.call_timeout >= 0 && settings.close_wait >= 0 && settings.stall_timeout >= 0);
  REQUIRE(settings.max_client_payload <= RW_GIB && settings.max_value <= 512 * RW_MIB);
  require_survives_formatting(&settings.listen);
  require_survives_formatting(&settings.advertise);
  return true;
}

static bool check_placement(void) {
  rw_placement place;
  rw_error error;
  if (rw_placement_resolve(NULL, &place, &error) != RW_OK) {
    fuzz_require_error(&error, RW_INVALID_ARGUMENT);
    return false;
  }
  REQUIRE(place.world_size >= 1 && place.world_size <= RW_MAX_WORLD);
  REQUIRE(place.rank >= 0 && place.rank < place.world_size && place.local_rank >= RW_NO_RANK);
  REQUIRE(place.name[0] != '\0' && fuzz_is_printable(place.name));
  REQUIRE(place.launch.id[0] == '\0' || rw_scope_check("launch", place.launch.id, NULL) == RW_OK);
  REQUIRE(place.discovery == RW_DISCOVER_ALONE ? place.world_size == 1
                                               : place.coordinators.each[0].host[0] != '\0');
  for (size_t i = 0; i < place.coordinators.count; i++) {
    require_survives_formatting(&place.coordinators.each[i]);
  }
  return true;
}

/* Cuts `text` up in place. setenv would keep every value for ever. */
static bool check_environment(char *text) {
  char *variables[MAX_VARIABLES + 1] = {NULL};
  /* No entry may be empty: glibc's getenv reads two bytes of each. */
  char *rest = NULL;
  variables[0] = strtok_r(text, "\n", &rest);
  for (size_t i = 1; i < MAX_VARIABLES && variables[i - 1] != NULL; i++) {
    variables[i] = strtok_r(NULL, "\n", &rest);
  }
  char **original = environ;
  environ = variables;
  bool taken = check_settings();
  taken &= check_placement();
  environ = original;
  REQUIRE(rw_log_set_level("error", NULL) == RW_OK);
  return taken;
}

bool fuzz_one(upb_StringView input) {
  char *text = fuzz_string(input);
  check_endpoint(text);
  check_ip(input);
  check_node_list(text);
  check_cleaning(text, 1 + (input.size % 23));
  bool taken = check_environment(text);
  free(text);
  return taken;
}
