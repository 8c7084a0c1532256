/* `rankwire remove`: an admin ends a job. */
#include "cli/cli.h"
#include "cli/flags.h"
#include "cli/job_view.h"
#include "common/config/job_and_tenant_names.h"

static const char help[] =
    "Usage: rankwire remove --job NAME [OPTION]...\n"
    "Removes a job from its coordinator. Its workers cancel their waits and calls. It takes an\n"
    "admin's certificate, or the secret.\n"
    "\n"
    "  --job NAME             the job to remove\n"
    "  --tenant NAME          its tenant; else \"default\"\n" RW_LAUNCH_HELP RW_COORDINATOR_HELP
        RW_TRUST_HELP;

static rw_status remove_job(const rw_options *options, const char *tenant, const char *launch,
                            rw_error *error) {
  rw_endpoints coordinators;
  bool given = false;
  RW_TRY(rw_job_view_find(options, &coordinators, &given, error));
  rw_runtime *runtime = NULL;
  RW_TRY(rw_runtime_create(options, RW_ROLE_ADMIN, &runtime, error));
  rw_status status =
      rw_status_remove(&(rw_status_query){runtime, &coordinators, tenant, launch}, error);
  rw_runtime_destroy(runtime);
  if (status == RW_NOT_FOUND) {
    return rw_fail(error, status,
                   "tenant \"%s\" has no job \"%s\" at %s: check --tenant and --job against "
                   "`rankwire status --list`",
                   tenant, options->job, rw_endpoints_format(&coordinators).text);
  }
  return status;
}

int rw_cli_remove(int argc, char **argv) {
  static const struct option table[] = {RW_TENANT_FLAG, RW_LAUNCH_FLAG, RW_COORDINATOR_FLAG,
                                        RW_JOB_FLAGS};
  rw_options options = RW_OPTIONS_INIT;
  rw_flags flags = {"remove", help, table, .options = &options, .tenant = RW_DEFAULT_SCOPE};
  (void)rw_flags_next(&flags, argc, argv);
  /* A RANKWIRE_JOB that is left over in the shell must not choose what is removed. */
  if (options.job == NULL) {
    rw_cli_usage("remove", "--job is required");
  }
  rw_error error;
  if (remove_job(&options, flags.tenant, flags.launch, &error) != RW_OK) {
    return rw_cli_failed(&error);
  }
  rw_say("removed job \"%s\" of tenant \"%s\"", options.job, flags.tenant);
  return EXIT_SUCCESS;
}
