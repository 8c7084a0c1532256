/* Accepts gRPC calls on a port. `authorize` checks the caller of every one. */
#include "server/listener.h"

#include <errno.h>
#include <grpc/support/time.h>
#include <string.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/mutex.h"
#include "common/grpc/channel_and_server.h"
#include "common/grpc/slices.h"
#include "common/net/descriptor_limit.h"
#include "common/net/fork_sockets.h"
#include "server/call_expiry.h"
#include "server/handshake_limit.h"
#include "server/standard_services.h"

/* One outstanding grpc_server_request_call. */
typedef struct acceptor {
  rw_operation operation;
  rw_listener *listener;
  grpc_call *call;
  grpc_call_details details;
  grpc_metadata_array metadata;
} acceptor;

struct rw_listener {
  rw_runtime *runtime;
  struct {
    rw_service_fn service;
    void *context;
  } routes[RW_METHODS];
  rw_port_limits limits;
  rw_usage_fn usage_of; /* NULL unless it is shared */
  void *usage_context;
  rw_connection_limits *connections;
  rw_handshake_limit *handshakes;       /* NULL unless it is shared, and has TLS */
  grpc_server_credentials *credentials; /* its own, which keep `handshakes` alive */
  rw_call_expiry *call_expiry;
  rw_standard *standard;
  grpc_server *server; /* NULL before the start */
  rw_socket_claim claim;
  acceptor acceptors[8];
  rw_operation shutdown;

  rw_mutex lock;
  pthread_cond_t quiet;
  bool stopping;
  size_t operations;
};

rw_listener *rw_listener_create(rw_runtime *runtime) {
  rw_listener *listener = RW_NEW(rw_listener);
  listener->runtime = runtime;
  rw_mutex_init(&listener->lock, RW_LOCK_LISTENER);
  rw_cond_init(&listener->quiet);
  listener->call_expiry = rw_call_expiry_create(runtime);
  listener->standard = rw_standard_create();
  rw_listener_route(listener, RW_METHOD_RENEW, RW_KIB, rw_call_expiry_serve, listener->call_expiry);
  static const rw_method standard[] = {RW_METHOD_HEALTH_CHECK, RW_METHOD_HEALTH_WATCH,
                                       RW_METHOD_REFLECT, RW_METHOD_REFLECT_ALPHA};
  for (size_t i = 0; i < RW_COUNT(standard); i++) {
    rw_listener_route(listener, standard[i], RW_STANDARD_MAX_REQUEST, rw_standard_serve,
                      listener->standard);
  }
  return listener;
}

void rw_listener_route(rw_listener *listener, rw_method method, size_t max_message,
                       rw_service_fn service, void *context) {
  listener->routes[method].service = service;
  listener->routes[method].context = context;
  listener->limits.max_message = RW_MAX(listener->limits.max_message, max_message);
  rw_standard_offer(listener->standard, method);
}

void rw_listener_share(rw_listener *listener, int connections, rw_usage_fn usage_of,
                       void *context) {
  listener->limits.shared = true;
  listener->limits.connections = connections;
  listener->usage_of = usage_of;
  listener->usage_context = context;
}

static rw_time local_deadline(gpr_timespec deadline) {
  gpr_timespec now = gpr_now(deadline.clock_type);
  return rw_after(rw_span((double)deadline.tv_sec - (double)now.tv_sec +
                          ((deadline.tv_nsec - now.tv_nsec) / 1e9)));
}

static rw_status authorize(const acceptor *from, rw_incoming *incoming, rw_error *error) {
  const rw_listener *listener = from->listener;
  const rw_credentials *credentials = listener->runtime->credentials;
  const rw_identity *self = rw_credentials_self(credentials);
  upb_StringView path = rw_slice_view(&from->details.method);
  incoming->method = rw_method_find(path);
  RW_TRY(rw_credentials_peer(credentials, from->call, &incoming->caller, &incoming->certificate,
                             &incoming->validity, error));
  RW_TRY(rw_certificate_check_unexpired(incoming->validity.end, error));
  if (!listener->limits.shared) {
    RW_TRY(rw_access_check_scope(&incoming->caller, self->tenant, self->job, error));
  }
  if (incoming->method == RW_METHODS || listener->routes[incoming->method].service == NULL) {
    return rw_fail(error, RW_UNIMPLEMENTED,
                   "%.*s is not served here: a worker and its coordinator have different ports",
                   RW_VIEW(path));
  }
  return rw_access_check_role(incoming->method, &incoming->caller, error);
}

