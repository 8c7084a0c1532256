/* The streams between a job's launchers. They carry notes, and end when the other side falls
 * silent. Their heartbeats have their own thread, since the main one may wait long for a process to
 * start or to die. What arrives goes to the mailbox; the functions are for the main thread. */
#pragma once

#include "launcher/message.h"
#include "server/listener.h"

typedef struct rw_launcher_links rw_launcher_links;

rw_launcher_links *rw_launcher_links_create(rw_runtime *runtime, rw_mailbox *mailbox);

/* Accepts the other launchers on `listener`, which must not have started. */
void rw_launcher_links_serve(rw_launcher_links *links, rw_listener *listener);
rw_launcher_link *rw_launcher_links_dial(rw_launcher_links *links, const rw_address *address);

/* Ends every link, and waits a moment for what was sent to arrive. */
void rw_launcher_links_finish(rw_launcher_links *links);
/* After the listener's end. Frees the links that were not released, too. */
void rw_launcher_links_destroy(rw_launcher_links *links);

void rw_launcher_link_send(rw_launcher_link *link, const rw_launcher_message *message);
void rw_launcher_link_reject(rw_launcher_link *link, const rw_error *reason);

/* The IP address at the other end. */
const char *rw_launcher_link_origin(const rw_launcher_link *link);
/* Whether a launcher has ever spoken on it. */
bool rw_launcher_link_was_heard(const rw_launcher_link *link);
/* Once it has closed: "it was silent for 5 s", or "its connection closed". */
const char *rw_launcher_link_close_reason(const rw_launcher_link *link);

/* The node that node 0 has let in on it, or 0. */
int32_t rw_launcher_link_node(const rw_launcher_link *link);
void rw_launcher_link_set_node(rw_launcher_link *link, int32_t node);

/* After its last letter. */
void rw_launcher_link_release(rw_launcher_link *link);
