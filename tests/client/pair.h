/* A server and a client in the test's own process. Under RANKWIRE_TRANSPORT=grpc they use loopback
 * and TLS. Otherwise the client has the role of a worker, so that they share memory. With
 * CALL_AS_WORKER it has that role on the network too, and so has bulk connections. */
#pragma once

#include <criterion/criterion.h>
#include <rankwire/rankwire.h>
#include <semaphore.h>
#include <stdatomic.h>

#include "common/grpc/stream.h"
#include "tests/support/transport.h"

#define ASSERT_OK(status) cr_assert_eq(status, RW_OK, "%s", error.message)
#define ASSERT_FAILS(status, code, piece) check_failure(__FILE__, __LINE__, status, code, piece)

extern rw_server *server;
extern rw_client *client;
extern rw_error error;

/* The server is the worker "server". Besides "echo", it has:
 *   "hold", which posts `entered`, and blocks until the test posts `released`;
 *   "keep", which leaves its call in `kept`, and posts `entered`. */
extern const rw_target to;
extern sem_t entered;
extern sem_t released;
extern rw_call *_Atomic kept;
extern atomic_int runs; /* of those three */

rw_options test_options(void);
void start_server(rw_options options);
rw_role caller_role(void);
void start_client(rw_options options, const char *address);
void start_client_as(rw_role role, rw_options options, const char *address);
/* Both, with the same options. */
void start_pair(rw_options options);
void stop_pair(void);
/* A raw stream to the server, from a new `*runtime`. `hello` may be empty. */
rw_stream *dial_server(rw_role role, rw_bytes hello, rw_runtime **runtime);

void check_failure(const char *file, int line, rw_status status, rw_status code, const char *piece);
void await(sem_t *semaphore);
void echo(rw_call *call, void *context);
rw_future *start_call(const char *function, rw_buffer *request, double timeout);
/* Releases the future. */
rw_status finish_call(rw_future *future);
/* Returns once the server has dealt with all that was sent before. */
void round_trip(void);