static rw_status admit_connection(const rw_listener *listener, rw_incoming *incoming,
                                  rw_usage *usage, rw_error *error) {
  rw_admission admission;
  rw_status status =
      rw_connection_limits_admit(listener->connections, incoming, usage, &admission, error);
  if (admission.first_call && listener->handshakes != NULL) {
    rw_handshake_limit_refund(listener->handshakes, incoming->call);
  }
  incoming->observer = admission.observer;
  return status;
}

static rw_status admit(const acceptor *from, rw_incoming *incoming, rw_error *error) {
  const rw_listener *listener = from->listener;
  RW_TRY(authorize(from, incoming, error));
  rw_usage *usage = NULL;
  if (listener->usage_of != NULL) {
    usage = listener->usage_of(listener->usage_context, &incoming->caller);
  }
  RW_TRY(admit_connection(listener, incoming, usage, error));
  if (usage != NULL) {
    /* A renewal is answered at once, and without it a call that is open already would fail. */
    RW_TRY(rw_usage_check(usage, RW_QUOTA_OPEN_CALLS, incoming->method != RW_METHOD_RENEW, error));
  }
  rw_call_expiry_track(listener->call_expiry, incoming, usage);
  return RW_OK;
}

void rw_incoming_refuse(const rw_runtime *runtime, const rw_incoming *incoming,
                        const rw_error *reason) {
  rw_address origin;
  rw_log(RW_LOG_INFO, "refused a call: %s", reason->message);
  rw_telemetry_refusal(
      runtime->telemetry, incoming->caller.role == 0 ? NULL : &incoming->caller,
      &incoming->certificate, rw_incoming_address(incoming, &origin) ? &origin : NULL,
      incoming->method == RW_METHODS ? "" : rw_method_path(incoming->method), reason);
  rw_stream_dismiss(incoming->stream, reason);
}

static void request_call(acceptor *next) {
  rw_listener *listener = next->listener;
  grpc_completion_queue *queue = rw_pool_queue(listener->runtime->pool);
  grpc_call_details_init(&next->details);
  grpc_metadata_array_init(&next->metadata);
  listener->operations +=
      grpc_server_request_call(listener->server, &next->call, &next->details, &next->metadata,
                               queue, queue, &next->operation) == GRPC_CALL_OK;
}

static void end_operation_and_unlock(rw_listener *listener) {
  if (--listener->operations == 0) {
    pthread_cond_signal(&listener->quiet);
  }
  rw_unlock(&listener->lock);
}

static void on_call(rw_operation *operation, bool ok) {
  acceptor *from = RW_CONTAINER(operation, acceptor, operation);
  rw_listener *listener = from->listener;
  if (ok) {
    rw_incoming incoming = {.stream = rw_stream_adopt(from->call),
                            .call = from->call,
                            .deadline = local_deadline(from->details.deadline),
                            .metadata = &from->metadata};
    rw_error error;
    if (admit(from, &incoming, &error) == RW_OK) {
      listener->routes[incoming.method].service(listener->routes[incoming.method].context,
                                                &incoming);
    } else {
      if (incoming.observer != NULL) {
        incoming.observer->gone(incoming.observer);
      }
      rw_incoming_refuse(listener->runtime, &incoming, &error);
    }
    rw_validity_release(&incoming.validity);
  }
  grpc_call_details_destroy(&from->details);
  grpc_metadata_array_destroy(&from->metadata);
  rw_lock(&listener->lock);
  if (!listener->stopping) {
    request_call(from);
  }
  end_operation_and_unlock(listener);
}

