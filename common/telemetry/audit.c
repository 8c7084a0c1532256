/* The audit log's rate limits, its queue, and the thread that writes it. */
#include "common/telemetry/audit.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/queue.h>
#include <time.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/mutex.h"
#include "common/base/thread.h"
#include "common/telemetry/escape.h"
#include "common/telemetry/metric_registry.h"

/* Token buckets. The burst for membership holds the joins and the leaves of two jobs of 4,096
 * workers. */
static const struct {
  int64_t burst;
  rw_time interval;
} rate_limits[RW_AUDIT_KINDS] = {
    [RW_AUDIT_MEMBERSHIP] = {20000, RW_SECOND / 20},
    [RW_AUDIT_REFUSAL] = {200, RW_SECOND / 2},
    [RW_AUDIT_REMOVAL] = {20000, RW_SECOND / 20},
    [RW_AUDIT_ACCESS] = {20000, RW_SECOND / 20},
};

/* Bytes in the queue. Each tenant has its reserve however much the others hold. */
#define TENANT_RESERVE (32 * RW_KIB)
#define TENANT_LIMIT (8 * RW_MIB)
#define SHARED_LIMIT (32 * RW_MIB)

typedef struct tenant_state {
  rw_record key;
  rw_time refilled_at[RW_AUDIT_KINDS]; /* when each token bucket is full again */
  size_t queued;
  uint64_t unreported; /* lines that were dropped */
} tenant_state;

typedef struct line {
  STAILQ_ENTRY(line) lines;
  tenant_state *owner;
  uint64_t lost; /* the dropped lines that it reports; 0 for an ordinary one */
  size_t size;
  char text[];
} line;

struct rw_audit {
  int file;
  pthread_t thread;
  bool failing; /* the last write failed; only the thread uses this and `torn` */
  bool torn;    /* the file ends in a part of a line */
  _Atomic uint64_t dropped;

  rw_mutex lock; /* protects the rest */
  pthread_cond_t changed;
  rw_registry tenants;
  STAILQ_HEAD(, line) queue;
  size_t queued;
  rw_time next_report;    /* of drops; RW_NEVER while there are none */
  rw_time close_deadline; /* RW_NEVER until the log is closed */
};

static char *put_time(char *out) {
  const size_t room = 64;
  struct timespec now;
  struct tm parts;
  clock_gettime(CLOCK_REALTIME, &now);
  out += strftime(out, room, "{\"time\":\"%Y-%m-%dT%H:%M:%S", gmtime_r(&now.tv_sec, &parts));
  return out + snprintf(out, room, ".%03dZ\"", (int)(now.tv_nsec / RW_MILLISECOND));
}

static void enqueue(rw_audit *audit, tenant_state *owner, const rw_audit_entry *entry,
                    uint64_t lost) {
  RW_ASSERT_HELD(&audit->lock);
  const char *const fields[][2] = {
      {"event", entry->event},   {"tenant", entry->tenant}, {"job", entry->job},
      {"worker", entry->worker}, {"role", entry->role},     {"address", entry->address},
      {"origin", entry->origin}, {"method", entry->method}, {"code", entry->code},
      {"cause", entry->cause},   {"uri", entry->uri},       {"serial", entry->serial},
  };
  char text[(RW_COUNT(fields) + 1) * sizeof(rw_quoted)];
  char *end = put_time(text);
  for (size_t i = 0; i < RW_COUNT(fields); i++) {
    if (fields[i][1] != NULL && fields[i][1][0] != '\0') {
      end += sprintf(end, ",\"%s\":%s", fields[i][0], rw_quote(fields[i][1]).text);
    }
  }
  end += lost > 0 ? sprintf(end, ",\"count\":%" PRIu64 "}\n", lost) : sprintf(end, "}\n");
  size_t size = (size_t)(end - text);
  line *made = gpr_malloc(sizeof *made + size);
  *made = (line){.owner = owner, .lost = lost, .size = size};
  memcpy(made->text, text, size);
  STAILQ_INSERT_TAIL(&audit->queue, made, lines);
  owner->queued += size;
  audit->queued += size;
  pthread_cond_signal(&audit->changed);
}

static bool has_room(const rw_audit *audit, const tenant_state *owner) {
  return owner->queued < TENANT_RESERVE ||
         (owner->queued < TENANT_LIMIT && audit->queued < SHARED_LIMIT);
}

static bool take_token(tenant_state *owner, rw_audit_kind kind) {
  rw_time now = rw_now();
  rw_time until = RW_MAX(owner->refilled_at[kind], now) + rate_limits[kind].interval;
  if (until - now > rate_limits[kind].burst * rate_limits[kind].interval) {
    return false;
  }
  owner->refilled_at[kind] = until;
  return true;
}

static void count_drops(rw_audit *audit, tenant_state *owner, uint64_t count) {
  RW_ASSERT_HELD(&audit->lock);
  owner->unreported += count;
  if (audit->next_report == RW_NEVER) {
    audit->next_report = rw_after(RW_SECOND);
    pthread_cond_signal(&audit->changed);
  }
}

