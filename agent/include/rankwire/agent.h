/* One worker: a server, a client and a place in a job. */
#ifndef RANKWIRE_AGENT_H
#define RANKWIRE_AGENT_H

#include <rankwire/client.h>
#include <rankwire/server.h>

/* Safe from any thread. A process may hold several. The forked child of a process with a live
 * agent holds none of its sockets, and gets RW_FAILED_PRECONDITION if it uses or creates one. */
typedef struct rw_agent rw_agent;

/* Reads the settings and the credentials. Nothing listens yet, so functions registered before
 * rw_agent_start are there for the first caller. Free it with rw_agent_destroy. */
RW_API RW_MUST_USE rw_status rw_agent_create(const rw_options *options, rw_agent **agent,
                                             rw_error *error);

/* Starts the server and joins the job: it returns when every worker has joined, or when a running
 * job has let this one in. With `options->workers` it waits for nobody. */
RW_API RW_MUST_USE rw_status rw_agent_start(rw_agent *agent, rw_error *error);

/* These belong to the agent: do not start, stop or destroy them. */
RW_API rw_server *rw_agent_server(rw_agent *agent);
RW_API rw_client *rw_agent_client(rw_agent *agent);
RW_API const rw_worker_table *rw_agent_workers(const rw_agent *agent);

/* Serves until every worker has called this and no call is in flight anywhere, then stops. It
 * fails, naming them, if workers are lost or `timeout` passes (RW_DEFAULT_TIMEOUT: never), and
 * stops all the same. Not from a handler or callback. */
RW_API RW_MUST_USE rw_status rw_agent_shutdown(rw_agent *agent, double timeout, rw_error *error);

/* Waits for running handlers to return, and frees the agent. Without a shutdown or a leave, the
 * other workers see this one as LOST. Not from a handler or callback, and no other thread of the
 * program may still be using the agent. */
RW_API void rw_agent_destroy(rw_agent *agent);

#endif
