/* The scripted worker's command loop, and its basic commands. */
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/support/worker/worker.h"

rw_agent *worker_agent;
atomic_bool worker_leaving;

enum { ANSWER_SIZE = 16384 };

static _Thread_local char *words;
static _Thread_local char answer[ANSWER_SIZE];
static rw_future *pending[64];
static size_t pending_count;

char *worker_word(void) {
  static char none[] = "";
  char *word = strsep(&words, " ");
  return word == NULL ? none : word;
}

long worker_number(void) { return strtol(worker_word(), NULL, 10); }

double worker_seconds(void) { return strtod(worker_word(), NULL); }

rw_target worker_target(void) {
  const char *word = worker_word();
  char *end = NULL;
  long rank = strtol(word, &end, 10);
  return *end == '\0' ? rw_to_rank((rw_rank)rank) : rw_to_name(word);
}

void worker_answer(const char *format, ...) {
  size_t used = strlen(answer);
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(answer + used, sizeof answer - used, format, arguments);
  va_end(arguments);
}

rw_status worker_fail(rw_error *error, const char *format, ...) {
  *error = (rw_error){.code = RW_INTERNAL};
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(error->message, sizeof error->message, format, arguments);
  va_end(arguments);
  return error->code;
}

static rw_status leave(rw_error *error) { return rw_agent_leave(worker_agent, error); }

static rw_status destroy(rw_error *error) {
  (void)error;
  rw_agent_destroy(worker_agent);
  worker_agent = NULL;
  return RW_OK;
}

static rw_status create(rw_error *error) {
  worker_leaving = false;
  rw_status status = rw_agent_create(&worker_options, &worker_agent, error);
  return status != RW_OK ? status : worker_register_functions(worker_agent, error);
}

static rw_status start(rw_error *error) {
  rw_status status = worker_agent == NULL ? create(error) : RW_OK;
  return status != RW_OK ? status : rw_agent_start(worker_agent, error);
}

static rw_status shut_down(rw_error *error) {
  worker_leaving = true;
  return rw_agent_shutdown(worker_agent, worker_seconds(), error);
}

static rw_status address(rw_error *error) {
  (void)error;
  worker_answer("%s", rw_server_address(rw_agent_server(worker_agent)));
  return RW_OK;
}

static rw_status list_workers(bool states, rw_error *error) {
  const rw_worker_table *table = rw_agent_workers(worker_agent);
  for (rw_rank rank = 0; rank < (rw_rank)rw_worker_table_size(table); rank++) {
    rw_worker_info info;
    if (rw_worker_table_by_rank(table, rank, &info, error) != RW_OK) {
      return error->code;
    }
    worker_answer("%s", rank == 0 ? "" : " ");
    if (states) {
      worker_answer("%s", rw_worker_state_name(info.state));
    } else {
      worker_answer("%s@%s:%d", info.name, info.ip, info.port);
    }
  }
  return RW_OK;
}

static rw_status table(rw_error *error) { return list_workers(false, error); }
static rw_status states(rw_error *error) { return list_workers(true, error); }

static rw_status begin_call(rw_target to, const char *function, const char *payload, size_t size,
                            rw_future **future, rw_error *error) {
  rw_buffer *request = rw_buffer_copy(payload, size);
  rw_status status = rw_client_start(rw_agent_client(worker_agent), to, function, request,
                                     RW_DEFAULT_TIMEOUT, NULL, NULL, future, error);
  rw_buffer_unref(request);
  return status;
}

static rw_status end_call(rw_future *future, rw_error *error) {
  rw_buffer *reply = NULL;
  rw_status status = rw_future_result(future, &reply, error);
  rw_future_release(future);
  rw_bytes text = rw_buffer_segment(reply, 0);
  worker_answer("%.*s", (int)text.size, (const char *)text.data);
  rw_buffer_unref(reply);
  return status;
}

static rw_status begin_from_words(rw_future **future, rw_error *error) {
  rw_target to = worker_target();
  const char *function = worker_word();
  const char *payload = worker_word();
  return begin_call(to, function, payload, strlen(payload), future, error);
}

