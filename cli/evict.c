/* `rankwire evict`: has the coordinator declare a worker lost. */
#include "cli/cli.h"
#include "cli/flags.h"
#include "cli/job_view.h"

static const char help[] =
    "Usage: rankwire evict [OPTION]... WORKER\n"
    "Declares WORKER (a name, or else a rank) lost. Its launcher kills it and, with --elastic,\n"
    "replaces it. It takes a worker's or an admin's certificate, or the secret.\n"
    "\n"
    "  --tenant NAME          the job's tenant, for an admin\n" RW_LAUNCH_HELP RW_COORDINATOR_HELP
        RW_JOB_HELP;

static rw_status evict(const rw_job_view *view, const char *worker, rw_error *error) {
  rw_status_query about = {view->runtime, &view->coordinators, view->tenant, view->launch};
  const rankwire_v1_Worker *evicted = NULL;
  RW_TRY(rw_status_evict(&about, worker, view->arena, &evicted, error));
  char name[RW_MAX_NAME + 1];
  rw_job_view_text(name, rankwire_v1_Worker_name(evicted));
  if (rankwire_v1_Worker_rank(evicted) == RW_NO_RANK) {
    rw_say("evicted \"%s\"", name);
  } else {
    rw_say("evicted \"%s\" (rank %d)", name, rankwire_v1_Worker_rank(evicted));
  }
  return RW_OK;
}

int rw_cli_evict(int argc, char **argv) {
  static const struct option table[] = {RW_TENANT_FLAG, RW_LAUNCH_FLAG, RW_COORDINATOR_FLAG,
                                        RW_JOB_FLAGS};
  rw_options options = RW_OPTIONS_INIT;
  rw_flags flags = {"evict", help, table, .options = &options, .takes_arguments = true};
  (void)rw_flags_next(&flags, argc, argv);
  if (argc - optind != 1 || rw_flags_trim(argv[optind])[0] == '\0') {
    rw_cli_usage("evict", "give one WORKER");
  }
  rw_job_view view = {.tenant = flags.tenant, .launch = flags.launch};
  rw_error error;
  rw_status status = rw_job_view_open(&view, &options, RW_ROLE_ADMIN, &error);
  if (status == RW_OK) {
    status = evict(&view, argv[optind], &error);
  }
  rw_job_view_close(&view);
  return status == RW_OK ? EXIT_SUCCESS : rw_cli_failed(&error);
}
