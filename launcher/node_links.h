/* The streams between a job's launchers. They carry messages, and end when the other side falls
 * silent. Their heartbeats have their own thread, since the main one may wait long for a process to
 * start or to die. What arrives goes to the mailbox; the functions are for the main thread. */
#pragma once

#include "launcher/message.h"
#include "server/listener.h"

typedef struct rw_launcher_links rw_launcher_links;

struct rw_launcher_link {
  rw_address origin;     /* of the other end */
  int32_t node;          /* the one that node 0 has admitted on it, or 0 */
  atomic_bool heard;     /* a launcher has sent something on it */
  char close_reason[64]; /* to be read once it has closed */

  /* The links' lock guards the last four. */
  rw_launcher_links *links;
  rw_stream *stream;
  LIST_ENTRY(rw_launcher_link) all;
  bool closed;
  rw_time heard_at;
  rw_time timeout;
};

rw_launcher_links *rw_launcher_links_create(rw_runtime *runtime, rw_mailbox *mailbox);

/* Accepts the other launchers on `listener`, which must not have started. */
void rw_launcher_links_serve(rw_launcher_links *links, rw_listener *listener);
rw_launcher_link *rw_launcher_links_dial(rw_launcher_links *links, const rw_address *address);

/* Ends every link, and waits a moment for what was sent to arrive. */
void rw_launcher_links_finish(rw_launcher_links *links);
/* After the listener's end. Frees the links that were not released, too. */
void rw_launcher_links_destroy(rw_launcher_links *links);

void rw_launcher_link_send(rw_launcher_link *link, const rw_launcher_message *message);

/* After its last event. */
void rw_launcher_link_release(rw_launcher_link *link);
