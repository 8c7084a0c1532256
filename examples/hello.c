/* Two workers greet each other. Run it with: rankwire run -n 2 -- ./hello */
#include <rankwire/rankwire.h>
#include <stdio.h>

static void greet(rw_call *call, void *context) {
  (void)context;
  const char *caller = rw_call_worker(call);
  char text[300];
  int size = snprintf(text, sizeof text, "hello, %s", caller != NULL ? caller : "stranger");
  rw_buffer *reply = rw_buffer_copy(text, (size_t)size);
  rw_call_reply(call, reply);
  rw_buffer_unref(reply);
}

int main(void) {
  rw_agent *agent = NULL;
  rw_buffer *reply = NULL;
  rw_worker_info me;
  rw_error error = {.code = RW_OK};
  if (rw_agent_create(NULL, &agent, &error) ||
      rw_server_register(rw_agent_server(agent), "greet", greet, NULL, &error) ||
      rw_agent_start(agent, &error) ||
      rw_worker_table_current(rw_agent_workers(agent), &me, &error) ||
      rw_client_call(rw_agent_client(agent), rw_to_rank(me.rank ^ 1), "greet", NULL,
                     RW_DEFAULT_TIMEOUT, &reply, &error) ||
      rw_agent_shutdown(agent, RW_DEFAULT_TIMEOUT, &error)) {
    (void)fprintf(stderr, "%s\n", error.message);
  } else {
    rw_bytes text = rw_buffer_segment(reply, 0);
    printf("%.*s\n", (int)text.size, (const char *)text.data);
  }
  rw_buffer_unref(reply);
  rw_agent_destroy(agent);
  return error.code != RW_OK;
}
