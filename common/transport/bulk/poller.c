/* The threads that wait in epoll and serve bulk connections, and the port that accepts them. */
#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/text.h"
#include "common/base/thread.h"
#include "common/net/descriptor_limit.h"
#include "common/transport/bulk/state.h"

/* In epoll's events, beside the ids of connections. */
enum { STOPPING_ID, LISTENER_ID };

/* Accepted connections that have not shown a key. One more closes the oldest. */
enum { MAX_STRANGERS = 64 };

/* An open connection has 400 KiB of buffers. Beyond this many, payloads go on their streams. */
enum { MAX_CONNECTIONS = 512 };

static bool watch_listener(const rw_bulk_poller *poller, int operation) {
  struct epoll_event event = {EPOLLIN | EPOLLONESHOT, {.u64 = LISTENER_ID}};
  return epoll_ctl(poller->epoll, operation, poller->listener, &event) == 0;
}

static void close_oldest_stranger(rw_bulk_poller *poller) {
  TAILQ_EACH (connection, &poller->handshakes, queue) {
    if (connection->bulk == NULL && !connection->running) {
      rw_bulk_connection_close(connection, NULL);
      return;
    }
  }
}

static void accept_one(rw_bulk_poller *poller) {
  int socket = accept4(poller->listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (socket < 0 && errno != EAGAIN && errno != ECONNABORTED) {
    rw_bulk_poller_watch_handshakes(poller); /* out of descriptors: the timer tries again */
    return;
  }
  if (socket >= 0) {
    if (poller->strangers >= MAX_STRANGERS) {
      close_oldest_stranger(poller);
    }
    rw_bulk_connection_accept(poller, socket);
  }
  watch_listener(poller, EPOLL_CTL_MOD);
}

static void on_timer(rw_timer *timer) {
  rw_bulk_poller *poller = RW_CONTAINER(timer, rw_bulk_poller, timer);
  rw_lock(&poller->lock);
  TAILQ_EACH_SAFE (connection, &poller->handshakes, queue) {
    if (connection->deadline <= rw_now()) {
      rw_bulk_connection_close(connection, "it does not answer");
    }
  }
  if (!TAILQ_EMPTY(&poller->handshakes)) {
    rw_bulk_poller_watch_handshakes(poller);
  }
  if (poller->listener >= 0) {
    watch_listener(poller, EPOLL_CTL_MOD);
  }
  rw_unlock(&poller->lock);
}

void rw_bulk_poller_watch_handshakes(rw_bulk_poller *poller) {
  rw_time next_second = ((rw_now() / RW_SECOND) + 1) * RW_SECOND;
  rw_timer_start(poller->timers, &poller->timer, next_second);
}

static void *run(void *argument) {
  rw_bulk_poller *poller = argument;
  for (;;) {
    struct epoll_event event;
    if (epoll_wait(poller->epoll, &event, 1, -1) != 1) {
      continue;
    }
    if (event.data.u64 == STOPPING_ID) {
      return NULL;
    }
    rw_lock(&poller->lock);
    rw_bulk_connection *connection = rw_map_get(&poller->by_id, RW_ID_KEY(event.data.u64));
    if (connection != NULL) {
      rw_bulk_connection_serve(connection);
    } else if (event.data.u64 == LISTENER_ID && poller->listener >= 0) {
      accept_one(poller);
    }
    rw_unlock(&poller->lock);
  }
}

static void close_descriptor(int *descriptor) {
  if (*descriptor >= 0) {
    close(*descriptor);
  }
  *descriptor = -1;
}

static void close_epoll(rw_bulk_poller *poller) {
  close_descriptor(&poller->epoll);
  close_descriptor(&poller->stopping);
  SSL_CTX_free(poller->tls);
  poller->tls = NULL;
}

static rw_status open_epoll(rw_bulk_poller *poller, rw_error *error) {
  poller->tls = rw_psk_context_create();
  poller->epoll = epoll_create1(EPOLL_CLOEXEC);
  poller->stopping = eventfd(0, EFD_CLOEXEC);
  struct epoll_event event = {EPOLLIN, {.u64 = STOPPING_ID}};
  if (poller->tls == NULL || poller->epoll < 0 || poller->stopping < 0 ||
      epoll_ctl(poller->epoll, EPOLL_CTL_ADD, poller->stopping, &event) != 0) {
    rw_fail(error, RW_RESOURCE_EXHAUSTED, "%s", strerror(errno));
    close_epoll(poller);
    return RW_RESOURCE_EXHAUSTED;
  }
  return RW_OK;
}

rw_status rw_bulk_poller_make_room(rw_bulk_poller *poller, rw_error *error) {
  RW_ASSERT_HELD(&poller->lock);
  int known = poller->connections - poller->strangers;
  if (known >= RW_MIN(MAX_CONNECTIONS, rw_descriptors_for_connections() / 4)) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED, "this worker has its limit of %d bulk connections",
                   known);
  }
  if (poller->epoll < 0) {
    RW_TRY(open_epoll(poller, error));
  }
  rw_status status = RW_OK;
  if (poller->thread_count <= known && poller->thread_count < poller->cores) {
    status = rw_thread_start(&poller->threads[poller->thread_count], "rw-bulk", run, poller, error);
    poller->thread_count += status == RW_OK;
  }
  return poller->thread_count > 0 ? RW_OK : status;
}

