/* Probes ports with non-blocking connections, which a timer polls. */
#include "common/net/port_prober.h"

#include <errno.h>
#include <poll.h>
#include <sys/queue.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/base/mutex.h"

static const rw_time period = 2 * RW_MILLISECOND;
enum { TIMEOUT_PERIODS = 500, SUSPECT_TRIES = 4 };

typedef struct probe {
  STAILQ_ENTRY(probe) next;
  rw_address address;
  uint64_t token;
  int descriptor; /* -1 between tries */
  int dial_error;
  int tries_left;
  int periods;
} probe;

typedef STAILQ_HEAD(, probe) probe_list;

struct rw_prober {
  rw_timers *timers;
  rw_timer timer;
  rw_probed_fn done;
  void *context;
  rw_mutex lock;
  probe_list probes;
};

static void close_socket(probe *attempt) {
  if (attempt->descriptor >= 0) {
    close(attempt->descriptor);
    attempt->descriptor = -1;
  }
}

static void dial(probe *attempt) {
  RW_ASSERT(attempt->descriptor < 0);
  struct sockaddr_storage to;
  socklen_t size = rw_address_to_socket(&attempt->address, &to);
  attempt->descriptor = socket(to.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  int on = 1;
  bool v6 = to.ss_family == AF_INET6;
  (void)setsockopt(attempt->descriptor, v6 ? SOL_IPV6 : SOL_IP, v6 ? IPV6_RECVERR : IP_RECVERR, &on,
                   sizeof on);
  bool under_way =
      attempt->descriptor >= 0 &&
      (connect(attempt->descriptor, (struct sockaddr *)&to, size) == 0 || errno == EINPROGRESS);
  attempt->dial_error = under_way ? 0 : errno;
}

/* 0 if connected, EINPROGRESS if not known yet, or what went wrong. */
static int connection_error(probe *attempt) {
  if (attempt->descriptor < 0) {
    dial(attempt);
  }
  if (attempt->descriptor < 0 || attempt->dial_error != 0) {
    return attempt->dial_error;
  }
  int failure = EINPROGRESS;
  socklen_t size = sizeof failure;
  if (poll(&(struct pollfd){.fd = attempt->descriptor, .events = POLLOUT}, 1, 0) == 1) {
    (void)getsockopt(attempt->descriptor, SOL_SOCKET, SO_ERROR, &failure, &size);
  }
  /* A host refuses with a reset. ICMP's "port unreachable" gives the same error, and is a
   * firewall's. Only that leaves a report in the socket's error queue. */
  if (failure == ECONNREFUSED &&
      recvmsg(attempt->descriptor, &(struct msghdr){0}, MSG_ERRQUEUE) >= 0) {
    return EHOSTUNREACH;
  }
  return failure;
}

/* Returns whether the probe has ended. */
static bool advance(probe *attempt, rw_probe_result *result) {
  int failure = connection_error(attempt);
  if (failure == EINPROGRESS && ++attempt->periods < TIMEOUT_PERIODS) {
    return false;
  }
  close_socket(attempt);
  *result = RW_PROBE_UNKNOWN;
  if (failure == ECONNREFUSED) {
    *result = RW_PROBE_REFUSED;
  } else if (failure == 0 || failure == ECONNRESET) {
    *result = RW_PROBE_ANSWERED;
    return --attempt->tries_left == 0;
  }
  return true;
}

static void advance_all(rw_timer *timer) {
  RW_ASSERT_NO_LOCKS();
  rw_prober *prober = RW_CONTAINER(timer, rw_prober, timer);
  probe_list due = STAILQ_HEAD_INITIALIZER(due);
  probe_list open = STAILQ_HEAD_INITIALIZER(open);
  rw_lock(&prober->lock);
  STAILQ_CONCAT(&due, &prober->probes);
  rw_unlock(&prober->lock);
  while (!STAILQ_EMPTY(&due)) {
    probe *attempt = STAILQ_FIRST(&due);
    STAILQ_REMOVE_HEAD(&due, next);
    rw_probe_result result = RW_PROBE_UNKNOWN;
    if (advance(attempt, &result)) {
      prober->done(prober->context, attempt->token, result);
      free(attempt);
    } else {
      STAILQ_INSERT_TAIL(&open, attempt, next);
    }
  }
  rw_lock(&prober->lock);
  STAILQ_CONCAT(&prober->probes, &open);
  if (!STAILQ_EMPTY(&prober->probes)) {
    rw_timer_start(prober->timers, timer, rw_after(period));
  }
  rw_unlock(&prober->lock);
}

rw_prober *rw_prober_create(rw_timers *timers, rw_probed_fn done, void *context) {
  rw_prober *prober = RW_NEW(rw_prober);
  *prober =
      (rw_prober){.timers = timers, .timer.fire = advance_all, .done = done, .context = context};
  rw_mutex_init(&prober->lock, RW_LOCK_PORT_PROBER);
  STAILQ_INIT(&prober->probes);
  return prober;
}

void rw_prober_destroy(rw_prober *prober) {
  rw_timer_finish(prober->timers, &prober->timer);
  while (!STAILQ_EMPTY(&prober->probes)) {
    probe *attempt = STAILQ_FIRST(&prober->probes);
    STAILQ_REMOVE_HEAD(&prober->probes, next);
    close_socket(attempt);
    free(attempt);
  }
  free(prober);
}

void rw_prober_start(rw_prober *prober, const rw_address *address, bool suspect, uint64_t token) {
  probe *attempt = RW_NEW(probe);
  *attempt = (probe){.address = *address,
                     .token = token,
                     .descriptor = -1,
                     .tries_left = suspect ? SUSPECT_TRIES : 1};
  /* Connect now: by the timer's next tick the probed process may have exited. */
  dial(attempt);
  rw_lock(&prober->lock);
  if (STAILQ_EMPTY(&prober->probes)) {
    rw_timer_start(prober->timers, &prober->timer, rw_now());
  }
  STAILQ_INSERT_TAIL(&prober->probes, attempt, next);
  rw_unlock(&prober->lock);
}
