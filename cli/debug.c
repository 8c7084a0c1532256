/* `rankwire debug`: a terminal for the pdb of a worker. python/rankwire/_debugger.py is the other
 * end, and describes the messages. */
#include <errno.h>
#include <inttypes.h>
#include <locale.h>
#include <openssl/rand.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "cli/cli.h"
#include "cli/flags.h"
#include "cli/worker_client.h"

static const char help[] =
    "Usage: rankwire debug [OPTION]... [WORKER]\n"
    "Attaches to the pdb of WORKER (a name, or else a rank), which waits in breakpoint(); by\n"
    "default, of the one that does. Ctrl-D and Ctrl-C leave it waiting.\n"
    "\n"  //
    RW_LAUNCH_HELP RW_COORDINATOR_HELP RW_JOB_HELP;

enum { ATTACH = 'A', LINE = 'L', END_OF_INPUT = 'E', POLL = 'P' };
enum { PROMPT = '>', BUSY = '.', RESUMED = 'r', CONTINUED = 'c', DETACHED = 'd' };
enum { ID_SIZE = 16, MAX_LINE = 32 * 1024, POLL_MS = 500 };

typedef struct attachment {
  rw_worker_client to;
  char id[ID_SIZE + 1];
  char state;
} attachment;

/* The coordinator hears of a breakpoint with the worker's next heartbeat, so this waits a little.
 */
static rw_status find_stopped(rw_job_view *view, rw_job_row *row, rw_error *error) {
  size_t count = 0;
  rw_error several = rw_error_of(RW_INVALID_ARGUMENT, "several workers wait; name one of:");
  for (rw_time deadline = rw_after(3 * RW_SECOND); count == 0 && rw_now() < deadline;) {
    RW_TRY(rw_job_view_refresh(view, error));
    for (size_t i = 0; i < view->worker_count + view->candidate_count; i++) {
      if (rankwire_v1_WorkerStatus_at_breakpoint(i < view->worker_count
                                                     ? view->workers[i]
                                                     : view->candidates[i - view->worker_count])) {
        *row = rw_job_view_row(view, i);
        rw_error_append(&several, count++ == 0 ? " " : ", ");
        rw_error_append(&several, row->name);
      }
    }
    (void)poll(NULL, 0, count == 0 ? 100 : 0);
  }
  if (count == 0) {
    return rw_fail(error, RW_NOT_FOUND, "no worker of the job waits in breakpoint()");
  }
  return count == 1 ? RW_OK : rw_fail_with(error, &several);
}

/* Sends one request, prints the output in its reply, and keeps the worker's state. */
static rw_status exchange(attachment *self, char kind, rw_bytes line, rw_error *error) {
  static char message[1 + ID_SIZE + MAX_LINE];
  message[0] = kind;
  memcpy(message + 1, self->id, ID_SIZE);
  memcpy(message + 1 + ID_SIZE, line.data, line.size);
  rw_buffer *request = rw_buffer_copy(message, 1 + ID_SIZE + line.size);
  rw_buffer *reply = NULL;
  /* What was typed may hold the GIL for any time. */
  rw_status status = rw_client_call(self->to.client, rw_to_name(self->to.row.name),
                                    "rankwire.debug", request, RW_NO_TIMEOUT, &reply, error);
  rw_buffer_unref(request);
  RW_TRY(status);
  rw_bytes bytes = rw_buffer_count(reply) == 1 ? rw_buffer_segment(reply, 0) : (rw_bytes){0};
  if (bytes.size == 0) {
    status = rw_fail(error, RW_INTERNAL, "the worker's reply is not a debugger's");
  } else {
    self->state = *(const char *)bytes.data;
    rw_cli_print_bytes((rw_bytes){(const char *)bytes.data + 1, bytes.size - 1});
    if (fflush(stdout) != 0) {
      status = rw_fail(error, RW_UNKNOWN, "cannot write to standard output: %s", strerror(errno));
    }
  }
  rw_buffer_unref(reply);
  return status;
}

/* It reads by the byte, so that poll() knows of all that is left. While the user thinks it polls
 * the worker, and so learns of a takeover or a loss. */
static rw_status answer_prompt(attachment *self, rw_error *error) {
  static char line[MAX_LINE];
  size_t size = 0;
  if (poll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLIN}, 1, POLL_MS) == 0) {
    return exchange(self, POLL, (rw_bytes){line, 0}, error);
  }
  while ((size == 0 || line[size - 1] != '\n') && read(STDIN_FILENO, line + size, 1) == 1) {
    if (++size == MAX_LINE) {
      return rw_fail(error, RW_INVALID_ARGUMENT, "a line must have under %d bytes", MAX_LINE);
    }
  }
  return exchange(self, size == 0 ? END_OF_INPUT : LINE, (rw_bytes){line, size}, error);
}

static rw_status converse(attachment *self, rw_error *error) {
  const rw_bytes none = {"", 0};
  uint64_t id = 0;
  (void)RAND_bytes((unsigned char *)&id, sizeof id);
  (void)snprintf(self->id, sizeof self->id, "%016" PRIx64, id);
  rw_status status = exchange(self, ATTACH, none, error);
  if (status == RW_NOT_FOUND) {
    return rw_fail(error, status, "%s is no Python worker, so it has no pdb", self->to.row.name);
  }
  /* After `continue`, one more poll catches a breakpoint() that follows at once. */
  for (char before = 0; status == RW_OK && self->state != DETACHED &&
                        !(self->state == CONTINUED && before == CONTINUED);) {
    before = self->state;
    status = before == PROMPT ? answer_prompt(self, error) : exchange(self, POLL, none, error);
  }
  bool gone = status == RW_UNAVAILABLE || status == RW_WORKER_LOST || status == RW_CANCELLED;
  if (self->state == DETACHED) {
    rw_say("detached: %s still waits", self->to.row.name);
  } else if (gone && self->state == RESUMED) {
    rw_say("%s has ended, or cannot be reached any more", self->to.row.name);
  }
  return gone && (self->state == RESUMED || self->state == CONTINUED) ? RW_OK : status;
}

int rw_cli_debug(int argc, char **argv) {
  static const struct option table[] = {RW_LAUNCH_FLAG, RW_COORDINATOR_FLAG, RW_JOB_FLAGS};
  rw_options options = RW_OPTIONS_INIT;
  rw_flags flags = {"debug", help, table, .options = &options, .takes_arguments = true};
  (void)rw_flags_next(&flags, argc, argv);
  if (argc - optind > 1) {
    rw_cli_usage("debug", "give at most one worker");
  }
  (void)setlocale(LC_CTYPE, "");
  rw_job_view view = {.launch = flags.launch};
  attachment self = {0};
  rw_error error;
  rw_status status = rw_job_view_open(&view, &options, RW_ROLE_WORKER, &error);
  rw_job_row stopped = {0};
  if (status == RW_OK && optind == argc) {
    status = find_stopped(&view, &stopped, &error);
  }
  if (status == RW_OK) {
    status = rw_worker_client_open(&self.to, &view, options, RW_ROLE_WORKER,
                                   optind < argc ? argv[optind] : stopped.name, &error);
  }
  rw_job_view_close(&view);
  if (status == RW_OK) {
    status = converse(&self, &error);
  }
  rw_worker_client_close(&self.to);
  return status == RW_OK ? EXIT_SUCCESS : rw_cli_failed(&error);
}
