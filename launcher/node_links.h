/* The links between a job's launchers. Each outlives the streams that carry it: every message
 * arrives once and in order, until the other launcher exits or is lost. Heartbeats and reconnects
 * have their own thread, since the main one may wait long for a process to start or to die. What
 * arrives goes to the mailbox; the functions are for the main thread. */
#pragma once

#include "common/membership/session.h"
#include "launcher/link_monitor.h"
#include "launcher/message.h"
#include "server/listener.h"

typedef struct rw_launcher_links rw_launcher_links;

struct rw_launcher_link {
  rw_address origin;        /* of the other end, with the port to probe or 0 */
  int32_t node;             /* the one that node 0 has admitted on it, or 0 */
  atomic_bool heard;        /* a launcher has sent something on it */
  _Atomic rw_time heard_at; /* when it last did */
  atomic_bool suspected;    /* for the owner to set; see rw_link_monitor_is_lost */

  rw_launcher_links *links;
  rw_prober *prober;
  uint64_t id;
  /* The links' lock guards the rest. */
  LIST_ENTRY(rw_launcher_link) all;
  struct rw_link_stream *current; /* NULL between streams, and once it has closed */
  bool closed;
  rw_session session;
  rw_link_monitor monitor;
};

/* The timeouts are the runtime's, or the other end's where those are longer. */
rw_launcher_links *rw_launcher_links_create(rw_runtime *runtime, rw_mailbox *mailbox);

/* Accepts the other launchers on `listener`, which must not have started. */
void rw_launcher_links_serve(rw_launcher_links *links, rw_listener *listener);

/* Until node 0 has been heard, the link closes with the first stream that fails. To node 0 the next
 * is the same link, so `hello` must be the same. `ours` is for its probes, or has port 0. */
rw_launcher_link *rw_launcher_links_dial(rw_launcher_links *links, const rw_address *address,
                                         const rw_address *ours, const rw_launcher_message *hello);

/* From now on no outage is waited for beyond the heartbeat timeout, whatever the others say. */
void rw_launcher_links_hurry(rw_launcher_links *links);

/* Each link then closes once the other end has all that was sent, or is lost. */
void rw_launcher_links_finish(rw_launcher_links *links);
/* Whether every link has closed by `deadline`. */
bool rw_launcher_links_wait(rw_launcher_links *links, rw_time deadline);
/* Waits, for the close wait at most, until their streams have ended too. */
void rw_launcher_links_drain(rw_launcher_links *links);
/* After the listener's end. Frees the links that were not released, too. */
void rw_launcher_links_destroy(rw_launcher_links *links);

void rw_launcher_link_send(rw_launcher_link *link, const rw_launcher_message *message);
/* Closes a link that node 0 has accepted, and tells the other end why. */
void rw_launcher_link_refuse(rw_launcher_link *link, const rw_error *reason);

/* After its last event. */
void rw_launcher_link_release(rw_launcher_link *link);
