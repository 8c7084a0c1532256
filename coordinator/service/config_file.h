/* The configuration file of `rankwire coordinator`. docs/deployment.md describes it. */
#pragma once

#include "coordinator/service/coordinator.h"

enum { RW_MAX_CONFIG_SIZE = 1 << 20, RW_MAX_CONFIG_LINE = 1024 };

typedef struct rw_config {
  rw_tenancy tenancy;
  char trust_domains[RW_MAX_CONFIG_LINE + 1]; /* for the option of that name */
} rw_config;

/* A pure function of `text`, which need not be terminated; none gives the defaults. `file` is for
 * messages. On success, free `config->tenancy.tenants`. */
RW_MUST_USE rw_status rw_config_parse(const char *file, const char *text, size_t size,
                                      rw_config *config, rw_error *error);
