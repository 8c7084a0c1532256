/* Calling functions on workers. A call runs at most once, and completes exactly once. */
#ifndef RANKWIRE_CLIENT_H
#define RANKWIRE_CLIENT_H

#include <rankwire/buffer.h>
#include <rankwire/options.h>

/* Safe from any thread, and from handlers and callbacks. */
typedef struct rw_client rw_client;
typedef struct rw_future rw_future;

/* Whom to call: the worker `name`, or if that is NULL, `rank`. */
typedef struct rw_target {
  const char *name;
  rw_rank rank;
} rw_target;

static inline rw_target rw_to_name(const char *name) {
  rw_target target = {name, RW_NO_RANK};
  return target;
}

static inline rw_target rw_to_rank(rw_rank rank) {
  rw_target target = {NULL, rank};
  return target;
}

/* `error` is NULL on success, and `reply` on failure. Both are borrowed until this returns. */
typedef void (*rw_reply_fn)(rw_buffer *reply, const rw_error *error, void *context);

/* A client on its own, for the workers in `options->workers`. An agent has one already: see
 * rw_agent_client. Free it with rw_client_destroy. */
RW_API RW_MUST_USE rw_status rw_client_create(const rw_options *options, rw_client **client,
                                              rw_error *error);

/* Cancels the calls in flight, waits for their callbacks, and frees the client. Its futures stay
 * valid. Not from a callback. */
RW_API void rw_client_destroy(rw_client *client);

/* Calls `function` (NULL for the default handler) and waits. `timeout` is in seconds, or
 * RW_DEFAULT_TIMEOUT or RW_NO_TIMEOUT. On success the caller owns `*reply`; `reply` may be NULL. */
RW_API RW_MUST_USE rw_status rw_client_call(rw_client *client, rw_target to, const char *function,
                                            rw_buffer *request, double timeout, rw_buffer **reply,
                                            rw_error *error);

/* Starts a call. It blocks only while the queue to that worker is full.
 * If this returns RW_OK, `done` runs exactly once, on a pool thread, and `*future` is the caller's
 * to release; otherwise neither happens. Each of `done` and `future` may be NULL. */
RW_API RW_MUST_USE rw_status rw_client_start(rw_client *client, rw_target to, const char *function,
                                             rw_buffer *request, double timeout, rw_reply_fn done,
                                             void *context, rw_future **future, rw_error *error);

/* The same, for a call that takes turns. Those of a job's workers that go to one worker with the
 * same `key`, which is not 0, run one at a time. Each caller's run in the order in which it started
 * them, but for those that fail before they run. A turn ends when the handler returns. */
RW_API RW_MUST_USE rw_status rw_client_start_serial(rw_client *client, rw_target to, uint64_t key,
                                                    const char *function, rw_buffer *request,
                                                    double timeout, rw_reply_fn done, void *context,
                                                    rw_future **future, rw_error *error);

/* Blocks until the call has completed, or for `seconds`, and returns whether it has. */
RW_API bool rw_future_wait(rw_future *future, double seconds);

/* Waits for the call and gives its outcome, as rw_client_call does. May be repeated. */
RW_API RW_MUST_USE rw_status rw_future_result(rw_future *future, rw_buffer **reply,
                                              rw_error *error);

/* Completes the call with RW_CANCELLED, and tells its handler if it has one by now. Returns false
 * if the call had already completed. */
RW_API bool rw_future_cancel(rw_future *future);

/* Gives up the handle. The call goes on. */
RW_API void rw_future_release(rw_future *future);

#endif
