/* What `rankwire status` shows of progress, generations and workers that wait. */
#include <stdlib.h>

#include "tests/agent/coordination/team.h"

static const char *status(const char *flag) {
  test_process *command = process_start(
      (const char *[]){test_binary("cli/rankwire"), "status", "--coordinator", master, flag, NULL});
  cr_assert_eq(process_finish(command), 0);
  return process_output(command);
}

static void assert_shows(const char *output, const char *piece) {
  cr_assert_not_null(strstr(output, piece), "no \"%s\" in:\n%s", piece, output);
}

PROCESS_TEST(status, shows_progress_candidates_and_the_generation) {
  rw_options options = team_options();
  cr_assert_eq(setenv("RANKWIRE_SECRET", options.secret, 1), 0);
  options.heartbeat_timeout = 4;
  team_start(1, options);
  ASSERT_OK(rw_agent_progress(agents[0], NULL, UINT64_MAX, &error));
  options.coordinator = master;
  options.name = "extra";
  options.join_running = true;
  member_create(1, options);
  task *joining = BEGIN(1, do_start);

  const char *json = "";
  WAIT_UNTIL(strstr(json, "extra") && strstr(json, "551615"), "the candidate and the counter") {
    json = status("--json");
  }
  assert_shows(json, "\"progress\": 18446744073709551615, ");
  assert_shows(json, "}], \"candidates\": [{\"rank\": null, \"name\": \"extra\", ");
  const char *table = status(NULL);
  assert_shows(table, "job \"default\", generation 1: 1 RUNNING; 1 waiting\n");
  assert_shows(table, "  18446744073709551615  ");
  assert_shows(table, "\n-     extra    127.0.0.1:");
  assert_shows(table, "  (waits for a regroup)\n");

  ASSERT_OK(RUN(0, do_regroup));
  ASSERT_OK(finish(joining));
  assert_shows(status(NULL), "job \"default\", generation 2: 2 RUNNING\n");
  assert_shows(status("--json"), "\"candidates\": [], \"snapshots\": [], ");
  team_destroy();
}