static rw_status begin(rw_error *error) {
  if (pending_count == sizeof pending / sizeof pending[0]) {
    return worker_fail(error, "too many calls have begun");
  }
  rw_status status = begin_from_words(&pending[pending_count], error);
  pending_count += status == RW_OK;
  return status;
}

static rw_status result(rw_error *error) {
  return pending_count == 0 ? worker_fail(error, "no call has begun")
                            : end_call(pending[--pending_count], error);
}

static rw_status call(rw_error *error) {
  rw_future *future = NULL;
  rw_status status = begin_from_words(&future, error);
  return status != RW_OK ? status : end_call(future, error);
}

static rw_status send_bytes(rw_error *error) {
  rw_target to = worker_target();
  size_t size = (size_t)worker_number();
  char *zeros = calloc(1, size);
  rw_future *future = NULL;
  rw_status status = begin_call(to, "size", zeros, size, &future, error);
  free(zeros);
  return status != RW_OK ? status : end_call(future, error);
}

static rw_status wait_for_input_to_end(rw_error *error) {
  (void)error;
  while (getchar() != EOF) {
  }
  return RW_OK;
}

static rw_status exit_now(rw_error *error) {
  (void)error;
  exit((int)worker_number());
}

static rw_status die(rw_error *error) {
  (void)raise(SIGKILL);
  return worker_fail(error, "survived SIGKILL");
}

static rw_status run_command(rw_error *error);

// NOLINTNEXTLINE(misc-no-recursion): `on` is a prefix to another command.
static rw_status on_rank(rw_error *error) {
  const char *rank = getenv("RANKWIRE_RANK");
  return rank != NULL && strcmp(rank, worker_word()) == 0 ? run_command(error) : RW_OK;
}

static void answer_with_failure(rw_status status, const rw_error *error) {
  answer[0] = '\0';
  worker_answer("%s [", rw_status_name(status));
  for (uint32_t i = 0; i < error->rank_count; i++) {
    worker_answer("%s%d", i == 0 ? "" : ",", error->ranks[i]);
  }
  worker_answer("] %s", error->message);
}

// NOLINTNEXTLINE(misc-no-recursion): `fails` is a prefix to another command.
static rw_status fails(rw_error *error) {
  rw_status status = run_command(error);
  if (status == RW_OK) {
    return worker_fail(error, "it did not fail");
  }
  answer_with_failure(status, error);
  return RW_OK;
}

typedef struct aside_command {
  struct aside_command *earlier;
  pthread_t thread;
  atomic_bool done;
  rw_status status;
  rw_error error;
  char text[ANSWER_SIZE]; /* the command, and then its answer */
} aside_command;

static aside_command *latest_aside;

static void *run_aside(void *context) {
  aside_command *command = context;
  words = command->text;
  command->status = run_command(&command->error);
  memcpy(command->text, answer, sizeof answer);
  command->done = true;
  return NULL;
}

static rw_status aside(rw_error *error) {
  aside_command *command = calloc(1, sizeof *command);
  (void)snprintf(command->text, sizeof command->text, "%s", words);
  command->earlier = latest_aside;
  latest_aside = command;
  return pthread_create(&command->thread, NULL, run_aside, command) == 0
             ? RW_OK
             : worker_fail(error, "cannot start a thread");
}

static rw_status busy(rw_error *error) {
  (void)error;
  worker_answer("%s", latest_aside != NULL && !latest_aside->done ? "yes" : "no");
  return RW_OK;
}

static rw_status outcome(rw_error *error) {
  aside_command *command = latest_aside;
  if (command == NULL) {
    return worker_fail(error, "no command runs aside");
  }
  latest_aside = command->earlier;
  pthread_join(command->thread, NULL);
  worker_answer("%s", command->text);
  *error = command->error;
  rw_status status = command->status;
  free(command);
  return status;
}

