/* The variables, the place in the job that they give, and the address that follows from them. */
#include <stdlib.h>
#include <string.h>

#include "cli/doctor/report.h"
#include "cli/job_view.h"
#include "common/base/text.h"
#include "common/net/host.h"

/* A refusal starts with the name of its setting. False if that is no variable. */
static bool set_aside(rw_diagnosis *diagnosis, const rw_error *refusal) {
  char name[sizeof refusal->message];
  rw_text_copy(name, strcspn(refusal->message, " :") + 1, refusal->message);
  if (strchr(name, '_') == NULL || getenv(name) == NULL || unsetenv(name) != 0) {
    return false;
  }
  diagnosis->trust_refused |=
      strcmp(name, "RANKWIRE_SECRET") == 0 || strcmp(name, "RANKWIRE_CERTS") == 0;
  rw_report(diagnosis, RW_PROBLEM, "%s", refusal->message);
  return true;
}

static void report_place(rw_diagnosis *diagnosis) {
  const rw_placement *place = &diagnosis->placement;
  if (place->local_rank == RW_NO_RANK) {
    rw_report(diagnosis, RW_FINE, "rank %d of %d", place->rank, place->world_size);
  } else {
    rw_report(diagnosis, RW_FINE, "rank %d of %d, local rank %d", place->rank, place->world_size,
              place->local_rank);
  }
}

rw_status rw_check_settings(rw_diagnosis *diagnosis, rw_error *error) {
  rw_status found = rw_job_view_find(&diagnosis->options, &diagnosis->coordinators,
                                     &diagnosis->coordinator_given, error);
  diagnosis->coordinators.count *= found == RW_OK;
  while (rw_settings_resolve(&diagnosis->options, &diagnosis->settings, error) != RW_OK) {
    if (!set_aside(diagnosis, error)) {
      return error->code;
    }
  }
  diagnosis->placed =
      rw_placement_resolve(&diagnosis->options, &diagnosis->placement, error) == RW_OK;
  if (!diagnosis->placed) {
    rw_report(diagnosis, RW_PROBLEM, "%s", error->message);
    return RW_OK;
  }
  report_place(diagnosis);
  /* A worker also learns the address from other launchers' variables. */
  if (diagnosis->placement.discovery != RW_DISCOVER_ALONE) {
    diagnosis->coordinators = diagnosis->placement.coordinators;
    diagnosis->coordinator_given = true;
  }
  return RW_OK;
}

void rw_check_address(rw_diagnosis *diagnosis) {
  const rw_settings *settings = &diagnosis->settings;
  bool resolved = diagnosis->coordinator_address.port != 0;
  rw_host_request request = {&settings->listen, &settings->advertise, settings->ifname,
                             resolved ? &diagnosis->coordinator : NULL};
  rw_host_choice choice;
  rw_error error;
  if (rw_host_choose(&request, &choice, &error) != RW_OK) {
    rw_report(diagnosis, RW_PROBLEM, "%s", error.message);
    return;
  }
  if (strcmp(choice.listen.ip, choice.advertise.ip) == 0) {
    rw_report(diagnosis, RW_FINE, "%s, because %s", choice.advertise.ip, choice.reason);
  } else {
    rw_report(diagnosis, RW_FINE, "%s, because %s; a worker listens at %s", choice.advertise.ip,
              choice.reason, choice.listen.ip);
  }
  if (resolved && rw_address_is_loopback(&choice.advertise) &&
      !rw_address_is_loopback(&diagnosis->coordinator_address)) {
    rw_report(diagnosis, RW_WARNING,
              "other hosts cannot reach a loopback address, and the coordinator is at %s: set "
              "RANKWIRE_IFNAME or RANKWIRE_ADVERTISE",
              diagnosis->coordinator_address.ip);
  }
}
