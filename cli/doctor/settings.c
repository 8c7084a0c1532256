/* Checks the variables, the worker's place in the job, and the address that it would listen at. */
#include <stdlib.h>
#include <string.h>

#include "cli/doctor/report.h"
#include "cli/job_view.h"
#include "common/base/text.h"
#include "common/config/unknown_variables.h"
#include "common/net/host.h"

/* The failure's message starts with the name of its setting. False if that is no variable. */
static bool unset_bad_variable(rw_report *report, const rw_error *failure) {
  char name[sizeof failure->message];
  rw_text_copy(name, strcspn(failure->message, " :") + 1, failure->message);
  if (strchr(name, '_') == NULL || getenv(name) == NULL || unsetenv(name) != 0) {
    return false;
  }
  report->bad_credentials_variable |=
      strcmp(name, "RANKWIRE_SECRET") == 0 || strcmp(name, "RANKWIRE_CERTS") == 0;
  rw_report_add(report, RW_PROBLEM, "%s", failure->message);
  return true;
}

static void report_place(rw_report *report) {
  const rw_placement *place = &report->placement;
  if (place->local_rank == RW_NO_RANK) {
    rw_report_add(report, RW_FINE, "rank %d of %d", place->rank, place->world_size);
  } else {
    rw_report_add(report, RW_FINE, "rank %d of %d, local rank %d", place->rank, place->world_size,
                  place->local_rank);
  }
}

static void report_unknown_variable(void *report, const char *name, const char *message) {
  (void)name;
  rw_report_add(report, RW_WARNING, "%s", message);
}

rw_status rw_check_settings(rw_report *report, rw_error *error) {
  rw_unknown_variables_find(report_unknown_variable, report);
  rw_status found =
      rw_job_view_find(&report->options, &report->coordinators, &report->coordinator_given, error);
  report->coordinators.count *= found == RW_OK;
  while (rw_settings_resolve(&report->options, &report->settings, error) != RW_OK) {
    if (!unset_bad_variable(report, error)) {
      return error->code;
    }
  }
  report->placed = rw_placement_resolve(&report->options, &report->placement, error) == RW_OK;
  if (!report->placed) {
    rw_report_add(report, RW_PROBLEM, "%s", error->message);
    return RW_OK;
  }
  report_place(report);
  /* A worker also learns the address from other launchers' variables. */
  if (report->placement.discovery != RW_DISCOVER_ALONE) {
    report->coordinators = report->placement.coordinators;
    report->coordinator_given = true;
  }
  return RW_OK;
}

rw_master_request rw_report_master(const rw_report *report) {
  return (rw_master_request){&report->coordinator, report->settings.ifname,
                             report->placed && report->placement.spans_hosts,
                             report->settings.insecure};
}

void rw_check_address(rw_report *report) {
  const rw_settings *settings = &report->settings;
  bool resolved = report->coordinator_address.port != 0;
  rw_master_request master = rw_report_master(report);
  rw_host_request request = {
      &settings->listen, &settings->advertise, settings->ifname,
      resolved && !rw_master_is_stand_in(&master) ? &report->coordinator : NULL};
  rw_host_choice choice;
  rw_error error;
  if (rw_host_choose(&request, &choice, &error) != RW_OK) {
    rw_report_add(report, RW_PROBLEM, "%s", error.message);
    return;
  }
  if (strcmp(choice.listen.ip, choice.advertise.ip) == 0) {
    rw_report_add(report, RW_FINE, "%s, because %s", choice.advertise.ip, choice.reason);
  } else {
    rw_report_add(report, RW_FINE, "%s, because %s; a worker listens at %s", choice.advertise.ip,
                  choice.reason, choice.listen.ip);
  }
  if (resolved && rw_address_is_loopback(&choice.advertise) &&
      !rw_address_is_loopback(&report->coordinator_address)) {
    rw_report_add(report, RW_WARNING,
                  "other hosts cannot reach a loopback address, and the coordinator is at %s: set "
                  "RANKWIRE_IFNAME or RANKWIRE_ADVERTISE",
                  report->coordinator_address.ip);
  }
}
