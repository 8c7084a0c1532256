/* Makes a launcher's messages, and queues them for its main thread. */
#include "launcher/message.h"

#include <errno.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/queue.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/base/mutex.h"
#include "common/base/text.h"

typedef struct entry {
  STAILQ_ENTRY(entry) next;
  rw_launcher_event event;
} entry;

struct rw_mailbox {
  int wakeup;
  rw_mutex lock;
  STAILQ_HEAD(, entry) entries;
};

rw_launcher_message rw_launcher_format(rw_launcher_message_kind kind, const char *format, ...) {
  rw_launcher_message message = {.kind = kind};
  va_list arguments;
  va_start(arguments, format);
  /* Cleaned, since a protobuf string must be whole UTF-8. */
  rw_text_clean(message.text, sizeof message.text, rw_text_format(format, arguments).text);
  va_end(arguments);
  return message;
}

/* Without launches, a follower would not give its workers the id that node 0 has chosen. */
rw_status rw_launcher_check_version(const rw_launcher_message *message, int32_t its_node,
                                    int32_t our_node, rw_error *error) {
  if ((message->features & RW_FEATURE_LAUNCHES) != 0) {
    return RW_OK;
  }
  return rw_fail(error, RW_FAILED_PRECONDITION,
                 "the launcher of node %d is Rankwire %s, and that of node %d is " RW_VERSION
                 ": install the same release on every node",
                 its_node, message->version.text, our_node);
}

rw_status rw_mailbox_create(rw_mailbox **mailbox, rw_error *error) {
  int wakeup = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  if (wakeup < 0) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED, "cannot start the launcher: %s", strerror(errno));
  }
  rw_mailbox *created = RW_NEW(rw_mailbox);
  created->wakeup = wakeup;
  rw_mutex_init(&created->lock, RW_LOCK_MAILBOX);
  STAILQ_INIT(&created->entries);
  *mailbox = created;
  return RW_OK;
}

void rw_mailbox_destroy(rw_mailbox *mailbox) {
  for (rw_launcher_event event; rw_mailbox_take(mailbox, &event);) {
  }
  close(mailbox->wakeup);
  free(mailbox);
}

int rw_mailbox_fd(const rw_mailbox *mailbox) { return mailbox->wakeup; }

void rw_mailbox_put_event(rw_mailbox *mailbox, const rw_launcher_event *event) {
  entry *added = RW_NEW(entry);
  added->event = *event;
  rw_lock(&mailbox->lock);
  STAILQ_INSERT_TAIL(&mailbox->entries, added, next);
  eventfd_write(mailbox->wakeup, 1);
  rw_unlock(&mailbox->lock);
}

void rw_mailbox_put(rw_mailbox *mailbox, rw_launcher_message message) {
  rw_mailbox_put_event(mailbox, &(rw_launcher_event){.message = message});
}

bool rw_mailbox_take(rw_mailbox *mailbox, rw_launcher_event *event) {
  rw_lock(&mailbox->lock);
  entry *first = STAILQ_FIRST(&mailbox->entries);
  bool found = first != NULL;
  if (found) {
    STAILQ_REMOVE_HEAD(&mailbox->entries, next);
    *event = first->event;
    free(first);
  } else {
    eventfd_t count = 0;
    eventfd_read(mailbox->wakeup, &count);
  }
  rw_unlock(&mailbox->lock);
  return found;
}
