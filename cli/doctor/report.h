/* The checks of `rankwire doctor`, and the report in which they collect what they find. */
#pragma once

#include "common/base/error.h"
#include "common/config/settings.h"
#include "common/net/host.h"

typedef enum rw_severity { RW_FINE, RW_INFO, RW_WARNING, RW_PROBLEM, RW_SEVERITIES } rw_severity;

/* Checks run in child processes, one at a time, with this in shared memory. So a check must store
 * no pointer in it. */
typedef struct rw_report {
  const char *topic; /* of the check that is running */
  int counts[RW_SEVERITIES];

  rw_options options;
  rw_settings settings;
  bool bad_credentials_variable;
  rw_placement placement;
  bool placed;
  bool has_credentials; /* they load, and loading them makes no file */

  rw_endpoints coordinators;      /* none if their setting was bad */
  rw_endpoint coordinator;        /* the first whose name has resolved */
  bool coordinator_given;         /* or else it is the local default */
  rw_address coordinator_address; /* with port 0 unless the name has resolved */

  bool has_gpu;
} rw_report;

/* Prints one line of the report, cleaned by rw_text_clean. A warning or a problem has a remedy. */
RW_PRINTF(3) void rw_report_add(rw_report *report, rw_severity severity, const char *format, ...);

/* Runs first, in the parent. It fails only for a bad flag. A bad variable is reported and unset. */
RW_MUST_USE rw_status rw_check_settings(rw_report *report, rw_error *error);

/* Each needs those above it to have run. */
void rw_check_credentials(rw_report *report);
void rw_check_coordinator_name(rw_report *report);
void rw_check_address(rw_report *report);
void rw_check_coordinator(rw_report *report);
void rw_check_cuda(rw_report *report);
void rw_check_nccl(rw_report *report);

/* What a worker would ask about the coordinator's address. */
rw_master_request rw_report_master(const rw_report *report);
