/* The functions that the scripted worker serves. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tests/support/worker/worker.h"

static atomic_int holding;
static atomic_bool released;
static atomic_int hops;
static atomic_int runs;

__attribute__((format(printf, 2, 3))) static void reply_text(rw_call *call, const char *format,
                                                             ...) {
  char text[1024];
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  rw_buffer *reply = rw_buffer_copy(text, strlen(text));
  rw_call_reply(call, reply);
  rw_buffer_unref(reply);
}

static long request_number(const rw_call *call) {
  rw_bytes bytes = rw_buffer_segment(rw_call_request(call), 0);
  char text[32];
  (void)snprintf(text, sizeof text, "%.*s", (int)bytes.size, (const char *)bytes.data);
  return strtol(text, NULL, 10);
}

static rw_worker_info me(const rw_agent *agent) {
  rw_worker_info info;
  if (rw_worker_table_current(rw_agent_workers(agent), &info, NULL) != RW_OK) {
    abort();
  }
  return info;
}

static void echo(rw_call *call, void *agent) {
  (void)agent;
  rw_call_reply(call, rw_call_request(call));
}

static void size(rw_call *call, void *agent) {
  (void)agent;
  reply_text(call, "%zu", rw_buffer_size(rw_call_request(call)));
}

static void whoami(rw_call *call, void *agent) { reply_text(call, "%s", me(agent).name); }

static void caller(rw_call *call, void *agent) {
  (void)agent;
  const rw_identity *identity = rw_call_identity(call);
  const char *worker = rw_call_worker(call);
  reply_text(call, "%s/%s/%s/%s", identity->tenant, identity->job, rw_role_name(identity->role),
             worker == NULL ? "-" : worker);
}

static void time_left(rw_call *call, void *agent) {
  (void)agent;
  reply_text(call, "%f", rw_call_time_left(call));
}

/* Fails with the status code in the request. */
static void fail(rw_call *call, void *agent) {
  (void)agent;
  rw_call_fail(call, (rw_status)request_number(call), "asked to fail");
}

/* Keeps the caller waiting until it gives up, or until the command `release`. */
static void hold(rw_call *call, void *agent) {
  (void)agent;
  holding++;
  while (!released && !rw_call_wait_cancelled(call, 0.005)) {
  }
  holding--;
  reply_text(call, "released");
}

/* Keeps its thread computing until the command `release`. */
static void spin(rw_call *call, void *agent) {
  (void)agent;
  holding++;
  while (!released) {
  }
  holding--;
  reply_text(call, "released");
}

/* Replies with how often it has run. */
static void count_runs(rw_call *call, void *agent) {
  (void)agent;
  reply_text(call, "%d", ++runs);
}

static void held(rw_call *call, void *agent) {
  (void)agent;
  reply_text(call, "%d", holding);
}

/* Passes a countdown on to the next rank without waiting for it, so that only the job as a whole
 * knows of the chain. It counts down only on workers that have reached shutdown. */
static void chain(rw_call *call, void *agent) {
  usleep(1000);
  int step = worker_leaving;
  long left = request_number(call) - step;
  hops += step;
  if (left > 0) {
    char text[32];
    rw_buffer *request = rw_buffer_copy(text, (size_t)snprintf(text, sizeof text, "%ld", left));
    rw_rank next = (me(agent).rank + 1) % (rw_rank)rw_worker_table_size(rw_agent_workers(agent));
    rw_error error;
    if (rw_client_start(rw_agent_client(agent), rw_to_rank(next), "chain", request,
                        RW_DEFAULT_TIMEOUT, NULL, NULL, NULL, &error) != RW_OK) {
      (void)fprintf(stderr, "the chain broke: %s\n", error.message);
    }
    rw_buffer_unref(request);
  }
  rw_call_reply(call, NULL);
}

static void fallback(rw_call *call, void *agent) {
  (void)agent;
  rw_bytes bytes = rw_buffer_segment(rw_call_request(call), 0);
  reply_text(call, "default got %.*s", (int)bytes.size, (const char *)bytes.data);
}

rw_status worker_register_functions(rw_agent *agent, rw_error *error) {
  static const struct {
    const char *name;
    rw_handler_fn handler;
  } functions[] = {
      {"echo", echo},
      {"size", size},
      {"whoami", whoami},
      {"caller", caller},
      {"fail", fail},
      {"hold", hold},
      {"held", held},
      {"chain", chain},
      {"time_left", time_left},
      {"spin", spin},
      {"count_runs", count_runs},
  };
  rw_status status = RW_OK;
  for (size_t i = 0; status == RW_OK && i < sizeof functions / sizeof functions[0]; i++) {
    status = rw_server_register(rw_agent_server(agent), functions[i].name, functions[i].handler,
                                agent, error);
  }
  return status;
}

rw_status worker_default_handler(rw_error *error) {
  return rw_server_register(rw_agent_server(worker_agent), NULL, fallback, NULL, error);
}

rw_status worker_holding(rw_error *error) {
  (void)error;
  worker_answer("%d", holding);
  return RW_OK;
}

rw_status worker_release(rw_error *error) {
  (void)error;
  released = true;
  return RW_OK;
}

rw_status worker_hops(rw_error *error) {
  (void)error;
  worker_answer("%d", hops);
  return RW_OK;
}
