/* An agent's rank, coordinator and launch, from options and from each launcher's variables. */
#include <stdio.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/config/job_and_tenant_names.h"
#include "common/config/launcher_variables.h"
#include "common/config/settings.h"
#include "tests/common/config/environment.h"

#define BATCH "SLURM_JOB_ID=100;SLURM_JOB_NODELIST=gpu[07-09];SLURM_NTASKS=24;SLURM_PROCID=0;"
#define STEP "SLURM_STEP_ID=2;SLURM_STEP_NODELIST=gpu[08-09];SLURM_STEP_NUM_TASKS=16;"
#define SRUN BATCH STEP "SLURM_PROCID=9;SLURM_LOCALID=1;"
#define TORCHRUN "RANK=5;WORLD_SIZE=8;LOCAL_RANK=1;MASTER_ADDR=head;MASTER_PORT=29400;"
#define MPIRUN                                                                  \
  "OMPI_COMM_WORLD_RANK=3;OMPI_COMM_WORLD_SIZE=4;OMPI_COMM_WORLD_LOCAL_RANK=0;" \
  "PMIX_NAMESPACE=prterun-head-41@1;"
#define PADDLE "PADDLE_TRAINER_ID=1;PADDLE_TRAINERS_NUM=2;"
#define ALONE "worker0 0/1 local -1 alone 127.0.0.1:0"

/* The placement in words, or the error's message. */
static const char *place(const char *environment, const rw_options *options) {
  static const char *const discoveries[] = {"alone", "master", "coordinator", "table"};
  static rw_error result;
  set_environment(environment);
  rw_placement p;
  if (rw_placement_resolve(options, &p, &result) == RW_OK) {
    (void)snprintf(result.message, sizeof result.message, "%s %d/%d local %d %s %s", p.name, p.rank,
                   p.world_size, p.local_rank, discoveries[p.discovery],
                   rw_endpoints_format(&p.coordinators).text);
  }
  return result.message;
}

static void expect_launcher(const char *environment, const char *placement, const char *job) {
  expect_part(place(environment, NULL), placement);
  rw_settings settings;
  cr_assert_eq(rw_settings_resolve(NULL, &settings, NULL), RW_OK);
  cr_expect_str_eq(settings.launcher_job, job);
}

Test(placement, a_world_of_one_needs_nothing) {
  expect_launcher("", ALONE, "");
  expect_launcher("RANKWIRE_RANK=;RANKWIRE_MASTER= ;WORLD_SIZE=", ALONE, "");
  expect_launcher("RANKWIRE_MASTER=a:1", "0/1 local -1 master a:1", "");
}

Test(placement, a_slurm_shell_that_srun_did_not_start_is_a_world_of_one) {
  expect_launcher(BATCH, ALONE, "");
  expect_launcher(BATCH "MASTER_ADDR=gpu07;WORLD_SIZE=24", ALONE, "");
  expect_launcher(SRUN "SLURM_STEP_ID=4294967290", ALONE, "");
}

Test(placement, each_launcher_is_understood) {
  expect_launcher(SRUN, "worker9 9/16 local 1 master gpu08:23702", "100-2");
  expect_launcher(TORCHRUN "TORCHELASTIC_RUN_ID=none", "5/8 local 1 master head:30400", "");
  expect_launcher(TORCHRUN "TORCHELASTIC_RUN_ID=run/7", "5/8", "run-7");
  expect_launcher(MPIRUN "RANKWIRE_MASTER=a:1", "3/4 local 0 master a:1", "prterun-head-41-1");
  expect_launcher("PMI_RANK=2;PMI_SIZE=3;MPI_LOCALRANKID=2;MASTER_ADDR=fd00::1",
                  "2/3 local 2 master [fd00::1]:30500", "");
  expect_launcher(PADDLE "PADDLE_MASTER_ENDPOINT=a:7", "1/2 local -1 master a:7", "");
  expect_launcher(PADDLE "PADDLE_MASTER=a:7;MASTER_ADDR=b;PADDLE_RANK_IN_NODE=1;PADDLE_JOB_ID=p",
                  "1/2 local 1 master a:1007", "p");
}

Test(placement, the_innermost_launcher_gives_everything) {
  expect_launcher(SRUN TORCHRUN, "5/8 local 1 master head:30400", "");
  expect_launcher(SRUN "WORLD_SIZE=99", "9/16", "100-2");
  expect_launcher(SRUN "PMI_RANK=9;PMI_SIZE=16", "9/16 local 1 master gpu08:23702", "100-2");
  /* mpirun starts the first node's ranks itself, and the others' through srun. */
  expect_launcher(BATCH MPIRUN, "3/4 local 0 master gpu07:23700", "prterun-head-41-1");
  expect_launcher(SRUN MPIRUN, "3/4 local 0 master gpu07:23700", "prterun-head-41-1");
}

