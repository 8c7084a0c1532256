/* Translates torchrun's flags into the launcher's options, and refuses those that it cannot. */
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/cli.h"
#include "cli/run/flags.h"
#include "common/base/memory.h"
#include "common/config/job_and_tenant_names.h"
#include "gpu/driver.h"

enum { STATIC_PORT = 29500, C10D_PORT = 29400, BOTH_STREAMS = 3, BROKEN_DRIVER = 255 };

/* Flags that change nothing here. Each takes only a list of the `accepted` words. */
static const struct {
  rw_run_flag flag;
  const char *accepted, *advice;
} limited[] = {
    {RW_RUN_RDZV_BACKEND, "static,c10d",
     "use c10d or static; for a job that outlasts node 0, use --coordinator"},
    {RW_RUN_START_METHOD, "spawn,fork,forkserver", "use spawn, fork or forkserver"},
    {RW_RUN_SIGNALS_TO_HANDLE, "SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1,SIGUSR2",
     "only SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1 and SIGUSR2 are forwarded: use those"},
    {RW_RUN_EVENT_LOG_HANDLER, "null", "it is not supported: drop it, or use RANKWIRE_AUDIT_LOG"},
    {RW_RUN_LOG_LINE_PREFIX_TEMPLATE, "", "every line starts with [RANK]: drop it"},
    {RW_RUN_DUPLICATE_STDOUT_FILTERS, "", "it is not supported: search the files of --log-dir"},
    {RW_RUN_DUPLICATE_STDERR_FILTERS, "", "it is not supported: search the files of --log-dir"},
    {RW_RUN_LOGS_SPECS, "default", "torchrun's plugins are not loaded: use --log-dir"},
    {RW_RUN_NUMA_BINDING, "", "it is not supported: run the program under numactl"},
    {RW_RUN_VIRTUAL_LOCAL_RANK, "", "it is not supported: choose the device by LOCAL_RANK"},
    {RW_RUN_PRINT_COMPLETION, "", "there is no completion script: drop it"},
};

/* Takes what precedes the first `separator` off `rest`. */
static rw_value split(rw_value *rest, char separator) {
  const char *end = memchr(rest->text, separator, rest->size);
  rw_value item = {rest->source, rest->text, end == NULL ? rest->size : (size_t)(end - rest->text)};
  rest->text += item.size + (end != NULL);
  rest->size -= item.size + (end != NULL);
  for (; item.size > 0 && item.text[0] == ' '; item.size--) {
    item.text++;
  }
  return item;
}

static bool is_among(rw_value word, const char *words) {
  for (rw_value rest = rw_value_of(NULL, words); rest.size > 0;) {
    if (rw_value_equals(split(&rest, ','), word)) {
      return true;
    }
  }
  return false;
}

static void check_unused(const rw_value *given) {
  for (size_t i = 0; i < RW_COUNT(limited); i++) {
    for (rw_value rest = given[limited[i].flag]; rest.size > 0;) {
      if (!is_among(split(&rest, ','), limited[i].accepted)) {
        rw_run_refuse(given[limited[i].flag], limited[i].advice);
      }
    }
  }
  (void)rw_run_seconds(given[RW_RUN_MONITOR_INTERVAL], true, 0);
  (void)rw_run_seconds(given[RW_RUN_EXIT_BARRIER_TIMEOUT], true, 0);
}

/* In a child, since the driver starts threads and the launcher has yet to fork. */
static int count_gpus(void) {
  (void)signal(SIGCHLD, SIG_DFL);
  pid_t child = fork();
  if (child == 0) {
    const rw_driver *driver = NULL;
    rw_error error;
    if (rw_driver_load(&driver, &error) == RW_OK) {
      _exit(driver->devices);
    }
    _exit(driver->absent ? 0 : BROKEN_DRIVER);
  }
  int status = 0;
  bool exited = child > 0 && waitpid(child, &status, 0) == child && WIFEXITED(status);
  return exited ? WEXITSTATUS(status) : BROKEN_DRIVER;
}

static int32_t count_workers(rw_value wanted) {
  if (!is_among(wanted, "auto,gpu,cpu")) {
    return rw_run_number(wanted, 1, RW_MAX_WORLD, 1);
  }
  int gpus = rw_value_is(wanted, "cpu") ? 0 : count_gpus();
  /* On a host with AMD's GPUs, torchrun would count those and not the cores. */
  bool needs_gpu =
      rw_value_is(wanted, "gpu") || (rw_value_is(wanted, "auto") && access("/dev/kfd", F_OK) == 0);
  if (gpus == BROKEN_DRIVER || (gpus == 0 && needs_gpu)) {
    rw_run_refuse(wanted, "CUDA finds no GPU: give a number, or see `rankwire doctor`");
  }
  cpu_set_t cores;
  if (gpus == 0 && sched_getaffinity(0, sizeof cores, &cores) != 0) {
    rw_run_refuse(wanted, "the cores cannot be counted: give a number");
  }
  return gpus > 0 ? gpus : CPU_COUNT(&cores);
}

static void apply_rendezvous_settings(rw_value settings, rw_run_options *options) {
  for (rw_value rest = settings; rest.size > 0;) {
    rw_value value = split(&rest, ',');
    rw_value key = split(&value, '=');
    if (is_among(key, "timeout,join_timeout")) {
      options->job.join_timeout = rw_run_seconds(value, false, RW_DEFAULT_TIMEOUT);
    } else if (!is_among(key, "read_timeout,last_call_timeout,close_timeout")) {
      rw_run_refuse(settings,
                    "only its timeouts are supported: for is_host use --rdzv-backend static with "
                    "--node-rank, and for keep-alives RANKWIRE_HEARTBEAT_TIMEOUT");
    }
  }
}

