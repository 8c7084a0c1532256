/* `rankwire call`: one call to a worker, from outside its job. */
#include <errno.h>
#include <locale.h>
#include <rankwire/client.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <wchar.h>
#include <wctype.h>

#include "cli/cli.h"
#include "cli/flags.h"
#include "cli/job_view.h"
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

static rw_status find_worker(const rw_job_view *view, const char *worker, rw_job_row *row,
                             rw_error *error) {
  for (size_t i = 0; i < view->worker_count + view->candidate_count; i++) {
    *row = rw_job_view_row(view, i);
    bool is_in = i < view->worker_count || (row->group[0] != '\0' && row->state != RW_UNINITED);
    if (is_in && row->name[0] != '\0' && strcmp(row->name, worker) == 0) {
      return RW_OK;
    }
  }
  long rank = 0;
  if (rw_text_to_integer(worker, 0, (long)view->worker_count - 1, &rank)) {
    *row = rw_job_view_row(view, (size_t)rank);
    return RW_OK;
  }
  return rw_fail(error, RW_NOT_FOUND,
                 "no worker of the job has the name or rank \"%s\": `rankwire status` lists them",
                 worker);
}

static rw_status check_serving(const rw_job_row *row, rw_error *error) {
  switch (row->state) {
    case RW_UNINITED:
      return rw_fail(error, RW_UNAVAILABLE, "rank %d has not joined the job yet", row->rank);
    case RW_COMPLETED:
      return rw_fail(error, RW_UNAVAILABLE, "rank %d has left the job", row->rank);
    case RW_LOST:
      return rw_fail(error, RW_WORKER_LOST, "rank %d is lost: %s", row->rank, row->cause);
    default:
      return RW_OK;
  }
}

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

static rw_status create_client(rw_options options, const rw_job_row *row, rw_client **client,
                               rw_error *error) {
  rw_worker_table *table = rw_worker_table_create();
  rw_status status = rw_worker_table_add(table, row->name, RW_MAX(row->rank, 0),
                                         rw_address_format(&row->address).text, error);
  if (status == RW_OK) {
    options.coordinator = NULL;
    options.workers = table;
    status = rw_client_create(&options, client, error);
  }
  rw_worker_table_destroy(table);
  return status;
}

/* A reply must not be able to send commands to the terminal. */
static void print_escaped(rw_bytes bytes) {
  const char *text = bytes.data;
  for (size_t at = 0; at < bytes.size;) {
    wchar_t character = 0;
    size_t size = mbrtowc(&character, text + at, bytes.size - at, &(mbstate_t){0});
    bool shown = iswprint((wint_t)character) || character == L'\n' || character == L'\t';
    if (shown && size <= bytes.size - at) {
      (void)fwrite(text + at, 1, size, stdout);
      at += size;
    } else {
      printf("\\x%02x", (unsigned char)text[at++]);
    }
  }
}

static void print_reply(const rw_buffer *reply) {
  bool terminal = isatty(STDOUT_FILENO);
  bool line_open = false;
  for (size_t i = 0; i < rw_buffer_count(reply); i++) {
    rw_bytes bytes = rw_buffer_segment(reply, i);
    if (!terminal) {
      (void)fwrite(bytes.data, 1, bytes.size, stdout);
    } else if (bytes.size > 0) {
      print_escaped(bytes);
      line_open = ((const char *)bytes.data)[bytes.size - 1] != '\n';
    }
  }
  if (line_open) {
    putchar('\n');
  }
}

static rw_status call_worker(const call_arguments *arguments, const rw_job_view *view,
                             rw_buffer **reply, rw_error *error) {
  /* An admin belongs to no job, so the handshake would fail with an error about the worker's
   * certificate. */
  if (rw_credentials_self(view->runtime->credentials)->role == RW_ROLE_ADMIN) {
    return rw_runtime_check_role(view->runtime, RW_ROLE_CLIENT, error);
  }
  rw_job_row row = {0};
  RW_TRY(find_worker(view, arguments->worker, &row, error));
  RW_TRY(check_serving(&row, error));
  rw_buffer *request = NULL;
  RW_TRY(make_request(arguments->payload, view->runtime->settings.max_client_payload, &request,
                      error));
  rw_client *client = NULL;
  /* A certificate for all of a tenant's jobs does not say which job to expect of the worker. */
  char job[RW_MAX_NAME + 1];
  rw_job_view_text(job, rankwire_v1_JobStatus_job(view->status));
  rw_options options = arguments->options;
  options.job = job;
  rw_status status = create_client(options, &row, &client, error);
  if (status == RW_OK) {
    status = rw_client_call(client, rw_to_name(row.name), arguments->function, request,
                            arguments->timeout, reply, error);
    rw_client_destroy(client);
  }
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
