#include "launcher/message.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/queue.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/base/mutex.h"
#include "common/base/text.h"

typedef struct entry {
  STAILQ_ENTRY(entry) next;
  rw_letter letter;
} entry;

struct rw_mailbox {
  int doorbell;
  rw_mutex lock;
  STAILQ_HEAD(, entry) entries;
};

rw_launcher_message rw_launcher_message_with_text(rw_launcher_message_kind kind, const char *format,
                                                  ...) {
  rw_launcher_message note = {.kind = kind};
  char raw[2 * sizeof note.text];
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(raw, sizeof raw, format, arguments);
  va_end(arguments);
  /* A protobuf string must be whole UTF-8. */
  rw_text_clean(note.text, sizeof note.text, raw);
  return note;
}

rw_status rw_mailbox_create(rw_mailbox **mailbox, rw_error *error) {
  int doorbell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  if (doorbell < 0) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED, "cannot start the launcher: %s", strerror(errno));
  }
  rw_mailbox *created = RW_NEW(rw_mailbox);
  created->doorbell = doorbell;
  rw_mutex_init(&created->lock, RW_LOCK_MAILBOX);
  STAILQ_INIT(&created->entries);
  *mailbox = created;
  return RW_OK;
}

void rw_mailbox_destroy(rw_mailbox *mailbox) {
  for (rw_letter letter; rw_mailbox_take(mailbox, &letter);) {
  }
  close(mailbox->doorbell);
  free(mailbox);
}

int rw_mailbox_fd(const rw_mailbox *mailbox) { return mailbox->doorbell; }

void rw_mailbox_deliver(rw_mailbox *mailbox, const rw_letter *letter) {
  entry *added = RW_NEW(entry);
  added->letter = *letter;
  rw_lock(&mailbox->lock);
  STAILQ_INSERT_TAIL(&mailbox->entries, added, next);
  eventfd_write(mailbox->doorbell, 1);
  rw_unlock(&mailbox->lock);
}

void rw_mailbox_post(rw_mailbox *mailbox, rw_launcher_message note) {
  rw_mailbox_deliver(mailbox, &(rw_letter){.note = note});
}

bool rw_mailbox_take(rw_mailbox *mailbox, rw_letter *letter) {
  rw_lock(&mailbox->lock);
  entry *first = STAILQ_FIRST(&mailbox->entries);
  bool found = first != NULL;
  if (found) {
    STAILQ_REMOVE_HEAD(&mailbox->entries, next);
    *letter = first->letter;
    free(first);
  } else {
    eventfd_t rings = 0;
    eventfd_read(mailbox->doorbell, &rings);
  }
  rw_unlock(&mailbox->lock);
  return found;
}
