/* A handler that every worker adds and removes together, and that they send to by rank. */
#ifndef RANKWIRE_SERVICE_H
#define RANKWIRE_SERVICE_H

#include <rankwire/agent.h>

enum { RW_MAX_SERVICE_NAME = 200 };

/* Safe from any thread. It belongs to the generation in which it was added: after a regroup, remove
 * it, which then waits for no other worker, and add it again. */
typedef struct rw_service rw_service;

/* Returns when every worker has added `name`, and fails as a barrier does. `handler` is an ordinary
 * one, which only the job's workers can reach; it may run before this returns, and `*service` is
 * set by then. Free the service with rw_service_remove, before the agent is destroyed. */
RW_API RW_MUST_USE rw_status rw_service_add(rw_agent *agent, const char *name,
                                            rw_handler_fn handler, void *context, double timeout,
                                            rw_service **service, rw_error *error);

/* Starts a request, as rw_client_start does. `tag` stays in this process, and comes back as the
 * last argument of `done`, which may be NULL. The request is outstanding until `done` returns. */
RW_API RW_MUST_USE rw_status rw_service_send(rw_service *service, rw_rank to, rw_buffer *request,
                                             double timeout, rw_reply_fn done, void *tag,
                                             rw_error *error);

/* Returns when every worker has called it and no request is outstanding anywhere; until then
 * handlers and callbacks may send more. It fails as a barrier does, and then cancels this worker's
 * requests. Either way the service is freed, and none of its handlers or callbacks is running. Not
 * from one of those. */
RW_API RW_MUST_USE rw_status rw_service_remove(rw_service *service, double timeout,
                                               rw_error *error);

#endif
