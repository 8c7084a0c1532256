/* Puts a connection into the state in which a handshake leaves it, and stands in for the threads of
 * its poller. */
#include "tests/common/transport/open_connection.h"

#include <sys/epoll.h>

#include "common/transport/bulk/state.h"

uint64_t open_connection_add(rw_bulk *bulk, int socket) {
  static SSL_CTX *context;
  if (context == NULL) {
    context = rw_psk_context_create();
  }
  rw_bulk_poller *poller = bulk->poller;
  rw_lock(&poller->lock);
  poller->epoll = poller->epoll < 0 ? epoll_create1(EPOLL_CLOEXEC) : poller->epoll;
  uint64_t id = ++poller->last_id;
  rw_bulk_connection *connection = RW_NEW(rw_bulk_connection);
  *connection = (rw_bulk_connection){
      .poller = poller, .bulk = bulk, .id = id, .socket = socket, .open = true};
  connection->tls = rw_psk_connection_create(context, socket, &connection->handshake);
  struct epoll_event event = {EPOLLONESHOT, {.u64 = id}};
  if (bulk->encrypted || !rw_bulk_connection_buffer_writes(connection) ||
      epoll_ctl(poller->epoll, EPOLL_CTL_ADD, socket, &event) != 0) {
    abort();
  }
  rw_map_put(&poller->by_id, RW_ID_KEY(connection->id), connection);
  poller->connections++;
  LIST_INSERT_HEAD(&bulk->connections, connection, order);
  rw_bulk_connected(bulk);
  rw_bulk_connection_arm(connection);
  rw_unlock(&poller->lock);
  return id;
}

uint64_t open_connection_poll(const rw_bulk_poller *poller) {
  struct epoll_event event;
  return poller->connections > 0 && epoll_wait(poller->epoll, &event, 1, 0) == 1 ? event.data.u64
                                                                                 : 0;
}

bool open_connection_exists(const rw_bulk_poller *poller, uint64_t id) {
  return rw_map_get(&poller->by_id, RW_ID_KEY(id)) != NULL;
}

void open_connection_serve(rw_bulk_poller *poller, uint64_t id) {
  rw_lock(&poller->lock);
  rw_bulk_connection *connection = rw_map_get(&poller->by_id, RW_ID_KEY(id));
  if (connection != NULL) {
    rw_bulk_connection_serve(connection);
  }
  rw_unlock(&poller->lock);
}

void open_connection_break(rw_bulk_poller *poller, uint64_t id) {
  rw_lock(&poller->lock);
  rw_bulk_connection *connection = rw_map_get(&poller->by_id, RW_ID_KEY(id));
  if (connection != NULL) {
    rw_bulk_connection_close(connection, "it broke");
  }
  rw_unlock(&poller->lock);
}