/* gRPC does not say why it could not bind, so try the same. */
static rw_status explain_bind(const rw_address *address, rw_error *error) {
  struct sockaddr_storage raw;
  socklen_t size = rw_address_to_socket(address, &raw);
  int descriptor = socket(raw.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  int cause = EADDRINUSE;
  if (descriptor < 0 || bind(descriptor, (struct sockaddr *)&raw, size) != 0) {
    cause = errno;
  }
  if (descriptor >= 0) {
    close(descriptor);
  }
  rw_address_text text = rw_address_format(address);
  if (cause == EADDRINUSE) {
    return rw_fail(error, RW_ALREADY_EXISTS,
                   "cannot listen at %s: the port is taken, perhaps by another job; choose another",
                   text.text);
  }
  return rw_fail(error, RW_INVALID_ARGUMENT,
                 "cannot listen at %s: %s; give an address of this host, and a port above 1023",
                 text.text, strerror(cause));
}

static void create_limits(rw_listener *listener) {
  const rw_runtime *runtime = listener->runtime;
  if (listener->limits.connections == 0) {
    listener->limits.connections = rw_descriptors_for_connections();
  }
  int capacity = listener->limits.connections;
  listener->connections = rw_connection_limits_create(capacity, runtime);
  listener->limits.on_accept = rw_connection_limits_hook(listener->connections);
  if (listener->limits.shared && !rw_credentials_insecure(runtime->credentials)) {
    grpc_tls_certificate_verifier *verifier = NULL;
    listener->handshakes = rw_handshake_limit_create(capacity, listener->connections, &verifier);
    listener->credentials = rw_credentials_create_for_server(runtime->credentials, verifier);
    grpc_tls_certificate_verifier_release(verifier);
  }
}

rw_status rw_listener_start(rw_listener *listener, rw_address *address, rw_error *error) {
  rw_runtime *runtime = listener->runtime;
  if (listener->connections == NULL) {
    create_limits(listener);
  }
  grpc_server_credentials *credentials = listener->handshakes != NULL
                                             ? listener->credentials
                                             : rw_credentials_for_server(runtime->credentials);
  grpc_server *server = rw_grpc_server_create(runtime, &listener->limits);
  int port = grpc_server_add_http2_port(server, rw_address_format(address).text, credentials);
  if (port == 0) {
    grpc_server_destroy(server);
    return explain_bind(address, error);
  }
  address->port = (uint16_t)port;
  listener->server = server;
  listener->claim = (rw_socket_claim){.address = *address, .listening = true};
  rw_sockets_claim(&listener->claim);
  grpc_server_register_completion_queue(server, rw_pool_queue(runtime->pool), NULL);
  grpc_server_start(server);
  rw_lock(&listener->lock);
  for (size_t i = 0; i < RW_COUNT(listener->acceptors); i++) {
    listener->acceptors[i] = (acceptor){.operation.done = on_call, .listener = listener};
    request_call(&listener->acceptors[i]);
  }
  rw_unlock(&listener->lock);
  return RW_OK;
}

static void on_shutdown(rw_operation *operation, bool ok RW_UNUSED) {
  rw_listener *listener = RW_CONTAINER(operation, rw_listener, shutdown);
  rw_lock(&listener->lock);
  end_operation_and_unlock(listener);
}

static bool wait_until_quiet(rw_listener *listener, rw_time deadline) {
  rw_lock(&listener->lock);
  while (listener->operations > 0 &&
         rw_pool_wait(listener->runtime->pool, &listener->quiet, &listener->lock, deadline)) {
  }
  bool quiet = listener->operations == 0;
  rw_unlock(&listener->lock);
  return quiet;
}

void rw_listener_report_stopping(rw_listener *listener) {
  rw_standard_report_stopping(listener->standard);
}

void rw_listener_destroy(rw_listener *listener, rw_time deadline) {
  if (listener == NULL) {
    return;
  }
  if (listener->server != NULL) {
    rw_lock(&listener->lock);
    listener->stopping = true;
    listener->operations++;
    rw_unlock(&listener->lock);
    rw_standard_close(listener->standard);
    listener->shutdown.done = on_shutdown;
    grpc_server_shutdown_and_notify(listener->server, rw_pool_queue(listener->runtime->pool),
                                    &listener->shutdown);
    if (!wait_until_quiet(listener, deadline)) {
      grpc_server_cancel_all_calls(listener->server);
      wait_until_quiet(listener, RW_NEVER);
    }
    grpc_server_destroy(listener->server);
    rw_sockets_drop(&listener->claim);
  }
  grpc_server_credentials_release(listener->credentials);
  if (listener->connections != NULL) {
    rw_connection_limits_close(listener->connections);
  }
  rw_standard_destroy(listener->standard);
  rw_call_expiry_destroy(listener->call_expiry);
  free(listener);
}

bool rw_incoming_address(const rw_incoming *incoming, rw_address *address) {
  /* "ipv4:10.0.0.1:5000" or "ipv6:%5B::1%5D:5000" */
  char *peer = grpc_call_get_peer(incoming->call);
  const char *start = strchr(peer, ':');
  const char *end = strrchr(peer, ':');
  bool found = start != end;
  if (found) {
    uint16_t port = (uint16_t)strtol(end + 1, NULL, 10);
    size_t bracket = start[1] == '%' ? strlen("%5B") : 0;
    start += 1 + bracket;
    end -= bracket;
    found = start < end && rw_address_from_ip(start, (size_t)(end - start), port, address);
  }
  free(peer);
  return found;
}
