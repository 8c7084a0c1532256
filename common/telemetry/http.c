/* The metrics port, on libevent's HTTP server. */
#include "common/telemetry/http.h"

#include <errno.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <event2/http.h>
#include <event2/listener.h>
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

struct rw_http {
  rw_page_fn write_page;
  void *context;
  struct event_base *base;
  struct evhttp *server;
  struct evconnlistener *listener; /* the server's */
  struct event *tick;              /* each second, and when `stop` is written to */
  int stop;
  pthread_t thread;
  bool running;
  connection connections[MAX_CONNECTIONS];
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

static void on_request(struct evhttp_request *request, void *context) {
  const rw_http *http = context;
  struct evkeyvalq *headers = evhttp_request_get_output_headers(request);
  evhttp_add_header(headers, "Content-Type", "text/plain; version=0.0.4; charset=utf-8");
  evhttp_add_header(headers, "Connection", "close");
  http->write_page(http->context, evhttp_request_get_output_buffer(request));
  evhttp_send_reply(request, HTTP_OK, "OK", NULL);
}

/* With no descriptor left, accept would fail in a busy loop. The next tick tries again. */
static void on_accept_error(struct evconnlistener *listener, void *context RW_UNUSED) {
  evconnlistener_disable(listener);
}

static void on_tick(evutil_socket_t descriptor RW_UNUSED, short what, void *context) {
  rw_http *http = context;
  if ((what & EV_READ) != 0) {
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
static bool listen_at(rw_http *http, const rw_address *address) {
  http->stop = eventfd(0, EFD_CLOEXEC);
  http->base = http->stop < 0 ? NULL : event_base_new();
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
  evconnlistener_set_error_cb(http->listener, on_accept_error);
  evhttp_set_allowed_methods(http->server, EVHTTP_REQ_GET);
  evhttp_set_max_headers_size(http->server, MAX_HEADERS);
  evhttp_set_max_body_size(http->server, 0);
  evhttp_set_bevcb(http->server, on_connection, http);
  http->tick = event_new(http->base, http->stop, EV_READ | EV_PERSIST, on_tick, http);
  return http->tick != NULL && event_add(http->tick, &(struct timeval){.tv_sec = 1}) == 0 &&
         evhttp_set_cb(http->server, "/metrics", on_request, http) == 0;
}

rw_status rw_http_create(const rw_address *address, rw_page_fn write_page, void *context,
                         rw_http **http, rw_error *error) {
  rw_http *created = RW_NEW(rw_http);
  created->write_page = write_page;
  created->context = context;
  rw_status status = RW_OK;
  if (listen_at(created, address)) {
    status = rw_thread_start(&created->thread, "rw-metrics", serve, created, error);
  } else {
    status = rw_fail(error, RW_FAILED_PRECONDITION,
                     "cannot serve metrics at %s: %s: give metrics, --metrics or RANKWIRE_METRICS "
                     "a free port of this host (each worker adds its local rank to the port, "
                     "and `rankwire run` takes the one below)",
                     rw_address_format(address).text, strerror(errno));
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
    (void)eventfd_write(http->stop, 1);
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
  if (http->stop >= 0) {
    close(http->stop);
  }
  free(http);
}
