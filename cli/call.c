/* `rankwire call`: one call to a worker, from outside its job. */
#include <errno.h>
#include <locale.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "cli/cli.h"
#include "cli/flags.h"
#include "cli/worker_client.h"
#include "common/base/memory.h"

static const char help[] =
    "Usage: rankwire call [OPTION]... WORKER FUNCTION [PAYLOAD]\n"
    "Calls a function that WORKER (a name, or else a rank) has registered, and prints the reply.\n"
    "A PAYLOAD of - is read from standard input. A Python function takes its arguments as JSON.\n"
    "\n"
    "  --timeout SECONDS      how long to wait for the reply (500; inf for no limit)\n"  //
    RW_LAUNCH_HELP RW_COORDINATOR_HELP RW_JOB_HELP;

typedef struct call_arguments {
  rw_options options;
  double timeout;
  const char *launch;
  const char *worker;
  const char *function;
  const char *payload;
} call_arguments;

static rw_status read_input(size_t limit, rw_buffer **request, rw_error *error) {
  /* Pages that are never written cost nothing, so there is no need to grow it. */
  char *data = malloc(limit + 1);
  if (data == NULL) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED, "no memory for standard input");
  }
  rw_bytes bytes = {data, fread(data, 1, limit + 1, stdin)};
  rw_status status = RW_OK;
  if (ferror(stdin)) {
    status = rw_fail(error, RW_UNKNOWN, "cannot read standard input: %s", strerror(errno));
  } else if (bytes.size > limit) {
    status = rw_fail(error, RW_RESOURCE_EXHAUSTED,
                     "standard input is over the limit of %zu MiB for a client's payload",
                     limit / RW_MIB);
  } else {
    *request = rw_buffer_wrap(&bytes, 1, free, data);
  }
  if (*request == NULL) {
    free(data);
  }
  return status;
}

static rw_status make_request(const char *payload, size_t limit, rw_buffer **request,
                              rw_error *error) {
  if (strcmp(payload, "-") == 0) {
    RW_TRY(read_input(limit, request, error));
  } else {
    *request = rw_buffer_copy(payload, strlen(payload));
  }
  return *request != NULL ? RW_OK : rw_fail(error, RW_RESOURCE_EXHAUSTED, "out of memory");
}

static void print_reply(const rw_buffer *reply) {
  bool line_open = false;
  for (size_t i = 0; i < rw_buffer_count(reply); i++) {
    rw_bytes bytes = rw_buffer_segment(reply, i);
    if (bytes.size > 0) {
      rw_cli_print_bytes(bytes);
      line_open = ((const char *)bytes.data)[bytes.size - 1] != '\n';
    }
  }
  if (line_open && isatty(STDOUT_FILENO)) {
    putchar('\n');
  }
}

static rw_status call_worker(const call_arguments *arguments, const rw_job_view *view,
                             rw_buffer **reply, rw_error *error) {
  rw_worker_client to = {0};
  rw_buffer *request = NULL;
  rw_status status = rw_worker_client_open(&to, view, arguments->options, RW_ROLE_CLIENT,
                                           arguments->worker, error);
  if (status == RW_OK) {
    status = make_request(arguments->payload, view->runtime->settings.max_client_payload, &request,
                          error);
  }
  if (status == RW_OK) {
    status = rw_client_call(to.client, rw_to_name(to.row.name), arguments->function, request,
                            arguments->timeout, reply, error);
  }
  rw_worker_client_close(&to);
  rw_buffer_unref(request);
  return status;
}

static int call(const call_arguments *arguments) {
  /* Tells which characters the terminal can show. It must precede the threads. */
  (void)setlocale(LC_CTYPE, "");
  rw_job_view view = {.launch = arguments->launch};
  rw_buffer *reply = NULL;
  rw_error error;
  rw_status status = rw_job_view_open(&view, &arguments->options, RW_ROLE_CLIENT, &error);
  if (status == RW_OK) {
    status = call_worker(arguments, &view, &reply, &error);
  }
  rw_job_view_close(&view);
  if (status != RW_OK) {
    return rw_cli_failed(&error);
  }
  print_reply(reply);
  rw_buffer_unref(reply);
  return EXIT_SUCCESS;
}

int rw_cli_call(int argc, char **argv) {
  static const struct option table[] = {{"timeout", required_argument, NULL, RW_FLAG_OWN},
                                        RW_LAUNCH_FLAG,
                                        RW_COORDINATOR_FLAG,
                                        RW_JOB_FLAGS};
  call_arguments arguments = {.options = RW_OPTIONS_INIT, .timeout = RW_DEFAULT_TIMEOUT};
  rw_flags flags = {"call", help, table, .options = &arguments.options, .takes_arguments = true};
  while (rw_flags_next(&flags, argc, argv)) {
    char *end = NULL;
    arguments.timeout = strtod(optarg, &end);
    if (*end != '\0' || !(arguments.timeout > 0)) {
      rw_cli_usage("call", "--timeout takes a number of seconds above 0, not \"%s\"", optarg);
    }
  }
  int count = argc - optind;
  if (count < 2 || count > 3) {
    rw_cli_usage("call", "give a worker, a function and at most one payload");
  }
  arguments.launch = flags.launch;
  arguments.worker = argv[optind];
  arguments.function = argv[optind + 1];
  arguments.payload = count == 3 ? argv[optind + 2] : "";
  return call(&arguments);
}
