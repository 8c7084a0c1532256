/* Many members of one job in one process, each with a connection of its own:
 *
 *   simulated_workers COORDINATORS WORLD_SIZE FIRST_RANK COUNT
 *
 * It says "ready", and then has all of them take the step that each line of its input names. The
 * answer is a line of JSON, from step_stats_report.
 *
 *   form SIZE           join, or regroup, and check a table of SIZE ranks
 *   barrier
 *   listen FIRST COUNT  say "ready", and wait to hear that these ranks are lost
 *   leave
 *   quiet 0|1           whether heartbeats carry no reports; the answer is "ready"
 */
#include <string.h>

#include "bench/faults/require.h"
#include "bench/scale/member.h"
#include "bench/scale/probe_port.h"
#include "common/net/descriptor_limit.h"

static int32_t number(const char *text, int32_t most) {
  require(text != NULL, "a number is missing");
  char *end = NULL;
  long value = strtol(text, &end, 10);
  require(end != text && *end == '\0' && value >= 0 && value <= most, "a number is out of range");
  return (int32_t)value;
}

static const char *next_word(char **rest) { return strsep(rest, " \n"); }

static void take_step(simulated_workers *all, member *const *members, int32_t count, char *line) {
  const char *verb = next_word(&line);
  if (strcmp(verb, "quiet") == 0) {
    all->quiet = number(next_word(&line), 1);
    say_ready();
    return;
  }
  step_stats_begin(all->step_stats, count);
  if (strcmp(verb, "form") == 0) {
    int32_t size = number(next_word(&line), all->world_size);
    for (int32_t i = 0; i < count; i++) {
      member_form(members[i], size);
    }
  } else if (strcmp(verb, "listen") == 0) {
    rw_rank first = number(next_word(&line), all->world_size);
    int32_t awaited = number(next_word(&line), all->world_size - first);
    for (int32_t i = 0; i < count; i++) {
      member_listen(members[i], first, awaited);
    }
    say_ready();
  } else {
    bool leaving = strcmp(verb, "leave") == 0;
    require(leaving || strcmp(verb, "barrier") == 0, "there is no such step");
    for (int32_t i = 0; i < count; i++) {
      (leaving ? member_leave : member_barrier)(members[i]);
    }
  }
  step_stats_report(all->step_stats);
}

static void serve(simulated_workers *all, rw_rank first, int32_t count) {
  member **members = (member **)calloc((size_t)count, sizeof(member *));
  require(members != NULL, "no memory for the members");
  for (int32_t i = 0; i < count; i++) {
    members[i] = member_create(all, first + i);
  }
  say_ready();
  for (char line[64]; fgets(line, sizeof line, stdin) != NULL;) {
    take_step(all, members, count, line);
  }
  for (int32_t i = 0; i < count; i++) {
    member_destroy(members[i]);
  }
  free((void *)members);
}

int main(int argc, char **argv) {
  require(argc == 5, "usage: simulated_workers COORDINATORS WORLD_SIZE FIRST_RANK COUNT");
  simulated_workers all = {.world_size = number(argv[2], RW_MAX_WORLD)};
  rw_rank first = number(argv[3], all.world_size);
  int32_t count = number(argv[4], all.world_size - first);
  require(count > 0, "COUNT must be 1 or more");
  rw_error error;
  require_ok(rw_endpoints_parse("COORDINATORS", argv[1], "", &all.coordinators, &error), &error);
  rw_descriptors_raise();
  require_ok(rw_runtime_create(NULL, RW_ROLE_WORKER, &all.runtime, &error), &error);
  probe_port port;
  probe_port_start(&port);
  all.port = port.port;
  all.expected_table = expected_table_create(all.world_size);
  all.step_stats = step_stats_create(all.world_size);
  serve(&all, first, count);
  step_stats_destroy(all.step_stats);
  free(all.expected_table);
  probe_port_stop(&port);
  rw_runtime_destroy(all.runtime);
  return EXIT_SUCCESS;
}
