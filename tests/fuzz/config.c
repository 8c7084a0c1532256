/* The configuration file of `rankwire coordinator`. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "common/config/job_and_tenant_names.h"
#include "coordinator/service/config_file.h"
#include "tests/fuzz/support.h"

static void require_valid(const rw_tenancy *tenancy) {
  REQUIRE(tenancy->connections >= 0 && tenancy->keep_ended > 0);
  for (size_t i = 0; i <= tenancy->tenant_count; i++) {
    const rw_quotas *quotas = i == 0 ? &tenancy->defaults : &tenancy->tenants[i - 1].quotas;
    for (size_t quota = 0; quota < RW_QUOTAS; quota++) {
      REQUIRE(quotas->limits[quota] > 0 && quotas->limits[quota] <= INT64_MAX);
    }
  }
  for (size_t i = 0; i < tenancy->tenant_count; i++) {
    REQUIRE(rw_scope_check("tenant", tenancy->tenants[i].name, NULL) == RW_OK);
  }
}

static rw_status parse(const char *text, size_t size, rw_tenancy *tenancy, rw_error *error) {
  rw_config config = {0};
  rw_trust_domains domains;
  rw_status status = rw_config_parse("file", text, size, &config, error);
  REQUIRE(rw_trust_domains_parse(rw_value_of("", config.trust_domains), &domains, NULL) == RW_OK);
  *tenancy = config.tenancy;
  return status;
}

/* Takes over `text`. */
static void require_same_quotas(const rw_tenancy *first, char *text, size_t size,
                                rw_tenancy *second) {
  REQUIRE(parse(text, size, second, NULL) == RW_OK);
  REQUIRE(memcmp(&first->defaults, &second->defaults, sizeof(rw_quotas)) == 0);
  REQUIRE(first->tenant_count == second->tenant_count);
  for (size_t i = 0; i < first->tenant_count; i++) {
    REQUIRE(strcmp(first->tenants[i].name, second->tenants[i].name) == 0);
    REQUIRE(memcmp(&first->tenants[i].quotas, &second->tenants[i].quotas, sizeof(rw_quotas)) == 0);
  }
  free(second->tenants);
  free(text);
}

static void write_quotas(FILE *out, const rw_quotas *quotas) {
  for (rw_quota quota = RW_QUOTA_JOBS; quota < RW_QUOTAS; quota++) {
    (void)fprintf(out, "%s = %" PRIu64 "\n", rw_quota_name(quota), quotas->limits[quota]);
  }
}

/* With the defaults last, since the order of the sections must not matter. */
static void require_same_when_written_again(const rw_tenancy *tenancy) {
  char *text = NULL;
  size_t size = 0;
  FILE *out = open_memstream(&text, &size);
  for (size_t i = 0; i < tenancy->tenant_count; i++) {
    (void)fprintf(out, "[tenant %s]\n", tenancy->tenants[i].name);
    write_quotas(out, &tenancy->tenants[i].quotas);
  }
  (void)fputs("[defaults]\n", out);
  write_quotas(out, &tenancy->defaults);
  (void)fclose(out);
  require_same_quotas(tenancy, text, size, &(rw_tenancy){0});
}

/* CRLF, blank lines, comments, and a byte-order mark. */
static void require_same_when_saved_untidily(const rw_tenancy *tenancy, upb_StringView input) {
  static const char start[] = "\xef\xbb\xbf# Saved by an editor.\r\n";
  static const char line_end[] = "\r\n \t\r\n; jobs = 1\r\n";
  char *text = gpr_malloc(sizeof start + (input.size * sizeof line_end));
  char *end = stpcpy(text, start);
  for (size_t i = 0; i < input.size; i++) {
    end = input.data[i] == '\n' ? stpcpy(end, line_end) : mempcpy(end, input.data + i, 1);
  }
  rw_tenancy again;
  require_same_quotas(tenancy, text, (size_t)(end - text), &again);
  REQUIRE(again.connections == tenancy->connections && again.keep_ended == tenancy->keep_ended);
}

/* The line that an error names is the first at fault, so those before it are a valid file. */
static void require_line_named(const rw_error *error, upb_StringView input) {
  static const char start[] = "file, line ";
  REQUIRE(strncmp(error->message, start, strlen(start)) == 0);
  size_t size = 0;
  for (long line = strtol(error->message + strlen(start), NULL, 10); line > 1; size++) {
    REQUIRE(size + 1 < input.size);
    line -= input.data[size] == '\n' || (input.data[size] == '\r' && input.data[size + 1] != '\n');
  }
  rw_tenancy before;
  REQUIRE(parse(input.data, size, &before, NULL) == RW_OK);
  free(before.tenants);
}

bool fuzz_one(upb_StringView input) {
  /* What is made of it below must stay within the limit of a file. */
  input = fuzz_take(&input, RW_MAX_CONFIG_SIZE / 64);
  rw_tenancy tenancy = {0};
  rw_error error;
  if (parse(input.data, input.size, &tenancy, &error) != RW_OK) {
    fuzz_require_error(&error, RW_INVALID_ARGUMENT);
    REQUIRE(tenancy.tenants == NULL);
    require_line_named(&error, input);
    return false;
  }
  require_valid(&tenancy);
  require_same_when_written_again(&tenancy);
  require_same_when_saved_untidily(&tenancy, input);
  free(tenancy.tenants);
  return true;
}
