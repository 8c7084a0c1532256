/* A server's life: registering functions, listening, and stopping. */
#include "server/server.h"

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/protobuf.h"
#include "common/base/text.h"
#include "common/runtime/grpc_lifetime.h"
#include "server/services.h"

rw_server *rw_server_create_on(rw_runtime *runtime) {
  rw_server *server = RW_NEW(rw_server);
  server->runtime = runtime;
  server->trace = rw_activity_trace(runtime->activity);
  server->references = 1;
  rw_call_queues_init(&server->unary_queue, 1);
  server->arena = rw_arena_create();
  rw_mutex_init(&server->lock, RW_LOCK_SERVER);
  rw_cond_init(&server->calls_changed);
  server->listener = rw_listener_create(runtime);
  rw_base_service_attach(server);
  rw_peer_service_attach(server);
  return server;
}

rw_status rw_server_create(const rw_options *options, rw_server **server, rw_error *error) {
  rw_runtime *runtime = NULL;
  RW_TRY(rw_runtime_create(options, RW_ROLE_WORKER, &runtime, error));
  rw_status status = rw_runtime_start_telemetry(runtime, 0, error);
  if (status != RW_OK) {
    rw_runtime_destroy(runtime);
    return status;
  }
  *server = rw_server_create_on(runtime);
  (*server)->owns_runtime = true;
  return RW_OK;
}

void rw_server_unref(rw_server *server) {
  if (--server->references == 0) {
    rw_map_clear(&server->functions);
    rw_id_table_free(&server->serial_queues);
    upb_Arena_Free(server->arena);
    free(server);
  }
}

void rw_server_unregister(rw_server *server, const char *function) {
  rw_lock(&server->lock);
  rw_function *entry = rw_map_get(&server->functions, RW_TEXT_KEY(function));
  entry->handler = NULL;
  while (entry->running > 0) {
    rw_pool_wait(server->runtime->pool, &server->calls_changed, &server->lock, RW_NEVER);
  }
  rw_unlock(&server->lock);
}

typedef enum callers { ANYONE, WORKERS, WORKERS_LIBRARY } callers;

static rw_status add_function(rw_server *server, const char *function, rw_handler_fn handler,
                              void *context, callers from, rw_error *error) {
  RW_TRY(rw_check_not_forked(error));
  if (function != NULL) {
    RW_TRY(rw_name_check_string("function", function, error));
  }
  const char *name = function == NULL ? "" : function;
  if (handler == NULL) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "the handler for \"%s\" is NULL", name);
  }
  rw_lock(&server->lock);
  rw_function *entry = rw_map_get(&server->functions, RW_TEXT_KEY(name));
  bool taken = entry != NULL && entry->handler != NULL;
  if (entry == NULL) {
    entry = upb_Arena_Malloc(server->arena, sizeof *entry);
    *entry = (rw_function){.name = rw_view_copy(name, server->arena).data};
    rw_map_put(&server->functions, RW_TEXT_KEY(name), entry);
  }
  if (!taken) {
    entry->handler = handler;
    entry->context = context;
    entry->workers_only = from != ANYONE;
    entry->internal = from == WORKERS_LIBRARY;
  }
  rw_unlock(&server->lock);
  if (taken) {
    return rw_fail(error, RW_ALREADY_EXISTS, "\"%s\" is registered already: choose another name",
                   function == NULL ? "the default handler" : function);
  }
  return RW_OK;
}

rw_status rw_server_register(rw_server *server, const char *function, rw_handler_fn handler,
                             void *context, rw_error *error) {
  return add_function(server, function, handler, context, ANYONE, error);
}

rw_status rw_server_register_for_workers(rw_server *server, const char *function,
                                         rw_handler_fn handler, void *context, rw_error *error) {
  return add_function(server, function, handler, context, WORKERS, error);
}

void rw_server_register_internal(rw_server *server, const char *function, rw_handler_fn handler,
                                 void *context) {
  (void)!add_function(server, function, handler, context, WORKERS_LIBRARY, NULL);
}

rw_listener *rw_server_listener(rw_server *server) { return server->listener; }

