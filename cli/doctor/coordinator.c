/* Whether the coordinator answers, and if not, at which step it fails. */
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

/* What is at the default port may be somebody else's, and `rankwire run` then takes another. */
static rw_verdict fault(const rw_diagnosis *diagnosis) {
  return diagnosis->coordinator_given ? RW_PROBLEM : RW_WARNING;
}

void rw_check_coordinator_name(rw_diagnosis *diagnosis) {
  if (diagnosis->coordinators.count == 0) {
    rw_report(diagnosis, RW_NOTE, "not checked, since its variable is bad");
  }
  for (size_t i = 0; i < diagnosis->coordinators.count; i++) {
    rw_error error;
    rw_address address;
    if (rw_endpoint_resolve(&diagnosis->coordinators.each[i], &address, &error) != RW_OK) {
      rw_report(diagnosis, RW_PROBLEM, "%s", error.message);
    } else if (diagnosis->coordinator_address.port == 0) {
      diagnosis->coordinator = diagnosis->coordinators.each[i];
      diagnosis->coordinator_address = address;
    }
  }
}

/* Nothing listens before rank 0 starts, so that is no fault where we are rank 0. */
static bool report_as_host(rw_diagnosis *diagnosis, const char *where) {
  const rw_placement *place = &diagnosis->placement;
  if (!diagnosis->placed || place->discovery != RW_DISCOVER_MASTER || place->rank != 0) {
    return false;
  }
  rw_address bound;
  rw_error error;
  if (rw_host_bind_address(&diagnosis->coordinator, &bound, &error) == RW_OK) {
    rw_report(diagnosis, RW_NOTE, "nothing listens at %s yet: as rank 0, this worker would host it",
              where);
    return true;
  }
  if (place->world_size > 1) {
    rw_report(diagnosis, RW_PROBLEM, "%s", error.message);
  }
  return place->world_size > 1;
}

static void report_unconnected(rw_diagnosis *diagnosis, const char *where, int cause) {
  if (!diagnosis->coordinator_given) {
    rw_report(diagnosis, RW_NOTE, "no job runs at %s", where);
  } else if (cause == ETIMEDOUT) {
    rw_report(diagnosis, RW_PROBLEM,
              "connecting to %s timed out after %d s: check the address, that the host is up, and "
              "that no firewall drops the port",
              where, PROBE_SECONDS);
  } else if (cause != ECONNREFUSED) {
    rw_report(
        diagnosis, RW_PROBLEM,
        "cannot connect to %s (%s): check the address, and this host's routes with `ip route`",
        where, strerror(cause));
  } else if (!report_as_host(diagnosis, where)) {
    rw_report(diagnosis, RW_PROBLEM,
              "the connection to %s was refused: start the job, or check the host and the port",
              where);
  }
}

static void report_job(rw_diagnosis *diagnosis, const char *where, const rw_job_view *view) {
  size_t counts[RW_LOST + 1];
  rw_job_view_count(view, counts);
  rw_report(diagnosis, RW_FINE, "%s answers: %s", where, rw_job_view_summary(view).text);
  if (counts[RW_LOST] + counts[RW_STALLED] > 0) {
    rw_report(diagnosis, RW_WARNING,
              "the job has lost or stalled workers: `rankwire status` shows which, and why");
  }
}

static void ask(rw_diagnosis *diagnosis, const char *where) {
  rw_options options = diagnosis->options;
  rw_address_text resolved = rw_address_format(&diagnosis->coordinator_address);
  options.coordinator = resolved.text;
  options.connect_timeout = PROBE_SECONDS;
  rw_job_view view = {.listing = RW_LIST_UNLESS_ONE};
  rw_error error;
  rw_time deadline = rw_after(PROBE_SECONDS * RW_SECOND);
  rw_status status = rw_job_view_open(&view, &options, RW_ROLE_WORKER, &error);
  if (status == RW_OK) {
    report_job(diagnosis, where, &view);
  } else if (status == RW_NOT_FOUND) {
    rw_report(diagnosis, RW_FINE, "%s answers: job \"%s\" has not started", where,
              view.runtime->settings.job);
  } else if (status == RW_UNIMPLEMENTED) {
    rw_report(diagnosis, fault(diagnosis),
              "the server at %s speaks gRPC, but is no coordinator: give the address that "
              "`rankwire run` printed, or that of the job's RANKWIRE_MASTER",
              where);
  } else if (status != RW_UNAVAILABLE || rw_status_is_standby(&error)) {
    rw_report(diagnosis, fault(diagnosis), "%s", error.message);
  } else if (rw_now() >= deadline) {
    rw_report(diagnosis, fault(diagnosis),
              "the server at %s takes connections, but was silent for %d s: check that it is the "
              "coordinator, and that its process is not stopped",
              where, PROBE_SECONDS);
  } else {
    rw_report(diagnosis, fault(diagnosis),
              "the server at %s does not answer as a coordinator does: check the address, and set "
              "RANKWIRE_INSECURE for every process of a job or for none",
              where);
  }
  rw_job_view_close(&view);
}

/* A job needs one of them to lead, and should have another to fall back on. */
static void check_each(rw_diagnosis *diagnosis) {
  const rw_endpoints *all = &diagnosis->coordinators;
  int leaders = 0;
  for (size_t i = 0; i < all->count; i++) {
    rw_address_text where = rw_endpoint_format(&all->each[i]);
    rw_options options = diagnosis->options;
    options.coordinator = where.text;
    options.connect_timeout = 2.0 * PROBE_SECONDS / (double)all->count;
    rw_job_view view = {.listing = RW_LIST_ALWAYS};
    rw_error error;
    if (rw_job_view_open(&view, &options, RW_ROLE_WORKER, &error) == RW_OK) {
      rw_report(diagnosis, RW_FINE, "%s leads: %s", where.text, rw_job_view_summary(&view).text);
      leaders++;
    } else {
      rw_report(diagnosis, rw_status_is_standby(&error) ? RW_NOTE : RW_WARNING, "%s",
                error.message);
    }
    rw_job_view_close(&view);
  }
  if (leaders > 1) {
    rw_report(diagnosis, RW_PROBLEM, "several lead: give all the same --etcd and --etcd-prefix");
  } else if (leaders == 0) {
    rw_report(diagnosis, RW_PROBLEM, "none of them leads: see their logs, and check their etcd");
  }
}

void rw_check_coordinator(rw_diagnosis *diagnosis) {
  if (diagnosis->coordinator_address.port == 0) {
    return;
  }
  if (diagnosis->coordinators.count > 1 && diagnosis->has_credentials) {
    check_each(diagnosis);
    return;
  }
  if (!diagnosis->coordinator_given) {
    rw_report(diagnosis, RW_NOTE,
              "no address is set: to check a job elsewhere, give --coordinator or RANKWIRE_MASTER");
  }
  rw_address_text where = rw_endpoint_format(&diagnosis->coordinator);
  int cause = probe_tcp(&diagnosis->coordinator_address);
  if (cause != 0) {
    report_unconnected(diagnosis, where.text, cause);
  } else if (diagnosis->has_credentials) {
    ask(diagnosis, where.text);
  } else {
    rw_report(diagnosis, fault(diagnosis),
              "something listens at %s, but there are no credentials to ask it with: give this "
              "host the job's secret or a certificate",
              where.text);
  }
}
