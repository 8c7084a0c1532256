/* Serving functions by name, to the job's workers and to stock gRPC clients. */
#ifndef RANKWIRE_SERVER_H
#define RANKWIRE_SERVER_H

#include <rankwire/buffer.h>
#include <rankwire/identity.h>
#include <rankwire/options.h>

typedef struct rw_server rw_server;

/* A request being handled. */
typedef struct rw_call rw_call;

/* Runs on a pool thread. It may block, and may make calls. It must end `call` exactly once, with
 * rw_call_reply or rw_call_fail: before it returns, or later and from any thread. */
typedef void (*rw_handler_fn)(rw_call *call, void *context);

/* A server on its own. An agent has one already: see rw_agent_server. Free it with
 * rw_server_destroy. */
RW_API RW_MUST_USE rw_status rw_server_create(const rw_options *options, rw_server **server,
                                              rw_error *error);

/* Serves `handler` as `function`, before or after the start. A NULL `function` sets the default
 * handler, which gets the calls that name none. Names that start with "rankwire." are reserved.
 * `context` must outlive the server. */
RW_API RW_MUST_USE rw_status rw_server_register(rw_server *server, const char *function,
                                                rw_handler_fn handler, void *context,
                                                rw_error *error);

/* The same, for the job's workers alone. Any other role gets RW_PERMISSION_DENIED. */
RW_API RW_MUST_USE rw_status rw_server_register_for_workers(rw_server *server, const char *function,
                                                            rw_handler_fn handler, void *context,
                                                            rw_error *error);

/* Listens at the `listen` setting: by default, any free port of this host's address. */
RW_API RW_MUST_USE rw_status rw_server_start(rw_server *server, rw_error *error);

/* "ip:port" or "[v6]:port" for clients to dial; empty before the start. */
RW_API const char *rw_server_address(const rw_server *server);

/* Refuses new calls, lets those under way finish for the close wait, then cancels the rest.
 * Not from a handler. */
RW_API void rw_server_stop(rw_server *server);

/* Stops the server, waits for running handlers to return, and frees it. A call that a handler
 * kept may still be ended afterwards, and must be. Not from a handler. */
RW_API void rw_server_destroy(rw_server *server);

/* What these return is valid until the call is ended. rw_buffer_ref keeps the request longer. */
RW_API rw_buffer *rw_call_request(const rw_call *call);
RW_API const char *rw_call_function(const rw_call *call);
RW_API const rw_identity *rw_call_identity(const rw_call *call);
/* The name of the worker that called, or NULL if the caller is no member of the job. */
RW_API const char *rw_call_worker(const rw_call *call);
/* Seconds until the caller's deadline: 0 once it has passed, RW_NO_TIMEOUT if there is none. */
RW_API double rw_call_time_left(const rw_call *call);
/* True once nobody waits for the reply: the caller cancelled, timed out or is gone, or the server
 * stopped. The call must still be ended. */
RW_API bool rw_call_cancelled(const rw_call *call);
/* Blocks until rw_call_cancelled is true, or for `seconds`, and returns rw_call_cancelled. */
RW_API bool rw_call_wait_cancelled(rw_call *call, double seconds);

/* Each of these ends the call and frees it. Neither waits, though a large reply to a worker on this
 * host is copied at once. */
RW_API void rw_call_reply(rw_call *call, rw_buffer *reply);
RW_API void rw_call_fail(rw_call *call, rw_status code, const char *message);

#endif
