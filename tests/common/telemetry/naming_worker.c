/* The scripted worker, with a command that registers a function of any name. */
#include "tests/support/worker/worker.h"

static void echo(rw_call *call, void *context) {
  (void)context;
  rw_call_reply(call, rw_call_request(call));
}

static rw_status register_echo(rw_error *error) {
  return rw_server_register(rw_agent_server(worker_agent), worker_word(), echo, NULL, error);
}

const worker_command worker_more_commands[] = {{"register", register_echo}, {NULL, NULL}};
