/* The streams between a job's launchers. They carry notes, and end when the other side falls
 * silent. Their heartbeats have their own thread, since the main one may wait long for a process to
 * start or to die. What arrives goes to the mailbox; the functions are for the main thread. */
#ifndef RW_LAUNCHER_NODES_LINKS_H
#define RW_LAUNCHER_NODES_LINKS_H

#include "launcher/message.h"
#include "server/listener.h"

typedef struct rw_ties rw_ties;

rw_ties *rw_ties_create(rw_node *node, rw_mailbox *mailbox);

/* Accepts the other launchers on `listener`, which must not have started. */
void rw_ties_serve(rw_ties *ties, rw_listener *listener);
rw_tie *rw_ties_dial(rw_ties *ties, const rw_address *address);

/* Ends every tie, and waits a moment for what was sent to arrive. */
void rw_ties_finish(rw_ties *ties);
/* After the listener's end. Frees the ties that were not released, too. */
void rw_ties_destroy(rw_ties *ties);

void rw_tie_send(rw_tie *tie, const rw_note *note);
void rw_tie_refuse(rw_tie *tie, const rw_error *reason);

/* The IP address at the other end. */
const char *rw_tie_origin(const rw_tie *tie);
/* Whether a launcher has ever spoken on it. */
bool rw_tie_was_heard(const rw_tie *tie);
/* Once it has closed: "it was silent for 5 s", or "its connection closed". */
const char *rw_tie_fate(const rw_tie *tie);

/* The node that node 0 has let in on it, or 0. */
int32_t rw_tie_node(const rw_tie *tie);
void rw_tie_set_node(rw_tie *tie, int32_t node);

/* After its last letter. */
void rw_tie_release(rw_tie *tie);

#endif
