/* The launchers' messages as proto/launcher.proto has them. */
#pragma once

#include <rankwire/buffer.h>

#include "launcher/link_monitor.h"
#include "launcher/message.h"

/* The fields that a link adds to each message. */
typedef struct rw_link_header {
  uint64_t link;
  bool established;
  uint64_t sequence;
  uint64_t received;
  rw_address address; /* to probe; the IP may be empty, and the port 0 */
  rw_link_timeouts timeouts;
} rw_link_header;

/* The caller has a reference to the result. */
rw_buffer *rw_launcher_encode(const rw_link_header *header, const rw_launcher_message *message);

/* False if `bytes` are no such message. */
RW_MUST_USE bool rw_launcher_decode(upb_StringView bytes, upb_Arena *arena, rw_link_header *header,
                                    rw_launcher_message *message);