static void apply_address(const rw_value *given, rw_run_options *options) {
  rw_plan *plan = &options->plan;
  rw_value endpoint = given[RW_RUN_RDZV_ENDPOINT];
  rw_value host = rw_value_or(endpoint, given[RW_RUN_MASTER_ADDR]);
  rw_value either = rw_value_or(host, given[RW_RUN_MASTER_PORT]);
  if (either.size == 0) {
    return;
  }
  if (options->master.host[0] != '\0' || options->coordinator != NULL) {
    /* A flag wins over a variable. */
    if (either.source[0] == '-') {
      rw_cli_usage("run", "give only one of %s, --master and --coordinator", either.source);
    }
    return;
  }
  bool c10d = rw_value_is(given[RW_RUN_RDZV_BACKEND], "c10d");
  rw_endpoint master = {.host = "127.0.0.1"};
  rw_error error;
  if (rw_value_endpoint(host, RW_PORT_OPTIONAL, &master, &error) != RW_OK) {
    rw_cli_usage("run", "%s", error.message);
  }
  if (endpoint.size == 0) {
    master.port = (uint16_t)rw_run_number(given[RW_RUN_MASTER_PORT], 0, UINT16_MAX, master.port);
  }
  if (plan->nodes == 1) {
    /* No other launcher needs that port, and a script may name it in a tcp:// address. */
    if (!c10d || endpoint.size == 0) {
      options->master_port = master.port;
    } else if (master.port != 0) {
      options->master = (rw_endpoint){.host = "127.0.0.1", .port = master.port};
    }
    return;
  }
  if (master.port == 0) {
    master.port = c10d && endpoint.size > 0 ? C10D_PORT : STATIC_PORT;
  }
  options->master = master;
  /* A launcher that comes back to an elastic job must say which node it is. */
  plan->any_rank = !plan->elastic && (c10d || plan->node_rank < 0);
}

/* A worker's certificate names one too. */
static bool names_its_job(const rw_options *job) {
  return job->job != NULL || rw_value_from_variable("RANKWIRE_JOB").size > 0 ||
         job->certs != NULL || rw_value_from_variable("RANKWIRE_CERTS").size > 0;
}

static void apply_rendezvous(const rw_value *given, rw_run_options *options) {
  apply_rendezvous_settings(given[RW_RUN_RDZV_CONF], options);
  if (given[RW_RUN_STANDALONE].size > 0) {
    if (options->plan.nodes > 1) {
      rw_cli_usage("run", "%s is for one node: drop it, and give --rdzv-endpoint",
                   given[RW_RUN_STANDALONE].source);
    }
    return;
  }
  apply_address(given, options);
  static char job[RW_MAX_NAME + 1];
  rw_value id = given[RW_RUN_RDZV_ID];
  if (id.size > 0 && !rw_value_is(id, "none") && !names_its_job(&options->job)) {
    rw_scope_from_text(id.text, id.size, job);
    options->job.job = job;
  }
  if (given[RW_RUN_LOCAL_ADDR].size > 0 && options->plan.nodes > 1) {
    (void)setenv("RANKWIRE_ADVERTISE", given[RW_RUN_LOCAL_ADDR].text, 1);
  }
}

static int64_t item_number(rw_value item, int64_t high, rw_value whole, const char *advice) {
  int64_t number = 0;
  if (item.size == 0 || rw_value_integer(item, 0, high, &number, NULL) != RW_OK) {
    rw_run_refuse(whole, advice);
  }
  return number;
}

/* The streams of a local rank that "3" or "0:1,1:2" names. */
static unsigned streams_of(rw_value list, int32_t local_rank) {
  static const char advice[] =
      "use 1 for standard output, 2 for standard error or 3 for both, or a list such as 0:1,1:2";
  unsigned streams = 0;
  for (rw_value rest = list; rest.size > 0;) {
    rw_value item = split(&rest, ',');
    bool ours = strchr(list.text, ':') == NULL ||
                item_number(split(&item, ':'), RW_MAX_WORLD, list, advice) == local_rank;
    unsigned named = (unsigned)item_number(item, BOTH_STREAMS, list, advice);
    streams = ours ? named : streams;
  }
  return streams;
}

static void apply_output(const rw_value *given, rw_run_options *options) {
  rw_value filter = given[RW_RUN_LOCAL_RANKS_FILTER];
  options->hidden_streams = gpr_zalloc((size_t)options->plan.workers);
  for (int32_t local = 0; local < options->plan.workers; local++) {
    unsigned redirected =
        streams_of(given[RW_RUN_REDIRECTS], local) & ~streams_of(given[RW_RUN_TEE], local);
    if (redirected != 0 && options->log_dir == NULL) {
      rw_run_refuse(given[RW_RUN_REDIRECTS], "give --log-dir too, for the files");
    }
    bool shown = filter.size == 0;
    for (rw_value rest = filter; rest.size > 0;) {
      shown |=
          item_number(split(&rest, ','), RW_MAX_WORLD, filter, "use a list such as 0,1") == local;
    }
    options->hidden_streams[local] = (uint8_t)(shown ? redirected : BOTH_STREAMS);
  }
}

void rw_run_apply_torchrun(const rw_run_flags *flags, rw_run_options *options) {
  const rw_value *given = flags->given;
  check_unused(given);
  if (flags->as_torchrun) {
    options->plan.workers = count_workers(given[RW_RUN_NPROC_PER_NODE]);
  } else if (given[RW_RUN_NPROC_PER_NODE].size > 0) {
    rw_cli_usage("run", "give only one of --nproc-per-node, -n and --group");
  }
  options->role = given[RW_RUN_ROLE].size > 0 ? given[RW_RUN_ROLE].text : "default";
  apply_rendezvous(given, options);
  apply_output(given, options);
}
