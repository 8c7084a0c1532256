/* The answers of server reflection, from the descriptors that the build embeds. */
#pragma once

#include "common/base/protobuf.h"
#include "server/authorization.h"

/* The full names of a port's services, which lie in static memory. */
typedef struct rw_service_names {
  upb_StringView names[RW_METHODS];
  size_t count;
} rw_service_names;

/* The encoded response to `request`, or NULL if that is no ServerReflectionRequest. */
rw_buffer *rw_reflection_answer(upb_StringView request, const rw_service_names *services);