void rw_audit_record(rw_audit *audit, rw_audit_kind kind, const rw_audit_entry *entry) {
  rw_lock(&audit->lock);
  tenant_state *owner = rw_registry_get(
      &audit->tenants, entry->charged_tenant != NULL ? entry->charged_tenant : entry->tenant, "");
  if (has_room(audit, owner) && take_token(owner, kind)) {
    enqueue(audit, owner, entry, 0);
  } else {
    audit->dropped++;
    count_drops(audit, owner, 1);
  }
  rw_unlock(&audit->lock);
}

uint64_t rw_audit_dropped(const rw_audit *audit) { return audit->dropped; }

static void report_drops(rw_audit *audit) {
  for (size_t i = 0; i < audit->tenants.count; i++) {
    tenant_state *each = audit->tenants.records[i];
    if (each->unreported > 0) {
      enqueue(audit, each, &(rw_audit_entry){.event = "dropped", .tenant = each->key.tenant},
              each->unreported);
      each->unreported = 0;
    }
  }
  audit->next_report = RW_NEVER;
}

/* A pipe's reader gets a second for each line, until `close_deadline`. */
static bool write_all(rw_audit *audit, const char *text, size_t size, rw_time close_deadline) {
  struct pollfd room = {.fd = audit->file, .events = POLLOUT};
  while (size > 0) {
    ssize_t written = write(audit->file, text, size);
    if (written > 0) {
      audit->torn = text[written - 1] != '\n';
      text += written;
      size -= (size_t)written;
    } else if (errno != EAGAIN || rw_now() >= close_deadline || poll(&room, 1, 1000) == 0) {
      return false;
    }
  }
  return true;
}

/* One write for a line, to a file that is open for appending: other processes' lines cannot land
 * inside it, and it follows a truncation. */
static bool write_line(rw_audit *audit, const line *next, rw_time close_deadline) {
  RW_ASSERT_NO_LOCKS();
  bool written = (!audit->torn || write_all(audit, "\n", 1, close_deadline)) &&
                 write_all(audit, next->text, next->size, close_deadline);
  if (!written && !audit->failing) {
    rw_log(RW_LOG_WARNING, "cannot write the audit log, so its lines are dropped: %s",
           strerror(errno));
  }
  audit->failing = !written;
  return written;
}

/* Releases the lock during the write. */
static void write_first(rw_audit *audit) {
  RW_ASSERT_HELD(&audit->lock);
  line *next = STAILQ_FIRST(&audit->queue);
  STAILQ_REMOVE_HEAD(&audit->queue, lines);
  rw_time close_deadline = audit->close_deadline;
  rw_unlock(&audit->lock);
  bool written = write_line(audit, next, close_deadline);
  rw_lock(&audit->lock);
  RW_ASSERT(next->size <= next->owner->queued && next->owner->queued <= audit->queued);
  next->owner->queued -= next->size;
  audit->queued -= next->size;
  if (!written) {
    audit->dropped += next->lost == 0;
    count_drops(audit, next->owner, RW_MAX(next->lost, 1));
  }
  free(next);
}

static void *write_lines(void *context) {
  rw_audit *audit = context;
  rw_lock(&audit->lock);
  while (audit->close_deadline == RW_NEVER) {
    if (audit->next_report <= rw_now()) {
      report_drops(audit);
    }
    if (STAILQ_EMPTY(&audit->queue)) {
      (void)rw_cond_wait_until(&audit->changed, &audit->lock, audit->next_report);
    } else {
      write_first(audit);
    }
  }
  report_drops(audit);
  while (!STAILQ_EMPTY(&audit->queue)) {
    write_first(audit);
  }
  rw_unlock(&audit->lock);
  return NULL;
}

static void release(rw_audit *audit) {
  close(audit->file);
  rw_registry_free(&audit->tenants);
  free(audit);
}

rw_status rw_audit_open(const char *path, rw_audit **audit, rw_error *error) {
  int file = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | O_NONBLOCK | O_NOCTTY, 0600);
  if (file < 0) {
    return rw_fail(error, RW_FAILED_PRECONDITION,
                   "cannot open the audit log %s: %s: give audit_log, --audit-log or "
                   "RANKWIRE_AUDIT_LOG a file that this user may write, in a folder that exists",
                   path, strerror(errno));
  }
  rw_audit *created = RW_NEW(rw_audit);
  *created = (rw_audit){.file = file, .next_report = RW_NEVER, .close_deadline = RW_NEVER};
  rw_mutex_init(&created->lock, RW_LOCK_AUDIT);
  rw_cond_init(&created->changed);
  rw_registry_init(&created->tenants, sizeof(tenant_state), RW_MAX_TENANT_RECORDS);
  STAILQ_INIT(&created->queue);
  rw_status status = rw_thread_start(&created->thread, "rw-audit", write_lines, created, error);
  if (status != RW_OK) {
    release(created);
    return status;
  }
  *audit = created;
  return RW_OK;
}

void rw_audit_close(rw_audit *audit) {
  if (audit == NULL) {
    return;
  }
  rw_lock(&audit->lock);
  audit->close_deadline = rw_after(RW_SECOND);
  pthread_cond_signal(&audit->changed);
  rw_unlock(&audit->lock);
  pthread_join(audit->thread, NULL);
  release(audit);
}
