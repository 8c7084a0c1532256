/* Bounds libevent's HTTP server in connections, bytes and time. */
#include "common/telemetry/http.h"

#include <errno.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <event2/listener.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/thread.h"

enum { MAX_CONNECTIONS = 16, MAX_HEADERS = 8192, LIFE_SECONDS = 10 };

/* evhttp limits neither the number of connections nor their whole time, and does not say when one
 * ends. So we keep a reference to each, and end it ourselves. */
typedef struct connection {
  struct bufferevent *stream; /* NULL: a free slot */
  rw_time deadline;
} connection;

/* A request that is answered on a thread. It outlives its connection, until the reply is sent. */
typedef struct pending_reply {
  rw_http *http;
  struct evhttp_request *request; /* NULL: a free slot */
  pthread_t thread;
  atomic_int status; /* 0 until the thread has answered */
} pending_reply;

struct rw_http {
  rw_http_site site;
  struct event_base *base;
  struct evhttp *server;
  struct evconnlistener *listener; /* the server's */
  struct event *tick;              /* each second, and when `wake` is written to */
  int wake;
  atomic_bool stopping;
  pthread_t thread;
  bool running;
  connection connections[MAX_CONNECTIONS];
  pending_reply pending[MAX_CONNECTIONS];
};

static void close_connection(connection *each) {
  if (each->stream != NULL) {
    /* This does nothing if evhttp has finished with it. */
    bufferevent_trigger_event(each->stream, BEV_EVENT_READING | BEV_EVENT_TIMEOUT, 0);
    bufferevent_decref(each->stream);
    *each = (connection){0};
  }
}

static void close_stale(rw_http *http, rw_time now) {
  for (connection *each = http->connections; each < http->connections + MAX_CONNECTIONS; each++) {
    bufferevent_event_cb in_use = NULL;
    if (each->stream != NULL) {
      bufferevent_getcb(each->stream, NULL, NULL, &in_use, NULL);
    }
    if (in_use == NULL || each->deadline <= now) {
      close_connection(each);
    }
  }
}

/* The oldest makes room, so that idle connections cannot keep a scrape out. */
static struct bufferevent *on_connection(struct event_base *base, void *context) {
  rw_http *http = context;
  close_stale(http, rw_now());
  connection *slot = http->connections;
  for (connection *each = slot; each < http->connections + MAX_CONNECTIONS; each++) {
    slot = each->deadline < slot->deadline ? each : slot;
  }
  close_connection(slot);
  struct bufferevent *stream = bufferevent_socket_new(base, -1, BEV_OPT_CLOSE_ON_FREE);
  if (stream != NULL) {
    bufferevent_setwatermark(stream, EV_READ, 0, (size_t)2 * MAX_HEADERS);
    bufferevent_incref(stream);
    *slot = (connection){stream, rw_after(LIFE_SECONDS * RW_SECOND)};
  }
  return stream;
}

static void *answer_aside(void *context) {
  pending_reply *reply = context;
  const rw_http_site *site = &reply->http->site;
  reply->status = site->answer(site->context, reply->request);
  (void)eventfd_write(reply->http->wake, 1);
  return NULL;
}

static bool start_answer(rw_http *http, struct evhttp_request *request) {
  for (pending_reply *each = http->pending; each < http->pending + MAX_CONNECTIONS; each++) {
    if (each->request == NULL) {
      *each = (pending_reply){.http = http, .request = request};
      rw_error ignored;
      if (rw_thread_start(&each->thread, "rw-http-answer", answer_aside, each, &ignored) != RW_OK) {
        each->request = NULL;
      }
      return each->request != NULL;
    }
  }
  return false;
}

static void send_answers(rw_http *http, bool wait) {
  for (pending_reply *each = http->pending; each < http->pending + MAX_CONNECTIONS; each++) {
    if (each->request != NULL && (wait || each->status != 0)) {
      pthread_join(each->thread, NULL);
      evhttp_send_reply(each->request, each->status, NULL, NULL);
      each->request = NULL;
    }
  }
}