static rw_status open_listener(rw_bulk_poller *poller, rw_error *error) {
  RW_TRY(rw_bulk_poller_make_room(poller, error));
  struct sockaddr_storage raw;
  struct sockaddr *generic = (struct sockaddr *)&raw;
  socklen_t size = rw_address_to_socket(&poller->address, &raw);
  poller->listener = socket(raw.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  poller->claim.listening = true;
  if (poller->listener < 0 ||
      setsockopt(poller->listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) != 0 ||
      bind(poller->listener, generic, size) != 0 || listen(poller->listener, SOMAXCONN) != 0 ||
      getsockname(poller->listener, generic, &size) != 0 ||
      !rw_address_from_socket(generic, &poller->claim.address) ||
      !watch_listener(poller, EPOLL_CTL_ADD)) {
    rw_fail(error, RW_UNAVAILABLE, "%s", strerror(errno));
    close_descriptor(&poller->listener);
    return RW_UNAVAILABLE;
  }
  rw_sockets_claim(&poller->claim);
  return RW_OK;
}

bool rw_bulk_poller_listen(rw_bulk_poller *poller) {
  if (poller->listener >= 0 || poller->address.ip[0] == '\0') {
    return poller->listener >= 0;
  }
  rw_error error;
  if (open_listener(poller, &error) == RW_OK) {
    poller->problem[0] = '\0';
    return true;
  }
  rw_log_level level = poller->problem[0] == '\0' ? RW_LOG_INFO : RW_LOG_DEBUG;
  (void)snprintf(poller->problem, sizeof poller->problem, "cannot listen at %.64s: %.72s",
                 rw_address_format(&poller->address).text, error.message);
  rw_log(level, "large payloads go on the stream, which is slower: %s", poller->problem);
  return false;
}

void rw_bulk_poller_set_address(rw_bulk_poller *poller, const rw_address *address) {
  rw_lock(&poller->lock);
  poller->address = address == NULL ? (rw_address){"", 0} : *address;
  if (poller->listener >= 0) {
    watch_listener(poller, EPOLL_CTL_DEL);
    close_descriptor(&poller->listener);
    rw_sockets_drop(&poller->claim);
  }
  TAILQ_EACH_SAFE (connection, &poller->handshakes, queue) {
    if (connection->bulk == NULL) {
      rw_bulk_connection_close(connection, NULL);
    }
  }
  rw_unlock(&poller->lock);
}

static const char *problem_of(const rw_bulk *bulk) {
  if (bulk->paused) {
    return "";
  }
  return bulk->ticks_on_stream > 0 ? "its connections have opened, and then carried nothing"
                                   : bulk->problem;
}

bool rw_bulk_poller_problem(rw_bulk_poller *poller, char text[RW_BULK_PROBLEM_SIZE]) {
  rw_lock(&poller->lock);
  const char *problem = poller->problem;
  LIST_EACH (bulk, &poller->bulks, order) {
    problem = problem[0] == '\0' ? problem_of(bulk) : problem;
  }
  rw_text_copy(text, RW_BULK_PROBLEM_SIZE, problem);
  rw_unlock(&poller->lock);
  return text[0] != '\0';
}

rw_bulk_poller *rw_bulk_poller_create(rw_timers *timers) {
  cpu_set_t allowed;
  int cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : INT_MAX;
  rw_bulk_poller *poller = RW_NEW(rw_bulk_poller);
  *poller = (rw_bulk_poller){.timers = timers,
                             .timer.fire = on_timer,
                             .cores = RW_MIN(cores, RW_BULK_MAX_STRIPES),
                             .last_id = LISTENER_ID,
                             .epoll = -1,
                             .stopping = -1,
                             .listener = -1};
  rw_mutex_init(&poller->lock, RW_LOCK_BULK);
  rw_cond_init(&poller->changed);
  TAILQ_INIT(&poller->handshakes);
  return poller;
}

void rw_bulk_poller_destroy(rw_bulk_poller *poller) {
  if (poller == NULL) {
    return;
  }
  RW_ASSERT(LIST_EMPTY(&poller->bulks));
  if (poller->thread_count > 0) {
    (void)eventfd_write(poller->stopping, 1);
  }
  for (int i = 0; i < poller->thread_count; i++) {
    pthread_join(poller->threads[i], NULL);
  }
  rw_bulk_poller_set_address(poller, NULL);
  rw_timer_finish(poller->timers, &poller->timer);
  close_epoll(poller);
  free(poller);
}