Test(placement, the_moved_port_stays_a_port) {
  expect_part(place(TORCHRUN "MASTER_PORT=64535", NULL), "head:65535");
  expect_part(place(TORCHRUN "MASTER_PORT=64536", NULL), "head:63536");
}

Test(placement, an_option_wins_over_a_variable_which_wins_over_the_launcher) {
  const char *both = TORCHRUN "RANKWIRE_RANK=2;RANKWIRE_MASTER=m:1;RANKWIRE_COORDINATOR=c:1";
  rw_options options = RW_OPTIONS_INIT;
  expect_part(place(both, &options), "worker2 2/8 local 1 coordinator c:1");
  expect_part(place("RANKWIRE_COORDINATOR= a:1 , [::1]:2,\r", &options), "coordinator a:1,[::1]:2");
  options.name = "trainer";
  options.rank = 0;
  options.master = "o:1";
  expect_part(place(both, &options), "trainer 0/8 local 1 master o:1");
  expect_part(place("PADDLE_TRAINERS_NUM=4", &options), "trainer 0/4");
  expect_part(place(TORCHRUN "RANKWIRE_WORLD_SIZE=1", NULL), "0/1");
  options.coordinator = "c:1";
  expect_part(place("", &options), "at most one of");
}

Test(placement, a_place_that_cannot_be_names_its_sources) {
  static const char *const cases[][2] = {
      {TORCHRUN "RANKWIRE_RANK=8", "RANKWIRE_RANK is 8, but WORLD_SIZE is 8"},
      {"RANKWIRE_RANK=1", "set RANKWIRE_WORLD_SIZE"},
      {"RANKWIRE_WORLD_SIZE=2", "set RANKWIRE_RANK"},
      {"RANKWIRE_RANK=-1", "RANKWIRE_RANK is \"-1\": use a whole number from 0 to 1048575"},
      {"RANKWIRE_WORLD_SIZE=1048577", "from 1 to 1048576"},
      {"RANKWIRE_WORLD_SIZE=99999999999999999999", "from 1 to 1048576"},
      {TORCHRUN "RANK=1x", "RANK is \"1x\""},
      {TORCHRUN "MASTER_PORT=http", "MASTER_PORT is \"http\""},
      {MPIRUN, "set RANKWIRE_MASTER"},
      {"RANKWIRE_MASTER=head", "RANKWIRE_MASTER is \"head\": it has no port"},
      {"RANKWIRE_COORDINATOR=a:1,b", "entry 2 of RANKWIRE_COORDINATOR is \"b\": it has no port"},
      {"RANKWIRE_COORDINATOR=a:1,a:2,a:3,a:4,a:5,a:6,a:7,a:8,a:9", "give 8 at most"},
      {SRUN "SLURM_STEP_NODELIST=gpu[08", "SLURM_STEP_NODELIST is \"gpu[08\""},
  };
  for (size_t i = 0; i < RW_COUNT(cases); i++) {
    expect_part(place(cases[i][0], NULL), cases[i][1]);
  }
}

Test(placement, a_table_gives_the_size_and_the_name_or_the_rank) {
  rw_worker_table *table = rw_worker_table_create();
  rw_options options = RW_OPTIONS_INIT;
  options.workers = table;
  expect_part(place("", &options), "is empty");
  cr_assert_eq(rw_worker_table_add(table, "b", 1, "127.0.0.1:2", NULL), RW_OK);
  expect_part(place("", &options), "worker table");
  cr_assert_eq(rw_worker_table_add(table, "a", 0, "127.0.0.1:1", NULL), RW_OK);
  expect_part(place("", &options), "has no rank");
  expect_part(place("RANKWIRE_RANK=1;RANKWIRE_COORDINATOR=junk", &options),
              "b 1/2 local -1 table ");
  options.name = "a";
  expect_part(place(TORCHRUN, &options), "a 0/2");
  options.rank = 1;
  expect_part(place("", &options), "gives \"a\" rank 0");
  options.name = "c";
  expect_part(place("", &options), "no such worker");
  options.world_size = 3;
  expect_part(place("", &options), "world_size is 3, but the worker table has 2");
  rw_worker_table_destroy(table);
}