static void on_request(struct evhttp_request *request, void *context) {
  rw_http *http = context;
  evhttp_add_header(evhttp_request_get_output_headers(request), "Connection", "close");
  if (!http->site.may_block) {
    evhttp_send_reply(request, http->site.answer(http->site.context, request), NULL, NULL);
  } else if (!start_answer(http, request)) {
    evhttp_send_reply(request, HTTP_SERVUNAVAIL, NULL, NULL);
  }
}

/* With no descriptor left, accept would fail in a busy loop. The next tick tries again. */
static void on_accept_error(struct evconnlistener *listener, void *context RW_UNUSED) {
  evconnlistener_disable(listener);
}

static void on_tick(evutil_socket_t wake, short what RW_UNUSED, void *context) {
  rw_http *http = context;
  (void)eventfd_read(wake, &(eventfd_t){0});
  bool stopping = http->stopping;
  send_answers(http, stopping);
  if (stopping) {
    close_stale(http, RW_NEVER);
    event_base_loopbreak(http->base);
  } else {
    close_stale(http, rw_now());
    evconnlistener_enable(http->listener);
  }
}

static void *serve(void *context) {
  const rw_http *http = context;
  event_base_dispatch(http->base);
  return NULL;
}

/* On failure, errno says why. */
static bool listen_at(rw_http *http, rw_address *address) {
  http->wake = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  http->base = http->wake < 0 ? NULL : event_base_new();
  http->server = http->base == NULL ? NULL : evhttp_new(http->base);
  if (http->server == NULL) {
    return false;
  }
  struct sockaddr_storage raw;
  socklen_t size = rw_address_to_socket(address, &raw);
  http->listener = evconnlistener_new_bind(
      http->base, NULL, NULL, LEV_OPT_CLOSE_ON_FREE | LEV_OPT_CLOSE_ON_EXEC | LEV_OPT_REUSEABLE,
      4 * MAX_CONNECTIONS, (struct sockaddr *)&raw, (int)size);
  if (http->listener == NULL || evhttp_bind_listener(http->server, http->listener) == NULL) {
    return false;
  }
  if (getsockname(evconnlistener_get_fd(http->listener), (struct sockaddr *)&raw, &size) != 0 ||
      !rw_address_from_socket((struct sockaddr *)&raw, address)) {
    return false;
  }
  evconnlistener_set_error_cb(http->listener, on_accept_error);
  evhttp_set_allowed_methods(http->server, EVHTTP_REQ_GET);
  evhttp_set_max_headers_size(http->server, MAX_HEADERS);
  evhttp_set_max_body_size(http->server, 0);
  evhttp_set_bevcb(http->server, on_connection, http);
  if (http->site.path == NULL) {
    evhttp_set_gencb(http->server, on_request, http);
  }
  http->tick = event_new(http->base, http->wake, EV_READ | EV_PERSIST, on_tick, http);
  return http->tick != NULL && event_add(http->tick, &(struct timeval){.tv_sec = 1}) == 0 &&
         (http->site.path == NULL ||
          evhttp_set_cb(http->server, http->site.path, on_request, http) == 0);
}

rw_status rw_http_create(rw_address *address, const rw_http_site *site, rw_http **http,
                         rw_error *error) {
  rw_http *created = RW_NEW(rw_http);
  created->site = *site;
  char name[16];
  (void)snprintf(name, sizeof name, "rw-%s", site->what);
  rw_status status = RW_OK;
  if (listen_at(created, address)) {
    status = rw_thread_start(&created->thread, name, serve, created, error);
  } else {
    status = rw_fail(error, RW_FAILED_PRECONDITION, "cannot serve %s at %s: %s: %s", site->what,
                     rw_address_format(address).text, strerror(errno), site->remedy);
  }
  if (status != RW_OK) {
    rw_http_destroy(created);
    return status;
  }
  created->running = true;
  *http = created;
  return RW_OK;
}

void rw_http_destroy(rw_http *http) {
  if (http == NULL) {
    return;
  }
  if (http->running) {
    http->stopping = true;
    (void)eventfd_write(http->wake, 1);
    pthread_join(http->thread, NULL);
  }
  if (http->tick != NULL) {
    event_free(http->tick);
  }
  if (http->server != NULL) {
    evhttp_free(http->server);
  }
  if (http->base != NULL) {
    event_base_free(http->base);
  }
  if (http->wake >= 0) {
    close(http->wake);
  }
  free(http);
}
