/* What the parts of a launcher, and the launchers of a job, tell each other. A supervisor on each
 * node reports on its processes, and executes the orders of the policy on node 0.
 * proto/launcher.proto says which fields each kind uses. */
#pragma once

#include "common/base/error.h"
#include "common/membership/features.h"
#include "launcher/launcher.h"
#include "proto/launcher.upb.h"

typedef enum rw_launcher_message_kind {
  RW_LAUNCHER_BEAT = rankwire_v1_LauncherMessage_BEAT,
  RW_LAUNCHER_BYE = rankwire_v1_LauncherMessage_BYE,
  RW_REPORT_HELLO = rankwire_v1_LauncherMessage_HELLO,
  RW_REPORT_EXITED = rankwire_v1_LauncherMessage_EXITED,
  RW_REPORT_CANNOT_START = rankwire_v1_LauncherMessage_CANNOT_START,
  RW_REPORT_SIGNALLED = rankwire_v1_LauncherMessage_SIGNALLED,
  RW_REPORT_IDLE = rankwire_v1_LauncherMessage_IDLE,
  RW_REPORT_EXCERPT_LINE = rankwire_v1_LauncherMessage_EXCERPT_LINE,
  RW_REPORT_EXCERPT_END = rankwire_v1_LauncherMessage_EXCERPT_END,
  RW_ORDER_START = rankwire_v1_LauncherMessage_START,
  RW_ORDER_REPLACE = rankwire_v1_LauncherMessage_REPLACE,
  RW_ORDER_KILL = rankwire_v1_LauncherMessage_KILL,
  RW_ORDER_STOP = rankwire_v1_LauncherMessage_STOP,
  RW_ORDER_SAY = rankwire_v1_LauncherMessage_SAY,
  RW_ORDER_OUTCOME = rankwire_v1_LauncherMessage_OUTCOME,
  RW_ORDER_SEND_EXCERPT = rankwire_v1_LauncherMessage_SEND_EXCERPT,
  RW_ORDER_KEEP_LINE = rankwire_v1_LauncherMessage_KEEP_LINE,
} rw_launcher_message_kind;

typedef struct rw_launcher_message {
  rw_launcher_message_kind kind;
  rw_plan plan;
  rw_rank rank;
  int exit_status;
  int signal;
  int32_t restart_count;
  uint16_t master_port;
  char master_host[RW_MAX_NAME + 1];
  bool with_excerpt;
  char text[RW_ERROR_SIZE]; /* of a HELLO, the job */
  /* The sender's, in a message from another launcher. */
  rw_version version;
  uint64_t features;
} rw_launcher_message;

static inline bool rw_launcher_message_is_order(const rw_launcher_message *message) {
  return message->kind >= RW_ORDER_START;
}

RW_PRINTF(2)
rw_launcher_message rw_launcher_format(rw_launcher_message_kind kind, const char *format, ...);

/* Fails, naming both versions, if the launcher that sent `message` cannot be in a job with this
 * one. */
RW_MUST_USE rw_status rw_launcher_check_version(const rw_launcher_message *message,
                                                int32_t its_node, int32_t our_node,
                                                rw_error *error);

/* A link to another launcher; see node_links.h. */
typedef struct rw_launcher_link rw_launcher_link;

typedef struct rw_launcher_event {
  rw_launcher_link *from; /* NULL: this launcher */
  /* The last event of a link. `message.text` then has the details of `code`; or, if the other
   * launcher had been heard and has not rejected us, why it is gone. */
  bool closed;
  rw_status code;
  rw_launcher_message message;
} rw_launcher_event;

/* The main thread's queue, so that all decisions are taken on that one thread, in order. */
typedef struct rw_mailbox rw_mailbox;

/* Free it with rw_mailbox_destroy. */
RW_MUST_USE rw_status rw_mailbox_create(rw_mailbox **mailbox, rw_error *error);
void rw_mailbox_destroy(rw_mailbox *mailbox);

/* Readable while there may be an event. */
int rw_mailbox_fd(const rw_mailbox *mailbox);

/* These are safe from any thread. The second is for a message of this launcher's own. */
void rw_mailbox_put_event(rw_mailbox *mailbox, const rw_launcher_event *event);
void rw_mailbox_put(rw_mailbox *mailbox, rw_launcher_message message);
bool rw_mailbox_take(rw_mailbox *mailbox, rw_launcher_event *event);