Test(slurm, finds_the_first_node_of_any_generated_list) {
  unsigned seed = 1;
  for (int round = 0; round < 5000; round++) {
    char list[256];
    char first[256];
    char *list_end = stpcpy(list, "n");
    char *first_end = stpcpy(first, "n");
    for (int parts = rand_r(&seed) % 4; parts > 0; parts--) {
      static const char *const tails[] = {"", "-9999", ",7", "-9999,3-4"};
      static const char *const joints[] = {"", "-gpu", "x1"};
      int width = rand_r(&seed) % 5;
      int number = rand_r(&seed) % 500;
      const char *joint = joints[rand_r(&seed) % 3];
      list_end += sprintf(list_end, "[%0*d%s]%s", width, number, tails[rand_r(&seed) % 4], joint);
      first_end += sprintf(first_end, "%0*d%s", width, number, joint);
    }
    stpcpy(list_end, rand_r(&seed) % 2 ? ",other[1-2]" : "");
    char host[RW_MAX_NAME + 1];
    cr_assert_eq(rw_slurm_first_node(rw_value_of("X", list), host, NULL), RW_OK, "%s", list);
    cr_assert_str_eq(host, first);
  }
}

Test(slurm, junk_gives_a_plain_host_or_an_error_and_always_a_valid_job_name) {
  unsigned seed = 2;
  for (int round = 0; round < 20000; round++) {
    static const char alphabet[] = "[],-01a./\xff";
    char text[400] = "";
    size_t size = 1 + (size_t)(rand_r(&seed) % (round % 10 == 0 ? 399 : 8));
    for (size_t i = 0; i < size; i++) {
      text[i] = alphabet[(size_t)rand_r(&seed) % strlen(alphabet)];
    }
    char out[RW_MAX_NAME + 1];
    if (rw_slurm_first_node(rw_value_of("X", text), out, NULL) == RW_OK) {
      cr_assert(out[0] != '\0' && strpbrk(out, "[],") == NULL, "%s gave %s", text, out);
    }
    rw_scope_from_text(text, size, out);
    cr_assert_eq(rw_scope_check("job", out, NULL), RW_OK, "%s", text);
  }
}

#define SHARED "RANKWIRE_COORDINATOR=shared:1;RANKWIRE_JOB=train;"
#define NO_RUN_ID "TORCHELASTIC_RUN_ID=none;"
#define ONE_NODE TORCHRUN NO_RUN_ID "LOCAL_WORLD_SIZE=8;MASTER_ADDR=127.0.0.1;"
#define NODES TORCHRUN NO_RUN_ID "LOCAL_WORLD_SIZE=4;"
#define BY_HAND "RANKWIRE_RANK=0;RANKWIRE_WORLD_SIZE=32;"
#define TWO_STEPS SRUN "RANKWIRE_WORLD_SIZE=32;RANKWIRE_RANK=20;"

static rw_launch launch_of(const char *environment) {
  set_environment(environment);
  rw_placement placement;
  rw_error error;
  cr_assert_eq(rw_placement_resolve(NULL, &placement, &error), RW_OK, "%s", error.message);
  return placement.launch;
}

/* `change` is what differs for a second worker. */
static void expect_launches(const char *environment, const char *change, bool same) {
  char second[1024];
  (void)snprintf(second, sizeof second, "%s%s", environment, change);
  rw_launch left = launch_of(environment);
  rw_launch right = launch_of(second);
  cr_expect_str_not_empty(left.id, "%s", environment);
  cr_expect_eq(strcmp(left.id, right.id) == 0, same, "%s and then %s", environment, change);
}

