/* What the two ends of the bare gRPC echo share. They borrow Rankwire's certificates and TLS
 * settings, and nothing else of it. */
#pragma once

#include <grpc/grpc.h>

#include "common/tls/credentials.h"

#define BARE_UNARY "/bench.Echo/Unary"
#define BARE_STREAM "/bench.Echo/Stream"

/* Initializes gRPC, and loads credentials that last as long as the process. */
const rw_credentials *bare_init(void);

/* For channels and servers alike. */
const grpc_channel_args *bare_arguments(void);

void bare_start(grpc_call *call, const grpc_op *ops, size_t count, void *tag);

/* With `spin`, it looks for the event as Rankwire's pollers do, before it sleeps. For one thread.
 */
grpc_event bare_next(grpc_completion_queue *queue, bool spin);