static const worker_command commands[] = {
    {"set", worker_set},   /* option=VALUE or VARIABLE=VALUE, any number */
    {"peer", worker_peer}, /* NAME RANK ADDRESS: adds to the given table */
    {"create", create},
    {"default-handler", worker_default_handler},
    {"start", start},        /* creates the agent too, if need be */
    {"shutdown", shut_down}, /* [TIMEOUT] */
    {"leave", leave},
    {"destroy", destroy},
    {"address", address},
    {"table", table},
    {"states", states},
    {"call", call},              /* WORKER FUNCTION [PAYLOAD] */
    {"begin", begin},            /* the same, but `result` waits for it */
    {"result", result},          /* of the last `begin` that has had none */
    {"send", send_bytes},        /* WORKER SIZE */
    {"barrier", worker_barrier}, /* [TIMEOUT] */
    {"gather", worker_gather},   /* [TIMEOUT]: everyone's name, in rank order */
    {"regroup", worker_regroup}, /* [TIMEOUT [MIN_WORKERS]]: gives the generation */
    {"add", worker_add},         /* KEY AMOUNT: gives the sum */
    {"keys", worker_keys},       /* counts them */
    {"publish", worker_publish}, /* NAME SIZE: gives the version */
    {"fetch", worker_fetch},     /* NAME [NEWER_THAN [TIMEOUT]]: gives the version and the size */
    {"unpublish", worker_unpublish},     /* NAME */
    {"put", worker_put},                 /* KEY SIZE */
    {"get", worker_get},                 /* KEY [TIMEOUT]: gives the size */
    {"push", worker_push},               /* KEY SIZE */
    {"pop", worker_pop},                 /* KEY [TIMEOUT]: gives the size */
    {"delete", worker_delete},           /* KEY */
    {"count-until", worker_count_until}, /* KEY END: adds 1 until END is set, and gives how often */
    {"barriers", worker_barriers},       /* COUNT: each is checked, by adding to "arrivals" */
    {"holding", worker_holding},         /* counts the handlers that wait for `release` */
    {"release", worker_release},
    {"hops", worker_hops},
    {"traffic", worker_traffic}, /* WORKER: calls it from a thread until `quiet` */
    {"quiet", worker_quiet},
    {"cycles", worker_cycles}, /* COUNT */
    {"fork-and-use", worker_fork_and_use},
    {"fork-and-linger", worker_fork_and_linger},
    {"fork-and-cycle", worker_fork_and_cycle},
    {"on", on_rank},      /* RANK COMMAND: only where RANKWIRE_RANK is that */
    {"fails", fails},     /* COMMAND: succeeds if that fails, and gives its error */
    {"aside", aside},     /* COMMAND: runs it on a new thread */
    {"busy", busy},       /* whether the last `aside` still runs */
    {"outcome", outcome}, /* of the last `aside` that has had none */
    {"wait", wait_for_input_to_end},
    {"exit", exit_now}, /* STATUS */
    {"die", die},
};

static rw_status run_command(rw_error *error) {
  const char *name = worker_word();
  for (size_t i = 0; i < sizeof commands / sizeof commands[0]; i++) {
    if (strcmp(name, commands[i].name) == 0) {
      return commands[i].run(error);
    }
  }
  for (const worker_command *more = worker_more_commands; more != NULL && more->name != NULL;
       more++) {
    if (strcmp(name, more->name) == 0) {
      return more->run(error);
    }
  }
  return worker_fail(error, "no command \"%s\"", name);
}

static bool execute(char *line) {
  words = line;
  answer[0] = '\0';
  rw_error error;
  rw_status status = run_command(&error);
  if (status == RW_OK) {
    printf("OK%s%s\n", answer[0] == '\0' ? "" : " ", answer);
  } else {
    answer_with_failure(status, &error);
    puts(answer);
  }
  (void)fflush(stdout);
  return status == RW_OK;
}

int main(int argc, char **argv) {
  bool going = true;
  for (int i = 1; going && i < argc; i++) {
    going = execute(argv[i]);
  }
  for (char line[4096]; going && fgets(line, sizeof line, stdin) != NULL;) {
    *strchrnul(line, '\n') = '\0';
    (void)execute(line);
  }
  rw_agent_destroy(worker_agent);
  worker_agent = NULL;
  worker_free_settings();
  return going ? EXIT_SUCCESS : EXIT_FAILURE;
}
