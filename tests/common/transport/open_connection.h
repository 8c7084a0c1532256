/* Bulk connections that are past their handshake and not encrypted, as in an insecure job. The test
 * serves them on its own thread, so their poller must have made no others. */
#pragma once

#include "common/transport/bulk/bulk.h"

/* Takes over `socket`, which does not block. Returns the connection's id. */
uint64_t open_connection_add(rw_bulk *bulk, int socket);

/* Takes one event from the poller's epoll, and returns the id of its connection; or else 0. */
uint64_t open_connection_poll(const rw_bulk_poller *poller);

/* The last two do nothing once the connection has closed. */
bool open_connection_exists(const rw_bulk_poller *poller, uint64_t id);
void open_connection_serve(rw_bulk_poller *poller, uint64_t id);
void open_connection_break(rw_bulk_poller *poller, uint64_t id);
