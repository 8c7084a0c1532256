/* Bulk connections on pairs of local sockets. They come at any time, break, and fall silent. */
#include <sys/socket.h>

#include "tests/common/link/simulation/simulation.h"
#include "tests/common/transport/open_connection.h"

static bool exists(const connection *pair, side at) {
  return open_connection_exists(sim.ends[at].poller, pair->ids[at]);
}

static bool takes_connections(side at) {
  return end_is_open(at) && !sim.ends[at].link.interrupted &&
         sim.ends[at].link.transport->bulk != NULL;
}

void connections_add_one(void) {
  connection *pair = &sim.connections[sim_below(MAX_CONNECTIONS)];
  if (exists(pair, CALLER) || exists(pair, SERVER) || !takes_connections(CALLER) ||
      !takes_connections(SERVER)) {
    return;
  }
  int sockets[SIDES];
  CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, sockets) == 0,
        "there is no socket pair");
  pair->silent = false;
  for (side at = CALLER; at < SIDES; at++) {
    int room = 16 << (10 + sim_below(4));
    (void)setsockopt(sockets[at], SOL_SOCKET, SO_SNDBUF, &room, sizeof room);
    pair->ids[at] = open_connection_add(sim.ends[at].link.transport->bulk, sockets[at]);
  }
  sim_trace("connection %td opens", pair - sim.connections);
}

void connections_step(side at) {
  uint64_t id = open_connection_poll(sim.ends[at].poller);
  for (size_t i = 0; id != 0 && i < MAX_CONNECTIONS; i++) {
    const connection *pair = &sim.connections[i];
    if (pair->ids[at] == id && pair->silent) {
      REACHED(connection_silent, true);
    } else if (pair->ids[at] == id) {
      sim.serving_connection = true;
      open_connection_serve(sim.ends[at].poller, id);
      sim.serving_connection = false;
    }
  }
}

void connections_break_one(void) {
  connection *pair = &sim.connections[sim_below(MAX_CONNECTIONS)];
  side at = sim_below(SIDES);
  if (!exists(pair, at)) {
    return;
  }
  if (sim.silences) {
    sim_trace("connection %td falls silent", pair - sim.connections);
    pair->silent = true;
  } else {
    sim_trace("connection %td breaks at %s", pair - sim.connections, sim_name(at));
    REACHED(connection_broke, true);
    open_connection_break(sim.ends[at].poller, pair->ids[at]);
  }
}
