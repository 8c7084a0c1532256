/* A bare gRPC server that answers each call with ABORTED, and its caller's identity as the details.
 */
#pragma once

#include "common/tls/credentials.h"

extern char server_address[32];

/* Takes over `credentials`, and replaces any earlier server. */
void serve(rw_credentials *credentials);
void stop_server(void);

/* Calls `server_address` over a new connection. */
grpc_status_code call_once(grpc_channel_credentials *credentials, char details[RW_ERROR_SIZE]);