rw_status rw_server_listen(rw_server *server, rw_host_choice *choice, rw_error *error) {
  if (server->listener == NULL || server->address.text[0] != '\0') {
    return rw_fail(error, RW_FAILED_PRECONDITION, "a server starts only once: create another");
  }
  int bulk_port = server->runtime->settings.bulk_port;
  if (bulk_port > UINT16_MAX) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "bulk_port plus the local rank is %d, which is no port: choose a lower one",
                   bulk_port);
  }
  rw_address bulk = choice->listen;
  bulk.port = (uint16_t)bulk_port;
  rw_bulk_poller_set_address(server->runtime->bulk_poller, &bulk);
  RW_TRY(rw_listener_start(server->listener, &choice->listen, error));
  if (choice->advertise.port == 0) {
    choice->advertise.port = choice->listen.port;
  }
  server->address = rw_address_format(&choice->advertise);
  return RW_OK;
}

rw_status rw_server_start(rw_server *server, rw_error *error) {
  RW_TRY(rw_check_not_forked(error));
  const rw_settings *settings = &server->runtime->settings;
  rw_host_request request = {&settings->listen, &settings->advertise, settings->ifname, NULL};
  rw_host_choice choice;
  RW_TRY(rw_host_choose(&request, &choice, error));
  return rw_server_listen(server, &choice, error);
}

const char *rw_server_address(const rw_server *server) { return server->address.text; }

static void close_origin(rw_origin *origin, const rw_error *reason) {
  LIST_EACH_SAFE (call, &origin->calls, calls) {
    rw_dispatch_cancel(call, reason);
  }
  origin->methods->close(origin, reason);
}

void rw_server_drop_gone_workers(rw_server *server) {
  rw_lock(&server->lock);
  LIST_EACH (origin, &server->origins, origins) {
    rw_error error;
    if (origin->worker[0] != '\0' && rw_peer_check_member(server->runtime->workers, origin->worker,
                                                          origin->incarnation, &error) != RW_OK) {
      close_origin(origin, &error);
    } else if (origin->worker[0] != '\0') {
      rw_peer_close_if_left(origin);
    }
  }
  rw_unlock(&server->lock);
}

void rw_server_fail_all(rw_server *server, const rw_error *reason) {
  rw_lock(&server->lock);
  server->refusal = *reason;
  LIST_EACH (origin, &server->origins, origins) {
    close_origin(origin, reason);
  }
  rw_unlock(&server->lock);
}

size_t rw_server_activity(rw_server *server, uint64_t *total) {
  rw_lock(&server->lock);
  size_t busy = server->busy;
  *total += server->received;
  rw_unlock(&server->lock);
  return busy;
}

void rw_server_stop(rw_server *server) {
  if (rw_is_forked_child()) {
    return;
  }
  rw_lock(&server->lock);
  if (server->phase != RW_SERVING) {
    while (server->phase != RW_STOPPED) {
      rw_pool_wait(server->runtime->pool, &server->calls_changed, &server->lock, RW_NEVER);
    }
    rw_unlock(&server->lock);
    return;
  }
  server->phase = RW_DRAINING;
  rw_listener_report_stopping(server->listener);
  rw_time deadline = rw_after(server->runtime->settings.close_wait);
  while (server->awaited > 0 &&
         rw_pool_wait(server->runtime->pool, &server->calls_changed, &server->lock, deadline)) {
  }
  rw_error reason = rw_error_of(RW_UNAVAILABLE, "the server stopped before the call had finished");
  LIST_EACH (origin, &server->origins, origins) {
    close_origin(origin, &reason);
  }
  rw_unlock(&server->lock);

  rw_listener_destroy(server->listener, RW_MAX(deadline, rw_after(RW_LISTENER_GRACE)));

  rw_lock(&server->lock);
  while (!LIST_EMPTY(&server->origins)) {
    rw_pool_wait(server->runtime->pool, &server->calls_changed, &server->lock, RW_NEVER);
  }
  rw_bulk_poller_set_address(server->runtime->bulk_poller, NULL);
  server->listener = NULL;
  server->phase = RW_STOPPED;
  pthread_cond_broadcast(&server->calls_changed);
  rw_unlock(&server->lock);
}

void rw_server_destroy(rw_server *server) {
  if (server == NULL || rw_is_forked_child()) {
    return;
  }
  rw_server_stop(server);
  if (server->owns_runtime) {
    rw_runtime_destroy(server->runtime);
  }
  rw_server_unref(server);
}
