/* Where the credentials come from, whose they are, and how long they hold. */
#include <errno.h>
#include <libgen.h>
#include <string.h>
#include <unistd.h>

#include "cli/doctor/report.h"
#include "common/runtime/runtime.h"
#include "common/tls/certificate_folder.h"
#include "common/tls/secret.h"

enum { NEAR_DAYS = 14 };

/* Loads them as a worker would, which finds all that would stop one. */
static void check_identity(rw_diagnosis *diagnosis, const char *kind, const char *source) {
  rw_runtime *runtime = NULL;
  rw_error error;
  if (rw_runtime_create(&diagnosis->options, RW_ROLE_WORKER, &runtime, &error) != RW_OK) {
    rw_report(diagnosis, RW_PROBLEM, "%s", error.message);
    return;
  }
  diagnosis->has_credentials = true;
  rw_report(diagnosis, RW_FINE, "%s, by the %s in %s",
            rw_identity_describe(rw_credentials_self(runtime->credentials)).text, kind, source);
  for (size_t i = 0; i < diagnosis->settings.trust_domains.count; i++) {
    rw_report(diagnosis, RW_NOTE, "identities of the trust domain %s are accepted too",
              diagnosis->settings.trust_domains.each[i]);
  }
  if (rw_credentials_self(runtime->credentials)->role != RW_ROLE_WORKER) {
    rw_report(diagnosis, RW_WARNING, "no worker can join with it: that takes the worker role");
  }
  rw_runtime_destroy(runtime);
}

static void check_expiry(rw_diagnosis *diagnosis) {
  rw_folder folder;
  rw_expiry expiry;
  rw_error error;
  if (rw_folder_locate(diagnosis->settings.certs, &folder, &error) != RW_OK ||
      rw_folder_expiry(&folder, &expiry, &error) != RW_OK) {
    rw_report(diagnosis, RW_PROBLEM, "%s: if it was being renewed, run this again", error.message);
    return;
  }
  long days = (expiry.end - time(NULL)) / RW_DAY_SECONDS;
  const char *remedy = expiry.of_authority ? ": make a new one, and issue every certificate again"
                                           : ": renew it with `rankwire certs issue`, or ask "
                                             "whoever issued it";
  rw_report(diagnosis, days < NEAR_DAYS ? RW_WARNING : RW_FINE, "%s expires on %s, in %ld day%s%s",
            expiry.of_authority ? "the certificate's authority" : "the certificate", expiry.date,
            days, days == 1 ? "" : "s", days < NEAR_DAYS ? remedy : "");
}

static void report_missing_secret(rw_diagnosis *diagnosis, const rw_path *path) {
  rw_path copy = *path;
  char *folder = dirname(copy.text);
  while (access(folder, F_OK) != 0 && strlen(folder) > 1) {
    folder = dirname(folder);
  }
  if (access(folder, W_OK) != 0) {
    rw_report(diagnosis, RW_PROBLEM,
              "cannot make the secret %s (%s: %s): set RANKWIRE_SECRET, or XDG_CONFIG_HOME to a "
              "folder of your own",
              path->text, folder, strerror(errno));
    return;
  }
  rw_report(diagnosis, RW_NOTE,
            "there is no secret in %s yet, and the first job makes one: for several hosts, copy it "
            "to each, or set RANKWIRE_SECRET",
            path->text);
}

static void check_secret_file(rw_diagnosis *diagnosis) {
  rw_path path;
  rw_error error;
  if (rw_secret_path(&path, &error) != RW_OK) {
    rw_report(diagnosis, RW_PROBLEM, "%s", error.message);
  } else if (access(path.text, F_OK) != 0 && errno == ENOENT) {
    report_missing_secret(diagnosis, &path);
  } else {
    check_identity(diagnosis, "secret", path.text);
  }
}

void rw_check_credentials(rw_diagnosis *diagnosis) {
  const rw_settings *settings = &diagnosis->settings;
  if (diagnosis->trust_refused) {
    rw_report(diagnosis, RW_NOTE, "not checked, since their variable is bad");
  } else if (settings->insecure) {
    diagnosis->has_credentials = true;
    rw_report(diagnosis, RW_WARNING,
              "TLS is off, so anyone who can connect is trusted as a worker: drop "
              "RANKWIRE_INSECURE and --insecure");
  } else if (settings->certs[0] != '\0') {
    check_identity(diagnosis, "certificate", settings->certs);
    if (diagnosis->has_credentials) {
      check_expiry(diagnosis);
    }
  } else if (settings->secret[0] != '\0') {
    check_identity(diagnosis, "secret", "RANKWIRE_SECRET");
  } else {
    check_secret_file(diagnosis);
  }
}
