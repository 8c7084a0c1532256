/* A caller's side of proto/pass.proto. It keeps a stream open while both ends renew their
 * certificates, and cancels it when the server's has expired, is revoked or has lost its root. */
#pragma once

#include "common/grpc/stream.h"

enum { RW_RENEWAL_TOKEN_SIZE = 16 };

/* For a stream that has been dialled and not started. It ends with the stream. */
void rw_renewal_attach(rw_stream *stream, const rw_runtime *runtime, const rw_dial *dial);