Test(placement, launches_differ_under_one_job_name) {
  expect_launches(SHARED SRUN, "SLURM_JOB_ID=101", false);
  expect_launches(SHARED SRUN, "SLURM_STEP_ID=3", false);
  expect_launches(SHARED SRUN, "SLURM_CLUSTER_NAME=other", false);
  expect_launches(SHARED SRUN "RANK=9;WORLD_SIZE=16;", "SLURM_STEP_ID=3", false);
  expect_launches(SHARED TWO_STEPS, "SLURM_JOB_ID=101", false);
  expect_launches(SHARED NODES, "MASTER_PORT=29401", false);
  expect_launches(SHARED NODES, "MASTER_ADDR=other", false);
  expect_launches(SHARED NODES "SLURM_JOB_ID=1;", "SLURM_JOB_ID=2", false);
  expect_launches(SHARED NODES BY_HAND, "TORCHELASTIC_RUN_ID=7", false);
  expect_launches(SHARED MPIRUN BY_HAND, "PMIX_NAMESPACE=prterun-head-42@1", false);
  expect_launches(SHARED BY_HAND "MASTER_ADDR=localhost;MASTER_PORT=1;", "MASTER_PORT=2", false);
  expect_launches(SHARED BY_HAND BATCH "MASTER_ADDR=head;", "MASTER_ADDR=other", false);
  expect_launches(SHARED NODES, "TORCHELASTIC_RUN_ID=7", false);
  expect_launches(SHARED ONE_NODE "SLURM_JOB_ID=1;", "SLURM_JOB_ID=2", false);
  expect_launches(SHARED ONE_NODE "TORCHELASTIC_ERROR_FILE=/t/none_a/attempt_0/5/error.json;",
                  "TORCHELASTIC_ERROR_FILE=/t/none_b/attempt_0/5/error.json", false);
  expect_launches(SHARED MPIRUN, "PMIX_NAMESPACE=prterun-head-42@1", false);
  expect_launches(SHARED "PMI_RANK=0;PMI_SIZE=2;PMI_JOBID=1;", "PMI_JOBID=2", false);
  expect_launches(SHARED PADDLE "PADDLE_MASTER=a:7;", "PADDLE_MASTER=a:8", false);
  expect_launches(SHARED PADDLE "PADDLE_MASTER_ENDPOINT=a:7;", "PADDLE_MASTER_ENDPOINT=b:7", false);
}

Test(placement, the_workers_of_one_launch_agree_on_it) {
  char host[RW_MAX_NAME + 32] = "MASTER_ADDR=";
  cr_assert_eq(gethostname(host + strlen(host), RW_MAX_NAME), 0);
  expect_launches(SHARED SRUN, "SLURM_PROCID=0;SLURM_LOCALID=0", true);
  expect_launches(SHARED TWO_STEPS, "SLURM_STEP_ID=3;RANKWIRE_RANK=0", true);
  expect_launches(SHARED NODES BY_HAND, "RANK=0;RANKWIRE_RANK=20", true);
  expect_launches(NODES "SLURM_JOB_ID=1;", "SLURM_JOB_ID=2", true);
  expect_launches(SHARED NODES
                  "TORCHELASTIC_RUN_ID=7;"
                  "SLURM_JOB_ID=1;TORCHELASTIC_ERROR_FILE=/t/a/attempt_0/1/error.json;",
                  "RANK=0;SLURM_JOB_ID=2;TORCHELASTIC_ERROR_FILE=/t/b/attempt_1/0/error.json",
                  true);
  expect_launches(SHARED NODES "MASTER_ADDR=localhost;", host, true);
  expect_launches(NODES, "MASTER_ADDR=192.0.2.1", true);
  expect_launches(SHARED ONE_NODE "TORCHELASTIC_ERROR_FILE=/t/none_a/attempt_0/5/error.json;",
                  "RANK=0;TORCHELASTIC_ERROR_FILE=/t/none_a/attempt_0/0/error.json", true);
  expect_launches(SHARED SRUN "RANKWIRE_LAUNCH=ours;", "SLURM_JOB_ID=101", true);
  rw_launch by_hand = launch_of(SHARED "RANKWIRE_RANK=0;RANKWIRE_WORLD_SIZE=2");
  cr_expect_str_empty(by_hand.id);
  expect_part(place("RANKWIRE_LAUNCH=a b", NULL), "RANKWIRE_LAUNCH is \"a b\"");
}

Test(placement, a_group_with_an_address_and_no_rank_joins_a_running_job) {
  expect_part(place("RANKWIRE_GROUP= rollout\r;RANKWIRE_MASTER=head:1", NULL),
              "rollout -1/1 local -1 coordinator head:1");
  expect_part(place("RANKWIRE_GROUP=a-B_1;RANKWIRE_COORDINATOR=head:1", NULL),
              "a-B_1 -1/1 local -1 coordinator head:1");
  expect_part(place(TORCHRUN "RANKWIRE_GROUP=a", NULL), " 5/8 local 1 master");
  expect_part(place("RANKWIRE_GROUP=a", NULL), ALONE);
  expect_part(place("RANKWIRE_GROUP=;RANKWIRE_MASTER=head:1", NULL), "worker0 0/1 local -1 master");
  expect_part(place("RANKWIRE_GROUP=a;RANKWIRE_WORLD_SIZE=2", NULL), "this worker has no rank");
  expect_part(place("RANKWIRE_GROUP=a;RANKWIRE_JOIN_RUNNING=1", NULL), "needs the job's address");
  expect_part(place("RANKWIRE_GROUP=trainer=2", NULL),
              "RANKWIRE_GROUP: a group cannot be named \"trainer=2\"");
}
