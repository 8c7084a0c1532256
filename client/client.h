/* The client's functions that only the library uses. */
#pragma once

#include <rankwire/client.h>

#include "common/runtime/runtime.h"
#include "common/threads/nesting.h"

/* Stop it before `runtime` is destroyed, and drop its reference afterwards. */
rw_client *rw_client_create_on(rw_runtime *runtime);
void rw_client_unref(rw_client *client);

/* Cancels the calls in flight, closes the connections, and refuses new calls. */
void rw_client_stop(rw_client *client);

/* Fails the calls in flight, and all later ones, with `reason`. It does not block. */
void rw_client_fail_all(rw_client *client, const rw_error *reason);

typedef struct rw_call_options {
  rw_target to;
  const char *function;
  /* Stands for `function` in errors and in the server's metrics, where one function carries many
   * of the program's. May be NULL. It is cut to RW_MAX_LABEL bytes. */
  const char *label;
  unsigned depth; /* rw_nesting_call_depth; or RW_MAX_DEPTH, which is never held back */
  double timeout;
  rw_reply_fn done;
  void *context;
  uint64_t serial_key; /* as for rw_client_start_serial, or 0 */
} rw_call_options;

/* rw_client_start, with all its options. */
RW_MUST_USE rw_status rw_client_start_call(rw_client *client, const rw_call_options *options,
                                           rw_buffer *request, rw_future **future, rw_error *error);

/* Gives a call that was started without a callback one. False if it has completed. */
bool rw_future_notify(rw_future *future, rw_reply_fn done, void *context);

/* Describes a wait for the call, for a thread that waits outside the library. The wait borrows
 * `worker`, and the future. Returns the activity to begin it in, which the future keeps alive. */
rw_activity *rw_future_describe_wait(rw_future *future, char worker[RW_MAX_NAME + 1],
                                     rw_wait *wait);

/* The oldest call that has been sent and has not completed, for the caller to release; or NULL. */
rw_future *rw_client_sent_call(rw_client *client);

/* Fails the calls to workers that the table says are gone. */
void rw_client_drop_gone_workers(rw_client *client);

/* How many calls are under way. Adds how many there have been to `*total`. */
size_t rw_client_activity(rw_client *client, uint64_t *total);
