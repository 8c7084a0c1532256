/* Checks where the credentials come from, whose they are, and when they expire. */
#include <errno.h>
#include <unistd.h>

#include "cli/doctor/report.h"
#include "common/runtime/runtime.h"
#include "common/tls/certificate_folder.h"
#include "common/tls/secret_file.h"

enum { NEAR_DAYS = 14 };

/* Loads them as a worker would, which finds all that would stop one. */
static void check_identity(rw_report *report, const char *kind, const char *source) {
  rw_runtime *runtime = NULL;
  rw_error error;
  if (rw_runtime_create(&report->options, RW_ROLE_WORKER, &runtime, &error) != RW_OK) {
    rw_report_add(report, RW_PROBLEM, "%s", error.message);
    return;
  }
  report->has_credentials = true;
  rw_report_add(report, RW_FINE, "%s, by the %s in %s",
                rw_identity_describe(rw_credentials_self(runtime->credentials)).text, kind, source);
  for (size_t i = 0; i < report->settings.trust_domains.count; i++) {
    rw_report_add(report, RW_INFO, "identities of the trust domain %s are accepted too",
                  report->settings.trust_domains.each[i]);
  }
  if (rw_credentials_self(runtime->credentials)->role != RW_ROLE_WORKER) {
    rw_report_add(report, RW_WARNING, "no worker can join with it: that takes the worker role");
  }
  rw_runtime_destroy(runtime);
}

static void check_expiry(rw_report *report) {
  rw_folder folder;
  rw_expiry expiry;
  rw_error error;
  if (rw_folder_locate(report->settings.certs, &folder, &error) != RW_OK ||
      rw_folder_expiry(&folder, &expiry, &error) != RW_OK) {
    rw_report_add(report, RW_PROBLEM, "%s: if it was being renewed, run this again", error.message);
    return;
  }
  long days = (expiry.end.time - time(NULL)) / RW_DAY_SECONDS;
  const char *remedy = expiry.of_authority ? ": make a new one, and issue every certificate again"
                                           : ": renew it with `rankwire certs issue`, or ask "
                                             "whoever issued it";
  rw_report_add(report, days < NEAR_DAYS ? RW_WARNING : RW_FINE, "%s expires on %s, in %ld day%s%s",
                expiry.of_authority ? "the certificate's authority" : "the certificate",
                expiry.end.text, days, days == 1 ? "" : "s", days < NEAR_DAYS ? remedy : "");
}

static void report_missing_secret(rw_report *report, const rw_path *path) {
  rw_report_add(
      report, RW_INFO,
      "there is no secret in %s yet, and the first job makes one: for several hosts, copy it "
      "to each, or set RANKWIRE_SECRET",
      path->text);
}

static void check_secret_file(rw_report *report) {
  rw_path path;
  rw_error error;
  if (rw_secret_find(&path, &error) != RW_OK) {
    rw_report_add(report, RW_PROBLEM, "%s", error.message);
  } else if (access(path.text, F_OK) != 0 && errno == ENOENT) {
    report_missing_secret(report, &path);
  } else {
    check_identity(report, "secret", path.text);
  }
}

void rw_check_credentials(rw_report *report) {
  const rw_settings *settings = &report->settings;
  if (report->bad_credentials_variable) {
    rw_report_add(report, RW_INFO, "not checked, since their variable is bad");
  } else if (settings->insecure) {
    report->has_credentials = true;
    rw_report_add(report, RW_WARNING,
                  "TLS is off, so anyone who can connect is trusted as a worker: drop "
                  "RANKWIRE_INSECURE and --insecure");
  } else if (settings->certs[0] != '\0') {
    check_identity(report, "certificate", settings->certs);
    if (report->has_credentials) {
      check_expiry(report);
    }
  } else if (settings->secret[0] != '\0') {
    check_identity(report, "secret", "RANKWIRE_SECRET");
  } else {
    check_secret_file(report);
  }
}
