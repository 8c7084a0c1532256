/* Checks whether the coordinator answers, and if not, at which step it fails. */
#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "cli/doctor/report.h"
#include "cli/job_view.h"
#include "common/net/host.h"
#include "coordinator/client/status.h"

/* How long the other side has for each step. */
enum { PROBE_SECONDS = 3 };

/* Returns 0 if something accepts a connection, or else an errno, which gRPC keeps to itself. */
static int probe_tcp(const rw_address *address) {
  struct sockaddr_storage storage;
  socklen_t size = rw_address_to_socket(address, &storage);
  int connection = socket(storage.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (connection < 0) {
    return errno;
  }
  struct timeval limit = {.tv_sec = PROBE_SECONDS};
  int cause = 0;
  if (setsockopt(connection, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit) != 0 ||
      connect(connection, (struct sockaddr *)&storage, size) != 0) {
    cause = errno == EINPROGRESS ? ETIMEDOUT : errno;
  }
  close(connection);
  return cause;
}

/* A stranger at the default port is only a warning, since `rankwire run` then takes another. */
static rw_severity fault(const rw_report *report) {
  return report->coordinator_given ? RW_PROBLEM : RW_WARNING;
}

void rw_check_coordinator_name(rw_report *report) {
  if (report->coordinators.count == 0) {
    rw_report_add(report, RW_INFO, "not checked, since its variable is bad");
  }
  for (size_t i = 0; i < report->coordinators.count; i++) {
    rw_error error;
    rw_address address;
    if (rw_endpoint_resolve(&report->coordinators.each[i], &address, &error) != RW_OK) {
      rw_report_add(report, RW_PROBLEM, "%s; a worker would wait for it until its join timeout",
                    error.message);
    } else if (report->coordinator_address.port == 0) {
      report->coordinator = report->coordinators.each[i];
      report->coordinator_address = address;
    }
  }
}

/* Nothing listens before rank 0 starts, so that is no fault where we are rank 0. */
static bool report_as_host(rw_report *report, const char *where, int cause) {
  const rw_placement *place = &report->placement;
  if (!report->placed || place->discovery != RW_DISCOVER_MASTER || place->rank != 0) {
    return false;
  }
  rw_master_request request = rw_report_master(report);
  rw_master_choice choice;
  rw_error error;
  rw_status status = rw_master_choose(&request, &choice, &error);
  /* A world of one asks about a job elsewhere. A Service with nothing behind it may be silent. */
  if (choice.foreign ? place->world_size == 1 : cause != ECONNREFUSED) {
    return false;
  }
  if (status == RW_OK) {
    if (choice.foreign) {
      rw_report_add(report, RW_WARNING, RW_FOREIGN_MASTER, report->coordinator.host);
    }
    rw_report_add(report, RW_INFO,
                  "nothing listens at %s yet: as rank 0, this worker would host it", where);
    return true;
  }
  rw_report_add(report, RW_PROBLEM, "%s", error.message);
  return true;
}

static void report_unconnected(rw_report *report, const char *where, int cause) {
  if (!report->coordinator_given) {
    rw_report_add(report, RW_INFO, "no job runs at %s", where);
  } else if (report_as_host(report, where, cause)) {
    return;
  } else if (cause == ETIMEDOUT) {
    rw_report_add(
        report, RW_PROBLEM,
        "connecting to %s timed out after %d s: check the address, that the host is up, and "
        "that no firewall drops the port",
        where, PROBE_SECONDS);
  } else if (cause != ECONNREFUSED) {
    rw_report_add(
        report, RW_PROBLEM,
        "cannot connect to %s (%s): check the address, and this host's routes with `ip route`",
        where, strerror(cause));
  } else {
    rw_report_add(report, RW_PROBLEM,
                  "the connection to %s was refused: start the job, or check the host and the port",
                  where);
  }
}

static void report_bulk_problems(rw_report *report, const rw_job_view *view) {
  size_t count = 0;
  size_t first = 0;
  for (size_t i = view->worker_count; i-- > 0;) {
    if (rankwire_v1_WorkerStatus_bulk_problem(view->workers[i]).size > 0) {
      count++;
      first = i;
    }
  }
  if (count > 0) {
    char problem[RW_MAX_NAME + 1];
    rw_job_view_text(problem, rankwire_v1_WorkerStatus_bulk_problem(view->workers[first]));
    rw_report_add(
        report, RW_WARNING,
        "large payloads are slower, since %zu of %zu workers lack bulk connections (\"%s\": "
        "%s): set RANKWIRE_BULK_PORT to the first of as many free ports as a host has "
        "workers, and open those between the hosts",
        count, view->worker_count, rw_job_view_row(view, first).name, problem);
  }
}

static void report_job(rw_report *report, const char *where, const rw_job_view *view) {
  size_t counts[RW_LOST + 1];
  rw_job_view_count(view, counts);
  rw_report_add(report, RW_FINE, "%s answers: %s", where, rw_job_view_summary(view).text);
  if (counts[RW_LOST] + counts[RW_STALLED] > 0) {
    rw_report_add(report, RW_WARNING,
                  "the job has lost or stalled workers: `rankwire status` shows which, and why");
  }
  report_bulk_problems(report, view);
}

static void ask(rw_report *report, const char *where) {
  rw_options options = report->options;
  rw_address_text resolved = rw_address_format(&report->coordinator_address);
  options.coordinator = resolved.text;
  options.connect_timeout = PROBE_SECONDS;
  rw_job_view view = {.listing = RW_LIST_UNLESS_ONE};
  rw_error error;
  rw_time deadline = rw_after(PROBE_SECONDS * RW_SECOND);
  rw_status status = rw_job_view_open(&view, &options, RW_ROLE_WORKER, &error);
  if (status == RW_OK) {
    report_job(report, where, &view);
  } else if (status == RW_NOT_FOUND) {
    rw_report_add(report, RW_FINE, "%s answers: job \"%s\" has not started", where,
                  view.runtime->settings.job);
  } else if (status == RW_UNIMPLEMENTED) {
    rw_report_add(report, fault(report),
                  "the server at %s speaks gRPC, but is no coordinator: give the address that "
                  "`rankwire run` printed, or that of the job's RANKWIRE_MASTER",
                  where);
  } else if (status != RW_UNAVAILABLE || rw_status_is_standby(&error)) {
    rw_report_add(report, fault(report), "%s", error.message);
  } else if (rw_now() >= deadline) {
    rw_report_add(
        report, fault(report),
        "the server at %s takes connections, but was silent for %d s: check that it is the "
        "coordinator, and that its process is not stopped",
        where, PROBE_SECONDS);
  } else {
    rw_report_add(
        report, fault(report),
        "the server at %s does not answer as a coordinator does: check the address, and set "
        "RANKWIRE_INSECURE for every process of a job or for none",
        where);
  }
  rw_job_view_close(&view);
}

/* A job needs one of them to lead, and should have another to fall back on. */
static void check_each(rw_report *report) {
  const rw_endpoints *all = &report->coordinators;
  int leaders = 0;
  for (size_t i = 0; i < all->count; i++) {
    rw_address_text where = rw_endpoint_format(&all->each[i]);
    rw_options options = report->options;
    options.coordinator = where.text;
    options.connect_timeout = 2.0 * PROBE_SECONDS / (double)all->count;
    rw_job_view view = {.listing = RW_LIST_ALWAYS};
    rw_error error;
    if (rw_job_view_open(&view, &options, RW_ROLE_WORKER, &error) == RW_OK) {
      rw_report_add(report, RW_FINE, "%s leads: %s", where.text, rw_job_view_summary(&view).text);
      leaders++;
      view.listing = RW_LIST_NEVER;
      if (rw_job_view_refresh(&view, NULL) == RW_OK) {
        report_bulk_problems(report, &view);
      }
    } else {
      rw_report_add(report, rw_status_is_standby(&error) ? RW_INFO : RW_WARNING, "%s",
                    error.message);
    }
    rw_job_view_close(&view);
  }
  if (leaders > 1) {
    rw_report_add(report, RW_PROBLEM, "several lead: give all the same --etcd and --etcd-prefix");
  } else if (leaders == 0) {
    rw_report_add(report, RW_PROBLEM, "none of them leads: see their logs, and check their etcd");
  }
}

void rw_check_coordinator(rw_report *report) {
  if (report->coordinator_address.port == 0) {
    return;
  }
  if (report->coordinators.count > 1 && report->has_credentials) {
    check_each(report);
    return;
  }
  if (!report->coordinator_given) {
    rw_report_add(
        report, RW_INFO,
        "no address is set: to check a job elsewhere, give --coordinator or RANKWIRE_MASTER");
  }
  rw_address_text where = rw_endpoint_format(&report->coordinator);
  int cause = probe_tcp(&report->coordinator_address);
  if (cause != 0) {
    report_unconnected(report, where.text, cause);
  } else if (report->has_credentials) {
    ask(report, where.text);
  } else {
    rw_report_add(report, fault(report),
                  "something listens at %s, but there are no credentials to ask it with: give this "
                  "host the job's secret or a certificate",
                  where.text);
  }
}
